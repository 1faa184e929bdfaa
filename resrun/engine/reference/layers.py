"""The reference implementation of gates, normalisation layers, weight standardisation and dropout."""

import numpy as np
from numpy.typing import NDArray

from resrun.engine.reference.forward import apply_epilogue, per_channel
from resrun.engine.reference.interpreter import Exact, defines
from resrun.graph import layer_ops as ops
from resrun.graph.training_ops import StandardiseGrad
from resrun.kernels.training_arguments import MIXERS

_FILTER = 1, 2, 3


@defines
def gate(
    op: ops.Gate, x: Exact, scale: Exact | None = None, bias: Exact | None = None, residual: Exact | None = None
) -> Exact:
    y = x if scale is None else x * scale[:, :, None, None]
    return apply_epilogue(op, y if bias is None else y + bias[:, :, None, None], residual=residual)


@defines
def pooled_product(op: ops.PooledProduct, x: Exact, other: Exact) -> Exact:
    return np.asarray((x * other).mean((2, 3)))


@defines
def pooled_spread(op: ops.PooledSpread, x: Exact, centre: Exact) -> Exact:
    return np.asarray(np.square(x - centre[:, :, None, None]).mean((2, 3)))


@defines
def pooled_squares(op: ops.PooledSquares, x: Exact) -> Exact:
    return np.asarray(np.square(x).sum((2, 3)))


def _normalised(rows: Exact, eps: float) -> Exact:
    return np.asarray((rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + eps))


@defines
def group_norm(op: ops.GroupNorm, x: Exact, weight: Exact, bias: Exact) -> Exact:
    normalised = _normalised(x.reshape(len(x) * op.groups, -1), op.eps).reshape(x.shape)
    return normalised * per_channel(weight, x) + per_channel(bias, x)


@defines
def layer_norm(op: ops.LayerNorm, x: Exact, weight: Exact, bias: Exact) -> Exact:
    return _normalised(x, op.eps) * per_channel(weight, x) + per_channel(bias, x)


@defines
def layer_scale(op: ops.LayerScale, x: Exact, weight: Exact) -> Exact:
    return x * per_channel(weight, x)


@defines
def global_response_norm(op: ops.GlobalResponseNorm, x: Exact, weight: Exact, bias: Exact) -> Exact:
    norms = np.sqrt(np.square(x).sum((2, 3), keepdims=True))
    relative = norms / (norms.mean(1, keepdims=True) + op.eps)
    return np.asarray(x + per_channel(bias, x) + per_channel(weight, x) * x * relative)


@defines
def channel_conv(op: ops.ChannelConv, x: Exact, weight: Exact) -> Exact:
    padded = np.pad(x, ((0, 0), (weight.size // 2,) * 2))
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, weight.size, 1) @ weight.ravel())


@defines
def standardise(op: ops.Standardise, weight: Exact) -> Exact:
    return _normalised(weight.reshape(len(weight), -1), op.eps).reshape(weight.shape)


@defines
def standardise_grad(op: StandardiseGrad, dy: Exact, weight: Exact) -> Exact:
    y = standardise(ops.Standardise(op.eps), weight)
    kept = dy - dy.mean(_FILTER, keepdims=True) - y * (dy * y).mean(_FILTER, keepdims=True)
    return np.asarray(kept / np.sqrt(weight.var(_FILTER, keepdims=True) + op.eps))


def _hash32(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for factor in MIXERS:
        bits = (bits ^ bits >> 16) * np.uint32(factor)
    return np.asarray(bits ^ bits >> 16, np.uint32)


@defines
def dropout(op: ops.Dropout, x: Exact, keys: Exact | None = None) -> Exact:
    """Drop the same elements as the kernel, which hashes each element's channels-last index."""
    if keys is None:
        return x
    seeds = _hash32(keys.astype(np.uint32) ^ np.uint32(op.salt))
    bits = _hash32(_hash32(np.arange(x[0].size, dtype=np.uint32)) ^ seeds[:, None]).astype(np.int64)
    bits = bits.reshape(len(x), *x.shape[2:], -1).transpose(0, 3, 1, 2) if x.ndim == 4 else bits.reshape(x.shape)
    return np.asarray(x * (bits >= op.threshold) * op.gain)
