"""Ops on tensors of any rank. Those that only rearrange return a view, and a later op copies it if it must."""

import math
from itertools import groupby

from resrun.engine.lowering.context import Context, rule
from resrun.engine.lowering.views import View, row_major
from resrun.graph import tensor_ops as ops
from resrun.kernels.arguments import REDUCE_COLUMNS, Function, ReduceArgs
from resrun.system.counting import ceil_div

_COMBINING = {"sum": Function.ADD, "mean": Function.ADD, "max": Function.MAXIMUM, "min": Function.MINIMUM}


@rule
def reshape(op: ops.Reshape, c: Context) -> None:
    shape = c.shapes[c.node.output]
    c.alias(c.view("x").reshaped(shape) or View.dense(c.contiguous("x"), shape, row_major(shape)))


@rule
def transpose(op: ops.Transpose, c: Context) -> None:
    x = c.view("x")
    c.alias(View(x.start, c.shapes[c.node.output], tuple(x.strides[axis] for axis in op.order)))


@rule
def expand(op: ops.Expand, c: Context) -> None:
    c.alias(c.view("x").broadcast_to(c.shapes[c.node.output]))


@rule
def sliced(op: ops.Slice, c: Context) -> None:
    c.alias(c.view("x").sliced(op.axis, op.indices(c.shape("x"))))


def _output_like(c: Context, *operands: View) -> View:
    """Allocate the output in the axis order of the first operand that is not broadcast, so that loops can merge."""
    shape = c.shapes[c.node.output]
    whole = (x for x in operands if x.shape == shape and not x.repeats)
    order = next((x.order for x in whole), row_major(shape))
    return View.dense(c.output(order=order), shape, order)


@rule
def unary(op: ops.Unary, c: Context) -> None:
    x = c.view("x")
    c.apply(Function[op.function.upper()], _output_like(c, x), x, alpha=op.alpha, beta=op.beta)


@rule
def binary(op: ops.Binary, c: Context) -> None:
    x, other = c.view("x"), c.view("other")
    y = _output_like(c, x, other)
    c.apply(Function[op.function.upper()], y, x.broadcast_to(y.shape), other.broadcast_to(y.shape))


def _output_around(c: Context, piece: View) -> View:
    """Allocate the output in the same axis order as `piece`, which will be copied into it."""
    return View.dense(c.output(order=piece.order), c.shapes[c.node.output], piece.order)


@rule
def concat(op: ops.Concat, c: Context) -> None:
    pieces = [c.view(role) for role in op.roles(len(c.node.inputs))]
    y, start = _output_around(c, pieces[0]), 0
    for piece in pieces:
        c.apply(Function.COPY, y.sliced(op.axis, range(start, start + piece.shape[op.axis])), piece)
        start += piece.shape[op.axis]


@rule
def take(op: ops.Take, c: Context) -> None:
    """Emit one strided copy for each run of evenly spaced indices."""
    x, indices, start = c.view("x"), op.indices, 0
    y = _output_around(c, x)
    while start < len(indices):
        first, end = indices[start], start + 1
        step = indices[end] - first if end < len(indices) else 0
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        piece = y.sliced(op.axis, range(start, end))
        source = x.sliced(op.axis, range(first, indices[end - 1] + step, step) if step else range(first, first + 1))
        c.apply(Function.COPY, piece, source.broadcast_to(piece.shape))
        start = end


@rule
def pad(op: ops.Pad, c: Context) -> None:
    x = c.view("x")
    y = _output_around(c, x)
    c.apply(Function.FILL, y, View(x.start, (), ()).broadcast_to(y.shape), alpha=op.value)
    for axis, before in enumerate(op.before):
        y = y.sliced(axis, range(before, before + x.shape[axis]))
    c.apply(Function.COPY, y, x)


@rule
def reduce(op: ops.Reduce, c: Context) -> None:
    """Emit one kernel call for each run of reduced axes that are adjacent in memory."""
    shape, order = c.shape("x"), c.view("x").order
    x, y = c.input("x", order), c.output(order=order)
    runs = groupby((axis for axis in order if shape[axis] > 1), lambda axis: axis in op.axes)
    sizes = [(math.prod(shape[axis] for axis in axes), reduced) for reduced, axes in runs]
    if not any(reduced for _, reduced in sizes):
        sizes.insert(0, (1, True))
    while places := [place for place, (_, reduced) in enumerate(sizes) if reduced]:
        length = sizes.pop(places[0])[0]
        outer, inner = (math.prod(size for size, _ in piece) for piece in (sizes[: places[0]], sizes[places[0] :]))
        target = y if len(places) == 1 else c.temporary("reduced", outer * inner)
        tasks = c.tasks(outer * ceil_div(inner, REDUCE_COLUMNS), length * min(inner, REDUCE_COLUMNS))
        scale = 1 / length if op.function == "mean" else 1.0
        arguments = ReduceArgs(x, target, _COMBINING[op.function], scale, outer, length, inner, tasks)
        c.emit(arguments, tasks, scratch=(c.isa.lanes,))
        x = target
