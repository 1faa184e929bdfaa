"""Ops that are one kernel call each."""

import math

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, window_geometry
from resrun.engine.lowering.views import row_major
from resrun.engine.plan import dtype_of
from resrun.graph.int8_ops import QUAD, UINT8
from resrun.graph.layer_ops import Dropout, Gate, LayerNorm, PooledProduct, PooledSpread, PooledSquares, Standardise
from resrun.graph.ops import Affine, AvgPool, FoldBatchNorm, GlobalAvgPool, MaxPool, Shape, Softmax, Window
from resrun.graph.training_ops import StandardiseGrad
from resrun.kernels import arguments as kernel
from resrun.kernels import layouts
from resrun.kernels.arguments import CountedPadding, Geometry
from resrun.kernels.int8_arguments import Uint8MaxPoolArgs
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.training_arguments import DropoutArgs
from resrun.system.counting import ceil_div


@rule
def affine(op: Affine | Gate, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks, dtype, scales = c.tasks(pixels, channels), c.output_dtype, c.shape("x")[0] if isinstance(op, Gate) else 1
    y = c.output(overwriting=("x", "residual"), dtype=dtype)
    x, residual, scale, bias = map(c.input, ("x", "residual", "scale", "bias"))
    activation = kernel.Activation.named(op.activation)
    arguments = kernel.AffineArgs(x, scale, bias, residual, y, pixels, channels, activation, tasks, pixels // scales)
    c.emit(arguments, tasks, dtype=dtype)


@rule
def fold_batch_norm(op: FoldBatchNorm, c: Context) -> None:
    roles = "weight", "bias", "mean", "variance", "offset"
    constant, channels = c.is_constant(*roles), math.prod(c.shape("weight"))
    weight, bias, mean, var, offset = map(c.contiguous, roles)
    outputs = c.output(0, constant=constant), c.output(1, constant=constant)
    c.emit(kernel.FoldArgs(weight, bias, mean, var, offset, *outputs, channels, op.eps), 1, constant=constant)


def pool_tasks(c: Context, w: Geometry) -> int:
    return c.tasks(w.pixels, w.channels * w.taps)


@rule
def max_pool(op: MaxPool, c: Context) -> None:
    window, dtype = window_geometry(op.window, c.shape("x")), c.output_dtype
    if dtype == UINT8:
        window = window._replace(channels=window.channels // QUAD)
    pool = kernel.MaxPoolArgs(c.input("x"), c.output(dtype=dtype), window, pool_tasks(c, window))
    c.emit(Uint8MaxPoolArgs(pool) if dtype == UINT8 else pool, pool.tasks, dtype=dtype)


@rule
def avg_pool(op: AvgPool, c: Context) -> None:
    window, counted = averaging(op, c.shape("x"))
    tasks = pool_tasks(c, window)
    c.emit(kernel.AvgPoolArgs(c.input("x"), c.output(), window, counted, tasks), tasks)


@rule
def global_pool(op: GlobalAvgPool | PooledProduct | PooledSpread | PooledSquares, c: Context) -> None:
    images, channels, height, width = c.shape("x")
    x, pixels, centre, scale = c.input("x"), height * width, c.input("centre"), 1 / (height * width)
    if op == GlobalAvgPool():
        x, pixels = c.partial_sums.get(c.node.inputs["x"], (x, pixels))
    elif op == PooledSquares():
        centre, scale = c.zeros(images * channels), 1
    lines = ceil_div(channels, CACHE_LINE)
    splits = ceil_div(min(c.tasks(images * lines, pixels * CACHE_LINE), c.tasks_for_all(1)), images)
    arguments = kernel.GlobalPoolArgs(x, c.input("other"), centre, c.output(), pixels, channels, splits, scale)
    c.emit(arguments, images * splits, scratch=(channels,), dtype=dtype_of(x))


@rule
def layer_norm(op: LayerNorm, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks, dtype = c.tasks(pixels, channels), c.output_dtype
    buffers = c.input("x"), c.input("weight"), c.input("bias"), c.output(overwriting=("x",), dtype=dtype)
    arguments = kernel.LayerNormArgs(*buffers, op.eps, pixels, channels, tasks)
    c.emit(arguments, tasks, scratch=layouts.layer_norm(0), dtype=dtype)


@rule
def standardise(op: Standardise | StandardiseGrad, c: Context) -> None:
    shape, constant = c.shape("weight"), c.is_constant("weight")
    buffers = c.contiguous("weight"), c.contiguous("dy"), c.output(constant=constant, order=row_major(shape))
    tasks = c.tasks(shape[0], length := math.prod(shape[1:]))
    c.emit(kernel.StandardiseArgs(*buffers, shape[0], length, op.eps, tasks), tasks, constant=constant)


@rule
def dropout(op: Dropout, c: Context) -> None:
    if "keys" not in c.node.inputs:
        c.alias(c.view("x"))
        return
    images, size = c.shape("x")[0], math.prod(c.shape("x")[1:])
    buffers, splits = (c.input("x"), c.input("keys"), c.output()), ceil_div(c.tasks(images * size, 1), images)
    c.emit(DropoutArgs(*buffers, size, op.salt, op.threshold, op.gain, splits), images * splits)


def averaging(op: AvgPool | GlobalAvgPool, x: Shape) -> tuple[Geometry, CountedPadding]:
    """An average pool's window, and the padding that its divisor counts. A global pool's window is the image."""
    if isinstance(op, AvgPool):
        return window_geometry(op.window, x), CountedPadding(*(side * op.count_padding for side in op.window.sides(x)))
    whole = window_geometry(Window((1, 1)), x)._replace(kernel_height=x[2], kernel_width=x[3])
    return whole._replace(out_height=1, out_width=1), CountedPadding(0, 0, 0, 0)


@rule
def softmax(op: Softmax, c: Context) -> None:
    rows, classes = c.shape("x")
    c.emit(kernel.SoftmaxArgs(c.input("x"), c.output(), classes), rows)
