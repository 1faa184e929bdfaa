"""`Runtime`: the threads, memory, backend, precision and ranks that a model runs with."""

import logging
from functools import cache
from typing import TYPE_CHECKING, Any

from resrun.engine.backend import PRECISIONS, Backend, NamedTensors, backend_name
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.engine.lowering import Target
from resrun.engine.tuning import tuned
from resrun.engine.workspace import Workspace
from resrun.errors import UsageError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import is_int8
from resrun.kernels.isa import InstructionSet, current_isa, gains_from_bfloat16, permitted
from resrun.system import machine
from resrun.system.cores import host_cores
from resrun.system.ranks import ALONE, Ranks

if TYPE_CHECKING:  # these and the reference are imported on use, so that one photo does not wait for them
    from resrun.engine.training import TrainingBackend
    from resrun.graph.passes.backward import Learning

log = logging.getLogger("resrun")


class Runtime:
    """Made before the model is opened, so that the budget counts what opening it takes."""

    def __init__(
        self,
        threads: int | None,
        memory: int | str | None,
        backend: str,
        precision: str | None = None,
        *,
        whole_process: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        self.threads, self.backend, self.ranks = machine.checked_threads(threads), backend_name(backend), ranks
        self._isa, self._memory = current_isa(), None if memory is None else machine.parse_bytes(memory)
        self._set_precision(precision)
        self.whole_process = whole_process
        self.baseline = 0 if whole_process else machine.resident_memory()  # bytes that are not the model's
        if memory is not None and self.backend == "Interpreter":
            log.warning("The Interpreter backend is a plain reference, and does not keep to a memory budget.")

    def _set_precision(self, precision: str | None) -> None:
        if precision not in (None, "auto", *PRECISIONS):
            raise UsageError(f"precision must be auto, {' or '.join(PRECISIONS)}, not {precision!r}")
        if precision == "bfloat16" and self.backend == "Interpreter":
            raise UsageError("the Interpreter backend is an exact reference: for bfloat16, use the CPU backend")
        self.precision = precision  # as it was asked for
        self.bfloat16 = is_faster_in_bfloat16(self.backend) if precision == "auto" else precision == "bfloat16"

    def in_precision(self, precision: str) -> "Runtime":
        runtime = object.__new__(Runtime)  # `copy` would go through `__reduce__`, and measure the memory again
        vars(runtime).update(vars(self))
        runtime._set_precision(precision)
        return runtime

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings. The CPU and the memory are measured again on loading."""
        return Runtime, (self.threads, self._memory, self.backend, self.precision)

    def another(self, held: int) -> "Runtime":
        """The same settings for a second model, whose `held` bytes are already in memory."""
        runtime = Runtime(self.threads, self._memory, self.backend, self.precision)
        runtime.baseline -= held
        return runtime

    def budget(self) -> Budget:
        return Budget.measure(self._memory, self.threads, self.baseline)

    def inference_backend(self, graph: Graph, weights: NamedTensors, budget: Budget) -> Backend:
        if self.backend == "Interpreter":
            from resrun.engine.reference import Interpreter

            return Interpreter(graph, weights)
        if not is_int8(graph):
            _log_if_bfloat16_is_no_faster(self.precision, self._isa)
        isa = permitted(self._isa, int8=is_int8(graph), bfloat16=self.bfloat16)
        return CpuBackend(graph, weights, self.threads, budget, isa, self.bfloat16)

    def training_backend(self, graph: Graph, learning: "Learning", memory: list[Workspace]) -> "TrainingBackend":
        from resrun.engine.training import CpuTraining, ReferenceTraining

        if self.backend == "Interpreter":
            return ReferenceTraining(graph, learning)
        _log_if_bfloat16_is_no_faster(self.precision, self._isa)
        isa = permitted(self._isa, int8=False, bfloat16=self.bfloat16)
        target = Target(tuned(isa)[0], self.threads, training=True, cores=host_cores(), bfloat16=self.bfloat16)
        return CpuTraining(graph, learning, target, memory)


def is_faster_in_bfloat16(backend: str) -> bool:
    """What `auto` decides by. An Intel CPU is faster only if Linux permits AMX."""
    return backend_name(backend) == "CPU" and gains_from_bfloat16(permitted(current_isa(), int8=False, bfloat16=True))


@cache
def _log_if_bfloat16_is_no_faster(precision: str | None, isa: InstructionSet) -> None:
    """Log, once for each process, that bfloat16 was chosen on a CPU where it is no faster."""
    if precision == "bfloat16" and not gains_from_bfloat16(isa):
        log.info("This CPU multiplies bfloat16 no faster than float32, so that saves only memory.")
