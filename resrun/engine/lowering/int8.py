"""Quantization ops, and the algorithms for int8 convolution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.lowering import winograd
from resrun.engine.lowering.context import Context, Target, pixels_and_channels, rule, window_geometry
from resrun.engine.lowering.direct import TABLE_ENTRIES
from resrun.engine.lowering.matrix import fits_grid, plan_amx_tasks
from resrun.engine.lowering.product import TASK_PRODUCTS, bands, choose_grouping, spanning, split
from resrun.engine.lowering.winograd import MAX_FILTERS, MAX_FILTERS_IF_DIRECT_IS_FAST
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import MOST_RUN_SUM, QUAD, RUN, UINT8, UINT8_MAX, Int8Conv, Quantize, Requantize, Unfold
from resrun.kernels import int8_arguments as kernel
from resrun.kernels import layouts
from resrun.kernels.arguments import WinogradArgs
from resrun.kernels.int8_arguments import RUN_QUADS, WINOGRAD_SUM_BITS, Int8ConvArgs
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

QUADS = np.dtype(np.int32)  # four packed weights, or one sum
TASK_WEIGHT_BYTES = 1 << 17  # a task's weights are read for every tile, so they must stay in L2
MOST_PREFETCHED_BYTES = 300_000
TASK_TILES = 256
TASKS_PER_THREAD = 2  # a layer can take under 100 microseconds, and each task fills its own table
SHARED_WINOGRAD_PIXELS = 16  # for each channel. With fewer, every thread waits for the same large weights


@rule
def quantize(op: Quantize, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    c.emit(kernel.QuantizeArgs(c.input("x"), c.input("scale"), c.output(dtype=UINT8), pixels, channels, tasks), tasks)


@rule
def unfold(op: Unfold, c: Context) -> None:
    """Emit a quantizing im2col: each window of the float input becomes the channels of one uint8 pixel."""
    w, length, panel = window_geometry(op.window, c.shape("x")), c.shapes[c.node.output][1], c.isa.panel
    row_floats = ceil_div((w.in_width + op.window.padding[1] + op.window.padding[3]) * w.channels, panel) * panel
    tasks = c.tasks(w.images * w.out_height, w.out_width * length)
    arguments = kernel.UnfoldArgs(c.input("x"), c.input("scale"), c.output(dtype=UINT8), w, length, row_floats, tasks)
    c.emit(arguments, tasks, scratch=layouts.unfold(row_floats))


@rule
def requantize(op: Requantize, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    y, tasks = c.output(dtype=c.output_dtype), c.tasks(pixels, channels)
    is_uint8 = c.dtype("x") == UINT8, c.dtype("residual") == UINT8, c.output_dtype == UINT8
    buffers = x, scale, bias, residual, residual_scale, y
    c.emit(kernel.RequantizeArgs(*buffers, *is_uint8, pixels, channels, tasks), tasks)


def winograd_safe_weights(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> frozenset[str]:
    """The names of the `wide` int8 weights whose values cannot overflow Winograd's sums, whatever the input."""

    def is_safe(name: str) -> bool:
        if (shape := graph.parameters[name])[2:] != (3, 3) or shape[0] * shape[1] > MAX_FILTERS:
            return False
        return UINT8_MAX * int(np.abs(weights[name], dtype=np.int16).sum((1, 2, 3)).max()) < 1 << WINOGRAD_SUM_BITS

    wide = (node.inputs["weight"] for node in graph.nodes if isinstance(node.op, Int8Conv) and node.op.wide)
    return frozenset(filter(is_safe, wide))


def has_winograd(target: Target) -> bool:
    return target.winograd and target.isa.has_fast_int16


def suits_winograd(c: Context, a: Int8ConvArgs) -> bool:
    """Where Winograd's algorithm is faster, and its 32-bit sums cannot overflow."""
    w, g = a.conv.window._replace(channels=QUAD * a.conv.window.channels), a.conv.grouping
    largest_sum = UINT8_MAX * MOST_RUN_SUM * 9 * (w.channels if a.wide else 2 * ceil_div(w.channels, RUN))
    return (
        g.groups == 1
        and w.channels % (2 * c.isa.lanes) == g.outputs % c.isa.panel == 0
        and not (c.isa.dot == "vnni" and w.channels * g.outputs > MAX_FILTERS_IF_DIRECT_IS_FAST)
        and not (c.isa.dot == "vnni" and c.threads > 1 and w.pixels < SHARED_WINOGRAD_PIXELS * w.channels)
        and (largest_sum < 1 << WINOGRAD_SUM_BITS or c.node.inputs["weight"] in c.target.winograd_safe)
        and winograd.winograd_pays(w, g.outputs, g.groups, images=1)
    )


def emit_winograd(c: Context, a: Int8ConvArgs) -> None:
    isa, conv, constant = c.isa, a.conv, c.is_constant("weight")
    pairs, outputs = 2 * conv.window.channels, conv.grouping.outputs
    packed = c.temporary("packed 36", 36 * pairs * outputs, constant=constant, dtype=QUADS)
    pack = kernel.Int8WinogradPackArgs(c.contiguous("weight"), packed, outputs, pairs)
    c.emit(pack, outputs // isa.panel, scratch=layouts.pack_int8_winograd(isa.panel, isa.lanes), constant=constant)
    w, g = conv.window._replace(channels=pairs), choose_grouping(isa, 1, pairs, outputs)
    products = WinogradArgs(conv.x, packed, ABSENT, ABSENT, ABSENT, conv.zeros, w, g, False, 0, 0)
    products, scratch = winograd.plan_winograd_tasks(c, products)
    _prefetch_in_step_before(c, packed, packed, 36 * pairs * outputs)
    c.emit(kernel.Int8WinogradArgs(products, a), products.row_tasks * products.column_tasks, scratch=scratch)


def _prefetch_in_step_before(c: Context, first: Floats, last: Floats, size: int) -> None:
    """Have the last direct convolution prefetch the weights that this layer's first and last tasks read."""
    if c.is_constant("weight") and c.steps and isinstance(before := c.steps[-1].arguments, Int8ConvArgs):
        size = min(size, c.cores.fitted(MOST_PREFETCHED_BYTES) // QUADS.itemsize)
        c.steps[-1] = replace(c.steps[-1], arguments=before._replace(next_first=first, next_last=last, next_size=size))


def _pack_weights(c: Context, a: Int8ConvArgs) -> Int8ConvArgs:
    """Emit the step that packs the weights, and return the arguments with the packed weights filled in."""
    panel, taps, g = c.isa.panel, a.conv.window.taps, a.conv.grouping
    panels, constant = ceil_div(g.outputs, panel), c.is_constant("weight")
    panel_size = (taps * g.depth + 1 + _checked_runs(a) // panel) * panel
    packed = c.temporary(f"packed in {g.span}s", panels * panel_size, constant=constant, dtype=QUADS)
    c.emit(kernel.Int8PackArgs(c.contiguous("weight"), packed, g, taps, a.wide, panel_size), panels, constant=constant)
    return a._replace(conv=a.conv._replace(weights=packed), panel_size=panel_size)


def _checked_runs(a: Int8ConvArgs) -> int:
    """How many runs of a filter the kernel checks for int16 overflow. Only `wide` weights need the check."""
    return a.conv.window.taps * a.conv.grouping.depth // RUN_QUADS if a.wide else 0


def suits_amx(c: Context, a: Int8ConvArgs) -> bool:
    return fits_grid(a.conv.window)


def emit_amx(c: Context, a: Int8ConvArgs) -> None:
    g = spanning(*a.conv.grouping[:3], c.isa.panel)
    a = _pack_weights(c, a._replace(conv=a.conv._replace(grouping=g, block_depth=g.depth)))
    conv, blocking, scratch = plan_amx_tasks(c, a.conv, a.panel_size)
    arguments = kernel.Int8MatrixConvArgs(a._replace(conv=conv), blocking)
    c.emit(arguments, conv.row_tasks * conv.column_tasks, scratch=scratch)


def emit_direct(c: Context, a: Int8ConvArgs) -> None:
    isa, w, a = c.isa.for_int8, a.conv.window, _pack_weights(c, a)
    tiles, panels = ceil_div(w.pixels, isa.tile_rows), ceil_div(a.conv.grouping.outputs, isa.panel)
    wanted = max(c.tasks_for_all(TASKS_PER_THREAD), tiles * isa.tile_rows * panels * a.panel_size // TASK_PRODUCTS)
    max_tiles = max(1, min(TASK_TILES, TABLE_ENTRIES // (isa.tile_rows * (w.taps + 1))))
    row_tasks, column_tasks = split(tiles, max_tiles, panels, wanted, bands(c, w))
    cached_panels = max(1, c.cores.fitted(TASK_WEIGHT_BYTES) // (QUADS.itemsize * a.panel_size))
    column_tasks = max(column_tasks, ceil_div(panels, cached_panels))
    conv = a.conv._replace(row_tasks=row_tasks, column_tasks=column_tasks)
    rows, vectors = ceil_div(tiles, row_tasks) * isa.tile_rows, ceil_div(panels, column_tasks) * isa.tile_vectors
    scratch = layouts.int8_conv(rows, w.taps, vectors, _checked_runs(a), isa.tile_rows * isa.panel)
    last = conv.weights + (column_tasks - 1) * panels // column_tasks * a.panel_size
    _prefetch_in_step_before(c, conv.weights, last, panels // column_tasks * a.panel_size)
    tasks = row_tasks * column_tasks
    c.emit(a._replace(conv=conv, turn=tasks if c.threads == 1 else ceil_div(tasks, 2)), tasks, scratch=scratch)
