"""A checkpoint's tensors, checked against a graph and served as float32, or as int8 where a layer takes that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import INT8, MOST_RUN_SUM, bounded_weights, run_sums, value_types
from resrun.graph.ops import BatchNorm, Shape
from resrun.models.network import batch_counters
from resrun.models.notes import Notes, notes_in
from resrun.system.text import some_of

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_COUNTS = ("int32", "int64", *_FLOATS)  # a cast of a whole state dict casts its counters too


@dataclass(frozen=True)
class TensorLayout:
    shape: Shape
    dtype: str


class Tensors(Protocol):
    """Named tensors whose layouts are known without reading them."""

    layouts: Mapping[str, TensorLayout]

    def read(self, name: str) -> NDArray[Any]:
        """A C-contiguous array of any type."""

    def damaged(self, cause: str) -> ModelError:
        """The error for contents that make no sense."""


class SavedTensors(Tensors, Protocol):
    notes: Notes


def is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


class Renamed:
    """Some of a file's tensors, under other names. `stored_names` maps ours to the file's.

    `saved` is what the file holds around them.
    """

    def __init__(self, tensors: Tensors, stored_names: Mapping[str, str], saved: object = None) -> None:
        self._tensors, self._stored = tensors, stored_names
        self.notes = notes_in(saved, tensors.layouts)
        self.layouts: Mapping[str, TensorLayout] = {
            name: tensors.layouts[stored] for name, stored in stored_names.items()
        }

    def read(self, name: str) -> NDArray[Any]:
        return self._tensors.read(self._stored[name])

    def damaged(self, cause: str) -> ModelError:
        return self._tensors.damaged(cause)


class StateDict:
    """NumPy arrays or PyTorch tensors, seen as `Tensors`. Without `copy`, reading may give the array itself."""

    def __init__(self, state: Mapping[str, Any], *, copy: bool = True) -> None:
        self._state, self._copy = state, copy
        self.layouts: Mapping[str, TensorLayout] = {name: self._layout(name, value) for name, value in state.items()}

    @staticmethod
    def _layout(name: object, value: Any) -> TensorLayout:
        if not (isinstance(name, str) and is_tensor(value)):
            raise ModelError(
                f"a state dict maps names to tensors, but this one maps {name!r} to {type(value).__name__}"
            )
        dtype = value.dtype.name if isinstance(value.dtype, np.dtype) else str(value.dtype).removeprefix("torch.")
        return TensorLayout(tuple(value.shape), dtype)

    def read(self, name: str) -> NDArray[Any]:
        value = self._state[name]
        if hasattr(value, "detach"):  # PyTorch hands NumPy no bfloat16, and nothing that tracks gradients
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        return np.array(value, order="C", copy=self._copy or None)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(cause)


class LazyTensors(Mapping[str, NDArray[Any]]):
    """Tensors that take no memory until they are looked up."""

    def __init__(self, names: Iterable[str], read: Callable[[str], NDArray[Any]]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names  # Mapping's own would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Weights(LazyTensors):
    """A graph's weights, read lazily. Shapes and dtypes are checked at once, and values on each look-up.

    `stored_names` maps our names to the checkpoint's, where they differ.
    """

    def __init__(self, tensors: Tensors, graph: Graph, stored_names: Mapping[str, str] | None = None) -> None:
        self._tensors = tensors
        self._counters = frozenset(batch_counters(graph))
        self._integers = {name for name, dtype in value_types(graph).items() if dtype == INT8}
        self._bounded = bounded_weights(graph)
        self._variances = {node.inputs["variance"] for node in graph.nodes if isinstance(node.op, BatchNorm)}
        self._stored = {
            name: (stored_names or {}).get(name, name) for name in (*graph.parameters, *batch_counters(graph))
        }
        super().__init__(self._stored, tensors.read)
        self._check_layouts(graph.parameters)

    def _check_layouts(self, parameters: Mapping[str, Shape]) -> None:
        layouts = self._tensors.layouts
        if extra := layouts.keys() - self._stored.values():
            raise ModelError(f"it has tensors that no layer uses: {some_of(extra)}")
        if missing := [self._stored[name] for name in parameters if self._stored[name] not in layouts]:
            raise ModelError(f"it lacks {some_of(missing)}")
        if clashes := self._counters.intersection(parameters):
            raise ModelError(f"{some_of(clashes)} is the name of a counter, not of a parameter")
        for name, stored in self._stored.items():
            if (layout := layouts.get(stored)) is None:
                continue
            kinds = ("int8",) if name in self._integers else _FLOATS
            shapes, dtypes = ([(), (1,)], _COUNTS) if name in self._counters else ([parameters[name]], kinds)
            if layout.shape not in shapes:
                raise ModelError(f"{stored} has shape {layout.shape}, where the network needs {shapes[0]}")
            if layout.dtype not in dtypes:
                raise ModelError(f"{stored} holds {layout.dtype}, which is none of {', '.join(dtypes)}")

    def __getitem__(self, name: str) -> NDArray[Any]:
        stored = self._stored[name]
        if stored not in self._tensors.layouts:  # a counter: older PyTorch wrote none
            return np.zeros((), np.int64)
        with np.errstate(over="ignore", invalid="ignore"):
            tensor = self._read(stored)
            if name in self._counters:
                return np.array(np.nan_to_num(float(tensor.item()), posinf=0, neginf=0)).astype(np.int64)
            if name in self._integers:
                if name in self._bounded and run_sums(tensor).max() > MOST_RUN_SUM:
                    raise self._tensors.damaged(f"{stored} holds weights whose sums could overflow")
                return tensor
            tensor = tensor.astype(np.float32, copy=False)
            least, most = tensor.min(), tensor.max()  # these carry a NaN through, and need no mask of the full size
        if not (np.isfinite(least) and np.isfinite(most)):
            raise self._tensors.damaged(f"{stored} holds NaN or infinity")
        if least < 0 and name in self._variances:
            raise self._tensors.damaged(f"{stored} holds a negative variance")
        return tensor
