"""Ops on tensors of any rank, for what lies between the layers of an imported network.

Axes count from 0 up. Operands broadcast as in NumPy.
"""

import math
from dataclasses import dataclass
from itertools import zip_longest

from resrun.graph.ops import ActivationName, Op, Shape, Shapes, require

MAX_RANK = 6

# linear is alpha * x + beta, power is x ** alpha, leaky_relu's slope is alpha, and clip's bounds are alpha and beta.
# step is 1 where x > alpha, else 0. Only gradients use it, so no file holds it.
# round gives the nearest of 256 multiples of alpha, of which alpha * beta is the lowest.
UNARY = (
    *("linear", "power", "abs", "exp", "log", "sigmoid", "tanh", "leaky_relu", "clip", "step", "round"),
    *("erf", "gelu", "silu", "hardsigmoid", "hardswish"),
)
BINARY = "add", "subtract", "multiply", "divide", "pow", "maximum", "minimum"
REDUCTIONS = "sum", "mean", "max", "min"


def _result(y: Shape, *operands: Shape) -> Shapes:
    require(max(map(len, (y, *operands))) <= MAX_RANK, f"a tensor may have at most {MAX_RANK} axes")
    require(all(size > 0 for size in y), f"the result, {y}, must not be empty")
    return (y,)


def _require_axes(x: Shape, *axes: int) -> None:
    require(all(0 <= axis < len(x) for axis in axes), f"the input has no axis {', '.join(map(str, axes))}")


def broadcast(x: Shape, other: Shape) -> Shape:
    pairs = list(zip_longest(x[::-1], other[::-1], fillvalue=1))[::-1]
    require(all(a == b or 1 in (a, b) for a, b in pairs), "from the last axis back, sizes must be equal or 1")
    return tuple(b if a == 1 else a for a, b in pairs)


@dataclass(frozen=True)
class TensorOp(Op):
    """Any op of this module."""


@dataclass(frozen=True)
class Unary(TensorOp):
    function: str
    alpha: float = 0.0
    beta: float = 0.0

    def shapes(self, x: Shape) -> Shapes:
        require(self.function in UNARY, f"the function must be one of {', '.join(UNARY)}")
        return _result(x)


# The functions that an epilogue can apply, besides the ReLU.
ACTIVATIONS: dict[ActivationName, Unary] = {
    "relu6": Unary("clip", 0, 6),
    "hardswish": Unary("hardswish"),
    "silu": Unary("silu"),
    "gelu": Unary("gelu"),
}


@dataclass(frozen=True)
class Binary(TensorOp):
    function: str

    def shapes(self, x: Shape, other: Shape) -> Shapes:
        require(self.function in BINARY, f"the function must be one of {', '.join(BINARY)}")
        return _result(broadcast(x, other))


@dataclass(frozen=True)
class Reduce(TensorOp):
    """The result keeps `axes`, with size 1."""

    function: str
    axes: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        require(self.function in REDUCTIONS, f"the function must be one of {', '.join(REDUCTIONS)}")
        _require_axes(x, *self.axes)
        return _result(tuple(1 if axis in self.axes else size for axis, size in enumerate(x)))


@dataclass(frozen=True)
class Reshape(TensorOp):
    """As in ONNX, a 0 keeps the input's size on that axis, and a -1 takes what is left."""

    sizes: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        require(min(self.sizes, default=0) >= -1 and self.sizes.count(-1) < 2, f"{self.sizes} is not a shape")
        _require_axes(x, *(axis for axis, size in enumerate(self.sizes) if not size))
        known = [size or x[axis] for axis, size in enumerate(self.sizes)]
        y = tuple(math.prod(x) // -math.prod(known) if size < 0 else size for size in known)
        require(math.prod(y) == math.prod(x), f"its {math.prod(x)} values do not fill the shape {self.sizes}")
        return _result(y, x)


FLATTEN = Reshape((0, -1))


@dataclass(frozen=True)
class Transpose(TensorOp):
    order: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        require(sorted(self.order) == list(range(len(x))), f"{self.order} must name each of the input's axes once")
        return _result(tuple(x[axis] for axis in self.order))


@dataclass(frozen=True)
class Expand(TensorOp):
    """Broadcasts against `sizes`."""

    sizes: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        return _result(broadcast(x, self.sizes))


@dataclass(frozen=True)
class Slice(TensorOp):
    """Python's x[start:stop:step] along one axis."""

    axis: int
    start: int | None
    stop: int | None
    step: int = 1

    def indices(self, x: Shape) -> range:
        return range(x[self.axis])[self.start : self.stop : self.step]

    def shapes(self, x: Shape) -> Shapes:
        _require_axes(x, self.axis)
        require(self.step != 0, "the step must not be 0")
        return _result((*x[: self.axis], len(self.indices(x)), *x[self.axis + 1 :]))


@dataclass(frozen=True)
class Take(TensorOp):
    """NumPy's `take`, along an axis of exactly `length` values."""

    axis: int
    length: int
    indices: tuple[int, ...]

    def shapes(self, x: Shape) -> Shapes:
        _require_axes(x, self.axis)
        require(x[self.axis] == self.length, f"axis {self.axis} must have {self.length} values")
        require(all(0 <= index < self.length for index in self.indices), "an index is outside the axis")
        return _result((*x[: self.axis], len(self.indices), *x[self.axis + 1 :]))


@dataclass(frozen=True)
class Concat(TensorOp):
    """Its roles are x0, x1 and so on."""

    axis: int

    @staticmethod
    def roles(count: int) -> list[str]:
        return [f"x{index}" for index in range(count)]

    def shapes(self, **parts: Shape) -> Shapes:
        require(bool(parts) and parts.keys() == set(self.roles(len(parts))), "the inputs must be x0, x1 and so on")
        for part in parts.values():
            _require_axes(part, self.axis)
        others = {(part[: self.axis], part[self.axis + 1 :]) for part in parts.values()}
        require(len(others) == 1, f"the inputs may differ only on axis {self.axis}")
        before, after = others.pop()
        return _result((*before, sum(part[self.axis] for part in parts.values()), *after))


@dataclass(frozen=True)
class Pad(TensorOp):
    """Surrounds x with `value`. `before` and `after` have a count for each axis."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    value: float = 0.0

    def shapes(self, x: Shape) -> Shapes:
        require(len(self.before) == len(self.after) == len(x), "the padding must have two counts for each axis")
        require(min(self.before + self.after, default=0) >= 0, "the padding must not be negative")
        return _result(tuple(map(sum, zip(self.before, x, self.after, strict=True))))
