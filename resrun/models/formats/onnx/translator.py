"""What the rules build a graph with. An op on constants is computed at once, and any other becomes a node."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError, ShapeError
from resrun.graph.graph import Node
from resrun.graph.int8_ops import FLOAT
from resrun.graph.layer_ops import Gate, GlobalResponseNorm, LayerNorm
from resrun.graph.ops import (
    MAX_WINDOW,
    Add,
    BatchNorm,
    Conv,
    ConvTranspose,
    Op,
    Pool,
    Relu,
    Shape,
    Weighted,
    require,
)
from resrun.graph.tensor_ops import (
    ACTIVATIONS,
    Binary,
    Concat,
    Expand,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Take,
    Transpose,
    Unary,
    broadcast,
)
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.file import OnnxNode
from resrun.models.formats.onnx.folding import fold
from resrun.models.formats.onnx.names import WEIGHTED, Names
from resrun.models.formats.onnx.values import Activation, Constant, Value, checked_shape

MOST_NODES = 100_000
MOST_INTEGERS = 4096  # in a list of sizes or axes
MOST_PIECES = 1024  # that a Gather or a Pad is cut into
FOLDING_BYTES = 24  # for each value that folding reads or writes: the reference works in float64, with temporaries

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # the orders that move an image's channels

Integers = Value | Sequence[int]  # an input in new opsets is often an attribute in old ones

_PYTORCH_ROLES = {"mean": "running_mean", "variance": "running_var"}
_FUSED_ACTIVATIONS = Unary("clip", 0, math.inf), *ACTIVATIONS.values()


class Translator:
    """Builds a graph from ONNX nodes. `fixed`: the file fixes its image size. `of_images`: it is a classifier."""

    layer: OnnxNode  # the one being translated

    def __init__(self, opset: int, allowance: Allowance, *, fixed: bool, of_images: bool) -> None:
        self.opset, self.allowance, self.fixed, self.of_images = opset, allowance, fixed, of_images
        self.names = Names()
        self.producers: dict[str, Node] = {}  # in running order
        self.parameters: dict[str, Constant] = {}
        self.activations: dict[str, Activation] = {}
        self.log_softmaxes: dict[str, str] = {}  # the input of each, by its result

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.producers.values())

    def array(self, value: Value) -> NDArray[Any]:
        if not isinstance(value, Constant):
            raise ModelError("it needs a value that is known before the run, and this one comes from a float input")
        self.allowance.spend(0, FOLDING_BYTES * value.size)
        return value.read()

    def integers(self, value: Integers) -> tuple[int, ...]:
        if isinstance(value, Activation | Constant):
            if math.prod(value.shape) > MOST_INTEGERS:
                raise ModelError(f"a tensor of shape {value.shape} is too large for a list of sizes or axes")
            value = self.array(value).ravel().tolist()
        return tuple(map(int, value))

    def constant(self, values: NDArray[Any] | np.generic) -> Constant:
        self.allowance.spend(values.nbytes)
        return Constant.of(values)

    def emit(self, op: Op, **given: Value | None) -> Value:
        """Add a node for `op` and return its output, or compute it now if its inputs are constants."""
        inputs = {role: value for role, value in given.items() if value is not None}
        if _are_channels_last(*inputs.values()) and (moved := _for_channels_first(op)):
            return self.transpose(self.emit(moved, **{role: self._as_nchw(x) for role, x in inputs.items()}), TO_LAST)
        constants = {role: value for role, value in inputs.items() if isinstance(value, Constant)}
        sizes = [math.prod(value.shape) for value in inputs.values()]
        # Windows are left to the kernels, which are faster and keep to the budget.
        folds = len(constants) == len(inputs) and not isinstance(op, Conv | ConvTranspose | Pool)
        if folds and not all(sizes) and isinstance(op, Unary | Binary | Reduce):  # the rules refuse empty tensors
            shape = tuple(size or 1 for size in inputs["x"].shape)
        else:
            shape = _result_shape(op, inputs)
        if folds:
            self.allowance.spend(0, FOLDING_BYTES * (sum(sizes) + math.prod(shape)))
            return self.constant(fold(op, {role: value.read() for role, value in constants.items()}))
        if len(self.producers) >= MOST_NODES:
            raise ModelError(f"the network has over {MOST_NODES:,} layers")
        is_norm = isinstance(op, LayerNorm | GlobalResponseNorm)
        assists = self.layer.op in WEIGHTED and not (is_norm or isinstance(op, Weighted | BatchNorm))
        name = self.names.new(f"{self.layer.name}.{type(op).__name__.lower()}" if assists else self.layer.name)
        sources = {role: self._source(value, name, role, is_norm) for role, value in inputs.items()}
        self.producers[name] = Node(name, op, sources, (name,))
        return self.noted(Activation(name, shape))

    def _as_nchw(self, x: Value) -> Value:
        return self.transpose(self.reshape(x, (1,) * (4 - len(x.shape)) + x.shape), TO_FIRST)

    def noted(self, x: Activation) -> Activation:
        """Register `x` under its name in `activations`, and return it."""
        self.activations[x.name] = x
        return x

    def _source(self, value: Value, layer: str, role: str, keeps_name: bool) -> str:
        """The name of a node's input. A constant becomes the layer's own parameter, as exporters merge equal ones."""
        if isinstance(value, Activation):
            return value.name
        usual = f"{layer}.{_PYTORCH_ROLES.get(role, role)}"
        name = self.names.new(value.stored.name if keeps_name and value.stored else usual)
        self.parameters[name] = replace(value, dtype=FLOAT)
        return name

    def reshape(self, x: Value, sizes: Sequence[int]) -> Value:
        """Reshape `x`. Unchanged leading axes are written as 0, so that the node suits other batches and images."""
        shape = checked_shape(tuple(sizes))
        require(math.prod(shape) == math.prod(x.shape), f"the values of {x.shape} do not fill the shape {shape}")
        if shape == x.shape:
            return x
        if isinstance(x, Constant):
            is_small = x.size <= MOST_INTEGERS
            return replace(Constant.of(x.read().reshape(shape)), stored=x.stored) if is_small else x.reshaped(shape)
        x = x.unshaped or (x.channels_first if x.shape[3:] == (1,) else None) or x
        if shape == x.shape:
            return x
        same = [*map(int.__eq__, x.shape, shape), False].index(False)
        rest = (-1,) if len(shape) == same + 1 else shape[same:]
        result = self.emit(Reshape((0,) * same + rest), x=x)
        assert isinstance(result, Activation)
        return self.noted(replace(result, unshaped=x))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        axes = list(range(len(x.shape)))
        require(sorted(order) == axes, f"{tuple(order)} must name each axis of {x.shape} once")
        if list(order) == axes:
            return x
        if isinstance(x, Constant):
            return x.transposed(tuple(order))
        if x.channels_first:
            return self.transpose(x.channels_first, [TO_LAST[axis] for axis in order])
        if x.is_row and order[0] == 0:
            return self.reshape(x, [x.shape[axis] for axis in order])
        y = self.emit(Transpose(tuple(order)), x=x)
        assert isinstance(y, Activation)
        return replace(y, channels_first=x) if tuple(order) == TO_LAST else y

    def expand(self, x: Value, sizes: Shape) -> Value:
        shape = checked_shape(broadcast(x.shape, sizes))
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        if shape == x.shape:
            return x
        if isinstance(x, Constant):
            self.allowance.spend(x.nbytes)
            return Constant.of(self.array(x), shape)
        return self.emit(Expand(tuple(new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True))), x=x)

    def slice(self, x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        op = Slice(axis, start, stop, step)
        shape = (*x.shape[:axis], len(op.indices(x.shape)), *x.shape[axis + 1 :])
        if not all(shape):
            return Constant.of(np.zeros((), x.dtype), shape)
        return x if not start and stop is None and step == 1 else self.emit(op, x=x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if all(part.shape)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        return self.emit(Concat(axis), **dict(zip(Concat.roles(len(parts)), parts, strict=True)))

    def take(self, x: Value, axis: int, indices: NDArray[Any]) -> Value:
        """NumPy's `take` for a vector of indices. On an activation it becomes a concatenation of slices."""
        size = x.shape[axis]
        require(bool(np.all((-size <= indices) & (indices < size))), f"an index is outside axis {axis} of {x.shape}")
        shape = checked_shape((*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
        if not all(shape):
            return Constant.of(np.zeros((), x.dtype), shape)
        if isinstance(x, Constant):
            self.allowance.spend(0, FOLDING_BYTES * (x.size + math.prod(shape)))
            return self.constant(x.read().take(indices, axis))
        indices = indices.astype(np.int64) % size
        if len(x.shape) == 1 and np.array_equal(indices, np.arange(size)):  # how PyTorch's as_strided copies
            return x
        breaks = np.flatnonzero(np.diff(indices) != 1) + 1
        if len(breaks) >= MOST_PIECES and len(indices) <= MAX_WINDOW:
            return self.emit(Take(axis, size, tuple(indices.tolist())), x=x)
        if len(breaks) >= MOST_PIECES:
            raise ModelError(f"it picks over {MOST_PIECES:,} separate runs of values")
        return self.concat([self.slice(x, axis, int(r[0]), int(r[-1]) + 1) for r in np.split(indices, breaks)], axis)

    def unary(self, function: str, x: Value, alpha: float = 0.0, beta: float = 0.0) -> Value:
        if (function, alpha, beta) in (("linear", 1, 0), ("power", 1, 0), ("clip", -math.inf, math.inf)):
            return x
        op = Unary(function, float(alpha), float(beta))
        # Before the reshape, a rounding lets reshapes still cancel, and an activation fuses with a dense layer.
        if (
            isinstance(x, Activation)
            and x.unshaped
            and (function == "round" or (x.is_row and op in _FUSED_ACTIVATIONS))
        ):
            return self.reshape(self.unary(function, x.unshaped, alpha, beta), x.shape)
        is_relu = op == Unary("clip", 0, math.inf) and isinstance(x, Activation) and len(x.shape) in (2, 4)
        return self.emit(Relu() if is_relu else op, x=x)

    def binary(self, function: str, x: Value, other: Value) -> Value:
        if isinstance(x, Activation) and isinstance(other, Activation):
            if _are_channels_last(x, other):
                return self.transpose(self.binary(function, self._as_nchw(x), self._as_nchw(other)), TO_LAST)
            pixel, whole = sorted((x, other), key=lambda value: math.prod(value.shape))
            is_gate = len(whole.shape) == 4 and pixel.shape == (*whole.shape[:2], 1, 1) != whole.shape
            if function == "multiply" and is_gate:  # it fuses with a residual and a ReLU
                return self.emit(Gate(), x=whole, scale=self.reshape(pixel, pixel.shape[:2]))
            is_residual = function == "add" and x.shape == other.shape and len(x.shape) in (2, 4)
            return self.emit(Add() if is_residual else Binary(function), x=x, other=other)
        if isinstance(other, Activation) and function in ("add", "multiply", "maximum", "minimum"):
            x, other = other, x
        result = None
        if isinstance(x, Activation) and (number := self.scalar(other)) is not None:
            result = self._binary_with_scalar(function, x, number)
        elif isinstance(other, Activation) and (number := self.scalar(x)) is not None:
            if function == "subtract":
                result = self.unary("linear", other, -1, number)
            elif function == "divide":
                result = self.unary("linear", self.unary("power", other, -1), number)
        if result is None:
            return self.emit(Binary(function), x=x, other=other)
        return self.reshape(result, broadcast(x.shape, other.shape))

    def scalar(self, value: Value) -> float | None:
        """`value` as a Python float, if it is a constant with one element."""
        if isinstance(value, Constant) and value.size == 1 and not math.isnan(number := float(value.read().item())):
            return number
        return None

    def _binary_with_scalar(self, function: str, x: Value, number: float) -> Value | None:
        if function == "divide":
            return self.unary("linear", x, 1 / number) if 1e-30 < abs(number) < 1e30 else None
        name, alpha, beta = {
            "add": ("linear", 1, number),
            "subtract": ("linear", 1, -number),
            "multiply": ("linear", number, 0),
            "pow": ("power", number, 0),
            "maximum": ("clip", number, math.inf),
            "minimum": ("clip", -math.inf, number),
        }[function]
        return self.unary(name, x, alpha, beta)

    def reduce(self, function: str, x: Value, axes: Sequence[int]) -> Value:
        return self.emit(Reduce(function, tuple(sorted(set(axes)))), x=x) if axes else x


def _are_channels_last(*operands: Value) -> bool:
    is_moved = any(isinstance(x, Activation) and x.channels_first for x in operands)
    return is_moved and all(len(x.shape) <= 4 for x in operands)


def _for_channels_first(op: Op) -> Op | None:
    """The NCHW equivalent of an op on NHWC, or None. Moving ops before the Transpose lets the layers fuse."""
    match op:
        case Unary() | Binary() | Relu() | Add():
            return op
        case Pad(before, after, value):
            return Pad(tuple(before[axis] for axis in TO_FIRST), tuple(after[axis] for axis in TO_FIRST), value)
        case Reduce(function, axes):
            return Reduce(function, tuple(sorted(TO_LAST[axis] for axis in axes)))
        case Concat(axis) | Slice(axis) | Take(axis):
            return replace(op, axis=TO_LAST[axis])
    return None


def _result_shape(op: Op, inputs: dict[str, Value]) -> Shape:
    shapes = {role: value.shape for role, value in inputs.items()}
    try:
        require(all(map(all, shapes.values())), "no input may be empty")
        return checked_shape(op.shapes(**shapes)[0])
    except ShapeError as error:
        listed = ", ".join(f"{role} {shape}" for role, shape in list(shapes.items())[:8])
        raise ShapeError(f"it got {listed}: {error}") from None


def checked_axis(axis: SupportsIndex, rank: int) -> int:
    """`axis` as a non-negative index. Raises ShapeError if it is out of range."""
    require(-rank <= int(axis) < rank, f"there is no axis {axis} among {rank}")
    return int(axis) % rank
