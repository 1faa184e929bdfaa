"""The gradients of layers' weights."""

import math
from dataclasses import dataclass
from functools import partial

from resrun.engine.lowering.context import Context, rule
from resrun.engine.lowering.conv import geometry
from resrun.engine.lowering.direct import can_skip_zeros, most_nonzero
from resrun.engine.lowering.product import TASK_PRODUCTS, merge_window_rows, merges_rows, split
from resrun.engine.lowering.views import row_major
from resrun.engine.lowering.winograd import patches, winograd_cost, winograd_pays
from resrun.graph.ops import ConvTranspose
from resrun.graph.training_ops import ScaleGrad, WeightGrad
from resrun.kernels.arguments import WORK_FLOATS, Sliding
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import (
    Columns,
    ScaleGradArgs,
    SparseUnpackArgs,
    SparseWeightGradArgs,
    UnpackArgs,
    WeightGradArgs,
    WinogradWeightGradArgs,
)
from resrun.system.counting import ceil_div

BLOCK_FLOATS = 4096  # a block of x fills half of the first-level cache
LEAST_BLOCK_PIXELS = 128  # with fewer, reading and writing the sums costs too much
TASK_TILES = 44  # their block of dy stays in the second-level cache
SPARSE_SIDE = 256  # inputs and outputs of a task, whose sums then stay in the second-level cache
WINOGRAD_SIDE = 128  # likewise, in the third level. With fewer, too many tasks would transform the same patch
BLOCK_PATCHES = 96
DIRECT_COST = 1.08  # against the forward kernel's, for it copies both operands
PARTIAL_FLOATS = 1 << 20  # the most spent on separate sums for shares of the pixels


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
    isa, (w, groups) = c.isa, geometry(op.forward, c.shape("x"), c.shape("dy"))
    x, dy = map(c.input, ("dy", "x") if isinstance(op.forward, ConvTranspose) else ("x", "dy"))
    g = _Gradient(x, dy, w, groups, op.weight[0], c.output(order=row_major(op.weight)))
    runs, left = divmod(groups, _run_groups(isa.panel, g))
    fills_vectors = not left and w.channels // runs % isa.panel == g.outputs // runs % isa.lanes == 0
    winograd = c.winograd and fills_vectors and winograd_pays(w, g.outputs, groups, w.images)
    dense = partial(_emit_winograd if winograd else _emit_direct, c, g)
    if can_skip_zeros(c, x, w, groups, g.outputs):
        limit = most_nonzero(isa, w) * (winograd_cost(w) if winograd else DIRECT_COST)
        c.choose(x, math.prod(w[:4]), limit, partial(_emit_sparse, c, g), dense)
    else:
        dense()


def _emit_sparse(c: Context, g: _Gradient) -> None:
    w, strip = g.window, c.isa.strip
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    input_tasks, output_tasks = ceil_div(w.channels, SPARSE_SIDE), ceil_div(g.outputs, SPARSE_SIDE)
    floats, tasks = taps * w.channels * g.outputs, taps * input_tasks * output_tasks
    wanted = max(c.wanted_tasks, pixels * floats // (2 * TASK_PRODUCTS))
    parts = max(1, min(ceil_div(wanted, tasks), pixels // (4 * WORD), PARTIAL_FLOATS // floats))
    sums = c.temporary("sums", parts * floats)
    channels, outputs = min(w.channels, SPARSE_SIDE), min(g.outputs, SPARSE_SIDE)
    scratch = WORD * (channels + outputs + 2 * LINE) + 2 * channels + 2 * WORD * (1 + (channels + outputs) // LINE)
    arguments = SparseWeightGradArgs(g.x, g.dy, sums, w, g.outputs, parts, input_tasks, output_tasks)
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
    parts = max(1, min(ceil_div(wanted, math.prod(tasks)), total // BLOCK_PATCHES, 2 * PARTIAL_FLOATS // floats))
    shape = g.groups, w.channels // g.groups, g.outputs // g.groups
    layout = Columns(*shape, run_groups, runs, inputs // isa.lanes, tiles, 9 * inputs // isa.panel, parts)
    sums, zeros = c.temporary("sums", parts * floats), c.zeros(max(w.channels, g.outputs))
    inputs, outputs = min(inputs, WINOGRAD_SIDE), min(outputs, WINOGRAD_SIDE)
    run_floats = BLOCK_PATCHES * (inputs + outputs) + (outputs + isa.tile_rows + 2) * inputs
    point_floats = min(runs, task_runs) * run_floats + (BLOCK_PATCHES + 2) * LINE
    arguments = WinogradWeightGradArgs(g.x, g.dy, sums, zeros, w, g.outputs, layout, BLOCK_PATCHES, *tasks)
    c.emit(arguments, parts * math.prod(tasks), scratch_bytes=4 * (WORK_FLOATS + 36 * point_floats))
    _emit_unpack(c, sums, g.result, layout, 9, 1)


def _emit_unpack(c: Context, sums: Floats, result: Floats, layout: Columns, taps: int, merged_taps: int) -> None:
    width = layout.panels * c.isa.panel
    tasks = c.tasks(layout.groups * layout.group_outputs, layout.parts * width)
    c.emit(UnpackArgs(sums, result, layout, taps, merged_taps, tasks), tasks, scratch_bytes=4 * width)


def _emit_direct(c: Context, g: _Gradient) -> None:
    isa, x, dy, w, groups = c.isa, g.x, g.dy, g.window, g.groups
    outputs, inputs = g.outputs, w.channels // groups
    kernel_taps, merged_taps = w.kernel_height * w.kernel_width, 1
    if merges_rows(w, groups):
        merged_taps = w.kernel_width
        x, w = merge_window_rows(c, x, w)
    pixels, inputs = w.images * w.out_height * w.out_width, inputs * merged_taps

    run_groups = min(groups, max(1, isa.lanes // inputs))
    runs, tap_vectors = ceil_div(groups, run_groups), ceil_div(run_groups * inputs, isa.lanes)
    tiles = ceil_div(run_groups * outputs // groups, isa.tile_rows)
    panels = ceil_div(kernel_taps // merged_taps * tap_vectors, isa.tile_vectors)
    floats, block = (
        runs * tiles * isa.tile_rows * panels * isa.panel,
        max(LEAST_BLOCK_PIXELS, BLOCK_FLOATS // isa.panel),
    )

    # Tasks that differ in pixels copy nothing twice, so they come first while their separate sums are small.
    wanted = max(c.wanted_tasks, pixels * floats // TASK_PRODUCTS)
    parts = max(1, min(wanted, pixels // (2 * block), PARTIAL_FLOATS // floats))
    row_tasks, column_tasks = split(tiles, TASK_TILES, panels, ceil_div(wanted, parts * runs))

    layout = Columns(groups, inputs, outputs // groups, run_groups, runs, tap_vectors, tiles, panels, parts)
    sums = c.temporary("sums", parts * floats)
    scratch = block * isa.panel + ceil_div(tiles, row_tasks) * (block * isa.tile_rows + 16) + 6 * block
    arguments = WeightGradArgs(x, dy, sums, c.zeros(isa.lanes), w, layout, block, row_tasks, column_tasks)
    c.emit(arguments, parts * runs * row_tasks * column_tasks, scratch_bytes=4 * scratch)
    _emit_unpack(c, sums, g.result, layout, kernel_taps, merged_taps)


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
