"""`GraphModel`: an ONNX file that is not an image classifier."""

import math
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resrun.api.model import Model, Runtime, require_inputs
from resrun.engine.backend import Backend, Schedule
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.engine.lowering import Target, lower
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.reference import Interpreter
from resrun.errors import BudgetError, ModelError, ShapeError, UsageError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Shape
from resrun.graph.passes.fusion import for_inference
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.file import Input, OnnxFile
from resrun.models.formats.onnx.specialise import Specialised, specialise
from resrun.models.formats.onnx.values import Constant
from resrun.system.pool import PerProcess

KEPT_GRAPHS = 4
LARGE_VALUES = 1 << 16  # a weight of this size is read where the caller has it


@dataclass(frozen=True)
class _Ready:
    """The file for inputs of one set of shapes."""

    specialised: Specialised
    backend: Backend
    schedule: Schedule
    held: int  # the bytes that stay between runs
    passing: int  # and those that a run needs besides


class GraphModel(Model):
    """It has `run`, and nothing that needs classes. Calls from several threads take turns, each on all the cores."""

    def __init__(self, file: OnnxFile, refusal: str, runtime: Runtime) -> None:
        self._file, self._refusal = file, refusal
        self._runtime, self._budget = runtime, runtime.budget()
        self._ready: dict[Hashable, _Ready] = {}  # the least recently used first
        self._turn = PerProcess(threading.RLock)

    def _refuse(self) -> NoReturn:
        raise ModelError(f"{self._refusal}. In Python, resrun.load(...).run(inputs) computes its outputs")

    _network = _backend = property(_refuse)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name!r} {entry}" for name, entry in self._file.inputs.items())
        outputs = ", ".join(map(repr, self._file.body.outputs))
        return f"<resrun.Model {self.name}, from {inputs or 'nothing'} to {outputs}, {self._runtime.backend} backend>"

    @property
    def name(self) -> str:
        return self._file.path.stem

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        """The only output for the only input."""
        inputs, outputs = self._file.inputs, self._file.body.outputs
        if (len(inputs), len(outputs)) != (1, 1):
            raise UsageError(f"model(x) needs one input and one output. Use model.run({{name: array}}) for {self!r}")
        return self.run(dict.fromkeys(inputs, x))[outputs[0]]

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        require_inputs(inputs, self._file.inputs)
        arrays = {name: _checked(name, inputs[name], entry) for name, entry in self._file.inputs.items()}
        with self._turn.get():
            ready = self._ready_for(arrays)
            graph, outputs = ready.specialised.graph, ready.specialised.outputs
            given = {value.name: arrays[name] for name, value in ready.specialised.inputs.items()}
            fed = {name: given[name] for name in graph.inputs}
            results = ready.backend.run(fed, graph.outputs, ready.schedule) if graph.outputs else []
            computed = dict(zip(graph.outputs, results, strict=True))
            taken, returned = set(given), {}
            for name, value in outputs.items():
                if isinstance(value, Constant):
                    returned[name] = value.read()
                else:  # no output shares memory with an input, or with another output
                    array = (given | computed)[value.name]
                    returned[name] = np.array(array, np.float32, order="C") if value.name in taken else array
                    taken.add(value.name)
            return returned

    def _ready_for(self, arrays: Mapping[str, NDArray[Any]]) -> _Ready:
        """Integers count as constants, and so does an empty array, so their values are part of the key."""
        varying = {name for name, x in arrays.items() if self._file.inputs[name].dtype == FLOAT and x.size}
        key = tuple((x.shape, _is_plain(x) if name in varying else x.tobytes()) for name, x in arrays.items())
        if (ready := self._ready.pop(key, None)) is None:
            try:
                ready = self._prepare(arrays, varying, sum(other.held for other in self._ready.values()))
            except BudgetError:
                self._ready.clear()
                ready = self._prepare(arrays, varying, 0)
        room = self._budget.room - ready.held - ready.passing
        while self._ready and (len(self._ready) >= KEPT_GRAPHS or sum(o.held for o in self._ready.values()) > room):
            del self._ready[next(iter(self._ready))]
        self._ready[key] = ready
        return ready

    def _prepare(self, arrays: Mapping[str, NDArray[Any]], varying: set[str], others: int) -> _Ready:
        """`others` is the memory that graphs for other shapes hold, while this one's constants are computed."""
        runtime, allowance = self._runtime, Allowance(lambda: self._budget.spending(others))
        allowance.spend(sum(2 * x.nbytes for name, x in arrays.items() if name not in varying))
        inputs = {name: x.shape if name in varying else Constant.of(x.copy()) for name, x in arrays.items()}
        try:
            specialised = specialise(self._file, inputs, allowance)
        except ModelError as error:
            raise ModelError(f"cannot run {self._file.path}: {error}") from None
        except ShapeError as error:
            listed = ", ".join(f"{name!r} {x.shape}" for name, x in arrays.items())
            raise ShapeError(f"with the inputs {listed}, {error}") from None
        graph, weights = specialised.graph, specialised.parameters
        if runtime.backend != "CPU":
            return _Ready(specialised, Interpreter(graph, weights), Schedule(), 0, 0)
        given = {value.name: arrays[name] for name, value in specialised.inputs.items() if value.name in graph.inputs}
        in_place = frozenset(name for name in _weight_inputs(graph) if given[name].size >= LARGE_VALUES)
        copies = sum(FLOAT_BYTES * given[name].size for name in in_place if not _is_plain(given[name]))
        copies += sum(value.dtype.itemsize * math.prod(value.shape) for value in specialised.outputs.values())
        budget = self._budget.spending(allowance.spent + copies)
        schedule, held, passing = self._fitting(graph, {name: x.shape for name, x in given.items()}, in_place, budget)
        backend = CpuBackend(graph, weights, runtime.threads, budget, runtime.isa)
        return _Ready(specialised, backend, schedule, held + allowance.spent, passing + copies)

    def _fitting(
        self, graph: Graph, shapes: Mapping[str, Shape], in_place: frozenset[str], budget: Budget
    ) -> tuple[Schedule, int, int]:
        """The fastest schedule that fits, the bytes that it holds between runs, and those that a run adds."""
        threads, fused, needs = self._runtime.threads, for_inference(graph), []
        from_file = frozenset(name for name, shape in graph.parameters.items() if len(shape) > 1)
        for winograd, streamed in (True, in_place), (False, in_place), (False, in_place | from_file):
            plan = lower(fused, shapes, Target(self._runtime.isa, threads, winograd, streamed))
            held, passing = plan.kept_bytes + plan.arena_bytes, plan.read_bytes_without(in_place)
            if held + passing <= budget.room:
                return Schedule(threads=threads, winograd=winograd, streamed=streamed), held, passing
            needs.append(held + passing)
        raise budget.refusal(min(needs), "running this model", "Smaller inputs need less.")


def _checked(name: str, value: ArrayLike, entry: Input) -> NDArray[Any]:
    try:
        x = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"input {name!r} is not an array: {error}") from None
    x = x.astype(np.float32) if x.dtype.name == "bfloat16" else x  # which NumPy does not count as a float
    if x.dtype.kind not in {"f": "f", "b": "b"}.get(entry.dtype.kind, "iu"):
        raise UsageError(f"input {name!r} must hold {'floats' if entry.dtype == FLOAT else entry.dtype}, not {x.dtype}")
    sizes = x.shape if entry.sizes is None else entry.sizes
    if len(sizes) != x.ndim or any(isinstance(a, int) and a != b for a, b in zip(sizes, x.shape, strict=True)):
        raise ShapeError(f"input {name!r} must have shape {entry}, not {x.shape}")
    return x if entry.dtype == FLOAT and x.size else x.astype(entry.dtype)


def _is_plain(x: NDArray[Any]) -> bool:
    """Whether the kernels can read it as it lies."""
    return x.dtype == FLOAT and x.flags.c_contiguous and x.flags.aligned


def _weight_inputs(graph: Graph) -> set[str]:
    """The inputs that some layer's weight is, or is computed from."""
    weights = graph.with_outputs(node.inputs["weight"] for node in graph.nodes if "weight" in node.inputs)
    return set(graph.inputs) & {*weights.outputs, *(value for node in weights.nodes for value in node.inputs.values())}
