"""The reference implementation of the int8 ops. float64 holds their sums exactly."""

import numpy as np

from resrun.engine.reference.forward import conv, per_channel
from resrun.engine.reference.interpreter import Exact, defines
from resrun.graph.int8_ops import SIGNED_ZERO_POINT, UINT8_MAX, Int8Conv, Int8GeluConv, Quantize, Requantize, Unfold
from resrun.graph.ops import Conv


def to_uint8(x: Exact) -> Exact:
    return np.clip(np.rint(x), 0, UINT8_MAX)


@defines
def quantize(op: Quantize, x: Exact, scale: Exact) -> Exact:
    return to_uint8(x * per_channel(scale, x))


def unfolded(op: Unfold, x: Exact) -> Exact:
    """im2col: each window of x as the channels of one pixel, by a convolution with one-hot filters."""
    return conv(Conv(op.window), x, op.picks(x.shape[1]).astype(np.float64))


@defines
def unfold(op: Unfold, x: Exact, scale: Exact) -> Exact:
    return to_uint8(unfolded(op, x * per_channel(scale, x)) + SIGNED_ZERO_POINT)


@defines
def requantize(op: Requantize, x: Exact, scale: Exact, bias: Exact, **rest: Exact) -> Exact:
    y = x * per_channel(scale, x) + per_channel(bias, x)
    y = y + rest["residual"] * per_channel(rest["residual_scale"], x) if rest else y
    return to_uint8(y) if op.result == "codes" else y


@defines
def int8_conv(op: Int8Conv, x: Exact, weight: Exact, residual_scale: Exact | None = None, **epilogue: Exact) -> Exact:
    if residual_scale is not None:
        epilogue["residual"] = epilogue["residual"] * per_channel(residual_scale, x)
    y = conv(Conv(op.window, op.groups, activation="relu" if op.result == "rectified" else None), x, weight, **epilogue)
    return to_uint8(y) if op.result == "codes" else y


@defines
def int8_gelu_conv(op: Int8GeluConv, x: Exact, weight: Exact, scale: Exact, bias: Exact, **output: Exact) -> Exact:
    y = conv(Conv(op.window, op.groups, activation="gelu"), x, weight, scale=scale, bias=bias)
    return requantize(Requantize(op.result), y, output["output_scale"], output["output_bias"]) if output else y
