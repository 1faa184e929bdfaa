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
                return self._unary_grad(op, dy)
            case ops.Binary():
                return self._summed_to(x, self._binary_grad(op, role, dy))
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

    def _unary(self, function: str, x: str, alpha: float = 0, beta: float = 0) -> str:
        return self._emit(ops.Unary(function, alpha, beta), x=x)

    def _binary(self, function: str, x: str, other: str) -> str:
        return self._emit(ops.Binary(function), x=x, other=other)

    def _is_nonzero(self, x: str) -> str:
        return self._unary("step", self._unary("abs", x))

    def _is_inside(self, x: str, low: float, high: float) -> str:
        above, below = self._unary("step", x, low), self._unary("step", self._unary("linear", x, -1), -high)
        return self._binary("multiply", above, below)

    def _silu_slope(self, x: str, y: str) -> str:
        share = self._unary("sigmoid", x)
        return self._binary("add", share, self._binary("multiply", y, self._unary("linear", share, -1, 1)))

    def _gaussian(self, x: str, width: float, height: float) -> str:
        """height * exp(-x ** 2 / width)"""
        return self._unary("exp", self._unary("linear", self._unary("power", x, 2), -1 / width, math.log(height)))

    def _unary_grad(self, op: ops.Unary, dy: str) -> str:
        x, y, unary, binary = self._node.inputs["x"], self._node.output, self._unary, self._binary
        if op.function == "linear":
            return unary("linear", dy, op.alpha)
        if op.function == "power" and op.alpha == 0:
            return unary("linear", dy, 0)
        slopes: dict[str, Callable[[], str]] = {
            "power": lambda: unary("linear", x if op.alpha == 2 else unary("power", x, op.alpha - 1), op.alpha),
            "abs": lambda: binary("subtract", unary("step", x), unary("step", unary("linear", x, -1))),
            "exp": lambda: y,
            "log": lambda: unary("power", x, -1),
            "sigmoid": lambda: binary("multiply", y, unary("linear", y, -1, 1)),
            "tanh": lambda: unary("linear", unary("power", y, 2), -1, 1),
            "leaky_relu": lambda: unary("linear", unary("step", x), 1 - op.alpha, op.alpha),
            "clip": lambda: self._is_inside(x, op.alpha, op.beta),
            "erf": lambda: self._gaussian(x, 1, 2 / math.sqrt(math.pi)),
            "gelu": lambda: binary(
                "add",
                unary("linear", unary("erf", unary("linear", x, math.sqrt(0.5))), 0.5, 0.5),
                binary("multiply", x, self._gaussian(x, 2, 1 / math.sqrt(math.tau))),
            ),
            "silu": lambda: self._silu_slope(x, y),
            "hardsigmoid": lambda: unary("linear", self._is_inside(x, -3, 3), 1 / 6),
            "hardswish": lambda: binary(
                "add", unary("hardsigmoid", x), binary("multiply", unary("linear", x, 1 / 6), self._is_inside(x, -3, 3))
            ),
        }
        return binary("multiply", dy, slopes[op.function]())

    def _binary_grad(self, op: ops.Binary, role: str, dy: str) -> str:
        x, other, y = self._node.inputs["x"], self._node.inputs["other"], self._node.output
        unary, binary, is_first = self._unary, self._binary, role == "x"
        match op.function:
            case "add":
                return dy
            case "subtract":
                return dy if is_first else unary("linear", dy, -1)
            case "multiply":
                return binary("multiply", dy, other if is_first else x)
            case "divide":
                return binary("divide", dy if is_first else unary("linear", binary("multiply", dy, y), -1), other)
            case "pow" if is_first:  # here and below, a term that 0 multiplies must stay finite
                exponent = binary("subtract", other, self._is_nonzero(other))
                return binary("multiply", binary("multiply", dy, other), binary("pow", x, exponent))
            case "pow":
                return binary(
                    "multiply",
                    binary("multiply", dy, y),
                    unary("log", binary("add", x, unary("linear", self._is_nonzero(x), -1, 1))),
                )
        other_wins = unary("step", binary("subtract", *((other, x) if op.function == "maximum" else (x, other))))
        return binary("multiply", dy, unary("linear", other_wins, -1, 1) if is_first else other_wins)

    def _reduce(self, op: ops.Reduce, dy: str) -> str:
        x, y, unary, binary = self._node.inputs["x"], self._node.output, self._unary, self._binary
        if op.function == "mean":
            dy = unary("linear", dy, math.prod(self._shapes[y]) / math.prod(self._shapes[x]))
        if op.function in ("sum", "mean"):
            return self._emit(ops.Expand(self._shapes[x]), x=dy)
        winners = unary("linear", self._is_nonzero(binary("subtract", x, y)), -1, 1)  # ties share, as in amax
        return binary("multiply", winners, binary("divide", dy, self._emit(ops.Reduce("sum", op.axes), x=winners)))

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
        return reduce(partial(self._binary, "add"), parts)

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
