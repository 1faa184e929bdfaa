"""What each kernel is told. This module needs no Numba, so that plans can be made without it.

A kernel is `kernel(arguments, task, scratch)`. Its tasks write disjoint outputs, and may run in any
order on any thread. Images are channels-last: x[image, row, column, channel].

In a kernel's bfloat16 form, the forward pass's activations are in 16 bits, and gradients stay floats. A direct
convolution then counts its input channels in pairs. Winograd's products stay in floats.
"""

from enum import IntEnum
from typing import NamedTuple

from resrun.kernels.pointer import ABSENT, Floats

Arguments = tuple[object, ...]


class Sliding(NamedTuple):
    """A window's walk over a batch of images."""

    images: int
    channels: int
    in_height: int
    in_width: int
    out_height: int
    out_width: int
    kernel_height: int
    kernel_width: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    pad_top: int
    pad_left: int


class Grouping(NamedTuple):
    """Which input channels feed which outputs.

    Each run of `span` outputs reads the same `depth` consecutive inputs. Where a run covers several
    groups, the packed weights hold zeros between channels that are not connected.

    A run is a vector; or a panel, which then holds only `span` outputs; or a single output. In the last case
    groups lie inside vectors, and row k of the weights is for the input whose channel is the output's xor k.
    """

    groups: int
    group_inputs: int
    group_outputs: int
    span: int
    depth: int


class ConvArgs(NamedTuple):
    x: Floats
    weights: Floats  # as `pack` writes them
    bias: Floats
    residual: Floats  # optional; laid out as y, and may be y
    y: Floats
    zeros: Floats  # one input pixel's worth, read in place of the padding
    window: Sliding
    grouping: Grouping
    y_image_step: int
    y_row_step: int
    y_pixel_step: int
    relu: int
    block_taps: int  # a cache block is this many taps ...
    block_depth: int  # ... of this many input channels
    row_tasks: int
    column_tasks: int
    rounded: Floats = ABSENT  # the result in bfloat16. The residual is so too, and y only holds sums between blocks
    gates: Floats = ABSENT  # [image, output]: factors of all but the residual


class Grid(NamedTuple):
    """The output's pixels as cells, with spare ones after each row and image, so that a tap is one offset for them all.

    x is copied to a plane of cells for each phase of the stride, with zeros for its padding. Where it can, one row's
    last padding is the next one's first. Where the window's rows are far apart, each has planes of its own instead.
    """

    height: int
    width: int
    phases_y: int
    phases_x: int
    phase_rows: int  # of x, from one phase to the next
    cells: int  # up to the last pixel
    reach: int  # how many cells further the last tap reads


class Blocking(NamedTuple):
    """How a convolution goes over its grid on AMX. Sizes are in 32-bit words, and a block is SQUARE cells."""

    grid: Grid
    pitch: int  # from one cell of a plane to the next
    plane: int  # from one plane to the next
    in_place: int  # so many of the first blocks lie in x as they would in a plane
    step: int  # the words that one product sums. It divides the depth
    panel_size: int
    band: int  # the panels that each block passes in turn


class MatrixConvArgs(NamedTuple):
    """Each panel's outputs share their inputs. Its sums are made whole at once."""

    conv: ConvArgs
    blocking: Blocking


VISITS_AHEAD = 4  # how far `sparse_conv` prefetches; no more than a tile's rows


class SparseConvArgs(NamedTuple):
    """One group, with a word of channels or more, in blocks that start at words. Its outputs fill whole strips."""

    conv: ConvArgs


class CountZerosArgs(NamedTuple):
    """choices = (1, 0) if at most the share `most_nonzero` of a fixed sample of x is not zero, else (0, 1)."""

    x: Floats
    choices: Floats
    words: int
    most_nonzero: float


class PackArgs(NamedTuple):
    """Weights in any strided layout -> packed[panel, tap, input, output in panel]."""

    weight: Floats
    scale: Floats  # optional, per output
    input_scale: Floats  # optional, per input
    packed: Floats
    grouping: Grouping
    kernel_height: int
    kernel_width: int
    group_step: int
    output_step: int
    input_step: int
    row_step: int
    column_step: int
    row_tasks: int = 1  # for each panel


WORK_FLOATS = 80 + 36 * 16  # scratch for transforming one patch: a table of offsets, and 36 vectors


class WinogradArgs(NamedTuple):
    """As ConvArgs. With fewer channels than a vector, it reads past them."""

    x: Floats
    weights: Floats  # as `pack_winograd` writes them
    bias: Floats
    residual: Floats
    y: Floats
    zeros: Floats
    window: Sliding
    grouping: Grouping
    relu: int
    row_tasks: int
    column_tasks: int


class WinogradPackArgs(NamedTuple):
    """Weights -> packed[point, panel, input, output in panel]."""

    layout: PackArgs
    taps: int  # along each side, 3 or 4. The layout may lack the fourth
    depth: int  # of a panel. The layout may have only some of those inputs


class PhasesArgs(NamedTuple):
    """y[image, row, column] = the 2x2 pixels of padded x from twice that row and column. `window` has y's size."""

    x: Floats
    y: Floats
    window: Sliding
    tasks: int


class PadArgs(NamedTuple):
    """Copies rows of floats, with zeros before and after each."""

    x: Floats
    y: Floats
    rows: int
    before: int
    length: int
    after: int
    tasks: int


class ConvertArgs(NamedTuple):
    """Floats to bfloat16, or back."""

    x: Floats
    y: Floats
    widens: int
    size: int
    tasks: int


class MaxPoolArgs(NamedTuple):
    x: Floats
    y: Floats
    window: Sliding
    tasks: int


class Counted(NamedTuple):
    """The padding on each side that counts towards an average's divisor."""

    top: int
    left: int
    bottom: int
    right: int


class AvgPoolArgs(NamedTuple):
    x: Floats
    y: Floats
    window: Sliding
    counted: Counted
    tasks: int


class AffineArgs(NamedTuple):
    """y = relu(x * scale + bias + residual), where each part is optional."""

    x: Floats
    scale: Floats
    bias: Floats
    residual: Floats
    y: Floats
    pixels: int
    channels: int
    relu: int
    tasks: int
    run_pixels: int  # each run of so many has its own scale and bias


class GlobalPoolArgs(NamedTuple):
    """y[image] = the mean over its pixels of x; of x * other; or of (x - centre[image]) ** 2."""

    x: Floats
    other: Floats  # optional
    centre: Floats  # optional
    y: Floats
    pixels: int  # of an image
    channels: int
    parts: int  # tasks for each image, which differ in channels


class StandardiseArgs(NamedTuple):
    """y = each filter with a mean of 0 and a variance of 1. With dy, the weight's gradient instead."""

    weight: Floats
    dy: Floats
    y: Floats
    filters: int
    length: int
    eps: float
    tasks: int


class FoldArgs(NamedTuple):
    weight: Floats
    bias: Floats
    mean: Floats
    variance: Floats
    offset: Floats  # optional
    out_scale: Floats
    out_bias: Floats
    channels: int
    eps: float


class SoftmaxArgs(NamedTuple):
    """One task per row."""

    x: Floats
    y: Floats
    classes: int


class Function(IntEnum):
    """As in `graph.tensor_ops`. FILL gives alpha."""

    ADD = 0
    MAXIMUM = 1
    MINIMUM = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    POW = 6
    COPY = 7
    FILL = 8
    LINEAR = 9
    POWER = 10
    ABS = 11
    EXP = 12
    LOG = 13
    SIGMOID = 14
    TANH = 15
    LEAKY_RELU = 16
    CLIP = 17
    STEP = 18
    ROUND = 19
    ERF = 20
    GELU = 21
    SILU = 22
    HARDSIGMOID = 23
    HARDSWISH = 24


class Axis(NamedTuple):
    """A loop's length, and its step in each tensor."""

    size: int
    y: int
    x: int
    other: int


class Loops(NamedTuple):
    """From the outermost. Columns are neighbours in y."""

    first: Axis
    second: Axis
    third: Axis
    fourth: Axis
    fifth: Axis
    rows: Axis
    columns: Axis


MAP_BLOCK = 128  # rows and columns that are visited together, so that a transposition stays in cache
REDUCE_COLUMNS = 64


class MapArgs(NamedTuple):
    """y = function(x, other)"""

    x: Floats
    other: Floats
    y: Floats
    function: int
    alpha: float
    beta: float
    loops: Loops
    blocks: int
    tasks: int


class ReduceArgs(NamedTuple):
    """y[outer, inner] = scale * the combination over `length` of x[outer, length, inner]"""

    x: Floats
    y: Floats
    function: int  # ADD, MAXIMUM or MINIMUM
    scale: float
    outer: int
    length: int
    inner: int
    tasks: int
