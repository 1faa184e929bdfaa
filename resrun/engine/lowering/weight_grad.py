"""The gradients of layers' weights."""

import math

from resrun.engine.lowering.context import Context, ceil_div, rule
from resrun.engine.lowering.conv import geometry
from resrun.engine.lowering.product import TASK_PRODUCTS, merge_window_rows, merges_rows, split
from resrun.engine.lowering.views import row_major
from resrun.graph.ops import ConvTranspose
from resrun.graph.training_ops import ScaleGrad, WeightGrad
from resrun.kernels.training_arguments import Columns, ScaleGradArgs, UnpackArgs, WeightGradArgs

BLOCK_FLOATS = 4096  # a block of x fills half of the first-level cache
LEAST_BLOCK_PIXELS = 128  # with fewer, reading and writing the sums costs too much
TASK_TILES = 44  # their block of dy stays in the second-level cache
PARTIAL_FLOATS = 1 << 20  # the most spent on separate sums for shares of the pixels


@rule
def weight_grad(op: WeightGrad, c: Context) -> None:
    isa, (w, groups) = c.isa, geometry(op.forward, c.shape("x"), c.shape("dy"))
    x, dy = map(c.input, ("dy", "x") if isinstance(op.forward, ConvTranspose) else ("x", "dy"))
    outputs, inputs = op.weight[:2]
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
    tasks = c.tasks(outputs, parts * panels * isa.panel)
    unpack = UnpackArgs(sums, c.output(order=row_major(op.weight)), layout, kernel_taps, merged_taps, tasks)
    c.emit(unpack, tasks, scratch_bytes=4 * panels * isa.panel)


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
