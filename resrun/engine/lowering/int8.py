"""The ops of an int8 model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.engine.lowering.direct import TABLE_ENTRIES
from resrun.engine.lowering.matrix import cut_matrices, suits_matrices
from resrun.engine.lowering.product import TASK_PRODUCTS, bands, choose_grouping, spanning, split
from resrun.engine.lowering.winograd import MOST_FILTERS, MOST_FILTERS_BESIDE_FAST, cut_winograd, winograd_pays
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import MOST_RUN_SUM, QUAD, RUN, UINT8_MAX, Int8Conv, Quantize, Requantize, Unfold
from resrun.kernels.arguments import ConvArgs, Sliding, WinogradArgs
from resrun.kernels.int8_arguments import (
    RUN_QUADS,
    WINOGRAD_SUM_BITS,
    Int8ConvArgs,
    Int8MatrixConvArgs,
    Int8PackArgs,
    Int8WinogradArgs,
    Int8WinogradPackArgs,
    QuantizeArgs,
    RecodeArgs,
    UnfoldArgs,
)
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div

QUADS = np.dtype(np.int32)  # four packed weights, or one sum
TASK_WEIGHT_BYTES = 1 << 17  # every tile reads them all, so they must stay in the second-level cache
TASK_TILES = 256


@rule
def quantize(op: Quantize, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    tasks = c.tasks(pixels, channels)
    c.emit(QuantizeArgs(c.input("x"), c.input("scale"), c.output(), pixels, channels, tasks), tasks)


@rule
def unfold(op: Unfold, c: Context) -> None:
    w, length, panel = sliding(op.window, c.shape("x")), c.shapes[c.node.output][1], c.isa.panel
    row_floats = ceil_div((w.in_width + op.window.padding[1] + op.window.padding[3]) * w.channels, panel) * panel
    tasks = c.tasks(w.images * w.out_height, w.out_width * length)
    arguments = UnfoldArgs(c.input("x"), c.input("scale"), c.output(), w, length, row_floats, tasks)
    c.emit(arguments, tasks, scratch_bytes=9 * row_floats)


@rule
def recode(op: Requantize, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    coded, tasks = (c.is_coded("x"), c.is_coded("residual"), op.result == "codes"), c.tasks(pixels, channels)
    c.emit(RecodeArgs(x, scale, bias, residual, residual_scale, c.output(), *coded, pixels, channels, tasks), tasks)


@rule
def int8_conv(op: Int8Conv, c: Context) -> None:
    (outputs, group_inputs, *_), w = c.shape("weight"), sliding(op.window, c.shape("x"))
    by_winograd = c.winograd and _suits_winograd(op, c, w, outputs)
    w = w._replace(channels=w.channels // QUAD)
    shape, matrices = (op.groups, group_inputs // QUAD, outputs // op.groups), suits_matrices(c.isa.dot, w)
    g = spanning(*shape, c.isa.panel) if matrices else choose_grouping(c.isa, *shape)
    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    coded_residual, coded_y = c.is_coded("residual"), op.result == "codes"
    y = c.output(overwriting=("residual",) if coded_y == coded_residual else ())
    y_steps = w.out_height * w.out_width * outputs, w.out_width * outputs, outputs
    buffers, taps = (x, ABSENT, bias, residual, y, c.zeros(w.channels)), w.kernel_height * w.kernel_width
    conv = ConvArgs(*buffers, w, g, *y_steps, op.result == "rectified", taps, g.depth, 0, 0)
    arguments = Int8ConvArgs(conv, scale, residual_scale, coded_residual, coded_y, op.wide)
    (_emit_matrices if matrices else _emit_winograd if by_winograd else _emit_direct)(c, arguments, outputs)


def modest_weights(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> frozenset[str]:
    """The wide ones whose sums fit Winograd's bits with any codes. Only a look at their values can tell."""

    def is_modest(name: str) -> bool:
        if (shape := graph.parameters[name])[2:] != (3, 3) or shape[0] * shape[1] > MOST_FILTERS:
            return False
        return UINT8_MAX * int(np.abs(weights[name], dtype=np.int16).sum((1, 2, 3)).max()) < 1 << WINOGRAD_SUM_BITS

    wide = (node.inputs["weight"] for node in graph.nodes if isinstance(node.op, Int8Conv) and node.op.wide)
    return frozenset(filter(is_modest, wide))


def _suits_winograd(op: Int8Conv, c: Context, w: Sliding, outputs: int) -> bool:
    largest_sum = UINT8_MAX * MOST_RUN_SUM * 9 * (w.channels if op.wide else 2 * ceil_div(w.channels, RUN))
    return (
        c.isa.multiplies_shorts
        and op.groups == 1
        and w.channels % (2 * c.isa.lanes) == outputs % c.isa.panel == 0
        and not (c.isa.dot == "vnni" and w.channels * outputs > MOST_FILTERS_BESIDE_FAST)
        and (largest_sum < 1 << WINOGRAD_SUM_BITS or c.node.inputs["weight"] in c.modest)
        and winograd_pays(w, outputs, op.groups, images=1)
    )


def _emit_winograd(c: Context, a: Int8ConvArgs, outputs: int) -> None:
    isa, conv, constant, pairs = c.isa, a.conv, c.is_constant("weight"), 2 * a.conv.window.channels
    packed = c.temporary("packed 36", 36 * pairs * outputs, constant=constant, dtype=QUADS)
    pack = Int8WinogradPackArgs(c.plain("weight"), packed, outputs, pairs)
    c.emit(pack, outputs // isa.panel, scratch_bytes=4 * (9 * isa.panel + 18 * isa.lanes), constant=constant)
    w, g = conv.window._replace(channels=pairs), choose_grouping(isa, 1, pairs, outputs)
    products = WinogradArgs(conv.x, packed, ABSENT, ABSENT, ABSENT, conv.zeros, w, g, False, 0, 0)
    products, scratch_bytes = cut_winograd(c, products)
    c.emit(Int8WinogradArgs(products, a), products.row_tasks * products.column_tasks, scratch_bytes=scratch_bytes)


def _with_packed(c: Context, a: Int8ConvArgs, outputs: int) -> Int8ConvArgs:
    panel, w, g = c.isa.panel, a.conv.window, a.conv.grouping
    taps, panels, constant = w.kernel_height * w.kernel_width, ceil_div(outputs, panel), c.is_constant("weight")
    panel_size = (taps * g.depth + 1 + _runs(a) // panel) * panel
    packed = c.temporary(f"packed in {g.span}s", panels * panel_size, constant=constant, dtype=QUADS)
    c.emit(Int8PackArgs(c.plain("weight"), packed, g, taps, a.wide, panel_size), panels, constant=constant)
    return a._replace(conv=a.conv._replace(weights=packed), panel_size=panel_size)


def _runs(a: Int8ConvArgs) -> int:
    w = a.conv.window
    return w.kernel_height * w.kernel_width * a.conv.grouping.depth // RUN_QUADS if a.wide else 0


def _emit_matrices(c: Context, a: Int8ConvArgs, outputs: int) -> None:
    a = _with_packed(c, a, outputs)
    conv, blocking, scratch_bytes = cut_matrices(c, a.conv, a.panel_size)
    tasks = conv.row_tasks * conv.column_tasks
    c.emit(Int8MatrixConvArgs(a._replace(conv=conv), blocking), tasks, scratch_bytes=scratch_bytes)


def _emit_direct(c: Context, a: Int8ConvArgs, outputs: int) -> None:
    isa, w, a = c.isa.for_int8, a.conv.window, _with_packed(c, a, outputs)
    taps, panels, panel_size = w.kernel_height * w.kernel_width, ceil_div(outputs, isa.panel), a.panel_size
    tiles = ceil_div(w.images * w.out_height * w.out_width, isa.tile_rows)
    wanted = max(c.wanted_tasks, tiles * isa.tile_rows * panels * panel_size // TASK_PRODUCTS)
    most_tiles = max(1, min(TASK_TILES, TABLE_ENTRIES // (isa.tile_rows * (taps + 1))))
    row_tasks, column_tasks = split(tiles, most_tiles, panels, wanted, bands(c, w))
    column_tasks = max(
        column_tasks, ceil_div(panels, max(1, c.cores.fitted(TASK_WEIGHT_BYTES) // (QUADS.itemsize * panel_size)))
    )
    conv = a.conv._replace(row_tasks=row_tasks, column_tasks=column_tasks)
    tables = ceil_div(panels, column_tasks) * isa.tile_vectors + ceil_div(tiles, row_tasks) * isa.tile_rows * (taps + 1)
    scratch_bytes = QUADS.itemsize * isa.tile_rows * isa.panel + 8 * (tables + _runs(a))
    c.emit(a._replace(conv=conv), row_tasks * column_tasks, scratch_bytes=scratch_bytes)
