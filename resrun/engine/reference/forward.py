"""The reference implementation of each forward op."""

from collections.abc import Iterator

import numpy as np

from resrun.engine.reference.interpreter import Exact, defines
from resrun.engine.reference.tensors import unary
from resrun.graph import ops
from resrun.graph.tensor_ops import ACTIVATIONS


def padded(window: ops.Window, x: Exact, fill: float = 0, beyond: float | None = None) -> Exact:
    """Pad x with `fill`. `beyond`, if given, fills the extra cells that ceil mode reads past the padding."""
    top, left, bottom, right = window.sides(x.shape)
    size = window.output_size(x.shape)
    x = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=fill)
    over = [(0, max(0, (size[a] - 1) * window.stride[a] + window.reach(a) - x.shape[2 + a])) for a in (0, 1)]
    return np.pad(x, ((0, 0), (0, 0), *over), constant_values=fill if beyond is None else beyond)


def taps(window: ops.Window, padded_x: Exact, size: ops.Shape | None = None) -> Iterator[tuple[int, int, Exact]]:
    """Yield (row, column, view) for each tap of the window. The view holds that tap's input for every output pixel."""
    bare = ops.Window(window.kernel, window.stride, dilation=window.dilation)
    height, width = size or bare.output_size(padded_x.shape)
    for i, j in np.ndindex(window.kernel):
        shifted = padded_x[:, :, i * window.dilation[0] :: window.stride[0], j * window.dilation[1] :: window.stride[1]]
        yield i, j, shifted[:, :, :height, :width]


def per_channel(vector: Exact, like: Exact) -> Exact:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def apply_epilogue(
    op: ops.Fusable, y: Exact, scale: Exact | None = None, bias: Exact | None = None, residual: Exact | None = None
) -> Exact:
    if scale is not None:
        y = y * per_channel(scale, y)
    if bias is not None:
        y = y + per_channel(bias, y)
    if residual is not None:
        y = y + residual
    if op.activation == "relu":
        return np.maximum(y, 0)
    return unary(ACTIVATIONS[op.activation], y) if op.activation else y


@defines
def conv(op: ops.Conv, x: Exact, weight: Exact, **epilogue: Exact) -> Exact:
    (shape,) = op.shapes(x.shape, weight.shape)
    filters = weight.reshape(op.groups, -1, weight.shape[1], *op.window.kernel)
    y = np.zeros((len(x), op.groups, filters.shape[1], shape[2] * shape[3]))
    for i, j, seen in taps(op.window, padded(op.window, x)):
        y += np.ascontiguousarray(filters[..., i, j]) @ seen.reshape(len(x), op.groups, weight.shape[1], -1)
    return apply_epilogue(op, y.reshape(shape), **epilogue)


@defines
def conv_transpose(op: ops.ConvTranspose, x: Exact, weight: Exact, **epilogue: Exact) -> Exact:
    images, channels, height, width = op.shapes(x.shape, weight.shape)[0]
    top, left, bottom, right = op.window.padding
    filters = weight.reshape(op.groups, -1, *weight.shape[1:])
    y = np.zeros((images, channels, top + height + bottom, left + width + right))
    for i, j, reached in taps(op.window, y, x.shape[2:]):
        transposed = np.ascontiguousarray(filters[..., i, j].swapaxes(1, 2))
        reached += (transposed @ x.reshape(images, op.groups, filters.shape[1], -1)).reshape(reached.shape)
    return apply_epilogue(op, y[:, :, top : top + height, left : left + width], **epilogue)


@defines
def dense(op: ops.Dense, x: Exact, weight: Exact, **epilogue: Exact) -> Exact:
    return apply_epilogue(op, x @ weight.reshape(weight.shape[:2]).T, **epilogue)


@defines
def affine(op: ops.Affine, x: Exact, **epilogue: Exact) -> Exact:
    return apply_epilogue(op, x, **epilogue)


@defines
def batch_norm(op: ops.BatchNorm, x: Exact, weight: Exact, bias: Exact, mean: Exact, variance: Exact) -> Exact:
    normalised = (x - per_channel(mean, x)) / np.sqrt(per_channel(variance, x) + op.eps)
    return normalised * per_channel(weight, x) + per_channel(bias, x)


@defines
def fold_batch_norm(
    op: ops.FoldBatchNorm,
    weight: Exact,
    bias: Exact | float = 0,
    mean: Exact | float = 0,
    variance: Exact | float = 1,
    offset: Exact | float = 0,
) -> tuple[Exact, Exact]:
    scale = weight.ravel() / np.sqrt(variance + op.eps)
    return scale, bias + (offset - mean) * scale


@defines
def relu(op: ops.Relu, x: Exact) -> Exact:
    return np.maximum(x, 0)


@defines
def add(op: ops.Add, x: Exact, other: Exact) -> Exact:
    return x + other


@defines
def max_pool(op: ops.MaxPool, x: Exact) -> Exact:
    y = np.full(op.shapes(x.shape)[0], -np.inf)
    for _, _, seen in taps(op.window, padded(op.window, x, -np.inf)):
        y = np.maximum(y, seen)
    return y


def window_sum(window: ops.Window, padded_x: Exact) -> Exact:
    return np.asarray(sum(seen for _, _, seen in taps(window, padded_x)))


def window_count(op: ops.AvgPool, x: ops.Shape) -> Exact:
    """The divisor of each output pixel of an average pool."""
    return window_sum(op.window, padded(op.window, np.ones((1, 1, *x[2:])), op.count_padding, beyond=0))


@defines
def avg_pool(op: ops.AvgPool, x: Exact) -> Exact:
    return window_sum(op.window, padded(op.window, x)) / window_count(op, x.shape)


@defines
def global_avg_pool(op: ops.GlobalAvgPool, x: Exact) -> Exact:
    return np.asarray(x.mean((2, 3)))


@defines
def softmax(op: ops.Softmax, x: Exact) -> Exact:
    powers = np.exp(x - x.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
