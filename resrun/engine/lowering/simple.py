"""Ops that are one kernel call each."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.graph.int8_ops import QUAD
from resrun.graph.ops import Affine, AvgPool, FoldBatchNorm, GlobalAvgPool, MaxPool, Shape, Softmax, Window
from resrun.kernels.arguments import AffineArgs, AvgPoolArgs, Counted, FoldArgs, MaxPoolArgs, Sliding, SoftmaxArgs
from resrun.kernels.int8_arguments import PoolCodesArgs


@rule
def affine(op: Affine, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    halves = c.node.output in c.halved
    y = c.output(overwriting=("x", "residual"), halves=halves)
    x, residual = c.activation("x", halves), c.activation("residual", halves)
    arguments = AffineArgs(x, c.input("scale"), c.input("bias"), residual, y, pixels, channels, op.relu, tasks)
    c.emit(arguments, tasks, halves=halves)


@rule
def fold_batch_norm(op: FoldBatchNorm, c: Context) -> None:
    roles = "weight", "bias", "mean", "variance", "offset"
    constant = c.is_constant(*roles)
    weight, bias, mean, variance, offset = map(c.input, roles)
    outputs = c.output(0, constant=constant), c.output(1, constant=constant)
    c.emit(FoldArgs(weight, bias, mean, variance, offset, *outputs, c.shape("weight")[0], op.eps), 1, constant=constant)


def pool_tasks(c: Context, w: Sliding) -> int:
    return c.tasks(w.images * w.out_height * w.out_width, math.prod((w.channels, w.kernel_height, w.kernel_width)))


@rule
def max_pool(op: MaxPool, c: Context) -> None:
    window = sliding(op.window, c.shape("x"))
    if c.is_coded("x"):
        tasks = pool_tasks(c, window := window._replace(channels=window.channels // QUAD))
        c.emit(PoolCodesArgs(MaxPoolArgs(c.input("x"), c.output(), window, tasks)), tasks)
        return
    tasks, halves = pool_tasks(c, window), c.node.output in c.halved
    c.emit(MaxPoolArgs(c.activation("x", halves), c.output(halves=halves), window, tasks), tasks, halves=halves)


@rule
def avg_pool(op: AvgPool | GlobalAvgPool, c: Context) -> None:
    window, counted = averaging(op, c.shape("x"))
    tasks = pool_tasks(c, window)
    c.emit(AvgPoolArgs(c.input("x"), c.output(), window, counted, tasks), tasks)


def averaging(op: AvgPool | GlobalAvgPool, x: Shape) -> tuple[Sliding, Counted]:
    if isinstance(op, AvgPool):
        return sliding(op.window, x), Counted(*(side * op.count_padding for side in op.window.sides(x)))
    whole = sliding(Window((1, 1)), x)._replace(out_height=1, out_width=1, kernel_height=x[2], kernel_width=x[3])
    return whole, Counted(0, 0, 0, 0)


@rule
def softmax(op: Softmax, c: Context) -> None:
    rows, classes = c.shape("x")
    c.emit(SoftmaxArgs(c.input("x"), c.output(), classes), rows)
