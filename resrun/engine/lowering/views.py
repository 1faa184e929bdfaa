"""Where a tensor's elements lie in a buffer, and loops that visit several tensors together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from resrun.graph.ops import Shape
from resrun.graph.tensor_ops import MAX_RANK
from resrun.kernels.arguments import Axis, Loops
from resrun.kernels.pointer import Floats

Order = Sequence[int]  # of the axes, from the outermost in memory


def row_major(shape: Shape) -> Order:
    return range(len(shape))


def channels_last(shape: Shape) -> Order:
    """What the layers' kernels read and write."""
    return (0, 2, 3, 1) if len(shape) == 4 else row_major(shape)


@dataclass(frozen=True)
class View:
    """Element (i, j, ...) is at start + i * steps[0] + j * steps[1] + ..."""

    start: Floats
    shape: Shape
    steps: tuple[int, ...]

    @classmethod
    def dense(cls, start: Floats, shape: Shape, order: Order) -> "View":
        steps = {axis: math.prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
        return cls(start, shape, tuple(steps[axis] for axis in range(len(shape))))

    def is_dense(self, order: Order) -> bool:
        wanted = self.dense(self.start, self.shape, order).steps
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.steps, wanted, strict=True))

    @property
    def repeats(self) -> bool:
        return any(size > 1 and not step for size, step in zip(self.shape, self.steps, strict=True))

    @property
    def order(self) -> Order:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.steps[axis]))

    def broadcast_to(self, shape: Shape) -> "View":
        own = tuple(step * (size > 1) for size, step in zip(self.shape, self.steps, strict=True))
        return View(self.start, shape, (0,) * (len(shape) - len(own)) + own)

    def sliced(self, axis: int, indices: range) -> "View":
        shape, steps = list(self.shape), list(self.steps)
        shape[axis], steps[axis] = len(indices), steps[axis] * indices.step * (len(indices) > 1)
        return View(self.start + indices.start * self.steps[axis], tuple(shape), tuple(steps))

    def reshaped(self, shape: Shape) -> "View | None":
        """None where that would need a copy."""
        if self.is_dense(row_major(self.shape)):
            return self.dense(self.start, shape, row_major(shape))
        if [size for size in shape if size > 1] != [size for size in self.shape if size > 1]:
            return None
        steps = (step for size, step in zip(self.shape, self.steps, strict=True) if size > 1)
        return replace(self, shape=shape, steps=tuple(next(steps) if size > 1 else 0 for size in shape))


def loops(y: View, x: View, other: View) -> Loops:
    """The fewest loops that visit views of one shape in y's order. The innermost has a step of 1 in y."""
    axes: list[Axis] = []
    for axis in y.order:
        inner = Axis(y.shape[axis], y.steps[axis], x.steps[axis], other.steps[axis])
        if axes and axes[-1][1:] == tuple(inner.size * step for step in inner[1:]):
            axes[-1] = inner._replace(size=axes[-1].size * inner.size)
        elif inner.size > 1:
            axes.append(inner)
    if not axes or axes[-1].y != 1:
        axes.append(Axis(1, 1, 0, 0))
    if len(axes) > 2 and abs(axes[-1].x) > 1:  # a transposition: the next loop should use the rest of x's lines
        axes.insert(-1, axes.pop(min(range(len(axes) - 1), key=lambda place: abs(axes[place].x))))
    return Loops(*[Axis(1, 0, 0, 0)] * (MAX_RANK + 1 - len(axes)), *axes)
