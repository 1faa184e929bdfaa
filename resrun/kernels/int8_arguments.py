"""What the int8 kernels are told. They read codes and weights a quad at a time, so their pointers step by 32 bits."""

from typing import NamedTuple

from resrun.kernels.arguments import Blocking, ConvArgs, Grouping, MaxPoolArgs, Sliding, WinogradArgs
from resrun.kernels.pointer import Floats

RUN_QUADS = 8  # `graph.int8_ops` bounds the weights so that this many steps cannot overflow 16 bits
UNFOLDED_ZERO = 128  # its `SIGNED_ZERO_POINT`


class Int8ConvArgs(NamedTuple):
    """In `conv`, input channels are counted in quads and output channels one by one. It has no cache blocks."""

    conv: ConvArgs
    scale: Floats
    residual_scale: Floats
    coded_residual: int
    coded_y: int
    wide: int
    panel_size: int = 0


class Int8MatrixConvArgs(NamedTuple):
    """As MatrixConvArgs."""

    ending: Int8ConvArgs
    blocking: Blocking


class Int8PackArgs(NamedTuple):
    """weight[output, input, tap] -> packed[panel, tap, quad of inputs, output in panel]. One task per panel.

    After each panel's weights come the values that its sums start from. If `wide` weights are summed in 16 bits,
    their place holds for each run the largest `run_energy` that allows it.
    """

    weight: Floats
    packed: Floats
    grouping: Grouping
    taps: int
    wide: int
    panel_size: int


WINOGRAD_SUM_BITS = 25  # its sums come out 9 * 64 times too large in 32 bits, so this many are left, and a sign


class Int8WinogradArgs(NamedTuple):
    """In `products`, input channels are counted in pairs. `ending` says what becomes of the sums."""

    products: WinogradArgs
    ending: Int8ConvArgs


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
    """y[image, padded row, output column] = the `length` codes of the padded row from where the window begins."""

    x: Floats
    scale: Floats
    y: Floats
    window: Sliding
    length: int
    row_floats: int  # of a padded row, in whole panels
    tasks: int


class PoolCodesArgs(NamedTuple):
    """Its channels are counted in quads."""

    pool: MaxPoolArgs


class RecodeArgs(NamedTuple):
    """y = x * scale + bias + residual * residual_scale, where x, the residual and y are each floats or codes."""

    x: Floats
    scale: Floats
    bias: Floats
    residual: Floats
    residual_scale: Floats
    y: Floats
    coded_x: int
    coded_residual: int
    coded_y: int
    pixels: int
    channels: int
    tasks: int
