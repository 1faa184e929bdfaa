"""The gradients of layers' weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from resrun.engine.lowering import depthwise
from resrun.engine.lowering.context import Context, rule
from resrun.engine.lowering.conv import geometry
from resrun.engine.lowering.matrix import MATRIX_TASK_PRODUCTS, fits_grid, grid_for
from resrun.engine.lowering.product import FEW_CHANNELS, TASK_PRODUCTS, merge_window_rows, merges_rows, split
from resrun.engine.lowering.sparse import max_density
from resrun.engine.lowering.views import row_major
from resrun.engine.lowering.winograd import patches, pays_on_phases, split_phases, winograd_cost, winograd_pays
from resrun.engine.plan import FLOAT_BYTES, dtype_of
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import ConvTranspose, Dense
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.graph.training_ops import ScaleGrad, WeightGrad
from resrun.kernels import layouts
from resrun.kernels import training_arguments as kernel
from resrun.kernels.arguments import Geometry
from resrun.kernels.isa import CACHE_LINE, MASK_BITS, MATRIX, SQUARE, InstructionSet
from resrun.kernels.layouts import SPARSE_SIDE
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import GradientLayout
from resrun.system.counting import ceil_div

MIN_BLOCK_PIXELS = 128  # with fewer, reading and writing the sums costs too much
TASK_TILES = 44  # keeps a task's block of dy in L2
WINOGRAD_SIDE = 128  # inputs and outputs of a task. With fewer, too many tasks would transform the same patch
BLOCK_PATCHES = 96
STEM_PATCHES = 32
DIRECT_COST = 1.08  # time relative to the forward kernel's, since this one packs both operands
PARTIAL_FLOATS = 1 << 20  # the limit on all splits' partial sums, for each THREADS_PER_PARTIAL threads
THREADS_PER_PARTIAL = 8
MIN_SIDE = 64
CHUNK_WORDS = 256  # bfloat16 pairs of pixels that AMX sums between loading and storing a square
MATRIX_TASK_SUMS = 40_000  # keeps an AMX task's sums in L2


@dataclass(frozen=True)
class _Gradient:
    x: Floats
    dy: Floats
    window: Geometry
    groups: int
    outputs: int
    result: Floats


@rule
def weight_grad(op: WeightGrad, c: Context) -> None:
    """Choose among depthwise, AMX, the stem's Winograd, Winograd and direct. The last two may get a sparse branch."""
    isa, (w, groups) = c.isa.plain, geometry(op.forward, c.shape("x"), c.shape("dy"))
    x, dy = map(c.input, ("dy", "x") if isinstance(op.forward, ConvTranspose) else ("x", "dy"))
    g = _Gradient(x, dy, w, groups, op.weight[0], c.output(order=row_major(op.weight)))
    bfloat16 = c.target.bfloat16 and not isinstance(op.forward, Dense)
    if 1 < groups == w.channels == g.outputs and depthwise.fits(c, w):
        depthwise.emit_weight_grad(c, x, dy, w, g.result)
    elif bfloat16 and c.isa.bfloat16_dot == "amx" and fits_grid(w):
        _emit_amx(c, g)
    elif c.target.winograd and pays_on_phases(w, g.outputs, groups) and g.outputs % isa.panel == 0:
        _emit_stem(c, g)
    elif c.target.winograd and _suits_winograd(isa, g):
        _emit_sparse_or(c, g, partial(_emit_winograd, c, g), winograd_cost(w))
    else:
        dtype = BFLOAT16 if bfloat16 and w.channels >= FEW_CHANNELS else FLOAT
        speedup = 2 if dtype == BFLOAT16 and c.isa.bfloat16_dot != "portable" else 1
        _emit_sparse_or(c, g, partial(_emit_direct, c, g, dtype), DIRECT_COST / speedup)


def _suits_winograd(isa: InstructionSet, g: _Gradient) -> bool:
    w, run_groups = g.window, _groups_per_run(isa.panel, g)
    runs, left = divmod(g.groups, run_groups)
    fills_vectors = not left and w.channels // runs % isa.panel == g.outputs // runs % isa.lanes == 0
    wastes_little = run_groups <= 2 or run_groups * w.channels // g.groups == isa.panel  # on products across groups
    return fills_vectors and wastes_little and winograd_pays(w, g.outputs, g.groups, w.images)


def _emit_sparse_or(c: Context, g: _Gradient, dense: Callable[[], None], dense_cost: float) -> None:
    """Emit `dense`, and where x follows a ReLU, the sparse kernel as an alternative for each run to choose."""
    isa, w = c.isa.plain, g.window
    if not (g.groups == 1 and w.channels % MASK_BITS == g.outputs % isa.strip == 0 and c.follows_relu(g.x)):
        return dense()
    # The two kernels round differently, so the limit is fixed, never tuned by timing.
    limit, words = max_density(isa, w) * dense_cost, math.prod(w[:4])
    if dtype_of(g.x) == BFLOAT16:  # a word of two values is zero only if both are
        limit, words = 1 - max(0, 1 - limit) ** 2, words // 2
    return c.branch_on_density(g.x, words, limit, partial(_emit_sparse, c, g), dense, dtype_of(g.x))


def _max_partial_floats(c: Context) -> int:
    return PARTIAL_FLOATS * max(1, c.threads // THREADS_PER_PARTIAL)


def _refine_tasks(counts: tuple[int, int], most: tuple[int, int], wanted: int) -> tuple[int, int]:
    """Double two task counts, up to `most`, until their product reaches `wanted`. The result's bits do not change."""
    first, second = counts
    while first * second < wanted and (first < most[0] or second < most[1]):
        if most[0] * second >= most[1] * first and first < most[0]:
            first = min(2 * first, most[0])
        else:
            second = min(2 * second, most[1])
    return first, second


def _emit_sparse(c: Context, g: _Gradient) -> None:
    """Emit the weight gradient that skips x's zeros, and the kernel that adds up its splits."""
    w, strip = g.window, c.isa.plain.strip
    taps, pixels = w.taps, w.pixels
    input_tasks, output_tasks = ceil_div(w.channels, SPARSE_SIDE), ceil_div(g.outputs, SPARSE_SIDE)
    floats, tasks = taps * w.channels * g.outputs, taps * input_tasks * output_tasks
    wanted = max(c.wanted_tasks, pixels * floats // (2 * TASK_PRODUCTS))
    splits = max(1, min(ceil_div(wanted, tasks), pixels // (4 * MASK_BITS), _max_partial_floats(c) // floats))
    most = w.channels // MASK_BITS, g.outputs // strip
    input_tasks, output_tasks = _refine_tasks((input_tasks, output_tasks), most, c.tasks_for_all(3) // (splits * taps))
    sums, tasks = c.temporary("sums", splits * floats), taps * input_tasks * output_tasks
    scratch = layouts.sparse_weight_grad(min(w.channels, SPARSE_SIDE), min(g.outputs, SPARSE_SIDE))
    arguments = kernel.SparseWeightGradArgs(g.x, g.dy, sums, w, g.outputs, splits, input_tasks, output_tasks)
    c.emit(arguments, splits * tasks, scratch=scratch)
    tasks = c.tasks(w.channels * g.outputs // (strip * CACHE_LINE), splits * taps * strip * CACHE_LINE)
    unpack = kernel.SparseUnpackArgs(sums, g.result, w.channels, g.outputs, taps, splits, tasks)
    c.emit(unpack, tasks, scratch=(taps * strip * CACHE_LINE,))


def _groups_per_run(panel: int, g: _Gradient) -> int:
    """The fewest groups whose inputs fill whole panels."""
    return panel // math.gcd(panel, g.window.channels // g.groups)


def _emit_winograd(c: Context, g: _Gradient) -> None:
    """Divide Winograd's weight gradient into tasks by pixels, groups, outputs and inputs, and emit it."""
    isa, w, run_groups = c.isa, g.window, _groups_per_run(c.isa.panel, g)
    runs = g.groups // run_groups
    inputs, outputs = w.channels // runs, g.outputs // runs
    task_runs = max(1, WINOGRAD_SIDE // max(inputs, outputs))
    tasks = ceil_div(runs, task_runs), ceil_div(outputs, WINOGRAD_SIDE), ceil_div(inputs, WINOGRAD_SIDE)
    tiles, total = ceil_div(outputs, isa.tile_rows), w.images * patches(w)
    floats = runs * tiles * isa.tile_rows * 9 * inputs
    wanted = max(2 * c.threads, total * 4 * floats // (2 * TASK_PRODUCTS))
    splits = max(
        1, min(ceil_div(wanted, math.prod(tasks)), total // BLOCK_PATCHES, 2 * _max_partial_floats(c) // floats)
    )
    most = max(tasks[1], outputs // MIN_SIDE), max(tasks[2], inputs // MIN_SIDE)
    if task_runs == 1 or runs == 1:
        tasks = tasks[0], *_refine_tasks(tasks[1:], most, c.tasks_for_all(1) // (splits * tasks[0]))
    else:
        tasks = min(runs, max(tasks[0], ceil_div(c.tasks_for_all(1), splits))), *tasks[1:]
    if (count := splits * math.prod(tasks)) > c.threads > 2:  # make the few, long tasks divide evenly
        splits = max(1, count // c.threads * c.threads // math.prod(tasks))
    shape = g.groups, w.channels // g.groups, g.outputs // g.groups
    layout = GradientLayout(*shape, run_groups, runs, inputs // isa.lanes, tiles, 9 * inputs // isa.panel, splits)
    sums, zeros = c.temporary("sums", splits * floats), c.zeros(max(w.channels, g.outputs))
    task_runs, vectors, panels = map(ceil_div, (runs, outputs // isa.lanes, inputs // isa.panel), tasks)
    task_shape = BLOCK_PATCHES, task_runs, vectors * isa.lanes, panels
    scratch, _ = layouts.winograd_weight_grad(*task_shape, isa.tile_rows, isa.panel)
    arguments = kernel.WinogradWeightGradArgs(g.x, g.dy, sums, zeros, w, g.outputs, layout, BLOCK_PATCHES, *tasks)
    c.emit(arguments, splits * math.prod(tasks), scratch=scratch)
    _emit_unpack(c, sums, g.result, layout, 9, 1)


def _emit_stem(c: Context, g: _Gradient) -> None:
    """Emit a 7x7 stride-2 stem's weight gradient, by Winograd's algorithm on its input's four phases."""
    isa, (x, w), length = c.isa, split_phases(c, g.x, g.window), 49 * g.window.channels
    tiles, panels, total = ceil_div(g.outputs, isa.tile_rows), ceil_div(length, isa.panel), w.images * patches(w)
    floats, column_tasks = tiles * isa.tile_rows * panels * isa.panel, ceil_div(g.outputs, MIN_SIDE)
    wanted = max(c.wanted_tasks, total * 4 * floats // TASK_PRODUCTS)
    splits = max(1, min(wanted, total // BLOCK_PATCHES, _max_partial_floats(c) // floats))
    layout = GradientLayout(1, length, g.outputs, 1, 1, 0, tiles, panels, splits)
    sums, zeros = c.temporary("sums", splits * floats), c.zeros(g.outputs)
    phases = kernel.WinogradWeightGradArgs(x, g.dy, sums, zeros, w, g.outputs, layout, STEM_PATCHES, 1, 1, column_tasks)
    task_panels = ceil_div(g.outputs // isa.panel, column_tasks)
    scratch, _ = layouts.stem_weight_grad(STEM_PATCHES, w.channels, task_panels, isa.tile_rows, isa.panel, isa.lanes)
    c.emit(kernel.StemWeightGradArgs(phases), splits * column_tasks, scratch=scratch)
    _emit_unpack(c, sums, g.result, layout, 49, 49)


def _emit_unpack(c: Context, sums: Floats, result: Floats, layout: GradientLayout, taps: int, merged_taps: int) -> None:
    width = layout.panels * c.isa.panel
    tasks = c.tasks(layout.groups * layout.group_outputs, layout.splits * width)
    c.emit(kernel.UnpackArgs(sums, result, layout, taps, merged_taps, tasks), tasks, scratch=(width,))


def _merged(c: Context, g: _Gradient) -> tuple[Floats, Geometry, int]:
    """x and its window after `merge_window_rows`, if that applies, and how many filter taps each new tap holds."""
    if not merges_rows(g.window, g.groups):
        return g.x, g.window, 1
    return *merge_window_rows(c, g.x, g.window), g.window.kernel_width


def _emit_direct(c: Context, g: _Gradient, dtype: DType) -> None:
    """Choose the layout of the sums and the task counts, and emit the register-tile kernel and `unpack`."""
    isa, dy, groups, outputs = c.isa, g.dy, g.groups, g.outputs
    x, w, merged_taps = _merged(c, g)
    taps, pixels = w.taps, w.pixels
    inputs = w.channels // groups * merged_taps

    run_groups = min(groups, max(1, isa.lanes // inputs))
    runs, tap_vectors = ceil_div(groups, run_groups), ceil_div(run_groups * inputs, isa.lanes)
    tiles = ceil_div(run_groups * outputs // groups, isa.tile_rows)
    panels = ceil_div(taps * tap_vectors, isa.tile_vectors)
    floats = runs * tiles * isa.tile_rows * panels * isa.panel
    block = max(MIN_BLOCK_PIXELS, c.cores.first_cache // 2 // (FLOAT_BYTES * isa.panel))  # its x fills half of L1

    # Splitting by pixels packs nothing twice, so it is preferred while the partial sums stay small.
    wanted = max(c.wanted_tasks, pixels * floats // TASK_PRODUCTS)
    splits = max(1, min(wanted, pixels // (2 * block), _max_partial_floats(c) // floats))
    row_tasks, column_tasks = split(tiles, c.cores.fitted(TASK_TILES), panels, ceil_div(wanted, splits * runs))

    layout = GradientLayout(groups, inputs, outputs // groups, run_groups, runs, tap_vectors, tiles, panels, splits)
    sums = c.temporary("sums", splits * floats)
    scratch, _ = layouts.weight_grad(block, ceil_div(tiles, row_tasks), isa.tile_rows, isa.panel)
    arguments = kernel.WeightGradArgs(x, dy, sums, c.zeros(isa.lanes), w, layout, block, row_tasks, column_tasks)
    c.emit(arguments, splits * runs * row_tasks * column_tasks, scratch=scratch, dtype=dtype)
    _emit_unpack(c, sums, g.result, layout, taps * merged_taps, merged_taps)


def _emit_amx(c: Context, g: _Gradient) -> None:
    """Choose the layout of the sums and the task counts, and emit the AMX kernel and `unpack`."""
    x, w, merged_taps = _merged(c, g)
    inputs, group_outputs = w.channels // g.groups * merged_taps, g.outputs // g.groups
    taps, grid = w.taps, grid_for(w, at_once=CHUNK_WORDS)
    run_groups = min(g.groups, max(1, SQUARE // max(inputs, group_outputs)))
    runs = ceil_div(g.groups, run_groups)
    rows, columns = ceil_div(run_groups * group_outputs, SQUARE), ceil_div(run_groups * inputs, SQUARE)
    tiles, panels = ceil_div(rows * SQUARE, c.isa.tile_rows), ceil_div(taps * columns * SQUARE, c.isa.panel)
    floats = runs * tiles * c.isa.tile_rows * panels * c.isa.panel

    side = max(1, min(SPARSE_SIDE, math.isqrt(c.cores.fitted(MATRIX_TASK_SUMS) // taps)) // SQUARE)
    tasks = ceil_div(rows, side), ceil_div(columns, side)
    wanted = max(c.tasks_for_all(2), grid.cells * floats // MATRIX_TASK_PRODUCTS)
    max_splits = min(grid.cells // (2 * CHUNK_WORDS), _max_partial_floats(c) // floats)
    splits = max(1, min(ceil_div(wanted, runs * math.prod(tasks)), max_splits))
    row_tasks, column_tasks = _refine_tasks(tasks, (rows, columns), c.tasks_for_all(2) // (splits * runs))

    layout = GradientLayout(g.groups, inputs, group_outputs, run_groups, runs, 2 * columns, tiles, panels, splits)
    sums = c.temporary("sums", splits * floats)
    words = min(CHUNK_WORDS, MATRIX * ceil_div(grid.cells, SQUARE))
    plane = (words + grid.reach) * SQUARE + CACHE_LINE
    planes = ceil_div(columns, column_tasks) * grid.phases_y * grid.phases_x
    scratch = layouts.matrix_weight_grad(words, grid.reach, ceil_div(rows, row_tasks), planes * plane)
    arguments = kernel.MatrixWeightGradArgs(x, g.dy, sums, w, layout, grid, words, plane, row_tasks, column_tasks)
    c.emit(arguments, splits * runs * row_tasks * column_tasks, scratch=scratch, dtype=BFLOAT16)
    _emit_unpack(c, sums, g.result, layout, taps * merged_taps, merged_taps)


@rule
def scale_grad(op: ScaleGrad, c: Context) -> None:
    """For a layer that uses weight * scale, split that product's gradient into the weight's and the scale's."""
    filters, length = c.shape("weight")[0], math.prod(c.shape("weight")[1:])
    gradient, weight, scale = map(c.contiguous, ("gradient", "weight", "scale"))
    outputs = c.output(overwriting=("gradient",), order=row_major(c.shape("weight"))), c.output(1)
    arguments = kernel.ScaleGradArgs(gradient, weight, scale, *outputs, filters, length, c.tasks(filters, length))
    c.emit(arguments, arguments.tasks, scratch=(c.isa.lanes,))
