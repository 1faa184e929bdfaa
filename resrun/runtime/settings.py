"""`Runtime`: the threads, memory, backend and ranks that a model runs with."""

import logging
from typing import Any

from resrun.engine.backend import Backend, NamedTensors, backend_name
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.engine.lowering import Target
from resrun.engine.reference import Interpreter
from resrun.engine.training import CpuTraining, ReferenceTraining, TrainingBackend
from resrun.engine.workspace import Workspace
from resrun.graph.graph import Graph
from resrun.graph.passes.backward import Learning
from resrun.kernels.isa import current_isa
from resrun.system import machine
from resrun.system.ranks import ALONE, Ranks

log = logging.getLogger("resrun")


class Runtime:
    """Made before the model is opened, so that the budget counts what opening it takes."""

    def __init__(
        self,
        threads: int | None,
        memory: int | str | None,
        backend: str,
        *,
        whole_process: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        self.threads, self.backend, self.ranks = machine.checked_threads(threads), backend_name(backend), ranks
        self._isa, self._memory = current_isa(), None if memory is None else machine.parse_bytes(memory)
        self.baseline = 0 if whole_process else machine.resident_memory()  # bytes that are not the model's
        if memory is not None and self.backend == "Interpreter":
            log.warning("The Interpreter backend is a plain reference, and does not keep to a memory budget.")

    def __reduce__(self) -> tuple[Any, ...]:
        """What is measured is measured again."""
        return Runtime, (self.threads, self._memory, self.backend)

    def another(self, held: int) -> "Runtime":
        """The same settings for a second model, which already holds some bytes."""
        runtime = Runtime(self.threads, self._memory, self.backend)
        runtime.baseline -= held
        return runtime

    def budget(self) -> Budget:
        return Budget.measure(self._memory, self.threads, self.baseline)

    def inference_backend(self, graph: Graph, weights: NamedTensors, budget: Budget) -> Backend:
        if self.backend == "Interpreter":
            return Interpreter(graph, weights)
        return CpuBackend(graph, weights, self.threads, budget, self._isa)

    def training_backend(self, graph: Graph, learning: Learning, memory: list[Workspace]) -> TrainingBackend:
        if self.backend == "Interpreter":
            return ReferenceTraining(graph, learning)
        return CpuTraining(graph, learning, Target(self._isa, self.threads, training=True), memory)
