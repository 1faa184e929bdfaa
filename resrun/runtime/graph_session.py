"""`GraphSession`: an ONNX file that is not an image classifier, ready to run."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resrun.engine.backend import Backend, Schedule
from resrun.engine.budget import Budget
from resrun.engine.plan import FLOAT_BYTES
from resrun.errors import BudgetError, ModelError, ShapeError, UsageError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Shape
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.file import Input, OnnxFile
from resrun.models.formats.onnx.specialise import Specialised, known_inputs, specialise
from resrun.models.formats.onnx.values import Constant
from resrun.models.weights import LazyTensors
from resrun.runtime.arrays import require_inputs
from resrun.runtime.settings import Runtime
from resrun.system.pool import PerProcess

KEPT_GRAPHS = 4
LARGE_VALUES = 1 << 16  # a weight of this size is read where the caller has it


class _InputKey(NamedTuple):
    """The cache key of one input. Integer inputs, quantization scales and empty arrays count as constants."""

    shape: Shape
    is_plain: bool  # contiguous, aligned float32, which the kernels read without a copy
    constant: bytes | None

    @classmethod
    def of(cls, x: NDArray[Any], entry: Input, is_known: bool) -> "_InputKey":
        if is_known or not x.size:
            return cls(x.shape, False, x.astype(entry.dtype, copy=False).tobytes())
        return cls(x.shape, x.dtype == FLOAT and x.flags.c_contiguous and x.flags.aligned, None)


@dataclass(frozen=True, eq=False)
class _Planned:
    """The file's graph, planned for one set of input shapes."""

    specialised: Specialised
    backend: Backend
    schedule: Schedule
    held: int  # the bytes that stay between runs
    passing: int  # the extra bytes that a run needs


class GraphSession:
    """Runs any ONNX graph. Concurrent calls take turns, each on all the cores. `refusal` says why it has no classes."""

    def __init__(self, file: OnnxFile, refusal: str, runtime: Runtime) -> None:
        self.name, self.refusal, self.runtime = file.path.stem, refusal, runtime
        self._file, self._budget, self._turn = file, runtime.budget(), PerProcess(threading.RLock)
        self._kept, self._known = WeakSet[_Planned](), known_inputs(file)
        self._prepared = lru_cache(KEPT_GRAPHS)(partial(_prepare, file, runtime, self._budget, self._kept))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.runtime, self._file, self.refusal)

    @property
    def summary(self) -> str:
        inputs = ", ".join(f"{name!r} {entry}" for name, entry in self._file.inputs.items())
        return f"from {inputs or 'nothing'} to {', '.join(map(repr, self._file.body.outputs))}"

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        """The only output for the only input."""
        inputs, outputs = self._file.inputs, self._file.body.outputs
        if (len(inputs), len(outputs)) != (1, 1):
            raise UsageError(
                f"model(x) needs one input and one output. Use model.run({{name: array}}): it goes {self.summary}"
            )
        return self.run(dict.fromkeys(inputs, x))[outputs[0]]

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        require_inputs(inputs, self._file.inputs)
        arrays = {name: _validated_input(name, inputs[name], entry) for name, entry in self._file.inputs.items()}
        with self._turn.get():
            planned = self._planned_for(
                tuple(_InputKey.of(x, self._file.inputs[name], name in self._known) for name, x in arrays.items())
            )
            graph, outputs = planned.specialised.graph, planned.specialised.outputs
            given = {value.name: arrays[name] for name, value in planned.specialised.inputs.items()}
            fed = {name: given[name] for name in graph.inputs}
            results = planned.backend.run(fed, graph.outputs, planned.schedule) if graph.outputs else []
            computed = dict(zip(graph.outputs, results, strict=True))
            taken, returned = set(given), {}
            for name, value in outputs.items():
                if isinstance(value, Constant):
                    returned[name] = value.read()
                else:  # no output shares memory with an input, or with another output
                    array = (given | computed)[value.name]
                    array = np.rint(array) if value.quantization else array
                    returned[name] = np.array(array, value.dtype, order="C", copy=value.name in taken or None)
                    taken.add(value.name)
            return returned

    def _planned_for(self, inputs: tuple[_InputKey, ...]) -> _Planned:
        """The planned graph for these inputs, from a cache. Other shapes are evicted if it needs their memory."""
        try:
            planned = self._prepared(inputs)
        except BudgetError:
            self._prepared.cache_clear()
            planned = self._prepared(inputs)
        if sum(each.held for each in self._kept) + planned.passing > self._budget.room:
            self._prepared.cache_clear()
        return planned


def _unpickled(runtime: Runtime, file: OnnxFile, refusal: str) -> GraphSession:
    held = sum(constant.nbytes for constant in file.body.constants.values())
    return GraphSession(file, refusal, runtime.another(held))


def _prepare(
    file: OnnxFile, runtime: Runtime, budget: Budget, kept: WeakSet[_Planned], key: tuple[_InputKey, ...]
) -> _Planned:
    """Specialise and plan the file for the inputs in `key`, in the memory that the `kept` graphs leave."""
    allowance = Allowance(partial(budget.reserve, "other shapes", sum(each.held for each in kept)))
    allowance.spend(sum(2 * len(x.constant or b"") for x in key))
    inputs = dict(zip(file.inputs, key, strict=True))

    def known(name: str, x: _InputKey) -> Shape | Constant:
        if x.constant is None:
            return x.shape
        return Constant.of(np.frombuffer(x.constant, file.inputs[name].dtype).reshape(x.shape))

    try:
        specialised = specialise(file, {name: known(name, x) for name, x in inputs.items()}, allowance)
    except ModelError as error:
        raise ModelError(f"cannot run {file.path}: {error}") from None
    except ShapeError as error:
        listed = ", ".join(f"{name!r} {x.shape}" for name, x in inputs.items())
        raise ShapeError(f"with the inputs {listed}, {error}") from None
    graph, given = specialised.graph, {value.name: inputs[name] for name, value in specialised.inputs.items()}
    sizes = {name: math.prod(given[name].shape) for name in _weight_inputs(graph)}
    in_place = frozenset(name for name, size in sizes.items() if size >= LARGE_VALUES)
    copies = sum(FLOAT_BYTES * sizes[name] for name in in_place if not given[name].is_plain)
    copies += sum(value.dtype.itemsize * math.prod(value.shape) for value in specialised.outputs.values())
    budget = budget.reserve("constants", allowance.spent).reserve("inputs and outputs", copies)
    weights = LazyTensors(specialised.constants, lambda name: specialised.constants[name].read())
    backend = runtime.inference_backend(graph, weights, budget)
    chosen = backend.schedule_whole({name: given[name].shape for name in graph.inputs}, in_place)
    planned = _Planned(specialised, backend, chosen.schedule, chosen.held + allowance.spent, chosen.passing + copies)
    kept.add(planned)
    return planned


def _validated_input(name: str, value: ArrayLike, entry: Input) -> NDArray[Any]:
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


def _weight_inputs(graph: Graph) -> set[str]:
    """The graph inputs that are a layer's weight, or that a weight is computed from."""
    weights = graph.with_outputs(node.inputs["weight"] for node in graph.nodes if "weight" in node.inputs)
    return set(graph.inputs) & {*weights.outputs, *weights.consumers}
