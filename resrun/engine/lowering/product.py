"""One product of an image with weights: which kernel to use, and how to group, pack, block and split it."""

from dataclasses import dataclass

from resrun.engine.lowering.context import Context, ceil_div
from resrun.kernels.arguments import ConvArgs, Grouping, PackArgs, PadArgs, Sliding, WinogradArgs, WinogradPackArgs
from resrun.kernels.isa import InstructionSet
from resrun.kernels.pointer import ABSENT, Floats

FEW_CHANNELS = 8  # with fewer, changing taps costs more than one tap's arithmetic
TASK_TILES = 36  # with a block's depth, this keeps a task's inputs in the second-level cache
TABLE_ENTRIES = 1 << 14  # bounds a task's table of offsets when the window is large
TASK_PRODUCTS = 1 << 28  # some milliseconds, so that Ctrl-C is heard

# Winograd's weights are four times the size, so they pay only where many patches use each.
WINOGRAD_LEAST_CHANNELS = 32
WINOGRAD_MOST_FILTERS = 256 * 256
WINOGRAD_LEAST_PATCHES = 9


@dataclass(frozen=True)
class Product:
    """y = relu(conv(x, weights) + bias + residual), where `weights` says how they lie before packing."""

    x: Floats
    window: Sliding
    weights: PackArgs
    y: Floats
    y_steps: tuple[int, int, int]  # between images, rows and pixels
    bias: Floats = ABSENT
    residual: Floats = ABSENT
    relu: bool = False

    @property
    def outputs(self) -> int:
        return self.weights.grouping.groups * self.weights.grouping.group_outputs


def choose_grouping(isa: InstructionSet, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """Let a whole panel share its inputs, unless vectors that each read their own would do less work."""

    def with_span(span: int) -> Grouping:
        outputs = groups * group_outputs
        ends = ((first, min(first + span, outputs) - 1) for first in range(0, outputs, span))
        widest = max(last // group_outputs - first // group_outputs + 1 for first, last in ends)
        return Grouping(groups, group_inputs, group_outputs, span, widest * group_inputs)

    return min(with_span(isa.panel), with_span(isa.lanes), key=lambda grouping: grouping.depth)


def merges_rows(w: Sliding, groups: int) -> bool:
    return groups == 1 and w.channels < FEW_CHANNELS and w.kernel_width > 1 and w.dilation_x == 1 and w.pad_left >= 0


def merge_window_rows(c: Context, x: Floats, w: Sliding) -> tuple[Floats, Sliding]:
    """Make each row of the window one tap. Its pixels are adjacent in memory, once the padding is really there."""
    reach = (w.out_width - 1) * w.stride_x + w.kernel_width
    width = max(w.pad_left + w.in_width, reach)
    if width > w.in_width:
        rows, after = w.images * w.in_height, width - w.pad_left - w.in_width
        padded = c.temporary("padded", rows * width * w.channels)
        tasks = c.tasks(rows, width * w.channels)
        lengths = w.pad_left * w.channels, w.in_width * w.channels, after * w.channels
        c.emit(PadArgs(x, padded, rows, *lengths, tasks), tasks)
        x = padded
    return x, w._replace(in_width=width, kernel_width=1, pad_left=0)


def emit_product(c: Context, p: Product) -> None:
    (_emit_winograd if c.winograd and _suits_winograd(c.isa, p) else _emit_direct)(c, p)


def _packed(c: Context, p: Product, points: int) -> tuple[PackArgs, int, bool]:
    """A place for the packed weights, its number of panels, and whether it is written once or in every run."""
    panels, constant = ceil_div(p.outputs, c.isa.panel), c.is_constant("weight", "scale")
    floats = max(1, panels * points * p.weights.grouping.depth * c.isa.panel)
    packed = c.temporary(
        f"packed {points} from {p.weights.weight.index} by {c.node.inputs.get('scale')}", floats, constant=constant
    )
    return p.weights._replace(packed=packed), panels, constant


def _emit_direct(c: Context, p: Product) -> None:
    isa, x, w, g = c.isa, p.x, p.window, p.weights.grouping
    weights, panels, constant = _packed(c, p, w.kernel_height * w.kernel_width)
    c.emit(weights, panels, scratch_bytes=20 * isa.panel, constant=constant)
    if merges_rows(w, g.groups):
        g = choose_grouping(isa, 1, w.kernel_width * w.channels, p.outputs)
        x, w = merge_window_rows(c, x, w)

    # Blocks depend on the layer alone, so a sum's order and its rounding are the same for any batch or threads.
    taps = w.kernel_height * w.kernel_width
    block_depth = ceil_div(g.depth, ceil_div(g.depth, isa.block_depth))
    block_taps = max(1, ceil_div(taps, max(1, round(taps * g.depth / isa.block_depth))))

    tiles = ceil_div(w.images * w.out_height * w.out_width, isa.tile_rows)
    wanted = max(c.wanted_tasks, tiles * isa.tile_rows * p.outputs * taps * g.depth // TASK_PRODUCTS)
    most_tiles = max(1, min(TASK_TILES, TABLE_ENTRIES // (isa.tile_rows * (taps + 1))))
    row_tasks, column_tasks = split(tiles, most_tiles, panels, wanted)

    zeros = c.zeros(max(w.channels, g.depth, p.outputs, isa.panel))
    buffers = x, weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    table_entries = isa.tile_vectors + ceil_div(tiles, row_tasks) * isa.tile_rows * (taps + 1)
    arguments = ConvArgs(*buffers, w, g, *p.y_steps, p.relu, block_taps, block_depth, row_tasks, column_tasks)
    c.emit(arguments, row_tasks * column_tasks, scratch_bytes=8 * table_entries)


def split(tiles: int, most_tiles: int, panels: int, wanted: int) -> tuple[int, int]:
    """Tasks along rows and along columns. Columns go first, since tasks that differ in them share no weights."""
    row_tasks = ceil_div(tiles, most_tiles)
    column_tasks = min(panels, ceil_div(wanted, row_tasks))
    return min(tiles, max(row_tasks, ceil_div(wanted, column_tasks))), column_tasks


def _patches(w: Sliding) -> int:
    return ceil_div(w.out_height, 4) * ceil_div(w.out_width, 4)


def _suits_winograd(isa: InstructionSet, p: Product) -> bool:
    w = p.window
    return (
        (w.kernel_height, w.kernel_width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) == (3, 3, 1, 1, 1, 1)
        and p.weights.grouping.groups == 1
        and p.y_steps == (w.out_height * w.out_width * p.outputs, w.out_width * p.outputs, p.outputs)
        and w.channels % isa.lanes == p.outputs % isa.panel == 0
        and min(w.channels, p.outputs) >= WINOGRAD_LEAST_CHANNELS
        and w.channels * p.outputs <= WINOGRAD_MOST_FILTERS
        and min(w.out_height, w.out_width) >= 4
        and _patches(w) >= WINOGRAD_LEAST_PATCHES
    )


def _emit_winograd(c: Context, p: Product) -> None:
    isa, w = c.isa, p.window
    weights, panels, constant = _packed(c, p, 36)
    c.emit(WinogradPackArgs(weights), panels, scratch_bytes=4 * (14 * isa.panel + 18 * isa.lanes), constant=constant)

    # A task reads all of its weights once, so wider layers need more patches to pay for them.
    tiles, most_tiles = ceil_div(w.images * _patches(w), isa.tile_rows), max(2, w.channels // 42)
    # Tasks that differ in columns each transform the same input, so there are no more of them than threads.
    row_tasks, column_tasks = split(tiles, most_tiles, panels, c.threads)
    rows, columns = ceil_div(tiles, row_tasks) * isa.tile_rows, ceil_div(panels, column_tasks) * isa.panel
    zeros = c.zeros(max(w.channels, p.outputs))
    buffers = p.x, weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    c.emit(
        WinogradArgs(*buffers, w, p.outputs, p.relu, row_tasks, column_tasks),
        row_tasks * column_tasks,
        scratch_bytes=4 * (80 + 36 * (48 + rows * (w.channels + columns))),
    )
