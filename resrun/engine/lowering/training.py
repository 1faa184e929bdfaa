"""The other training ops: sums over pixels, BatchNorm's and pooling's gradients, the loss and the updates."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.engine.lowering.simple import averaging
from resrun.graph import training_ops as ops
from resrun.kernels import training_arguments as kernel
from resrun.kernels.arguments import Counted, Sliding
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div

NORMALISED_TASK_FLOATS = 1 << 16


@rule
def batch_statistics(op: ops.BatchStatistics, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    partials, merges = c.temporary("partials", 2 * tasks * channels), _merging_tasks(c, channels, tasks)
    moments = kernel.MomentsArgs(c.stored("x"), partials, pixels, channels, tasks)
    c.emit(moments, tasks, scratch_bytes=12 * channels, halves=c.is_halved("x"))
    c.emit(kernel.MergeMomentsArgs(partials, c.output(0), c.output(1), pixels, channels, tasks, merges), merges)


def _merging_tasks(c: Context, channels: int, parts: int) -> int:
    """Each takes whole cache lines' worth of channels, whose parts it adds one value at a time."""
    return c.tasks(ceil_div(channels, LINE), LINE * parts * c.isa.lanes)


@rule
def ending_grad(op: ops.EpilogueGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("dy"))
    tasks = c.tasks(pixels, channels)
    halves, merges = c.is_halved("y") or c.is_halved("x"), _merging_tasks(c, channels, tasks)
    dy, y, x, mean = c.input("dy"), c.activation("y", halves), c.activation("x", halves), c.input("mean")
    g, partials = c.output(overwriting=("dy", "y")), c.temporary("partials", 2 * tasks * channels)
    written = ABSENT if y is ABSENT and g == dy else g
    sums = kernel.ChannelSumsArgs(dy, y, x, mean, written, partials, pixels, channels, tasks)
    c.emit(sums, tasks, scratch_bytes=8 * channels, halves=halves)
    totals = c.output(1), ABSENT if x is ABSENT else c.output(2)
    c.emit(kernel.AddPartialsArgs(partials, *totals, channels, tasks, merges), merges)


@rule
def batch_norm_grad(op: ops.BatchNormGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    dy, x, mean, variance, scale, total, dot = map(c.stored, ("dy", "x", "mean", "variance", "scale", "total", "dot"))
    dx = c.output(overwriting=("x", "dy"))
    arguments = kernel.BatchNormGradArgs(dy, x, mean, variance, scale, total, dot, dx, op.eps, pixels, channels, tasks)
    c.emit(arguments, tasks, scratch_bytes=8 * channels, halves=c.is_halved("x"))


@rule
def fold_grad(op: ops.FoldGrad, c: Context) -> None:
    dot, total, variance, mean = map(c.input, ("dot", "total", "variance", "mean"))
    c.emit(kernel.FoldGradArgs(dot, total, variance, mean, c.output(), op.eps, c.shape("dot")[0]), 1)


@rule
def max_pool_grad(op: ops.MaxPoolGrad, c: Context) -> None:
    _emit_pool_grad(c, sliding(op.forward.window, c.shape("x")), Counted(0, 0, 0, 0))


@rule
def avg_pool_grad(op: ops.AvgPoolGrad, c: Context) -> None:
    _emit_pool_grad(c, *averaging(op.forward, op.x))


def _emit_pool_grad(c: Context, w: Sliding, counted: Counted) -> None:
    """Bands repeat the windows that cross their borders, so each is several windows high."""
    bands = max(1, min(ceil_div(c.wanted_tasks, w.images), w.in_height // (4 * w.kernel_height)))
    halves = c.is_halved("y")
    x, y = c.activation("x", halves), c.activation("y", halves)
    arguments = kernel.PoolGradArgs(c.input("dy"), x, y, c.output(), w, counted, bands)
    c.emit(arguments, w.images * bands, scratch_bytes=8 * w.channels, halves=halves)


@rule
def cross_entropy(op: ops.CrossEntropy, c: Context) -> None:
    rows, classes = c.shape("x")
    c.emit(
        kernel.CrossEntropyArgs(c.input("x"), c.input("targets"), c.output(0), c.output(1), rows, classes, op.sigmoids),
        1,
    )


@rule
def statistics_update(op: ops.StatisticsUpdate, c: Context) -> None:
    running = c.changed("running_mean"), c.changed("running_variance")
    batch = c.input("mean"), c.input("variance"), c.input("loss")
    c.emit(kernel.StatisticsUpdateArgs(*running, *batch, op.momentum, op.correction, c.shape("mean")[0]), 1)


@rule
def sgd_update(op: ops.SgdUpdate, c: Context) -> None:
    size = math.prod(c.shape("parameter"))
    tasks, squares = c.tasks(ceil_div(size, c.isa.lanes), c.isa.lanes), ABSENT
    if op.normalised:  # the tasks then order a sum, on which ranks with other numbers of threads must agree
        squares = c.temporary("squares", tasks := ceil_div(size, NORMALISED_TASK_FLOATS))
    tensors = c.changed("parameter"), c.plain("gradient"), c.changed("velocity"), c.changed("accumulated")
    arguments = kernel.SgdArgs(*tensors, c.input("settings"), squares, c.input("loss"), op.rate, size, tasks)
    if op.normalised:
        c.emit(kernel.SquareSumsArgs(arguments), tasks)
    c.emit(arguments, tasks)
