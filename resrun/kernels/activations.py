"""The activations and their derivatives, on vectors. NaN stays NaN.

The polynomials are minimax fits. Sigmoid is within 2e-7 of the exact value, and GELU within 4e-7.
"""

import math

from resrun.kernels.arguments import Activation
from resrun.kernels.intrinsics import row_ops
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.intrinsics.row_ops import TileRow
from resrun.kernels.intrinsics.simd import (
    EXPONENT_SHIFT,
    LANES,
    Vector,
    absolute,
    at_least,
    at_most,
    fma,
    load,
    power_of_two,
    relu,
    splat,
    store,
    where_positive,
)
from resrun.kernels.intrinsics.tile_ops import PANEL

LOG2_E = math.log2(math.e)
TAIL_END = 12.98  # where `_normal_tail` reaches 2 ** -127, which `_exp2` takes as 0


@jit
def _exp2(x: Vector) -> Vector:
    """2 ** x, for x from -127 to 128."""
    rest = x - ((x + splat(EXPONENT_SHIFT)) - splat(EXPONENT_SHIFT))
    series = fma(rest, splat(0.001326473895), splat(0.009671516716))
    series = fma(rest, fma(rest, series, splat(0.05550733581)), splat(0.2402224243))
    return fma(rest, fma(rest, series, splat(0.6931470037)), splat(1)) * power_of_two(x)


@jit
def _inverse_sigmoid(x: Vector) -> Vector:
    return splat(1) + _exp2(at_most(at_least(x * splat(-LOG2_E), splat(-127)), splat(128)))


@jit
def sigmoid(x: Vector) -> Vector:
    return splat(1) / _inverse_sigmoid(x)


@jit
def silu(x: Vector) -> Vector:
    return x / _inverse_sigmoid(x)


@jit
def _normal_tail(size: Vector) -> Vector:
    """The chance that a standard normal value exceeds `size`, from 0 to TAIL_END. The polynomial is its logarithm."""
    series = fma(size, fma(size, splat(2.38614349e-5), splat(-0.00068933976)), splat(0.00782349881))
    series = fma(size, fma(size, series, splat(-0.0530276573)), splat(-0.459041522))
    return _exp2(fma(size, fma(size, series, splat(-1.15112184)), splat(-1)))


@jit
def gelu(x: Vector) -> Vector:
    size = at_most(absolute(x), splat(TAIL_END))
    return relu(x) - size * _normal_tail(size)


@jit
def hardsigmoid(x: Vector) -> Vector:
    return at_most(relu(x + splat(3)), splat(6)) * splat(1 / 6)


@jit
def activated(x: Vector, activation: int) -> Vector:
    if activation <= Activation.RELU:
        return relu(x) if activation else x
    if activation == Activation.SILU:
        return silu(x)
    if activation == Activation.GELU:
        return gelu(x)
    return x * hardsigmoid(x) if activation == Activation.HARDSWISH else at_most(relu(x), splat(6))


@jit
def activated_row(row: TileRow, activation: int) -> TileRow:
    if activation <= Activation.RELU:
        return row_ops.relu_row(row) if activation else row
    values = row_ops.spilled_row(row)
    for at in range(0, PANEL, LANES):
        store(values + at, activated(load(values + at, LANES), activation), LANES)
    return row_ops.load_row(values, PANEL)


@jit
def derivative(x: Vector, activation: int) -> Vector:
    """The derivative at x of any activation but the ReLU, whose gradient is taken from its output."""
    if activation == Activation.SILU:
        share = sigmoid(x)
        return fma(x * share, splat(1) - share, share)
    if activation == Activation.GELU:
        size = at_most(absolute(x), splat(TAIL_END))
        density = _exp2(size * size * splat(-LOG2_E / 2)) * splat(1 / math.sqrt(math.tau))
        at_minus_size = _normal_tail(size) - size * density
        return at_minus_size + where_positive(x, fma(at_minus_size, splat(-2), splat(1)))
    if activation == Activation.HARDSWISH:
        return hardsigmoid(x) + where_positive(splat(3) - absolute(x), x * splat(1 / 6))
    return where_positive(at_most(x, splat(6) - x), splat(1))
