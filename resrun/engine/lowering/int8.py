"""The ops of an int8 model."""

import numpy as np

from resrun.engine.lowering.context import Context, pixels_and_channels, rule, sliding
from resrun.engine.lowering.direct import TABLE_ENTRIES
from resrun.engine.lowering.product import TASK_PRODUCTS, choose_grouping, split
from resrun.graph.int8_ops import QUAD, Int8Conv, Quantize, Recode, Unfold
from resrun.kernels.arguments import ConvArgs
from resrun.kernels.int8_arguments import Int8ConvArgs, Int8PackArgs, QuantizeArgs, RecodeArgs, UnfoldArgs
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
def recode(op: Recode, c: Context) -> None:
    pixels, channels = pixels_and_channels(c.shape("x"))
    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    coded, tasks = (c.is_coded("x"), c.is_coded("residual"), op.result == "codes"), c.tasks(pixels, channels)
    c.emit(RecodeArgs(x, scale, bias, residual, residual_scale, c.output(), *coded, pixels, channels, tasks), tasks)


@rule
def int8_conv(op: Int8Conv, c: Context) -> None:
    isa, (outputs, group_inputs, *_), w = c.isa.for_int8, c.shape("weight"), sliding(op.window, c.shape("x"))
    w = w._replace(channels=w.channels // QUAD)
    g = choose_grouping(isa, op.groups, group_inputs // QUAD, outputs // op.groups)
    taps, panels, constant = w.kernel_height * w.kernel_width, ceil_div(outputs, isa.panel), c.is_constant("weight")
    panel_size = (taps * g.depth + 1) * isa.panel
    packed = c.temporary("packed", panels * panel_size, constant=constant, dtype=QUADS)
    c.emit(Int8PackArgs(c.plain("weight"), packed, g, taps), panels, constant=constant)

    tiles = ceil_div(w.images * w.out_height * w.out_width, isa.tile_rows)
    wanted = max(c.wanted_tasks, tiles * isa.tile_rows * panels * panel_size // TASK_PRODUCTS)
    most_tiles = max(1, min(TASK_TILES, TABLE_ENTRIES // (isa.tile_rows * (taps + 1))))
    row_tasks, column_tasks = split(tiles, most_tiles, panels, wanted)
    column_tasks = max(
        column_tasks, ceil_div(panels, max(1, c.cores.fitted(TASK_WEIGHT_BYTES) // (QUADS.itemsize * panel_size)))
    )

    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    coded_residual, coded_y = c.is_coded("residual"), op.result == "codes"
    y = c.output(overwriting=("residual",) if coded_y == coded_residual else ())
    y_steps = w.out_height * w.out_width * outputs, w.out_width * outputs, outputs
    buffers = x, packed, bias, residual, y, c.zeros(w.channels)
    conv = ConvArgs(*buffers, w, g, *y_steps, op.result == "rectified", taps, g.depth, row_tasks, column_tasks)
    tables = ceil_div(panels, column_tasks) * isa.tile_vectors + ceil_div(tiles, row_tasks) * isa.tile_rows * (taps + 1)
    scratch_bytes = QUADS.itemsize * isa.tile_rows * isa.panel + 8 * tables
    arguments = Int8ConvArgs(conv, scale, residual_scale, coded_residual, coded_y, op.wide)
    c.emit(arguments, row_tasks * column_tasks, scratch_bytes=scratch_bytes)
