"""The other training ops: sums over pixels, BatchNorm's and pooling's gradients, the loss and the updates."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.engine.lowering.simple import averaging
from resrun.graph import training_ops as ops
from resrun.kernels import training_arguments as kernel
from resrun.kernels.arguments import Counted
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div


@rule
def batch_statistics(op: ops.BatchStatistics, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    partials = c.temporary("partials", 2 * tasks * channels)
    c.emit(kernel.MomentsArgs(c.input("x"), partials, pixels, channels, tasks), tasks, scratch_bytes=8 * channels)
    c.emit(kernel.MergeMomentsArgs(partials, c.output(0), c.output(1), pixels, channels, tasks), 1)


@rule
def ending_grad(op: ops.EndingGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("dy"))
    tasks = c.tasks(pixels, channels)
    dy, y, x, mean = map(c.input, ("dy", "y", "x", "mean"))
    g, partials = c.output(overwriting=("dy", "y")), c.temporary("partials", 2 * tasks * channels)
    written = ABSENT if y is ABSENT and g == dy else g
    sums = kernel.ChannelSumsArgs(dy, y, x, mean, written, partials, pixels, channels, tasks)
    c.emit(sums, tasks, scratch_bytes=8 * channels)
    c.emit(kernel.AddPartialsArgs(partials, c.output(1), ABSENT if x is ABSENT else c.output(2), channels, tasks), 1)


@rule
def batch_norm_grad(op: ops.BatchNormGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    dy, x, mean, variance, scale, total, dot = map(c.input, ("dy", "x", "mean", "variance", "scale", "total", "dot"))
    dx = c.output(overwriting=("x", "dy"))
    arguments = kernel.BatchNormGradArgs(dy, x, mean, variance, scale, total, dot, dx, op.eps, pixels, channels, tasks)
    c.emit(arguments, tasks, scratch_bytes=8 * channels)


@rule
def fold_grad(op: ops.FoldGrad, c: Context) -> None:
    dot, total, variance, mean = map(c.input, ("dot", "total", "variance", "mean"))
    c.emit(kernel.FoldGradArgs(dot, total, variance, mean, c.output(), op.eps, c.shape("dot")[0]), 1)


@rule
def max_pool_grad(op: ops.MaxPoolGrad, c: Context) -> None:
    window = sliding(op.forward.window, c.shape("x"))
    dy, x, y = map(c.input, ("dy", "x", "y"))
    c.emit(kernel.PoolGradArgs(dy, x, y, c.output(), window, Counted(0, 0, 0, 0)), window.images)


@rule
def avg_pool_grad(op: ops.AvgPoolGrad, c: Context) -> None:
    window, counted = averaging(op.forward, op.x)
    c.emit(kernel.PoolGradArgs(c.input("dy"), ABSENT, ABSENT, c.output(), window, counted), window.images)


@rule
def cross_entropy(op: ops.CrossEntropy, c: Context) -> None:
    rows, classes = c.shape("x")
    c.emit(kernel.CrossEntropyArgs(c.input("x"), c.input("targets"), c.output(0), c.output(1), rows, classes), 1)


@rule
def statistics_update(op: ops.StatisticsUpdate, c: Context) -> None:
    running = c.input("running_mean"), c.input("running_variance")
    batch = c.input("mean"), c.input("variance"), c.input("loss")
    c.emit(kernel.StatisticsUpdateArgs(*running, *batch, op.momentum, op.correction, c.shape("mean")[0]), 1)


@rule
def sgd_update(op: ops.SgdUpdate, c: Context) -> None:
    size = math.prod(c.shape("parameter"))
    tasks = c.tasks(ceil_div(size, c.isa.lanes), c.isa.lanes)
    tensors = c.plain("parameter"), c.plain("gradient"), c.plain("velocity"), c.plain("pending")
    c.emit(kernel.SgdArgs(*tensors, c.input("settings"), c.input("loss"), op.rate, size, tasks), tasks)
