"""Strided views of buffers, and the loops that visit several views together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from resrun.graph.ops import Shape
from resrun.graph.tensor_ops import MAX_RANK
from resrun.kernels.arguments import Axis, Loops
from resrun.kernels.pointer import Floats

Order = Sequence[int]  # a permutation of the axes, from the outermost in memory


def row_major(shape: Shape) -> Order:
    return range(len(shape))


def channels_last(shape: Shape) -> Order:
    """The axis order that the layers' kernels read and write: NHWC for 4-D tensors."""
    return (0, 2, 3, 1) if len(shape) == 4 else row_major(shape)


@dataclass(frozen=True)
class View:
    """Element (i, j, ...) is at start + i * strides[0] + j * strides[1] + ..."""

    start: Floats
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, start: Floats, shape: Shape, order: Order) -> "View":
        strides = {axis: math.prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
        return cls(start, shape, tuple(strides[axis] for axis in range(len(shape))))

    def is_dense(self, order: Order) -> bool:
        wanted = self.dense(self.start, self.shape, order).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    @property
    def repeats(self) -> bool:
        """Whether the view is broadcast: some axis longer than 1 has stride 0."""
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> Order:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def broadcast_to(self, shape: Shape) -> "View":
        own = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return View(self.start, shape, (0,) * (len(shape) - len(own)) + own)

    def sliced(self, axis: int, indices: range) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step * (len(indices) > 1)
        return View(self.start + indices.start * self.strides[axis], tuple(shape), tuple(strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """The view with a new shape, or None if that would need a copy."""
        if self.is_dense(row_major(self.shape)):
            return self.dense(self.start, shape, row_major(shape))
        if [size for size in shape if size > 1] != [size for size in self.shape if size > 1]:
            return None
        strides = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        return replace(self, shape=shape, strides=tuple(next(strides) if size > 1 else 0 for size in shape))


def loops(y: View, x: View, other: View) -> Loops:
    """The fewest loops that visit three views of one shape in y's order. The innermost has stride 1 in y."""
    axes: list[Axis] = []
    for axis in y.order:
        inner = Axis(y.shape[axis], y.strides[axis], x.strides[axis], other.strides[axis])
        if axes and axes[-1][1:] == tuple(inner.size * stride for stride in inner[1:]):
            axes[-1] = inner._replace(size=axes[-1].size * inner.size)
        elif inner.size > 1:
            axes.append(inner)
    if not axes or axes[-1].y != 1:
        axes.append(Axis(1, 1, 0, 0))
    if len(axes) > 2 and abs(axes[-1].x) > 1:  # a transposition: loop next over x's innermost axis, for locality
        axes.insert(-1, axes.pop(min(range(len(axes) - 1), key=lambda place: abs(axes[place].x))))
    return Loops(*[Axis(1, 0, 0, 0)] * (MAX_RANK + 1 - len(axes)), *axes)
