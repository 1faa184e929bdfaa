"""Where a convolution runs on AMX, the grid that it reads there, and how its work is cut."""

import math

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.product import TASK_PRODUCTS, panel_width, spanning, split
from resrun.kernels.arguments import Blocking, ConvArgs, Grid, Grouping, Sliding
from resrun.kernels.isa import LINE, MATRIX, SQUARE, InstructionSet
from resrun.system.counting import ceil_div

MOST_WASTE = 4  # cells for each pixel, or copies for each tap. With more, as at a large dilation, vectors are as fast
TASK_WORDS = 1 << 15  # of inputs, which stay in the second-level cache
BAND_WORDS = 1 << 14  # of weights, likewise
MATRIX_TASK_PRODUCTS = 4 * TASK_PRODUCTS
TASKS_PER_THREAD = 2  # each task copies its own inputs, and reads its own weights


def _axis(size: int, out: int, taps: int, stride: int, dilation: int, padding: int) -> tuple[int, int, int]:
    """The grid's cells, its phases, and how many cells further the last tap reads."""
    span = (taps - 1) * dilation
    shared = max(0, min(padding, out + span - padding - size, span)) if stride == 1 else 0
    return out + span // stride - shared, min(stride, span + 1), span // stride


def grid_for(w: Sliding, at_once: float = math.inf) -> Grid:
    """The one that takes the least copying, for a kernel that copies about so many cells `at_once`."""
    height, phases_y, down = _axis(w.in_height, w.out_height, w.kernel_height, w.stride_y, w.dilation_y, w.pad_top)
    width, phases_x, across = _axis(w.in_width, w.out_width, w.kernel_width, w.stride_x, w.dilation_x, w.pad_left)
    phase_rows = 1
    if w.kernel_height * at_once < phases_y * (at_once + down * width):
        height, phases_y, phase_rows, down = w.out_height, w.kernel_height, w.dilation_y, 0
    cells = ((w.images - 1) * height + w.out_height - 1) * width + w.out_width
    return Grid(height, width, phases_y, phases_x, phase_rows, cells, down * width + across)


def suits_matrices(way: str, w: Sliding) -> bool:
    """`way` is how the CPU multiplies the layer's type. The batch has no say, since it must change no bit."""
    if way != "amx" or not (taps := w.kernel_height * w.kernel_width):
        return False
    grid, pixels = grid_for(w), w.out_height * w.out_width
    return grid.height * grid.width <= MOST_WASTE * pixels and grid.phases_y * grid.phases_x <= MOST_WASTE * taps


def step_for(depth: int) -> int:
    """The most words that one product can sum, if all take the same. It takes as long with fewer."""
    return max(step for step in range(1, MATRIX + 1) if depth % step == 0)


def pairs_grouping(isa: InstructionSet, g: Grouping) -> Grouping:
    """The one with the fewest products. A square's columns share their inputs, so narrow groups have zeros between."""

    def products(g: Grouping) -> float:
        return ceil_div(g.span, SQUARE) * g.depth / step_for(ceil_div(g.depth, 2)) / g.span

    spans = [span for span in (SQUARE, g.group_outputs) if g.groups > 1 and isa.lanes < span < isa.panel]
    return min((spanning(*g[:3], span) for span in (isa.panel, *spans)), key=products)


def cut_matrices(c: Context, a: ConvArgs, panel_size: int) -> tuple[ConvArgs, Blocking, int]:
    """The arguments with their tasks, their blocking, and the bytes of scratch."""
    w, g, step = a.window, a.grouping, step_for(a.grouping.depth)
    pitch = LINE * ceil_div(g.depth if g.groups == 1 else g.groups * g.group_inputs, LINE)
    grid = grid_for(w, at_once=c.cores.fitted(TASK_WORDS) / pitch)
    taps, phases = w.kernel_height * w.kernel_width, grid.phases_y * grid.phases_x
    blocks, panels = ceil_div(grid.cells, SQUARE), ceil_div(g.groups * g.group_outputs, panel_width(c.isa, g))
    is_pointwise = taps == w.stride_y == w.stride_x == 1 and (w.in_height, w.in_width) == (grid.height, grid.width)
    in_place = grid.cells // SQUARE if is_pointwise and w.pad_top == w.pad_left == 0 else 0

    most_blocks = max(1, c.cores.fitted(TASK_WORDS) // (SQUARE * pitch * phases), ceil_div(2 * grid.reach, SQUARE))
    wanted = max(c.tasks_for_all(TASKS_PER_THREAD), grid.cells * panels * panel_size // MATRIX_TASK_PRODUCTS)
    row_tasks, column_tasks = split(blocks, most_blocks, panels, wanted)
    rows, band = ceil_div(blocks, row_tasks) * SQUARE, max(1, c.cores.fitted(BAND_WORDS) // panel_size)
    plane = ((SQUARE if in_place else rows) + grid.reach) * pitch
    scratch_bytes = 4 * (2 * SQUARE * c.isa.panel + phases * plane) + 8 * (taps * g.depth // step + 2 * rows)
    blocking = Blocking(grid, pitch, plane, in_place, step, panel_size, band)
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), blocking, scratch_bytes
