"""The gradients of convolution and dense layers."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from resrun.engine.lowering.context import Context, ceil_div, rule
from resrun.engine.lowering.conv import (
    TASK_PRODUCTS,
    Product,
    choose_grouping,
    emit_product,
    geometry,
    merge_window_rows,
    merges_rows,
    split,
)
from resrun.graph.training_ops import InputGrad, ScaleGrad, WeightGrad
from resrun.kernels.arguments import PackArgs, Sliding
from resrun.kernels.pointer import ABSENT
from resrun.kernels.training_arguments import Columns, ScaleGradArgs, UnpackArgs, WeightGradArgs

BLOCK_FLOATS = 4096  # a block of x fills half of the first-level cache
LEAST_BLOCK_PIXELS = 128  # with fewer, reading and writing the sums costs too much
TASK_TILES = 44  # their block of dy stays in the second-level cache
PARTIAL_FLOATS = 1 << 20  # the most spent on separate sums for shares of the pixels


class _Phase(NamedTuple):
    """Along one axis, the input positions start, start + stride, ... Only some taps reach them."""

    start: int
    size: int
    taps: int
    first_tap: int
    tap_step: int
    dilation: int
    padding: int


def _phases(size: int, kernel: int, stride: int, dilation: int, padding: int) -> Iterator[_Phase]:
    """Each phase is a stride-1 convolution of dy with its taps in reverse, so no work goes on inserted zeros."""
    spacing = stride // math.gcd(stride, dilation)
    for start in range(min(stride, size)):
        taps = [tap for tap in range(kernel) if (start + padding - tap * dilation) % stride == 0]
        last = max(taps, default=0)
        reach_back = (last * dilation - start - padding) // stride
        yield _Phase(
            start, ceil_div(size - start, stride), len(taps), last, -spacing, spacing * dilation // stride, reach_back
        )


@rule
def input_grad(op: InputGrad, c: Context) -> None:
    w, groups = geometry(op.forward, op.x)
    outputs, group_inputs = c.shape("weight")[:2]
    taps = w.kernel_height * w.kernel_width
    residual, dx = c.input("residual"), c.output(overwriting=("residual",))
    row_step = w.in_width * w.channels
    for down, across in product(
        _phases(w.in_height, w.kernel_height, w.stride_y, w.dilation_y, w.pad_top),
        _phases(w.in_width, w.kernel_width, w.stride_x, w.dilation_x, w.pad_left),
    ):
        if not down.taps * across.taps and residual == dx:
            continue
        weights = PackArgs(
            c.input("weight") + (down.first_tap * w.kernel_width + across.first_tap),
            ABSENT,
            c.input("scale"),
            ABSENT,
            choose_grouping(c.isa, groups, outputs // groups, group_inputs),
            down.taps,
            across.taps,
            group_step=outputs // groups * group_inputs * taps,
            output_step=taps,
            input_step=group_inputs * taps,
            row_step=down.tap_step * w.kernel_width,
            column_step=across.tap_step,
        )
        sizes = w.images, outputs, w.out_height, w.out_width, down.size, across.size, down.taps, across.taps
        window = Sliding(*sizes, 1, 1, down.dilation, across.dilation, down.padding, across.padding)
        corner = down.start * row_step + across.start * w.channels
        steps = w.in_height * row_step, w.stride_y * row_step, w.stride_x * w.channels
        added = residual if residual is ABSENT else residual + corner
        emit_product(c, Product(c.input("dy"), window, weights, dx + corner, steps, residual=added))


@rule
def weight_grad(op: WeightGrad, c: Context) -> None:
    isa, x, (w, groups) = c.isa, c.input("x"), geometry(op.forward, c.shape("x"))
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
    arguments = WeightGradArgs(x, c.input("dy"), sums, c.zeros(isa.lanes), w, layout, block, row_tasks, column_tasks)
    c.emit(arguments, parts * runs * row_tasks * column_tasks, scratch_bytes=4 * scratch)
    tasks = c.tasks(outputs, parts * panels * isa.panel)
    unpack = UnpackArgs(sums, c.output(), layout, kernel_taps, merged_taps, tasks)
    c.emit(unpack, tasks, scratch_bytes=4 * panels * isa.panel)


@rule
def scale_grad(op: ScaleGrad, c: Context) -> None:
    filters, length = c.shape("weight")[0], math.prod(c.shape("weight")[1:])
    gradient, weight, scale = map(c.input, ("gradient", "weight", "scale"))
    outputs, tasks = (c.output(overwriting=("gradient",)), c.output(1)), c.tasks(filters, length)
    c.emit(
        ScaleGradArgs(gradient, weight, scale, *outputs, filters, length, tasks), tasks, scratch_bytes=4 * c.isa.lanes
    )
