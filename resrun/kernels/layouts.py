"""How each kernel divides its thread's scratch memory into regions.

A layout lists the regions in order: an int is that many floats, and a `Table` is that many int64 values. The lowering
calls a layout function for the largest task, to size the memory. The kernel calls it for its own task, and `carve`
turns the result into pointers. So these functions run in Python and in Numba alike.
"""

from typing import Any, NamedTuple

from resrun.kernels.arguments import Bands, Blocking, ConvArgs, Geometry, ResizeArgs
from resrun.kernels.isa import CACHE_LINE, MASK_BITS, MATRIX, SQUARE
from resrun.system.counting import ceil_div

VISITS_AHEAD = 4  # pixels that `sparse_conv` prefetches ahead; at most a tile's rows
CELLS_AHEAD = 16  # cells that `matrix_weight_grad` prefetches ahead
SPARSE_SIDE = 256  # the most inputs and outputs of a `sparse_weight_grad` task, whose sums then stay in L2
SPARSE_PITCH = SPARSE_SIDE + CACHE_LINE  # between that kernel's copied rows, so that they use different cache sets
NORMALISED_PIXELS = 16  # that LayerNorm takes at once, so that their chains of dependent instructions overlap
POINTS = 36  # of a 6x6 Winograd patch
WORK_FLOATS = 80 + POINTS * 16  # holds `patch_transform`


class Table(NamedTuple):
    length: int


Layout = tuple[Any, ...]


def packed_panel(rows: int, panel: int) -> int:
    """Floats from one panel of packed weights to the next. The spare line puts panels on different cache sets."""
    return rows * panel + CACHE_LINE


def two_rows(length: int) -> Layout:
    return length, length


def moments(channels: int) -> Layout:
    """Sums, sums of squares, and the values that they are taken about."""
    return channels, channels, channels


def layer_norm(summed_channels: int) -> Layout:
    """Some pixels' means and inverse deviations; in the backward pass, recent sums for the bias and the weight."""
    return NORMALISED_PIXELS, NORMALISED_PIXELS, summed_channels, summed_channels


def pack(staged_rows: int, panel: int) -> Layout:
    """Each output's scale, filter offset and first packed row; rows of weights that await another step."""
    return panel, Table(panel), Table(panel), staged_rows * panel


def pack_winograd(panel: int, lanes: int) -> Layout:
    """`pack`'s regions, staging one input's 4x4 taps; the filter after its first 1-D transform."""
    scales, filters, first_rows, taps = pack(16, panel)
    return scales, filters, first_rows, taps, 24 * lanes


def pack_int8_winograd(panel: int, lanes: int) -> Layout:
    """One pair of inputs' 3x3 taps; the filter after its first 1-D transform."""
    return 9 * panel, 18 * lanes


def unfold(row_floats: int) -> Layout:
    """A padded image row, its scales, and the row in uint8."""
    return row_floats, row_floats, row_floats // 4


def conv(rows: int, taps: int, vectors: int) -> Layout:
    """Each vector's first input channel; each pixel's offset in y, in the gates, and in x for each tap."""
    return Table(vectors), Table(rows), Table(rows), Table(rows * taps)


def depthwise(w: Geometry, b: Bands, panel: int, totals: int, tile_rows: int) -> Layout:
    """The band; a row of sums; running totals; each input pixel's offset in a plane and in x; the runs of taps."""
    inputs = Table(b.height * w.stride_x * b.width + tile_rows)
    return b.planes * b.plane, b.width * panel, totals, inputs, inputs, Table(3 * w.kernel_height * w.kernel_width)


def projection(rows: int, words: int) -> Layout:
    """The staged input; each pixel's offset in x and in that; and the start of `conv`'s regions."""
    return ceil_div(rows * words, CACHE_LINE) * CACHE_LINE, Table(rows), Table(rows), 0


def sparse_conv(a: ConvArgs, rows: int, taps: int, strip: int) -> Layout:
    """Partial sums; each pixel's offset in y, in x for each tap, and in the gates; a block's mask offsets and masks."""
    visits = a.block_taps * a.block_depth // MASK_BITS * rows + VISITS_AHEAD
    return rows * strip, Table(rows), Table(rows * taps), Table(rows), Table(visits), Table(visits)


def masked_conv(rows: int, taps: int, span: int, lanes: int) -> Layout:
    """A vector of sums for each output; each pixel's offset in y, mask, offset for one tap, and offsets for all."""
    return rows * span * lanes, Table(rows), Table(rows), Table(rows), Table(rows * taps)


def int8_conv(rows: int, taps: int, vectors: int, runs: int, tile_floats: int) -> Layout:
    """A tile's sums; each vector's first input; each pixel's offset in y, and in x for each tap; each run's norm."""
    return tile_floats, Table(vectors), Table(rows), Table(rows * taps), Table(runs)


def matrix_conv(b: Blocking, steps: int, cells: int, panel: int) -> Layout:
    """Two blocks' sums; the copied input; each AMX product's offset in it; each cell's offset in y and run length."""
    planes = b.grid.phases_y * b.grid.phases_x * b.plane
    return SQUARE * panel, SQUARE * panel, planes, Table(steps), Table(cells), Table(cells)


def patch_transform() -> Layout:
    """The offsets of a Winograd patch's pixels, and its vectors after the first 1-D transform."""
    return Table(40), POINTS * 16


def winograd(rows: int, inputs: int, outputs: int) -> tuple[Layout, tuple[int, int]]:
    """Work space, transformed inputs and sums; and the last two's strides between points, padded against aliasing."""
    input_stride, sum_stride = rows * inputs + CACHE_LINE, rows * outputs + CACHE_LINE
    return (WORK_FLOATS, POINTS * input_stride, POINTS * sum_stride), (input_stride, sum_stride)


def weight_grad(pixels: int, tiles: int, tile_rows: int, panel: int) -> tuple[Layout, int]:
    """A block's packed x, its packed dy, and its windows' corners; and the stride between the tiles of dy."""
    tile_stride = pixels * tile_rows + CACHE_LINE
    return (pixels * panel, tiles * tile_stride, Table(3 * pixels)), tile_stride


def sparse_weight_grad(inputs: int, outputs: int) -> Layout:
    """64 pixels of x and of dy; each input's mask, in two 32-bit words; the pixels' offsets; the lines to prefetch."""
    rows, lines = MASK_BITS * SPARSE_PITCH, MASK_BITS * ((inputs + outputs) // CACHE_LINE)
    return rows, rows, inputs, inputs, Table(MASK_BITS), Table(lines)


def winograd_weight_grad(
    patches: int, runs: int, outputs: int, panels: int, tile_rows: int, panel: int
) -> tuple[Layout, tuple[int, int, int, int]]:
    """Work space, operands and sums; and the strides of x's panels, dy's patches, and the last two regions' points.

    At each point, the operands are inputs[run, panel, patch, column] and then gradients[patch, run, output].
    """
    panel_stride, patch_stride = patches * panel + CACHE_LINE, runs * outputs + CACHE_LINE
    operands = runs * panels * panel_stride + patches * patch_stride + CACHE_LINE
    sums = runs * ceil_div(outputs, tile_rows) * panels * tile_rows * panel + CACHE_LINE
    return (WORK_FLOATS, POINTS * operands, POINTS * sums), (panel_stride, patch_stride, operands, sums)


def stem_weight_grad(
    patches: int, channels: int, panels: int, tile_rows: int, panel: int, lanes: int
) -> tuple[Layout, tuple[int, int, int]]:
    """Work space, transformed x, transformed dy and sums; and the last three's strides between points."""
    inputs, gradients = patches * ceil_div(channels, lanes) * lanes + CACHE_LINE, patches * panel + CACHE_LINE
    sums = ceil_div(channels, tile_rows) * tile_rows * panel
    return (WORK_FLOATS, POINTS * inputs, POINTS * gradients, panels * POINTS * sums), (inputs, gradients, sums)


def matrix_weight_grad(words: int, reach: int, row_squares: int, plane_floats: int) -> Layout:
    """A matrix that is being transposed; the copied dy; the copied x; each cell's offset in x or dy."""
    rows = row_squares * SQUARE * (words + CACHE_LINE)
    return MATRIX * MATRIX, rows, plane_floats, Table(2 * words + reach + CELLS_AHEAD)


def resize(a: ResizeArgs, lanes: int) -> Layout:
    """Each axis's filters, a transposed band of rows, two tiles, and the picture between the two passes."""
    across, down = a.across, a.down
    between = across.most_read * down.kept if a.down_first else across.kept * down.most_read
    filters = Table(across.kept * (2 + across.most_taps)), Table(down.kept * (2 + down.most_taps))
    return filters[0], filters[1], lanes * (across.most_read + lanes), lanes * lanes, lanes * lanes, between
