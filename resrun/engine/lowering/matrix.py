"""bfloat16 convolution on AMX, and the grid and task sizes that int8 and the weight gradient share with it."""

import math
from dataclasses import replace

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.direct import prepare_operands
from resrun.engine.lowering.product import TASK_PRODUCTS, Convolution, panel_width, spanning, split
from resrun.graph.passes.bfloat16 import BFLOAT16
from resrun.kernels import layouts
from resrun.kernels.arguments import Blocking, ConvArgs, Geometry, Grid, Grouping, MatrixConvArgs
from resrun.kernels.isa import CACHE_LINE, MATRIX, SQUARE, InstructionSet
from resrun.system.counting import ceil_div

MAX_WASTE = 4  # grid cells per pixel, or planes per tap. Beyond this, as with a large dilation, AMX gains nothing
TASK_WORDS = 1 << 15  # keeps a task's inputs in L2
BAND_WORDS = 1 << 14  # keeps a band's weights in L2
MATRIX_TASK_PRODUCTS = 4 * TASK_PRODUCTS
TASKS_PER_THREAD = 2  # each task copies its own inputs, and reads its own weights


def _axis(size: int, out: int, taps: int, stride: int, dilation: int, padding: int) -> tuple[int, int, int]:
    """Along one axis: the grid's size in cells, its number of phases, and the last tap's offset in cells."""
    span = (taps - 1) * dilation
    shared = max(0, min(padding, out + span - padding - size, span)) if stride == 1 else 0
    return out + span // stride - shared, min(stride, span + 1), span // stride


def grid_for(w: Geometry, at_once: float = math.inf) -> Grid:
    """The grid that needs the least copying, for a kernel that copies about `at_once` cells at a time."""
    height, phases_y, down = _axis(w.in_height, w.out_height, w.kernel_height, w.stride_y, w.dilation_y, w.pad_top)
    width, phases_x, across = _axis(w.in_width, w.out_width, w.kernel_width, w.stride_x, w.dilation_x, w.pad_left)
    phase_rows = 1
    if w.kernel_height * at_once < phases_y * (at_once + down * width):
        height, phases_y, phase_rows, down = w.out_height, w.kernel_height, w.dilation_y, 0
    cells = ((w.images - 1) * height + w.out_height - 1) * width + w.out_width
    return Grid(height, width, phases_y, phases_x, phase_rows, cells, down * width + across)


def fits_grid(w: Geometry) -> bool:
    """Whether AMX's grid wastes little on this window. The batch size is ignored, so that it changes no result."""
    if not w.taps:
        return False
    grid, pixels = grid_for(w), w.out_height * w.out_width
    return grid.height * grid.width <= MAX_WASTE * pixels and grid.phases_y * grid.phases_x <= MAX_WASTE * w.taps


def suits(c: Context, p: Convolution) -> bool:
    return p.compute_dtype == BFLOAT16 and fits_grid(p.window)


def emit(c: Context, p: Convolution) -> None:
    p = replace(p, weights=p.weights._replace(grouping=_grouping(c.isa, p.weights.grouping)))
    a = prepare_operands(c, p, cache_blocks=False)
    a, blocking, scratch = plan_amx_tasks(c, a, layouts.packed_panel(a.window.taps * a.grouping.depth, c.isa.panel))
    c.emit(MatrixConvArgs(a, blocking), a.row_tasks * a.column_tasks, scratch=scratch, dtype=BFLOAT16)


def step_for(depth: int) -> int:
    """The largest divisor of `depth` that one AMX product can sum over. A smaller product takes just as long."""
    return max(step for step in range(1, MATRIX + 1) if depth % step == 0)


def _grouping(isa: InstructionSet, g: Grouping) -> Grouping:
    """The grouping that needs the fewest AMX products. Narrow groups share a square, with zeros between them."""

    def products(g: Grouping) -> float:
        return ceil_div(g.span, SQUARE) * g.depth / step_for(ceil_div(g.depth, 2)) / g.span

    spans = [span for span in (SQUARE, g.group_outputs) if g.groups > 1 and isa.lanes < span < isa.panel]
    return min((spanning(*g[:3], span) for span in (isa.panel, *spans)), key=products)


def plan_amx_tasks(c: Context, a: ConvArgs, panel_size: int) -> tuple[ConvArgs, Blocking, layouts.Layout]:
    """Fill in the task counts of an AMX convolution, and return its blocking and its scratch layout too."""
    w, g, step = a.window, a.grouping, step_for(a.grouping.depth)
    pitch = CACHE_LINE * ceil_div(g.depth if g.groups == 1 else g.groups * g.group_inputs, CACHE_LINE)
    grid = grid_for(w, at_once=c.cores.fitted(TASK_WORDS) / pitch)
    taps, phases = w.taps, grid.phases_y * grid.phases_x
    blocks, panels = ceil_div(grid.cells, SQUARE), ceil_div(g.outputs, panel_width(c.isa, g))
    is_pointwise = taps == w.stride_y == w.stride_x == 1 and (w.in_height, w.in_width) == (grid.height, grid.width)
    in_place = grid.cells // SQUARE if is_pointwise and w.pad_top == w.pad_left == 0 else 0

    max_blocks = max(1, c.cores.fitted(TASK_WORDS) // (SQUARE * pitch * phases), ceil_div(2 * grid.reach, SQUARE))
    wanted = max(c.tasks_for_all(TASKS_PER_THREAD), grid.cells * panels * panel_size // MATRIX_TASK_PRODUCTS)
    row_tasks, column_tasks = split(blocks, max_blocks, panels, wanted)
    rows, band = ceil_div(blocks, row_tasks) * SQUARE, max(1, c.cores.fitted(BAND_WORDS) // panel_size)
    plane = ((SQUARE if in_place else rows) + grid.reach) * pitch
    blocking = Blocking(grid, pitch, plane, in_place, step, panel_size, band)
    scratch = layouts.matrix_conv(blocking, taps * g.depth // step, rows, c.isa.panel)
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), blocking, scratch
