"""The kernels' arguments. This module does not import Numba, so that plans can be made without it.

A kernel is called as `kernel(arguments, task, scratch)`. Its tasks write disjoint outputs, and may run in any order on
any thread. Feature maps are channels-last: x[image, row, column, channel].

In a kernel's bfloat16 build, `Activations` are bfloat16, and gradients stay float32. Direct convolution then counts its
input channels in pairs. Winograd's products stay in float32.
"""

from enum import IntEnum
from typing import NamedTuple

from resrun.kernels.pointer import ABSENT, Activations, AnyFloats, Floats

Arguments = tuple[object, ...]


class Activation(IntEnum):
    """What an epilogue ends with."""

    NONE = 0
    RELU = 1
    RELU6 = 2
    HARDSWISH = 3
    SILU = 4
    GELU = 5

    @classmethod
    def named(cls, name: str | None) -> "Activation":
        return cls[(name or "none").upper()]


class Geometry(NamedTuple):
    """The input size, output size and window of a convolution or a pooling."""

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

    # Compiled kernels can read only fields. Properties and methods are for the lowering.
    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width

    @property
    def pixels(self) -> int:
        return self.images * self.out_height * self.out_width

    def output_strides(self, channels: int) -> tuple[int, int, int]:
        return self.out_height * self.out_width * channels, self.out_width * channels, channels


class Grouping(NamedTuple):
    """Which input channels feed which outputs in a grouped convolution.

    Each `span` consecutive outputs read the same `depth` consecutive inputs. If those outputs belong to several groups,
    the packed weights hold zeros between unconnected channels. `span` is a vector's width, a panel's, or 1. With 1,
    groups are narrower than a vector, and weight row k multiplies the input channel (output xor k).
    """

    groups: int
    group_inputs: int
    group_outputs: int
    span: int
    depth: int

    @property
    def outputs(self) -> int:
        return self.groups * self.group_outputs

    @property
    def is_depthwise(self) -> bool:
        return self.span == self.depth == 1


class ConvArgs(NamedTuple):
    x: Activations
    weights: Floats  # as `pack` writes them
    bias: Floats
    residual: AnyFloats  # optional; has the output's dtype and layout, and may be the output itself
    y: Floats
    zeros: Floats  # at least one input pixel of zeros, which is read in place of the padding
    window: Geometry
    grouping: Grouping
    y_image_stride: int
    y_row_stride: int
    y_pixel_stride: int
    activation: int
    block_taps: int  # a cache block is this many taps ...
    block_depth: int  # ... of this many input channels
    row_tasks: int
    column_tasks: int
    y_bfloat16: Activations = ABSENT  # if given, the output; y then holds only partial sums between cache blocks
    gates: Floats = ABSENT  # optional [image, output] squeeze-and-excitation scales, applied before the residual


class Bands(NamedTuple):
    """How a depthwise kernel divides each image by rows, and stages a band's padded input.

    The layout is staged[plane, row, phase, column, lane]. A plane holds one vector of channels, and a phase those
    columns that are a stride apart.
    """

    rows: int  # of output; an image's last band may have fewer
    per_image: int
    height: int  # of the staged input
    width: int  # of one phase
    planes: int
    plane: int  # floats from one plane to the next


class ExpansionArgs(NamedTuple):
    """A convolution that runs inside another kernel. Its window is one column, unpadded. Sizes count 32-bit words."""

    weights: Floats
    bias: Floats
    depth: int
    taps: int
    tap_stride: int
    activation: int


class Strides(NamedTuple):
    image: int
    row: int
    pixel: int


class DepthwiseArgs(NamedTuple):
    """As ConvArgs. If `expansion` has weights, x is that layer's input, and the window's input is its output."""

    x: Activations
    weights: Floats
    bias: Floats
    residual: Activations
    y: Activations
    band_sums: Floats  # optional [image, band, channel] sums of y, for a global pool
    window: Geometry
    bands: Bands
    x_strides: Strides  # of the window's input pixels or, with an expansion, of the windows that make them
    y_strides: Strides
    activation: int
    expansion: ExpansionArgs
    column_tasks: int  # for each band


class ProjectionArgs(NamedTuple):
    """A plain 1x1 convolution with one column task. Its input is conv.x after `expansion`."""

    conv: ConvArgs
    expansion: ExpansionArgs


class Grid(NamedTuple):
    """A padded numbering of the output pixels ("cells"), in which each tap reads at a constant offset, as AMX needs.

    x is copied to one zero-padded plane of cells for each phase of the stride. Where possible, adjacent rows share
    their padding. With a large dilation, each row of the window gets planes of its own.
    """

    height: int
    width: int
    phases_y: int
    phases_x: int
    phase_rows: int  # rows of x from one phase to the next
    cells: int  # up to the last pixel
    reach: int  # how many cells beyond the first tap the last tap reads


class Blocking(NamedTuple):
    """How an AMX convolution traverses its grid. Sizes are in 32-bit words, and a block is SQUARE cells."""

    grid: Grid
    pitch: int  # from one cell of a plane to the next
    plane: int  # from one plane to the next
    in_place: int  # this many leading blocks are read from x directly, without a copy
    step: int  # the words of depth that one AMX instruction sums; it divides the depth
    panel_size: int
    band: int  # the panels that are kept in cache while every block is multiplied by them


class MatrixConvArgs(NamedTuple):
    """A convolution on AMX. All outputs of a panel read the same inputs, and the depth has no cache blocks."""

    conv: ConvArgs
    blocking: Blocking


class SparseConvArgs(NamedTuple):
    """Requires one group, at least 64 input channels, cache blocks in multiples of 64, and whole strips of outputs."""

    conv: ConvArgs


class CountZerosArgs(NamedTuple):
    """flags = (1, 0) if at most the fraction `max_density` of a fixed sample of x is nonzero, else (0, 1)."""

    x: Activations
    flags: Floats
    words: int
    max_density: float


class PackArgs(NamedTuple):
    """Weights in any strided layout -> packed[panel, tap, input, output in panel]."""

    weight: Floats
    scale: Floats  # optional, per output
    input_scale: Floats  # optional, per input
    packed: Floats
    grouping: Grouping
    kernel_height: int
    kernel_width: int
    group_stride: int
    output_stride: int
    input_stride: int
    row_stride: int
    column_stride: int
    row_tasks: int = 1  # for each panel


class WinogradArgs(NamedTuple):
    """As ConvArgs. If x has fewer channels than a vector, the kernel reads past its end."""

    x: Activations
    weights: Floats  # as `pack_winograd` writes them
    bias: Floats
    residual: Activations
    y: Activations
    zeros: Floats
    window: Geometry
    grouping: Grouping
    activation: int
    row_tasks: int
    column_tasks: int


class WinogradPackArgs(NamedTuple):
    """Weights -> packed[point, panel, input, output in panel]."""

    layout: PackArgs
    taps: int  # along each side, 3 or 4. If `layout` has only 3, the fourth is zero
    depth: int  # input channels in a packed panel, of which `layout` may fill only some


class PhasesArgs(NamedTuple):
    """Space-to-depth: each pixel of y is a 2x2 block of the padded x. `window` has y's size as its output size."""

    x: Floats
    y: Floats
    window: Geometry
    tasks: int


class PadArgs(NamedTuple):
    """Copies images whose rows have `length` floats, with zeros on every side."""

    x: Floats
    y: Floats
    images: int
    top: int
    height: int
    bottom: int
    before: int
    length: int
    after: int
    tasks: int


class CastArgs(NamedTuple):
    """Casts float32 to bfloat16, or the reverse."""

    x: AnyFloats
    y: AnyFloats
    to_float32: int
    size: int
    tasks: int


class MaxPoolArgs(NamedTuple):
    x: Activations
    y: Activations
    window: Geometry
    tasks: int


class CountedPadding(NamedTuple):
    """The padding on each side that an average pool counts in its divisor, as with `count_include_pad`."""

    top: int
    left: int
    bottom: int
    right: int


class AvgPoolArgs(NamedTuple):
    x: Floats
    y: Floats
    window: Geometry
    counted: CountedPadding
    tasks: int


class AffineArgs(NamedTuple):
    """y = activation(x * scale + bias + residual), where the scale, the bias and the residual are optional."""

    x: Activations
    scale: Floats
    bias: Floats
    residual: Activations
    y: Activations
    pixels: int
    channels: int
    activation: int
    tasks: int
    run_pixels: int  # pixels that share a scale and a bias: all of them, or one image's for a gate


class GlobalPoolArgs(NamedTuple):
    """y[image] = scale * the sum over its pixels of x; of x * other; or of (x - centre[image]) ** 2."""

    x: Activations
    other: Floats  # optional
    centre: Floats  # optional
    y: Floats
    pixels: int  # of an image
    channels: int
    splits: int  # tasks for each image, each with its own range of channels
    scale: float


class LayerNormArgs(NamedTuple):
    x: Activations
    weight: Floats
    bias: Floats
    y: Activations
    eps: float
    pixels: int
    channels: int
    tasks: int


class StandardiseArgs(NamedTuple):
    """y = each filter, normalised to mean 0 and variance 1. If dy is given, y is the weight's gradient instead."""

    weight: Floats
    dy: Floats
    y: Floats
    filters: int
    length: int
    eps: float
    tasks: int


class FoldArgs(NamedTuple):
    weight: Floats
    bias: Floats  # optional, together with the mean and the variance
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
    """One loop's length, and its stride in each of the three tensors."""

    size: int
    y: int
    x: int
    other: int


class Loops(NamedTuple):
    """Nested loops, from the outermost. `columns` has stride 1 in y."""

    first: Axis
    second: Axis
    third: Axis
    fourth: Axis
    fifth: Axis
    rows: Axis
    columns: Axis


ELEMENTWISE_BLOCK = 128  # rows and columns that are visited together, so that a transposition stays in cache
REDUCE_COLUMNS = 64


class ElementwiseArgs(NamedTuple):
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


class ResizeAxis(NamedTuple):
    """One direction of a resize. The range `begin` to `end` of `side` pixels becomes `scaled` pixels."""

    side: int
    begin: float
    end: float
    scaled: int
    first: int  # of the scaled pixels that are kept ...
    kept: int  # ... and their number
    most_taps: int  # source pixels that one of them reads
    most_read: int  # source pixels that they all read


class ResizeArgs(NamedTuple):
    """Addresses are plain numbers here and in `NormalizeArgs`, as these two kernels run outside any plan."""

    picture: int  # rows of 4-byte pixels: red, green, blue and a spare byte
    kept: int  # rows of 3-byte pixels
    across: ResizeAxis
    down: ResizeAxis
    radius: int  # of the filter: 1 is bilinear, and 2 is bicubic
    down_first: int  # the order of the two passes, each of which rounds to bytes
    mirrored: int


class Scaling(NamedTuple):
    """An output channel is the pixels' byte number `channel`, times `scale`, minus `shift`."""

    channel: int
    scale: float
    shift: float


class NormalizeArgs(NamedTuple):
    pixels: int  # of 3 bytes each
    y: int  # float32
    length: int  # in pixels
    channels_last: int
    first: Scaling
    second: Scaling
    third: Scaling
