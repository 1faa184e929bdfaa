"""Convolution by Winograd's algorithm: where it is faster, and how its work is divided."""

from collections.abc import Iterator
from itertools import product

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.product import FEW_CHANNELS, Convolution, allocate_packed, choose_grouping, panel_width
from resrun.engine.plan import dtype_of
from resrun.kernels import layouts
from resrun.kernels.arguments import Geometry, PackArgs, PhasesArgs, WinogradArgs, WinogradPackArgs
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

# Winograd's weights are four times the size, so they pay only where many patches use each.
MIN_CHANNELS = 32
MAX_FILTERS = 256 * 256
MAX_FILTERS_IF_DIRECT_IS_FAST = 128 * 128  # the limit where direct has bfloat16, VNNI or wide sparse kernels
MIN_PATCHES = 9
MIN_GROUP = 4  # in narrower groups, the transforms cost more than the products
OVERHEAD = 1.3
MAX_TILES = 8  # in a task; this bounds each thread's scratch
WEIGHTS_TILES = 1  # fetching a task's weights takes as long as their products with this many tiles
TRANSFORM_OUTPUTS = 24  # transforming a task's input takes as long as the products for this many outputs
GROUPED_TASK_FILTERS = 2048  # keeps a grouped task's transformed filters in L2


def patches(w: Geometry) -> int:
    """How many Winograd patches cover one output image."""
    side = 7 - w.kernel_height
    return ceil_div(w.out_height, side) * ceil_div(w.out_width, side)


def winograd_cost(w: Geometry) -> float:
    """Winograd's time relative to the direct kernel's: a quarter of the products, on whole patches, plus overhead."""
    return OVERHEAD * 4 * patches(w) / (w.out_height * w.out_width)


def winograd_pays(w: Geometry, outputs: int, groups: int, images: int) -> bool:
    """Whether Winograd is faster than direct convolution, if at least `images` images always run together."""
    if (w.kernel_height, w.kernel_width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) != (3, 3, 1, 1, 1, 1):
        return False
    small_but_many = patches(w) < MIN_PATCHES <= images * patches(w) // MIN_PATCHES
    return (
        min(w.channels, outputs) >= MIN_CHANNELS
        and w.channels * outputs // groups <= MAX_FILTERS * (4 if small_but_many else 1)
        and min(w.out_height, w.out_width) >= 4
        and images * patches(w) >= MIN_PATCHES
    )


def pays_on_phases(w: Geometry, outputs: int, groups: int) -> bool:
    """Whether the layer is a stem (7x7, stride 2, few channels), which Winograd runs after `split_phases`."""
    return (
        (w.kernel_height, w.kernel_width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x) == (7, 7, 2, 2, 1, 1)
        and groups == 1
        and w.channels < FEW_CHANNELS
        and outputs >= MIN_CHANNELS
        and min(w.out_height, w.out_width) >= MIN_PATCHES
    )


def split_phases(c: Context, x: Floats, w: Geometry) -> tuple[Floats, Geometry]:
    """Emit space-to-depth: x at half the size with four times the channels, on which the window is 4x4, stride 1."""
    height, width = w.out_height + 3, w.out_width + 3
    phases = c.temporary("phases", w.images * height * width * 4 * w.channels + CACHE_LINE)  # a last load overruns
    tasks = c.tasks(w.images * height, width * 4 * w.channels)
    c.emit(PhasesArgs(x, phases, w._replace(out_height=height, out_width=width), tasks), tasks)
    return phases, Geometry(w.images, 4 * w.channels, height, width, w.out_height, w.out_width, 4, 4, 1, 1, 1, 1, 0, 0)


def _phase_weights(whole: PackArgs, panel: int) -> Iterator[PackArgs]:
    """The packing arguments for each of the four phases of a 7x7 filter: its even or odd rows and columns."""
    for phase, (down, across) in enumerate(product((0, 1), repeat=2)):
        yield whole._replace(
            weight=whole.weight + (down * whole.row_stride + across * whole.column_stride),
            packed=whole.packed + phase * whole.grouping.depth * panel,
            kernel_height=4 - down,
            kernel_width=4 - across,
            row_stride=2 * whole.row_stride,
            column_stride=2 * whole.column_stride,
        )


def suits(c: Context, p: Convolution) -> bool:
    """Whether Winograd is the best choice. Inference ignores the batch size, so an image's result never varies."""
    isa, w, g = c.isa, p.window, p.weights.grouping
    square_groups = g.group_inputs == g.group_outputs and g.depth >= MIN_GROUP
    could_skip = g.groups == 1 and c.follows_relu(p.x)
    native_bfloat16 = p.bfloat16 and isa.bfloat16_dot != "portable"
    fast_direct = native_bfloat16 or (could_skip and isa.lanes >= CACHE_LINE and not c.target.training)
    if g.depth == w.channels and pays_on_phases(w, p.outputs, g.groups):
        return p.outputs % isa.panel == 0 and not native_bfloat16
    return (
        (g.depth == w.channels if g.groups == 1 else square_groups)
        and not (fast_direct and g.group_inputs * p.outputs > MAX_FILTERS_IF_DIRECT_IS_FAST)
        and p.y_strides == (w.out_height * w.out_width * p.outputs, w.out_width * p.outputs, p.outputs)
        and winograd_pays(w, p.outputs, g.groups, w.images if c.target.training and not could_skip else 1)
    )


def _split(c: Context, tiles: int, max_tiles: int, panels: int) -> tuple[int, int]:
    """The (row tasks, column tasks) with the least estimated time. Column tasks repeat the input transform."""
    least, workers = ceil_div(tiles, max_tiles), c.tasks_for_all(1)

    def time(tasks: tuple[int, int]) -> float:
        rows, columns = ceil_div(tiles, tasks[0]) + WEIGHTS_TILES, ceil_div(panels, tasks[1]) * c.isa.panel
        return ceil_div(tasks[0] * tasks[1], workers) * rows * (columns + TRANSFORM_OUTPUTS)

    return min(product(range(least, min(tiles + 1, least + workers)), range(1, min(panels, workers) + 1)), key=time)


def emit(c: Context, p: Convolution) -> None:
    isa, x, w, g = c.isa, p.x, p.window, p.weights.grouping
    weights, tasks, constant = allocate_packed(c, p, 36 * w.stride_x**2)
    phases = [weights]
    if w.stride_x == 2:
        (x, w), phases = split_phases(c, x, w), list(_phase_weights(weights, isa.panel))
        g = choose_grouping(isa, 1, w.channels, p.outputs)
    for phase in phases:
        pack = WinogradPackArgs(phase, w.kernel_height, g.depth)
        c.emit(pack, tasks, scratch=layouts.pack_winograd(isa.panel, isa.lanes), constant=constant)

    zeros = c.zeros(max(w.channels, p.outputs))
    buffers = x, weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    a, scratch = plan_winograd_tasks(c, WinogradArgs(*buffers, w, g, p.activation, 0, 0))
    c.emit(a, a.row_tasks * a.column_tasks, scratch=scratch, dtype=dtype_of(p.y))


def plan_winograd_tasks(c: Context, a: WinogradArgs) -> tuple[WinogradArgs, layouts.Layout]:
    """Fill in the task counts of a Winograd convolution, and return its scratch layout too."""
    isa, w, g = c.isa, a.window, a.grouping
    outputs = g.outputs
    tiles, panels = ceil_div(w.images * patches(w), isa.tile_rows), ceil_div(outputs, panel_width(isa, g))
    if g.groups == 1:  # a task reads all of its weights once, so wider layers need more patches to pay for them
        row_tasks, column_tasks = _split(c, tiles, min(MAX_TILES, max(2, g.depth // 32)), panels)
    else:
        depth = max(g.depth, isa.lanes)
        row_tasks = ceil_div(tiles, min(5, max(1, depth // 6)))
        column_tasks = ceil_div(outputs, max(depth, isa.panel, GROUPED_TASK_FILTERS // min(depth, 32)))
        row_tasks = max(row_tasks, min(tiles, ceil_div(c.tasks_for_all(2), column_tasks)))
    rows, columns = ceil_div(tiles, row_tasks) * isa.tile_rows, ceil_div(panels, column_tasks) * panel_width(isa, g)
    width = isa.lanes * ceil_div(w.channels if g.groups == 1 else columns + 2 * g.depth, isa.lanes)
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), layouts.winograd(rows, width, columns)[0]
