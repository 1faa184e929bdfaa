"""Where Winograd's method pays, and how its work is cut."""

from collections.abc import Iterator
from itertools import product

from resrun.engine.lowering.context import Context, is_half
from resrun.engine.lowering.product import FEW_CHANNELS, Convolution, choose_grouping, packed, panel_width
from resrun.kernels.arguments import (
    WORK_FLOATS,
    PackArgs,
    PhasesArgs,
    Sliding,
    WinogradArgs,
    WinogradPackArgs,
)
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

# Winograd's weights are four times the size, so they pay only where many patches use each.
LEAST_CHANNELS = 32
MOST_FILTERS = 256 * 256
MOST_FILTERS_BESIDE_FAST = 128 * 128  # bfloat16, VNNI and skipping in wide vectors outrun the fetching of more
LEAST_PATCHES = 9
LEAST_GROUP = 4  # narrower ones have fewer products than transforms
OVERHEAD = 1.3
MOST_TILES = 8  # of a task, which bounds each thread's scratch
WEIGHTS_TILES = 1  # fetching a task's weights takes as long as their products with this many tiles
TRANSFORM_OUTPUTS = 24  # and transforming its input, as long as the products for this many outputs
GROUPED_TASK_FILTERS = 2048  # their transforms stay in the second-level cache


def patches(w: Sliding) -> int:
    side = 7 - w.kernel_height
    return ceil_div(w.out_height, side) * ceil_div(w.out_width, side)


def winograd_cost(w: Sliding) -> float:
    """Its time as a share of the direct kernel's: a quarter of the products, on whole patches, and the transforms."""
    return OVERHEAD * 4 * patches(w) / (w.out_height * w.out_width)


def winograd_pays(w: Sliding, outputs: int, groups: int, images: int) -> bool:
    """Where `images` are sure to run together."""
    if (w.kernel_height, w.kernel_width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) != (3, 3, 1, 1, 1, 1):
        return False
    small_but_many = patches(w) < LEAST_PATCHES <= images * patches(w) // LEAST_PATCHES
    return (
        min(w.channels, outputs) >= LEAST_CHANNELS
        and w.channels * outputs // groups <= MOST_FILTERS * (4 if small_but_many else 1)
        and min(w.out_height, w.out_width) >= 4
        and images * patches(w) >= LEAST_PATCHES
    )


def pays_on_phases(w: Sliding, outputs: int, groups: int) -> bool:
    """Whether it is a stem: 7x7 at stride 2, on few channels."""
    return (
        (w.kernel_height, w.kernel_width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) == (7, 7, 2, 2, 1, 1)
        and groups == 1
        and w.channels < FEW_CHANNELS
        and outputs >= LEAST_CHANNELS
        and min(w.out_height, w.out_width) >= LEAST_PATCHES
    )


def split_phases(c: Context, x: Floats, w: Sliding) -> tuple[Floats, Sliding]:
    """The input as four times the channels at half the size, where the window is 4x4 at stride 1."""
    height, width = w.out_height + 3, w.out_width + 3
    phases = c.temporary("phases", w.images * height * width * 4 * w.channels + LINE)  # and a last vector's overhang
    tasks = c.tasks(w.images * height, width * 4 * w.channels)
    c.emit(PhasesArgs(c.typed(x, halves=False), phases, w._replace(out_height=height, out_width=width), tasks), tasks)
    return phases, Sliding(w.images, 4 * w.channels, height, width, w.out_height, w.out_width, 4, 4, 1, 1, 1, 1, 0, 0)


def _phase_weights(whole: PackArgs, panel: int) -> Iterator[PackArgs]:
    for phase, (down, across) in enumerate(product((0, 1), repeat=2)):
        yield whole._replace(
            weight=whole.weight + (down * whole.row_step + across * whole.column_step),
            packed=whole.packed + phase * whole.grouping.depth * panel,
            kernel_height=4 - down,
            kernel_width=4 - across,
            row_step=2 * whole.row_step,
            column_step=2 * whole.column_step,
        )


def suits_winograd(c: Context, p: Convolution) -> bool:
    """In inference the choice ignores the batch, so that an image gives the same bits in any."""
    isa, w, g = c.isa, p.window, p.weights.grouping
    square_groups = g.group_inputs == g.group_outputs and g.depth >= LEAST_GROUP
    could_skip = g.groups == 1 and c.is_rectified(p.x)
    native_halves = p.bfloat16 and isa.half_dot != "portable"
    fast_direct = native_halves or (could_skip and isa.lanes >= LINE and not c.training)
    if g.depth == w.channels and pays_on_phases(w, p.outputs, g.groups):
        return p.outputs % isa.panel == 0 and not native_halves
    return (
        (g.depth == w.channels if g.groups == 1 else square_groups)
        and not (fast_direct and g.group_inputs * p.outputs > MOST_FILTERS_BESIDE_FAST)
        and p.y_steps == (w.out_height * w.out_width * p.outputs, w.out_width * p.outputs, p.outputs)
        and winograd_pays(w, p.outputs, g.groups, w.images if c.training and not could_skip else 1)
    )


def _split(c: Context, tiles: int, most_tiles: int, panels: int) -> tuple[int, int]:
    """Tasks are few and long, so they must come out even. Those that differ in columns transform the same input."""
    least, workers = ceil_div(tiles, most_tiles), c.tasks_for_all(1)

    def time(tasks: tuple[int, int]) -> float:
        rows, columns = ceil_div(tiles, tasks[0]) + WEIGHTS_TILES, ceil_div(panels, tasks[1]) * c.isa.panel
        return ceil_div(tasks[0] * tasks[1], workers) * rows * (columns + TRANSFORM_OUTPUTS)

    return min(product(range(least, min(tiles + 1, least + workers)), range(1, min(panels, workers) + 1)), key=time)


def emit_winograd(c: Context, p: Convolution) -> None:
    isa, x, w, g = c.isa, p.x, p.window, p.weights.grouping
    weights, tasks, constant = packed(c, p, 36 * w.stride_x**2)
    parts = [weights]
    if w.stride_x == 2:
        (x, w), parts = split_phases(c, x, w), list(_phase_weights(weights, isa.panel))
        g = choose_grouping(isa, 1, w.channels, p.outputs)
    for part in parts:
        pack = WinogradPackArgs(part, w.kernel_height, g.depth)
        c.emit(pack, tasks, scratch_bytes=4 * (21 * isa.panel + 24 * isa.lanes), constant=constant)

    zeros = c.zeros(max(w.channels, p.outputs))
    buffers = c.typed(x, is_half(p.y)), weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    a, scratch_bytes = cut_winograd(c, WinogradArgs(*buffers, w, g, p.relu, 0, 0))
    c.emit(a, a.row_tasks * a.column_tasks, scratch_bytes=scratch_bytes, halves=is_half(p.y))


def cut_winograd(c: Context, a: WinogradArgs) -> tuple[WinogradArgs, int]:
    """The arguments with their tasks, and the bytes of scratch."""
    isa, w, g = c.isa, a.window, a.grouping
    outputs = g.groups * g.group_outputs
    tiles, panels = ceil_div(w.images * patches(w), isa.tile_rows), ceil_div(outputs, panel_width(isa, g))
    if g.groups == 1:  # a task reads all of its weights once, so wider layers need more patches to pay for them
        row_tasks, column_tasks = _split(c, tiles, min(MOST_TILES, max(2, g.depth // 32)), panels)
    else:
        depth = max(g.depth, isa.lanes)
        row_tasks = ceil_div(tiles, min(5, max(1, depth // 6)))
        column_tasks = ceil_div(outputs, max(depth, isa.panel, GROUPED_TASK_FILTERS // min(depth, 32)))
        row_tasks = max(row_tasks, min(tiles, ceil_div(c.tasks_for_all(2), column_tasks)))
    rows, columns = ceil_div(tiles, row_tasks) * isa.tile_rows, ceil_div(panels, column_tasks) * panel_width(isa, g)
    width = isa.lanes * ceil_div(w.channels if g.groups == 1 else columns + 2 * g.depth, isa.lanes)
    scratch_floats = WORK_FLOATS + 36 * (2 * LINE + rows * (width + columns))
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), 4 * scratch_floats
