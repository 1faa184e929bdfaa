"""Ops that are one kernel call each."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.engine.lowering.views import row_major
from resrun.graph.int8_ops import QUAD
from resrun.graph.layer_ops import Dropout, Gate, PooledProduct, PooledSpread, Standardise
from resrun.graph.ops import Affine, AvgPool, FoldBatchNorm, GlobalAvgPool, MaxPool, Shape, Softmax, Window
from resrun.graph.training_ops import StandardiseGrad
from resrun.kernels.arguments import (
    AffineArgs,
    AvgPoolArgs,
    Counted,
    FoldArgs,
    GlobalPoolArgs,
    MaxPoolArgs,
    Sliding,
    SoftmaxArgs,
    StandardiseArgs,
)
from resrun.kernels.int8_arguments import PoolCodesArgs
from resrun.kernels.isa import LINE
from resrun.kernels.training_arguments import DropoutArgs
from resrun.system.counting import ceil_div


@rule
def affine(op: Affine | Gate, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    halves = c.node.output in c.halved
    y = c.output(overwriting=("x", "residual"), halves=halves)
    x, residual = c.activation("x", halves), c.activation("residual", halves)
    buffers, runs = (x, c.input("scale"), c.input("bias"), residual, y), c.shape("x")[0] if isinstance(op, Gate) else 1
    c.emit(AffineArgs(*buffers, pixels, channels, op.relu, tasks, pixels // runs), tasks, halves=halves)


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
def avg_pool(op: AvgPool, c: Context) -> None:
    window, counted = averaging(op, c.shape("x"))
    tasks = pool_tasks(c, window)
    c.emit(AvgPoolArgs(c.input("x"), c.output(), window, counted, tasks), tasks)


@rule
def global_pool(op: GlobalAvgPool | PooledProduct | PooledSpread, c: Context) -> None:
    images, channels, height, width = c.shape("x")
    lines = ceil_div(channels, LINE)
    parts = ceil_div(min(c.tasks(images * lines, height * width * LINE), c.tasks_for_all(1)), images)
    buffers = c.stored("x"), c.input("other"), c.input("centre"), c.output()
    arguments = GlobalPoolArgs(*buffers, height * width, channels, parts)
    c.emit(arguments, images * parts, scratch_bytes=4 * channels, halves=c.is_halved("x"))


@rule
def standardise(op: Standardise | StandardiseGrad, c: Context) -> None:
    shape, constant = c.shape("weight"), c.is_constant("weight")
    buffers = c.plain("weight"), c.plain("dy"), c.output(constant=constant, order=row_major(shape))
    tasks = c.tasks(shape[0], length := math.prod(shape[1:]))
    c.emit(StandardiseArgs(*buffers, shape[0], length, op.eps, tasks), tasks, constant=constant)


@rule
def dropout(op: Dropout, c: Context) -> None:
    if "keys" not in c.node.inputs:
        c.alias(c.view("x"))
        return
    images, size = c.shape("x")[0], math.prod(c.shape("x")[1:])
    buffers, parts = (c.input("x"), c.input("keys"), c.output()), ceil_div(c.tasks(images * size, 1), images)
    c.emit(DropoutArgs(*buffers, size, op.salt, op.threshold, op.gain, parts), images * parts)


def averaging(op: AvgPool | GlobalAvgPool, x: Shape) -> tuple[Sliding, Counted]:
    if isinstance(op, AvgPool):
        return sliding(op.window, x), Counted(*(side * op.count_padding for side in op.window.sides(x)))
    whole = sliding(Window((1, 1)), x)._replace(out_height=1, out_width=1, kernel_height=x[2], kernel_width=x[3])
    return whole, Counted(0, 0, 0, 0)


@rule
def softmax(op: Softmax, c: Context) -> None:
    rows, classes = c.shape("x")
    c.emit(SoftmaxArgs(c.input("x"), c.output(), classes), rows)
