"""Convolution and dense layers: how to group, pack, block and split them."""

from resrun.engine.lowering.context import Context, rule, sliding
from resrun.graph.ops import Conv, Dense, Window
from resrun.kernels.arguments import ConvArgs, Grouping, PackArgs, PadArgs, Sliding
from resrun.kernels.isa import InstructionSet
from resrun.kernels.pointer import ABSENT, Floats

FEW_CHANNELS = 8  # with fewer, changing taps costs more than one tap's arithmetic
TASK_TILES = 36  # with a block's depth, this keeps a task's inputs in the second-level cache
TABLE_ENTRIES = 1 << 14  # bounds a task's table of offsets when the window is large
TASK_PRODUCTS = 1 << 28  # some milliseconds, so that Ctrl-C is heard


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@rule
def conv(op: Conv, c: Context) -> None:
    _forward(c, sliding(op.window, c.shape("x")), op.groups, op.relu)


@rule
def dense(op: Dense, c: Context) -> None:
    _forward(c, sliding(Window((1, 1)), (*c.shape("x"), 1, 1)), 1, op.relu)


def _forward(c: Context, w: Sliding, groups: int, relu: bool) -> None:
    outputs, group_inputs = c.shape("weight")[:2]
    grouping = choose_grouping(c.isa, groups, group_inputs, outputs // groups)
    taps = w.kernel_height * w.kernel_width
    layout = PackArgs(
        c.input("weight"),
        c.input("scale"),
        ABSENT,
        grouping,
        w.kernel_height,
        w.kernel_width,
        group_step=grouping.group_outputs * group_inputs * taps,
        output_step=group_inputs * taps,
        input_step=taps,
        row_step=w.kernel_width,
        column_step=1,
    )
    weights = emit_pack(c, layout, "packed")
    x = c.input("x")
    if merges_rows(w, groups):
        x, w = merge_window_rows(c, x, w)
        grouping = choose_grouping(c.isa, 1, layout.kernel_width * group_inputs, outputs)
    y_steps = w.out_height * w.out_width * outputs, w.out_width * outputs, outputs
    y = c.output(overwriting=("residual",))
    emit_conv(c, x, weights, y, w, grouping, y_steps, bias=c.input("bias"), residual=c.input("residual"), relu=relu)


def choose_grouping(isa: InstructionSet, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """Let a whole panel share its inputs, unless vectors that each read their own would do less work."""

    def with_span(span: int) -> Grouping:
        outputs = groups * group_outputs
        ends = ((first, min(first + span, outputs) - 1) for first in range(0, outputs, span))
        widest = max(last // group_outputs - first // group_outputs + 1 for first, last in ends)
        return Grouping(groups, group_inputs, group_outputs, span, widest * group_inputs)

    return min(with_span(isa.panel), with_span(isa.lanes), key=lambda grouping: grouping.depth)


def merges_rows(w: Sliding, groups: int) -> bool:
    return groups == 1 and w.channels < FEW_CHANNELS and w.kernel_width > 1 and w.dilation_x == 1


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


def emit_pack(c: Context, layout: PackArgs, purpose: str) -> Floats:
    """Pack the node's weights: once, or in every run if they can change."""
    g, constant = layout.grouping, c.is_constant("weight", "scale")
    panels = ceil_div(g.groups * g.group_outputs, c.isa.panel)
    floats = panels * layout.kernel_height * layout.kernel_width * g.depth * c.isa.panel
    packed = c.temporary(f"{purpose}*{c.node.inputs.get('scale', 1)}", floats, constant=constant)
    c.emit(layout._replace(packed=packed), panels, scratch_bytes=20 * c.isa.panel, constant=constant)
    return packed


def emit_conv(
    c: Context,
    x: Floats,
    weights: Floats,
    y: Floats,
    w: Sliding,
    g: Grouping,
    y_steps: tuple[int, int, int],
    *,
    bias: Floats = ABSENT,
    residual: Floats = ABSENT,
    relu: bool = False,
) -> None:
    isa, taps, outputs = c.isa, w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    # Blocks depend on the layer alone, so a sum's order and its rounding are the same for any batch or threads.
    block_depth = ceil_div(g.depth, ceil_div(g.depth, isa.block_depth))
    tap_blocks = max(1, round(taps * g.depth / isa.block_depth))
    block_taps = max(1, ceil_div(taps, tap_blocks))

    tiles, panels = ceil_div(w.images * w.out_height * w.out_width, isa.tile_rows), ceil_div(outputs, isa.panel)
    wanted = max(c.wanted_tasks, tiles * isa.tile_rows * outputs * taps * g.depth // TASK_PRODUCTS)
    row_tasks = ceil_div(tiles, max(1, min(TASK_TILES, TABLE_ENTRIES // (isa.tile_rows * (taps + 1)))))
    column_tasks = min(panels, ceil_div(wanted, row_tasks))
    row_tasks = min(tiles, max(row_tasks, ceil_div(wanted, column_tasks)))

    zeros = c.zeros(max(w.channels, g.depth, outputs, isa.panel))
    bias = zeros if bias is ABSENT else bias
    blocking = block_taps, block_depth, row_tasks, column_tasks
    table_entries = isa.tile_vectors + ceil_div(tiles, row_tasks) * isa.tile_rows * (taps + 1)
    arguments = ConvArgs(x, weights, bias, residual, y, zeros, w, g, *y_steps, relu, *blocking)
    c.emit(arguments, row_tasks * column_tasks, scratch_bytes=8 * table_entries)
