"""The reference implementation of each training op."""

import math

import numpy as np

from resrun.engine.reference.forward import affine, conv, padded, per_channel, taps, window_count
from resrun.engine.reference.interpreter import Exact, defines
from resrun.engine.reference.tensors import unary
from resrun.graph import training_ops as ops
from resrun.graph.ops import ActivationName, Affine, Conv, ConvTranspose, Dense, GlobalAvgPool, Shape, Window
from resrun.graph.tensor_ops import Unary
from resrun.kernels.training_arguments import NORM_EPSILON


def channel_sum(x: Exact) -> Exact:
    return np.asarray(x.sum((0, *range(2, x.ndim))))


def unpadded(window: Window, padded_x: Exact, x: Shape) -> Exact:
    top, left = window.sides(x)[:2]
    return padded_x[:, :, top : top + x[2], left : left + x[3]]


@defines
def batch_statistics(op: ops.BatchStatistics, x: Exact) -> tuple[Exact, Exact]:
    pixels = 0, *range(2, x.ndim)
    variance = x.var(pixels)
    return x.mean(pixels), np.where(variance > np.finfo(np.float32).max, np.inf, variance)  # as float32 would


@defines
def cross_entropy(op: ops.CrossEntropy, x: Exact, targets: Exact) -> tuple[Exact, Exact]:
    if op.sigmoids:
        (present, absent), minus_log = np.split(targets, 2, axis=1), np.logaddexp(0, -x)
        loss = (present * minus_log + absent * (minus_log + x)).sum()
        return np.array([loss]), (present + absent) * np.exp(-minus_log) - present
    logs = x - np.logaddexp.reduce(x, axis=1, keepdims=True)
    return np.array([-(targets * logs).sum()]), np.exp(logs) * targets.sum(1, keepdims=True) - targets


def derivative(activation: ActivationName, x: Exact) -> Exact:
    if activation == "silu":
        share = unary(Unary("sigmoid"), x)
        return share * (1 + x * (1 - share))
    if activation == "gelu":
        return (1 + unary(Unary("erf"), x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(math.tau)
    if activation == "hardswish":
        return np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)
    return np.asarray((x > 0) & (x < 6), np.float64)


@defines
def epilogue_grad(
    op: ops.EpilogueGrad,
    dy: Exact,
    y: Exact | None = None,
    x: Exact | None = None,
    mean: Exact | None = None,
    **epilogue: Exact,
) -> tuple[Exact, ...]:
    g = dy if y is None else np.where(y > 0, dy, 0)
    if x is None:
        return g, channel_sum(g)
    if op.activation:
        g = g * derivative(op.activation, affine(Affine(), x, **epilogue))
    return g, channel_sum(g), channel_sum(g * (x if mean is None else x - per_channel(mean, x)))


@defines
def layer_norm_grad(op: ops.LayerNormGrad, dy: Exact, x: Exact, weight: Exact) -> tuple[Exact, Exact, Exact]:
    deviation = np.sqrt(x.var(1, keepdims=True) + op.eps)
    normalised, g = (x - x.mean(1, keepdims=True)) / deviation, dy * per_channel(weight, x)
    dx = (g - g.mean(1, keepdims=True) - normalised * (g * normalised).mean(1, keepdims=True)) / deviation
    return dx, channel_sum(dy), channel_sum(dy * normalised)


@defines
def batch_norm_grad(
    op: ops.BatchNormGrad, dy: Exact, x: Exact, mean: Exact, variance: Exact, scale: Exact, total: Exact, dot: Exact
) -> Exact:
    through_statistics = per_channel(total, x) + (x - per_channel(mean, x)) * per_channel(dot / (variance + op.eps), x)
    return per_channel(scale, x) * (dy - through_statistics / (x.size // len(mean)))


@defines
def fold_grad(op: ops.FoldGrad, dot: Exact, total: Exact, variance: Exact, mean: Exact | None = None) -> Exact:
    return (dot if mean is None else dot - mean * total) / np.sqrt(variance + op.eps)


@defines
def input_grad(
    op: ops.InputGrad,
    dy: Exact,
    weight: Exact,
    scale: Exact | None = None,
    residual: Exact | None = None,
    mask: Exact | None = None,
) -> Exact:
    dy = dy if scale is None else dy * per_channel(scale, dy)
    if isinstance(op.forward, Dense):
        dx = dy @ weight.reshape(weight.shape[:2])
    elif isinstance(op.forward, ConvTranspose):
        dx = conv(Conv(op.forward.window, op.forward.groups), dy, weight)[:, :, : op.x[2], : op.x[3]]
    else:
        window, groups = op.forward.window, op.forward.groups
        filters, dx = weight.reshape(groups, -1, weight.shape[1], *window.kernel), padded(window, np.zeros(op.x))
        for i, j, seen in taps(window, dx):
            transposed = np.ascontiguousarray(filters[..., i, j].swapaxes(1, 2))
            seen += (transposed @ dy.reshape(len(dy), groups, filters.shape[1], -1)).reshape(seen.shape)
        dx = unpadded(window, dx, op.x)
    return dx if residual is None else dx + residual


@defines
def weight_grad(op: ops.WeightGrad, dy: Exact, x: Exact) -> Exact:
    if isinstance(op.forward, Dense):
        return (dy.T @ x).reshape(op.weight)
    if isinstance(op.forward, ConvTranspose):
        dy, x = x, dy
    window, groups, gradient = (
        op.forward.window,
        op.forward.groups,
        np.zeros((*op.weight[:2], *op.forward.window.kernel)),
    )
    grouped = dy.reshape(len(x), groups, op.weight[0] // groups, -1)
    for i, j, seen in taps(window, padded(window, x), dy.shape[2:]):
        products = grouped @ seen.reshape(len(x), groups, op.weight[1], -1).swapaxes(2, 3)
        gradient[..., i, j] = products.sum(0).reshape(op.weight[:2])
    return gradient.reshape(op.weight)


@defines
def scale_grad(op: ops.ScaleGrad, gradient: Exact, weight: Exact, scale: Exact) -> tuple[Exact, Exact]:
    return (gradient.T * scale).T, (gradient * weight).reshape(len(scale), -1).sum(1)


@defines
def max_pool_grad(op: ops.MaxPoolGrad, dy: Exact, x: Exact, y: Exact) -> Exact:
    window = op.forward.window
    dx = padded(window, np.zeros(x.shape))
    for (_, _, seen), (_, _, gradient) in zip(taps(window, padded(window, x, np.nan)), taps(window, dx), strict=True):
        gradient += np.where(seen == y, dy, 0)
        dy = np.where(seen == y, 0, dy)
    return unpadded(window, dx, x.shape)


@defines
def avg_pool_grad(op: ops.AvgPoolGrad, dy: Exact) -> Exact:
    if isinstance(op.forward, GlobalAvgPool):
        return np.zeros(op.x) + dy[:, :, None, None] / (op.x[2] * op.x[3])
    dx = padded(op.forward.window, np.zeros(op.x))
    for _, _, gradient in taps(op.forward.window, dx):
        gradient += dy / window_count(op.forward, op.x)
    return unpadded(op.forward.window, dx, op.x)


@defines
def statistics_update(
    op: ops.StatisticsUpdate, running_mean: Exact, running_variance: Exact, mean: Exact, variance: Exact, loss: Exact
) -> tuple[Exact, Exact]:
    return (
        running_mean + op.momentum * (mean - running_mean),
        running_variance + op.momentum * (variance * op.correction - running_variance),
    )


@defines
def sgd_update(
    op: ops.SgdUpdate,
    parameter: Exact,
    velocity: Exact,
    settings: Exact,
    loss: Exact,
    gradient: Exact | None = None,
    accumulated: Exact | None = None,
) -> tuple[Exact, Exact, Exact]:
    lr, momentum, weight_decay, nesterov, apply = settings
    gradient = sum((term for term in (gradient, accumulated) if term is not None), np.zeros_like(parameter))
    if not apply:
        return parameter, velocity, gradient
    if op.normalised:
        gradient = gradient / (np.sqrt(np.square(gradient).mean()) + NORM_EPSILON)
    gradient = gradient + weight_decay * parameter
    velocity = momentum * velocity + gradient
    direction = gradient + momentum * velocity if nesterov else velocity
    return parameter - lr * op.rate * direction, velocity, np.zeros_like(gradient)
