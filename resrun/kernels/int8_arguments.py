"""The int8 kernels' arguments. Activations and weights are read a quad (4 bytes) at a time, as are their pointers."""

from typing import NamedTuple

from resrun.kernels.arguments import Blocking, ConvArgs, Geometry, Grouping, MaxPoolArgs, WinogradArgs
from resrun.kernels.pointer import ABSENT, Floats

RUN_QUADS = 8  # a "run" of this many quads cannot overflow int16, given `graph.int8_ops`'s bound on the weights
SIGNED_ZERO_POINT = 128  # as in `graph.int8_ops`


class Int8ConvArgs(NamedTuple):
    """In `conv`, input channels are counted in quads, and output channels singly. There are no cache blocks."""

    conv: ConvArgs
    scale: Floats
    residual_scale: Floats
    output_scale: Floats  # with the output bias, quantizes the result of a GELU
    output_bias: Floats
    uint8_residual: int
    uint8_y: int
    wide: int
    panel_size: int = 0
    turn: int = 0  # the task at which the threads that claim from the two ends are expected to meet
    next_first: Floats = ABSENT  # the weights of the next step's first task
    next_last: Floats = ABSENT  # and of its last
    next_size: int = 0  # how much of those to prefetch


class Int8MatrixConvArgs(NamedTuple):
    """As MatrixConvArgs."""

    epilogue: Int8ConvArgs
    blocking: Blocking


class Int8PackArgs(NamedTuple):
    """weight[output, input, tap] -> packed[panel, tap, quad of inputs, output in panel]. One task per panel.

    Each panel's weights are followed by the initial values of its sums. For `wide` weights on a CPU that sums in int16,
    they are followed instead by each run's limit on `run_squared_norm`, below which it cannot overflow.
    """

    weight: Floats
    packed: Floats
    grouping: Grouping
    taps: int
    wide: int
    panel_size: int


WINOGRAD_SUM_BITS = 25  # int8 Winograd scales its int32 sums by 9 * 64, which leaves this many bits and a sign


class Int8WinogradArgs(NamedTuple):
    """In `products`, input channels are counted in pairs. `epilogue` says how the sums are requantized."""

    products: WinogradArgs
    epilogue: Int8ConvArgs


class Int8WinogradPackArgs(NamedTuple):
    """weight[output, input, tap] -> packed[point, panel, pair of inputs, output in panel]. One task per panel."""

    weight: Floats
    packed: Floats
    outputs: int
    pairs: int


class QuantizeArgs(NamedTuple):
    x: Floats
    scale: Floats
    y: Floats
    pixels: int
    channels: int
    tasks: int


class UnfoldArgs(NamedTuple):
    """im2col along the width: y[image, padded row, output column] = `length` quantized values of that row of x."""

    x: Floats
    scale: Floats
    y: Floats
    window: Geometry
    length: int
    row_floats: int  # of a padded row, in whole panels
    tasks: int


class Uint8MaxPoolArgs(NamedTuple):
    """The window's channels are counted in quads."""

    pool: MaxPoolArgs


class RequantizeArgs(NamedTuple):
    """y = x * scale + bias + residual * residual_scale, where x, the residual and y are each float32 or uint8."""

    x: Floats
    scale: Floats
    bias: Floats
    residual: Floats
    residual_scale: Floats
    y: Floats
    uint8_x: int
    uint8_residual: int
    uint8_y: int
    pixels: int
    channels: int
    tasks: int
