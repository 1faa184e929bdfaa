"""The activations and their derivatives, on vectors. NaN stays NaN.

Sigmoid is within 2e-7 of the exact value, and GELU within 4e-7.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from resrun.kernels.arguments import Activation
from resrun.kernels.intrinsics import row_ops
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.intrinsics.row_ops import TileRow
from resrun.kernels.intrinsics.simd import (
    LANES,
    Vector,
    absolute,
    at_most,
    exp2,
    fma,
    load,
    relu,
    splat,
    store,
    where_positive,
)
from resrun.kernels.intrinsics.tile_ops import PANEL

R = TypeVar("R")
Function = Callable[[Vector], Vector]

LOG2_E = math.log2(math.e)
TAIL_END = 12.98  # where `_normal_tail` reaches 2 ** -127, which is flushed to 0


@jit
def _inverse_sigmoid(x: Vector) -> Vector:
    return splat(1) + exp2(x * splat(-LOG2_E))


@jit
def sigmoid(x: Vector) -> Vector:
    return splat(1) / _inverse_sigmoid(x)


@jit
def silu(x: Vector) -> Vector:
    return x / _inverse_sigmoid(x)


@jit
def _normal_tail(size: Vector) -> Vector:
    """The chance that a standard normal value exceeds `size`, from 0 to TAIL_END. A minimax fit gives its logarithm."""
    series = fma(size, fma(size, splat(2.38614349e-5), splat(-0.00068933976)), splat(0.00782349881))
    series = fma(size, fma(size, series, splat(-0.0530276573)), splat(-0.459041522))
    return exp2(fma(size, fma(size, series, splat(-1.15112184)), splat(-1)))


@jit
def gelu(x: Vector) -> Vector:
    size = at_most(absolute(x), splat(TAIL_END))
    return fma(size * splat(-1), _normal_tail(size), relu(x))


@jit
def hardsigmoid(x: Vector) -> Vector:
    return at_most(relu(x + splat(3)), splat(6)) * splat(1 / 6)


@jit
def _hardswish(x: Vector) -> Vector:
    return x * hardsigmoid(x)


@jit
def _relu6(x: Vector) -> Vector:
    return at_most(relu(x), splat(6))


@jit
def _relu(x: Vector) -> Vector:
    return relu(x)


@jit
def _identity(x: Vector) -> Vector:
    return x


@jit
def with_activation(activation: int, loop: Callable[..., R], *arguments: Any) -> R:
    """Call `loop(function, *arguments)`. Each activation gets its own copy, which keeps its constants in registers."""
    if activation == Activation.NONE:
        return loop(_identity, *arguments)
    if activation == Activation.RELU:
        return loop(_relu, *arguments)
    if activation == Activation.SILU:
        return loop(silu, *arguments)
    if activation == Activation.GELU:
        return loop(gelu, *arguments)
    return loop(_hardswish, *arguments) if activation == Activation.HARDSWISH else loop(_relu6, *arguments)


@jit
def _call(function: Function, x: Vector) -> Vector:
    return function(x)


@jit
def activated(x: Vector, activation: int) -> Vector:
    return with_activation(activation, _call, x)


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
        density = exp2(size * size * splat(-LOG2_E / 2)) * splat(1 / math.sqrt(math.tau))
        at_minus_size = _normal_tail(size) - size * density
        return at_minus_size + where_positive(x, fma(at_minus_size, splat(-2), splat(1)))
    if activation == Activation.HARDSWISH:
        return hardsigmoid(x) + where_positive(splat(3) - absolute(x), x * splat(1 / 6))
    return where_positive(at_most(x, splat(6) - x), splat(1))
