"""The gradients of layers' weights."""

import math
from dataclasses import dataclass
from functools import partial

from resrun.engine.lowering.context import Context, is_half, rule
from resrun.engine.lowering.conv import geometry
from resrun.engine.lowering.direct import most_nonzero
from resrun.engine.lowering.matrix import MATRIX_TASK_PRODUCTS, grid_for, suits_matrices
from resrun.engine.lowering.product import FEW_CHANNELS, TASK_PRODUCTS, merge_window_rows, merges_rows, split
from resrun.engine.lowering.views import row_major
from resrun.engine.lowering.winograd import patches, pays_on_phases, split_phases, winograd_cost, winograd_pays
from resrun.engine.plan import FLOAT_BYTES
from resrun.graph.ops import ConvTranspose, Dense
from resrun.graph.training_ops import ScaleGrad, WeightGrad
from resrun.kernels.arguments import WORK_FLOATS, Sliding
from resrun.kernels.isa import LINE, MATRIX, SQUARE, WORD
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import (
    CELLS_AHEAD,
    SPARSE_PITCH,
    SPARSE_SIDE,
    Columns,
    MatrixWeightGradArgs,
    ScaleGradArgs,
    SparseUnpackArgs,
    SparseWeightGradArgs,
    StemWeightGradArgs,
    UnpackArgs,
    WeightGradArgs,
    WinogradWeightGradArgs,
)
from resrun.system.counting import ceil_div

LEAST_BLOCK_PIXELS = 128  # with fewer, reading and writing the sums costs too much
TASK_TILES = 44  # their block of dy stays in the second-level cache
WINOGRAD_SIDE = 128  # inputs and outputs of a task. With fewer, too many tasks would transform the same patch
BLOCK_PATCHES = 96
STEM_PATCHES = 32
DIRECT_COST = 1.08  # against the forward kernel's, for it copies both operands
PARTIAL_FLOATS = 1 << 20  # the most spent on separate sums for shares of the pixels, for every few threads
THREADS_PER_PARTIAL = 8
LEAST_SIDE = 64
CHUNK_WORDS = 256  # on AMX, where a square of sums is read and written once for so many
MATRIX_TASK_SUMS = 40_000  # they stay in the second-level cache


@dataclass(frozen=True)
class _Gradient:
    x: Floats
    dy: Floats
    window: Sliding
    groups: int
    outputs: int
    result: Floats


@rule
def weight_grad(op: WeightGrad, c: Context) -> None:
    isa, (w, groups) = c.isa.plain, geometry(op.forward, c.shape("x"), c.shape("dy"))
    x, dy = (c.input("dy"), c.input("x")) if isinstance(op.forward, ConvTranspose) else (c.stored("x"), c.input("dy"))
    g = _Gradient(x, dy, w, groups, op.weight[0], c.output(order=row_major(op.weight)))
    if c.bfloat16 and not isinstance(op.forward, Dense) and suits_matrices(c.isa.half_dot, w):
        _emit_matrices(c, g)
        return
    if c.winograd and pays_on_phases(w, g.outputs, groups) and g.outputs % isa.panel == 0:
        _emit_stem(c, g)
        return
    run_groups = _run_groups(isa.panel, g)
    runs, left = divmod(groups, run_groups)
    fills_vectors = not left and w.channels // runs % isa.panel == g.outputs // runs % isa.lanes == 0
    is_lean = run_groups <= 2 or run_groups * w.channels // groups == isa.panel  # a run multiplies across its groups
    winograd = c.winograd and fills_vectors and is_lean and winograd_pays(w, g.outputs, groups, w.images)
    halves = c.bfloat16 and not winograd and not isinstance(op.forward, Dense) and w.channels >= FEW_CHANNELS
    dense = partial(_emit_winograd, c, g) if winograd else partial(_emit_direct, c, g, halves)
    if groups == 1 and w.channels % WORD == g.outputs % isa.strip == 0 and c.is_rectified(x):
        # These ways round differently, so nothing measured chooses.
        cost = winograd_cost(w) if winograd else DIRECT_COST / (1 + (halves and c.isa.half_dot != "portable"))
        limit, count = most_nonzero(isa, w) * cost, math.prod(w[:4])
        if is_half(x):
            limit, count = 1 - max(0, 1 - limit) ** 2, count // 2
        c.choose(x, count, limit, partial(_emit_sparse, c, g), dense)
    else:
        dense()


def _partial_floats(c: Context) -> int:
    return PARTIAL_FLOATS * max(1, c.threads // THREADS_PER_PARTIAL)


def _finer(counts: tuple[int, int], most: tuple[int, int], wanted: int) -> tuple[int, int]:
    """More tasks along two sides, until there are enough. That leaves the bits alone, but repeats some copying."""
    first, second = counts
    while first * second < wanted and (first < most[0] or second < most[1]):
        if most[0] * second >= most[1] * first and first < most[0]:
            first = min(2 * first, most[0])
        else:
            second = min(2 * second, most[1])
    return first, second


def _emit_sparse(c: Context, g: _Gradient) -> None:
    w, strip = g.window, c.isa.plain.strip
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    input_tasks, output_tasks = ceil_div(w.channels, SPARSE_SIDE), ceil_div(g.outputs, SPARSE_SIDE)
    floats, tasks = taps * w.channels * g.outputs, taps * input_tasks * output_tasks
    wanted = max(c.wanted_tasks, pixels * floats // (2 * TASK_PRODUCTS))
    parts = max(1, min(ceil_div(wanted, tasks), pixels // (4 * WORD), _partial_floats(c) // floats))
    most = w.channels // WORD, g.outputs // strip
    input_tasks, output_tasks = _finer((input_tasks, output_tasks), most, c.tasks_for_all(3) // (parts * taps))
    sums, tasks = c.temporary("sums", parts * floats), taps * input_tasks * output_tasks
    channels, outputs = min(w.channels, SPARSE_SIDE), min(g.outputs, SPARSE_SIDE)
    scratch = 2 * WORD * SPARSE_PITCH + 2 * channels + 2 * WORD * (1 + (channels + outputs) // LINE)
    arguments = SparseWeightGradArgs(c.typed(g.x, False), g.dy, sums, w, g.outputs, parts, input_tasks, output_tasks)
    c.emit(arguments, parts * tasks, scratch_bytes=4 * scratch)
    tasks = c.tasks(w.channels * g.outputs // (strip * LINE), parts * taps * strip * LINE)
    unpack = SparseUnpackArgs(sums, g.result, w.channels, g.outputs, taps, parts, tasks)
    c.emit(unpack, tasks, scratch_bytes=4 * taps * strip * LINE)


def _run_groups(panel: int, g: _Gradient) -> int:
    """The fewest groups whose inputs fill whole panels."""
    return panel // math.gcd(panel, g.window.channels // g.groups)


def _emit_winograd(c: Context, g: _Gradient) -> None:
    isa, w, run_groups = c.isa, g.window, _run_groups(c.isa.panel, g)
    runs = g.groups // run_groups
    inputs, outputs = w.channels // runs, g.outputs // runs
    task_runs = max(1, WINOGRAD_SIDE // max(inputs, outputs))
    tasks = ceil_div(runs, task_runs), ceil_div(outputs, WINOGRAD_SIDE), ceil_div(inputs, WINOGRAD_SIDE)
    tiles, total = ceil_div(outputs, isa.tile_rows), w.images * patches(w)
    floats = runs * tiles * isa.tile_rows * 9 * inputs
    wanted = max(2 * c.threads, total * 4 * floats // (2 * TASK_PRODUCTS))
    parts = max(1, min(ceil_div(wanted, math.prod(tasks)), total // BLOCK_PATCHES, 2 * _partial_floats(c) // floats))
    most = max(tasks[1], outputs // LEAST_SIDE), max(tasks[2], inputs // LEAST_SIDE)
    if task_runs == 1 or runs == 1:
        tasks = tasks[0], *_finer(tasks[1:], most, c.tasks_for_all(1) // (parts * tasks[0]))
    else:
        tasks = min(runs, max(tasks[0], ceil_div(c.tasks_for_all(1), parts))), *tasks[1:]
    if (count := parts * math.prod(tasks)) > c.threads > 2:  # few and long, so they must come out even
        parts = max(1, count // c.threads * c.threads // math.prod(tasks))
    shape = g.groups, w.channels // g.groups, g.outputs // g.groups
    layout = Columns(*shape, run_groups, runs, inputs // isa.lanes, tiles, 9 * inputs // isa.panel, parts)
    sums, zeros = c.temporary("sums", parts * floats), c.zeros(max(w.channels, g.outputs))
    inputs, outputs = min(inputs, WINOGRAD_SIDE), min(outputs, WINOGRAD_SIDE)
    run_floats = BLOCK_PATCHES * (inputs + outputs) + (outputs + isa.tile_rows + 2) * inputs
    point_floats = min(runs, task_runs) * run_floats + (BLOCK_PATCHES + 2) * LINE
    arguments = WinogradWeightGradArgs(
        c.typed(g.x, False), g.dy, sums, zeros, w, g.outputs, layout, BLOCK_PATCHES, *tasks
    )
    c.emit(arguments, parts * math.prod(tasks), scratch_bytes=4 * (WORK_FLOATS + 36 * point_floats))
    _emit_unpack(c, sums, g.result, layout, 9, 1)


def _emit_stem(c: Context, g: _Gradient) -> None:
    isa, (x, w), length = c.isa, split_phases(c, g.x, g.window), 49 * g.window.channels
    tiles, panels, total = ceil_div(g.outputs, isa.tile_rows), ceil_div(length, isa.panel), w.images * patches(w)
    floats, column_tasks = tiles * isa.tile_rows * panels * isa.panel, ceil_div(g.outputs, LEAST_SIDE)
    wanted = max(c.wanted_tasks, total * 4 * floats // TASK_PRODUCTS)
    parts = max(1, min(wanted, total // BLOCK_PATCHES, _partial_floats(c) // floats))
    layout = Columns(1, length, g.outputs, 1, 1, 0, tiles, panels, parts)
    sums, zeros = c.temporary("sums", parts * floats), c.zeros(g.outputs)
    arguments = WinogradWeightGradArgs(x, g.dy, sums, zeros, w, g.outputs, layout, STEM_PATCHES, 1, 1, column_tasks)
    point_floats = STEM_PATCHES * (w.channels + LINE + isa.panel) + 2 * LINE + (w.channels + isa.tile_rows) * LEAST_SIDE
    c.emit(StemWeightGradArgs(arguments), parts * column_tasks, scratch_bytes=4 * (WORK_FLOATS + 36 * point_floats))
    _emit_unpack(c, sums, g.result, layout, 49, 49)


def _emit_unpack(c: Context, sums: Floats, result: Floats, layout: Columns, taps: int, merged_taps: int) -> None:
    width = layout.panels * c.isa.panel
    tasks = c.tasks(layout.groups * layout.group_outputs, layout.parts * width)
    c.emit(UnpackArgs(sums, result, layout, taps, merged_taps, tasks), tasks, scratch_bytes=4 * width)


def _merged(c: Context, g: _Gradient, halves: bool) -> tuple[Floats, Sliding, int]:
    """x and its window, and how many of the kernel's taps each of the window's now holds."""
    if not merges_rows(g.window, g.groups):
        return c.typed(g.x, halves), g.window, 1
    x, w = merge_window_rows(c, c.typed(g.x, halves=False), g.window)
    return c.typed(x, halves), w, g.window.kernel_width


def _emit_direct(c: Context, g: _Gradient, halves: bool) -> None:
    isa, dy, groups, outputs = c.isa, g.dy, g.groups, g.outputs
    x, w, merged_taps = _merged(c, g, halves)
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    inputs = w.channels // groups * merged_taps

    run_groups = min(groups, max(1, isa.lanes // inputs))
    runs, tap_vectors = ceil_div(groups, run_groups), ceil_div(run_groups * inputs, isa.lanes)
    tiles = ceil_div(run_groups * outputs // groups, isa.tile_rows)
    panels = ceil_div(taps * tap_vectors, isa.tile_vectors)
    floats = runs * tiles * isa.tile_rows * panels * isa.panel
    block = max(LEAST_BLOCK_PIXELS, c.cores.first_cache // 2 // (FLOAT_BYTES * isa.panel))  # of x, in half that cache

    # Tasks that differ in pixels copy nothing twice, so they come first while their separate sums are small.
    wanted = max(c.wanted_tasks, pixels * floats // TASK_PRODUCTS)
    parts = max(1, min(wanted, pixels // (2 * block), _partial_floats(c) // floats))
    row_tasks, column_tasks = split(tiles, c.cores.fitted(TASK_TILES), panels, ceil_div(wanted, parts * runs))

    layout = Columns(groups, inputs, outputs // groups, run_groups, runs, tap_vectors, tiles, panels, parts)
    sums = c.temporary("sums", parts * floats)
    scratch = block * isa.panel + ceil_div(tiles, row_tasks) * (block * isa.tile_rows + 16) + 6 * block
    arguments = WeightGradArgs(x, dy, sums, c.zeros(isa.lanes), w, layout, block, row_tasks, column_tasks)
    c.emit(arguments, parts * runs * row_tasks * column_tasks, scratch_bytes=4 * scratch, halves=halves)
    _emit_unpack(c, sums, g.result, layout, taps * merged_taps, merged_taps)


def _emit_matrices(c: Context, g: _Gradient) -> None:
    x, w, merged_taps = _merged(c, g, halves=True)
    inputs, group_outputs = w.channels // g.groups * merged_taps, g.outputs // g.groups
    taps, grid = w.kernel_height * w.kernel_width, grid_for(w, at_once=CHUNK_WORDS)
    run_groups = min(g.groups, max(1, SQUARE // max(inputs, group_outputs)))
    runs = ceil_div(g.groups, run_groups)
    rows, columns = ceil_div(run_groups * group_outputs, SQUARE), ceil_div(run_groups * inputs, SQUARE)
    tiles, panels = ceil_div(rows * SQUARE, c.isa.tile_rows), ceil_div(taps * columns * SQUARE, c.isa.panel)
    floats = runs * tiles * c.isa.tile_rows * panels * c.isa.panel

    side = max(1, min(SPARSE_SIDE, math.isqrt(c.cores.fitted(MATRIX_TASK_SUMS) // taps)) // SQUARE)
    tasks = ceil_div(rows, side), ceil_div(columns, side)
    wanted = max(c.tasks_for_all(2), grid.cells * floats // MATRIX_TASK_PRODUCTS)
    most_parts = min(grid.cells // (2 * CHUNK_WORDS), _partial_floats(c) // floats)
    parts = max(1, min(ceil_div(wanted, runs * math.prod(tasks)), most_parts))
    row_tasks, column_tasks = _finer(tasks, (rows, columns), c.tasks_for_all(2) // (parts * runs))

    layout = Columns(g.groups, inputs, group_outputs, run_groups, runs, 2 * columns, tiles, panels, parts)
    sums = c.temporary("sums", parts * floats)
    words = min(CHUNK_WORDS, MATRIX * ceil_div(grid.cells, SQUARE))
    plane = (words + grid.reach) * SQUARE + LINE
    scratch = MATRIX * MATRIX + ceil_div(rows, row_tasks) * SQUARE * (words + LINE)
    scratch += ceil_div(columns, column_tasks) * grid.phases_y * grid.phases_x * plane
    scratch += 2 * (2 * words + grid.reach + CELLS_AHEAD)
    arguments = MatrixWeightGradArgs(x, g.dy, sums, w, layout, grid, words, plane, row_tasks, column_tasks)
    c.emit(arguments, parts * runs * row_tasks * column_tasks, scratch_bytes=4 * scratch, halves=True)
    _emit_unpack(c, sums, g.result, layout, taps * merged_taps, merged_taps)


@rule
def scale_grad(op: ScaleGrad, c: Context) -> None:
    filters, length = c.shape("weight")[0], math.prod(c.shape("weight")[1:])
    gradient, weight, scale = map(c.plain, ("gradient", "weight", "scale"))
    outputs, tasks = (
        (c.output(overwriting=("gradient",), order=row_major(c.shape("weight"))), c.output(1)),
        c.tasks(filters, length),
    )
    c.emit(
        ScaleGradArgs(gradient, weight, scale, *outputs, filters, length, tasks), tasks, scratch_bytes=4 * c.isa.lanes
    )
