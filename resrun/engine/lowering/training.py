"""The other training ops: sums over pixels, BatchNorm's and pooling's gradients, the loss and the updates."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, window_geometry
from resrun.engine.lowering.simple import averaging
from resrun.graph import training_ops as ops
from resrun.graph.int8_ops import FLOAT
from resrun.graph.passes.bfloat16 import BFLOAT16
from resrun.kernels import layouts
from resrun.kernels import training_arguments as kernel
from resrun.kernels.arguments import Activation, CountedPadding, Geometry
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div

NORMALISED_TASK_FLOATS = 1 << 16


@rule
def batch_statistics(op: ops.BatchStatistics, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    partials, merges = c.temporary("partials", 2 * tasks * channels), _merging_tasks(c, channels, tasks)
    moments = kernel.MomentsArgs(c.input("x"), partials, pixels, channels, tasks)
    c.emit(moments, tasks, scratch=layouts.moments(channels), dtype=c.dtype("x"))
    c.emit(kernel.MergeMomentsArgs(partials, c.output(0), c.output(1), pixels, channels, tasks, merges), merges)


def _merging_tasks(c: Context, channels: int, splits: int) -> int:
    """The task count for adding up `splits` partial sums of each channel. Each task takes whole cache lines."""
    return c.tasks(ceil_div(channels, CACHE_LINE), CACHE_LINE * splits * c.isa.lanes)


@rule
def epilogue_grad(op: ops.EpilogueGrad, c: Context) -> None:
    """Emit the activation's backward pass, with the per-channel sums that the bias and scale gradients need."""
    pixels, channels = pixels_and_channels(c.shape("dy"))
    tasks = c.tasks(pixels, channels)
    dtype, merges = BFLOAT16 if BFLOAT16 in (c.dtype("y"), c.dtype("x")) else FLOAT, _merging_tasks(c, channels, tasks)
    dy, y, x, scale = map(c.input, ("dy", "y", "x", "scale"))
    mean, bias = (c.input(role) if role in c.node.inputs else c.zeros(channels) for role in ("mean", "bias"))
    g, partials = c.output(overwriting=("dy", "y")), c.temporary("partials", 2 * tasks * channels)
    written = ABSENT if y is ABSENT and not op.activation and g == dy else g
    sums = kernel.ChannelSumsArgs(
        dy, y, x, mean, scale, bias, written, partials, pixels, channels, Activation.named(op.activation), tasks
    )
    c.emit(sums, tasks, scratch=layouts.two_rows(channels), dtype=dtype)
    totals = c.output(1), ABSENT if x is ABSENT else c.output(2)
    c.emit(kernel.AddPartialsArgs(partials, *totals, channels, tasks, merges), merges)


@rule
def layer_norm_grad(op: ops.LayerNormGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    partials, merges = c.temporary("partials", 2 * tasks * channels), _merging_tasks(c, channels, tasks)
    buffers = c.input("dy"), c.input("x"), c.input("weight"), c.output(overwriting=("dy",)), partials
    arguments = kernel.LayerNormGradArgs(*buffers, op.eps, pixels, channels, tasks)
    c.emit(arguments, tasks, scratch=layouts.layer_norm(channels), dtype=c.dtype("x"))
    c.emit(kernel.AddPartialsArgs(partials, c.output(1), c.output(2), channels, tasks, merges), merges)


@rule
def batch_norm_grad(op: ops.BatchNormGrad, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    dy, x, mean, variance, scale, total, dot = map(c.input, ("dy", "x", "mean", "variance", "scale", "total", "dot"))
    dx = c.output(overwriting=("x", "dy"))
    arguments = kernel.BatchNormGradArgs(dy, x, mean, variance, scale, total, dot, dx, op.eps, pixels, channels, tasks)
    c.emit(arguments, tasks, scratch=layouts.two_rows(channels), dtype=c.dtype("x"))


@rule
def fold_grad(op: ops.FoldGrad, c: Context) -> None:
    """Emit the gradient of BatchNorm's weight from per-channel sums: (dot - mean * total) / sqrt(variance + eps)."""
    dot, total, variance, mean = map(c.input, ("dot", "total", "variance", "mean"))
    c.emit(kernel.FoldGradArgs(dot, total, variance, mean, c.output(), op.eps, c.shape("dot")[0]), 1)


@rule
def max_pool_grad(op: ops.MaxPoolGrad, c: Context) -> None:
    _emit_pool_grad(c, window_geometry(op.forward.window, c.shape("x")), CountedPadding(0, 0, 0, 0))


@rule
def avg_pool_grad(op: ops.AvgPoolGrad, c: Context) -> None:
    _emit_pool_grad(c, *averaging(op.forward, op.x))


def _emit_pool_grad(c: Context, w: Geometry, counted: CountedPadding) -> None:
    """Each task takes a band of rows, several windows high, since windows across a border are visited twice."""
    bands = max(1, min(ceil_div(c.wanted_tasks, w.images), w.in_height // (4 * w.kernel_height)))
    arguments = kernel.PoolGradArgs(c.input("dy"), c.input("x"), c.input("y"), c.output(), w, counted, bands)
    c.emit(arguments, w.images * bands, scratch=layouts.two_rows(w.channels), dtype=c.dtype("y"))


@rule
def cross_entropy(op: ops.CrossEntropy, c: Context) -> None:
    rows, classes = c.shape("x")
    buffers = c.input("x"), c.input("targets"), c.output(0), c.output(1)
    c.emit(kernel.CrossEntropyArgs(*buffers, rows, classes, op.sigmoids), 1)


@rule
def statistics_update(op: ops.StatisticsUpdate, c: Context) -> None:
    running = c.contiguous("running_mean", updated=True), c.contiguous("running_variance", updated=True)
    batch = c.input("mean"), c.input("variance"), c.input("loss")
    c.emit(kernel.StatisticsUpdateArgs(*running, *batch, op.momentum, op.correction, c.shape("mean")[0]), 1)


@rule
def sgd_update(op: ops.SgdUpdate, c: Context) -> None:
    size = math.prod(c.shape("parameter"))
    tasks, squares = c.tasks(ceil_div(size, c.isa.lanes), c.isa.lanes), ABSENT
    if op.normalised:  # the tasks fix the order of a sum, so their number must not depend on the rank's threads
        squares = c.temporary("squares", tasks := ceil_div(size, NORMALISED_TASK_FLOATS))
    parameter, velocity, accumulated = (c.contiguous(role, updated=True) for role in op.updates)
    tensors = parameter, c.contiguous("gradient"), velocity, accumulated
    arguments = kernel.SgdArgs(*tensors, c.input("settings"), squares, c.input("loss"), op.rate, size, tasks)
    if op.normalised:
        c.emit(kernel.SquareSumsArgs(arguments), tasks)
    c.emit(arguments, tasks)
