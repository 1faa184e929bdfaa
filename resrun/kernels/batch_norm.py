"""Batch normalisation."""

import math

from resrun.kernels import layouts
from resrun.kernels.arguments import FoldArgs
from resrun.kernels.indexing import task_range
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations
from resrun.kernels.intrinsics.primitive import carve, float32, jit, present
from resrun.kernels.intrinsics.simd import LANES, fma, load, store
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import BatchNormGradArgs, FoldGradArgs, StatisticsUpdateArgs


@jit
def fold(a: FoldArgs, task: int, scratch: Floats) -> None:
    """Fold BatchNorm, and the bias `offset` of the layer before it, into one scale and bias for each channel."""
    for c in range(a.channels):
        scale, bias, mean = a.weight[c], float32(0), float32(0)
        if present(a.variance):
            scale, bias, mean = scale / math.sqrt(a.variance[c] + a.eps), a.bias[c], a.mean[c]
        a.out_scale[c] = scale
        a.out_bias[c] = bias - (mean - a.offset[c] if present(a.offset) else mean) * scale


@jit
def fold_grad(a: FoldGradArgs, task: int, scratch: Floats) -> None:
    for c in range(a.channels):
        centred = a.dot[c] - a.mean[c] * a.total[c] if present(a.mean) else a.dot[c]
        a.gradient[c] = centred / math.sqrt(a.variance[c] + a.eps)


@jit
def batch_norm_grad(a: BatchNormGradArgs, task: int, scratch: Floats) -> None:
    """BatchNorm's input gradient in training mode: dx = scale * dy + slope * (x - mean) + shift, per channel."""
    slopes, shifts = carve(scratch, layouts.two_rows(a.channels))
    for c in range(a.channels):
        slopes[c] = -a.scale[c] * a.dot[c] / ((a.variance[c] + a.eps) * a.pixels)
        shifts[c] = -a.scale[c] * a.total[c] / a.pixels
    first, end = task_range(a.pixels, task, a.tasks)
    for pixel in range(first, end):
        for c in range(0, a.channels, LANES):
            at, left = pixel * a.channels + c, a.channels - c
            centred = load_activations(activation_at(a.x, at), left) - load(a.mean + c, left)
            rest = fma(load(slopes + c, left), centred, load(shifts + c, left))
            store(a.dx + at, fma(load(a.scale + c, left), load(a.dy + at, left), rest), left)


@jit
def update_statistics(a: StatisticsUpdateArgs, task: int, scratch: Floats) -> None:
    if math.isfinite(a.loss[0]):
        for c in range(a.channels):
            a.running_mean[c] += a.momentum * (a.mean[c] - a.running_mean[c])
            a.running_variance[c] += a.momentum * (a.variance[c] * a.correction - a.running_variance[c])
