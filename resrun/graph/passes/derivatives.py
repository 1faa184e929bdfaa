"""The gradients of tensor ops, written in tensor ops."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import zip_longest

from resrun.graph import tensor_ops as ops
from resrun.graph.graph import Node
from resrun.graph.ops import Shape


class Derivatives:
    """Builds one node's gradients. `emit(op, **inputs)` adds a backward node, and returns its output's name."""

    def __init__(self, node: Node, shapes: Mapping[str, Shape], emit: Callable[..., str]) -> None:
        self._node, self._shapes, self._emit = node, shapes, emit

    def of(self, role: str, dy: str) -> str:
        """The gradient of the input in `role`."""
        op, x, y = self._node.op, self._shapes[self._node.inputs[role]], self._shapes[self._node.output]
        match op:
            case ops.Unary():
                return self._unary(op, dy)
            case ops.Binary():
                return self._summed_to(x, self._binary(op, role, dy))
            case ops.Reduce():
                return self._reduce(op, dy)
            case ops.Reshape():
                return self._emit(ops.Reshape(x), x=dy)
            case ops.Transpose():
                return self._emit(ops.Transpose(tuple(map(op.order.index, range(len(x))))), x=dy)
            case ops.Expand():
                return self._summed_to(x, dy)
            case ops.Slice():
                return self._slice(op, dy)
            case ops.Take():
                return self._take(op, dy)
            case ops.Concat():
                roles = op.roles(len(self._node.inputs))
                start = sum(self._shapes[self._node.inputs[earlier]][op.axis] for earlier in roles[: roles.index(role)])
                return self._emit(ops.Slice(op.axis, start, start + x[op.axis]), x=dy)
        assert isinstance(op, ops.Pad)
        for axis in (axis for axis in range(len(x)) if x[axis] < y[axis]):
            dy = self._emit(ops.Slice(axis, op.before[axis], op.before[axis] + x[axis]), x=dy)
        return dy

    def _of_one(self, function: str, x: str, alpha: float = 0, beta: float = 0) -> str:
        return self._emit(ops.Unary(function, alpha, beta), x=x)

    def _of_two(self, function: str, x: str, other: str) -> str:
        return self._emit(ops.Binary(function), x=x, other=other)

    def _is_nonzero(self, x: str) -> str:
        return self._of_one("step", self._of_one("abs", x))

    def _is_inside(self, x: str, low: float, high: float) -> str:
        above, below = self._of_one("step", x, low), self._of_one("step", self._of_one("linear", x, -1), -high)
        return self._of_two("multiply", above, below)

    def _silu_slope(self, x: str, y: str) -> str:
        share = self._of_one("sigmoid", x)
        return self._of_two("add", share, self._of_two("multiply", y, self._of_one("linear", share, -1, 1)))

    def _gaussian(self, x: str, width: float, height: float) -> str:
        """height * exp(-x ** 2 / width)"""
        return self._of_one("exp", self._of_one("linear", self._of_one("power", x, 2), -1 / width, math.log(height)))

    def _unary(self, op: ops.Unary, dy: str) -> str:
        x, y, one, two = self._node.inputs["x"], self._node.output, self._of_one, self._of_two
        if op.function == "linear":
            return one("linear", dy, op.alpha)
        if op.function == "power" and op.alpha == 0:
            return one("linear", dy, 0)
        slopes: dict[str, Callable[[], str]] = {
            "power": lambda: one("linear", x if op.alpha == 2 else one("power", x, op.alpha - 1), op.alpha),
            "abs": lambda: two("subtract", one("step", x), one("step", one("linear", x, -1))),
            "exp": lambda: y,
            "log": lambda: one("power", x, -1),
            "sigmoid": lambda: two("multiply", y, one("linear", y, -1, 1)),
            "tanh": lambda: one("linear", one("power", y, 2), -1, 1),
            "leaky_relu": lambda: one("linear", one("step", x), 1 - op.alpha, op.alpha),
            "clip": lambda: self._is_inside(x, op.alpha, op.beta),
            "erf": lambda: self._gaussian(x, 1, 2 / math.sqrt(math.pi)),
            "gelu": lambda: two(
                "add",
                one("linear", one("erf", one("linear", x, math.sqrt(0.5))), 0.5, 0.5),
                two("multiply", x, self._gaussian(x, 2, 1 / math.sqrt(math.tau))),
            ),
            "silu": lambda: self._silu_slope(x, y),
            "hardsigmoid": lambda: one("linear", self._is_inside(x, -3, 3), 1 / 6),
            "hardswish": lambda: two(
                "add", one("hardsigmoid", x), two("multiply", one("linear", x, 1 / 6), self._is_inside(x, -3, 3))
            ),
        }
        return two("multiply", dy, slopes[op.function]())

    def _binary(self, op: ops.Binary, role: str, dy: str) -> str:
        x, other, y = self._node.inputs["x"], self._node.inputs["other"], self._node.output
        one, two, is_first = self._of_one, self._of_two, role == "x"
        match op.function:
            case "add":
                return dy
            case "subtract":
                return dy if is_first else one("linear", dy, -1)
            case "multiply":
                return two("multiply", dy, other if is_first else x)
            case "divide":
                return two("divide", dy if is_first else one("linear", two("multiply", dy, y), -1), other)
            case "pow" if is_first:  # here and below, a term that 0 multiplies must stay finite
                exponent = two("subtract", other, self._is_nonzero(other))
                return two("multiply", two("multiply", dy, other), two("pow", x, exponent))
            case "pow":
                return two(
                    "multiply",
                    two("multiply", dy, y),
                    one("log", two("add", x, one("linear", self._is_nonzero(x), -1, 1))),
                )
        other_wins = one("step", two("subtract", *((other, x) if op.function == "maximum" else (x, other))))
        return two("multiply", dy, one("linear", other_wins, -1, 1) if is_first else other_wins)

    def _reduce(self, op: ops.Reduce, dy: str) -> str:
        x, y, one, two = self._node.inputs["x"], self._node.output, self._of_one, self._of_two
        if op.function == "mean":
            dy = one("linear", dy, math.prod(self._shapes[y]) / math.prod(self._shapes[x]))
        if op.function in ("sum", "mean"):
            return self._emit(ops.Expand(self._shapes[x]), x=dy)
        winners = one("linear", self._is_nonzero(two("subtract", x, y)), -1, 1)  # ties share, as in amax
        return two("multiply", winners, two("divide", dy, self._emit(ops.Reduce("sum", op.axes), x=winners)))

    def _summed_to(self, shape: Shape, dy: str) -> str:
        """Undo broadcasting: sum `dy` down to `shape`."""
        y = self._shapes[self._node.output]
        if shape == y:
            return dy
        axes = tuple(axis for axis, size in enumerate((1,) * (len(y) - len(shape)) + shape) if size < y[axis])
        return self._emit(ops.Reshape(shape), x=self._emit(ops.Reduce("sum", axes), x=dy))

    def _take(self, op: ops.Take, dy: str) -> str:
        """The gradient of a gather: a scatter-add, written as a sum of gathers from `dy` padded with one zero."""
        count, rank = len(op.indices), len(self._shapes[self._node.output])
        copies: list[list[int]] = [[] for _ in range(op.length)]
        for place, index in enumerate(op.indices):
            copies[index].append(place)
        padded = self._emit(ops.Pad((0,) * rank, tuple(int(axis == op.axis) for axis in range(rank))), x=dy)
        turns = zip_longest(*copies, fillvalue=count)
        parts = (self._emit(ops.Take(op.axis, count + 1, turn), x=padded) for turn in turns)
        return reduce(partial(self._of_two, "add"), parts)

    def _slice(self, op: ops.Slice, dy: str) -> str:
        x, y = self._shapes[self._node.inputs["x"]], self._shapes[self._node.output]
        taken, step = op.indices(x), abs(op.step) if y[op.axis] > 1 else 1
        if op.step == 1:  # a plain padding keeps dy's layout
            sides = taken.start, x[op.axis] - taken.stop
            before, after = (tuple(side * (axis == op.axis) for axis in range(len(x))) for side in sides)
            return self._emit(ops.Pad(before, after), x=dy)
        if op.step < 0:
            dy = self._emit(ops.Slice(op.axis, None, None, -1), x=dy)
        outer, inner, first = math.prod(x[: op.axis]), math.prod(x[op.axis + 1 :]), min(taken[0], taken[-1])
        # Zeros go after each taken element, and then around them all.
        dy = self._emit(ops.Reshape((outer, len(taken), 1, inner)), x=dy)
        dy = self._emit(ops.Pad((0, 0, 0, 0), (0, 0, step - 1, 0)), x=dy)
        dy = self._emit(ops.Reshape((outer, -1, inner)), x=dy)
        dy = self._emit(ops.Pad((0, first, 0), (0, max(0, x[op.axis] - first - step * len(taken)), 0)), x=dy)
        return self._emit(ops.Reshape(x), x=self._emit(ops.Slice(1, 0, x[op.axis]), x=dy))
