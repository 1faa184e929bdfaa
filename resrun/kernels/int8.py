"""Convolution of uint8 activations by int8 weights, with `conv`'s tables and panels; packing; and quantization.

The weights are small enough for a task's panels to stay in cache together, so the depth has no cache blocks.
"""

from resrun.kernels import int8_arguments, layouts
from resrun.kernels.activations import activated_row
from resrun.kernels.arguments import Activation, Grouping
from resrun.kernels.conv import fill_tables
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.indexing import ceil_div, first_input, task_range
from resrun.kernels.int8_arguments import RUN_QUADS, SIGNED_ZERO_POINT, Int8ConvArgs
from resrun.kernels.intrinsics import int8_tile, row_ops, tile_ops
from resrun.kernels.intrinsics.int8_tile import I8MM, INPUT_OFFSET, INT16_SUMS
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.row_ops import fma_row, load_row, load_uint8, signed_byte, store_integer, store_uint8
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, UNROLL, VECTORS
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import Floats, Ints

INT16_MAX = (1 << 15) - 1


@jit
def _sum_tile(
    a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats, ahead: Floats, pace: int
) -> None:
    """Write one tile's int32 sums over all taps and input channels to `totals`. Each run prefetches `pace` further."""
    w, g = a.conv.window, a.conv.grouping
    taps, x = w.kernel_height * w.kernel_width, a.conv.x + inputs[0]
    sums = tile_ops.load_tile(weights + taps * g.depth * PANEL, tile_ops.strided_rows(0), PANEL)
    if INT16_SUMS:
        int8_tile.store_totals(totals, sums)
        sums = tile_ops.zero_tile()
    whole = g.depth - g.depth % RUN_QUADS if g.span == PANEL else 0
    for tap in range(taps):
        rows = tile_ops.read_rows(sources + tap * ROWS)
        for k in range(0, whole, RUN_QUADS):
            for line in range(0, PANEL, CACHE_LINE):
                prefetch(ahead + line)
            ahead = ahead + pace
            sums = int8_tile.flush_sums16(totals, int8_tile.add_run(sums, x + k, rows, weights + k * PANEL))
        for first in range(whole, g.depth, RUN_QUADS):
            end = min(first + RUN_QUADS, g.depth)
            if g.span == PANEL:
                for k in range(first, end):
                    sums = int8_tile.add_quad(sums, x + k, rows, weights + k * PANEL)
            else:
                columns, rest = tile_ops.read_columns(inputs), end - (end - first) % UNROLL
                for k in range(first, rest, UNROLL):
                    sums = int8_tile.add_grouped_quads(sums, a.conv.x + k, rows, columns, weights + k * PANEL)
                for k in range(rest, end):
                    sums = int8_tile.add_grouped_quad(sums, a.conv.x + k, rows, columns, weights + k * PANEL)
            sums = int8_tile.flush_sums16(totals, sums)
        weights = weights + g.depth * PANEL
    if not INT16_SUMS:
        int8_tile.store_totals(totals, sums)


@jit
def _uses_i8mm(g: Grouping) -> bool:
    return I8MM and g.span == PANEL and g.depth % 2 == 0


@jit
def _sum_matrix_tile(a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats) -> None:
    """As `_sum_tile`, with Arm's i8mm matrix instruction."""
    w, depth, x, sums = a.conv.window, a.conv.grouping.depth, a.conv.x + inputs[0], tile_ops.zero_tile()
    whole = depth - depth % RUN_QUADS
    for tap in range(w.kernel_height * w.kernel_width):
        rows = tile_ops.read_rows(sources + tap * ROWS)
        for k in range(0, whole, RUN_QUADS):
            sums = int8_tile.add_matrix_run(sums, x + k, rows, weights + k * PANEL)
        for k in range(whole, depth, 2):
            sums = int8_tile.add_matrix_step(sums, x + k, rows, weights + k * PANEL)
        weights = weights + depth * PANEL
    int8_tile.store_totals(totals, int8_tile.from_matrices(sums))


@jit
def _checks_runs(a: Int8ConvArgs) -> bool:
    return INT16_SUMS and a.wide != 0 and a.conv.grouping.groups == 1


@jit
def _measure_runs(a: Int8ConvArgs, sources: Ints, norms: Ints) -> None:
    """Record the squared norm of each run of a tile's inputs, which `_sum_wide_tile` compares with its limits."""
    w, runs = a.conv.window, a.conv.grouping.depth // RUN_QUADS
    for tap in range(w.kernel_height * w.kernel_width):
        rows = tile_ops.read_rows(sources + tap * ROWS)
        for run in range(runs):
            norms[tap * runs + run] = int8_tile.run_squared_norm(a.conv.x + run * RUN_QUADS, rows)


@jit
def _sum_wide_tile(a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats, norms: Ints) -> None:
    """As `_sum_tile`, for `wide` weights, which may overflow int16. A run with large inputs is summed in int32."""
    w, g, x = a.conv.window, a.conv.grouping, a.conv.x + inputs[0]
    taps, runs = w.kernel_height * w.kernel_width, g.depth // RUN_QUADS if _checks_runs(a) else 0
    limits = weights + taps * g.depth * PANEL
    int8_tile.store_totals(totals, tile_ops.zero_tile())
    for tap in range(taps):
        rows = tile_ops.read_rows(sources + tap * ROWS)
        for run in range(runs + (runs * RUN_QUADS < g.depth)):
            first = run * RUN_QUADS
            if run < runs and norms[tap * runs + run] <= row_ops.quad_at(limits + (tap * runs + run), 0):
                sums = int8_tile.add_run(tile_ops.zero_tile(), x + first, rows, weights + first * PANEL)
                int8_tile.flush_sums16(totals, sums)
                continue
            sums = tile_ops.load_tile(totals, tile_ops.strided_rows(PANEL), PANEL)
            end = first + RUN_QUADS if run < runs else g.depth
            if g.span == PANEL:
                for k in range(first, end):
                    sums = int8_tile.add_wide_quad(sums, x + k, rows, weights + k * PANEL)
            else:
                for k in range(first, end):
                    columns = tile_ops.read_columns(inputs)
                    sums = int8_tile.add_grouped_wide_quad(sums, a.conv.x + k, rows, columns, weights + k * PANEL)
            int8_tile.store_totals(totals, sums)
        weights = weights + g.depth * PANEL


@jit
def int8_epilogue(a: Int8ConvArgs, totals: Floats, first: int, rows: int, column: int, count: int) -> None:
    """Scale `rows` rows of int32 sums, add the bias and the residual, and store them in y from element `first`."""
    c, stride = a.conv, a.conv.y_pixel_stride
    scale, bias = load_row(a.scale + column, count), load_row(c.bias + column, count)
    if c.activation == Activation.GELU:
        for row in range(rows):
            y = fma_row(row_ops.from_integers(load_row(totals + row * PANEL, PANEL)), scale, bias)
            y = activated_row(y, c.activation)
            if a.uint8_y:
                y = fma_row(y, load_row(a.output_scale + column, count), load_row(a.output_bias + column, count))
                store_uint8(c.y, first + row * stride, y, count)
            else:
                row_ops.store_row(c.y + (first + row * stride), y, count)
    elif a.uint8_y and not present(c.residual):  # the two common epilogues get loops without branches
        for row in range(rows):
            y = fma_row(row_ops.from_integers(load_row(totals + row * PANEL, PANEL)), scale, bias)
            store_uint8(c.y, first + row * stride, y, count)
    elif a.uint8_y and a.uint8_residual:
        residual_scale = load_row(a.residual_scale + column, count)
        for row in range(rows):
            y = fma_row(row_ops.from_integers(load_row(totals + row * PANEL, PANEL)), scale, bias)
            y = fma_row(load_uint8(c.residual, first + row * stride, count), residual_scale, y)
            store_uint8(c.y, first + row * stride, y, count)
    else:
        for row in range(rows):
            y = fma_row(row_ops.from_integers(load_row(totals + row * PANEL, PANEL)), scale, bias)
            at = first + row * stride
            if present(c.residual):
                residual = load_uint8(c.residual, at, count) if a.uint8_residual else load_row(c.residual + at, count)
                y = fma_row(residual, load_row(a.residual_scale + column, count), y)
            if a.uint8_y:
                store_uint8(c.y, at, y, count)
            else:
                row_ops.store_row(c.y + at, row_ops.relu_row(y) if c.activation else y, count)


@jit
def _prefetch_epilogue(a: Int8ConvArgs, first: int) -> None:
    """Prefetch the residual, or else the output, that `int8_epilogue` will touch for the next tile of this panel."""
    c, stride = a.conv, a.conv.y_pixel_stride
    epilogue, is_uint8 = (c.residual, a.uint8_residual) if present(c.residual) else (c.y, a.uint8_y)
    if is_uint8:
        tile_ops.prefetch_line(epilogue + ((first + ROWS * stride) >> 2), tile_ops.strided_rows(stride >> 2))
    else:
        tile_ops.prefetch_tile(epilogue + (first + ROWS * stride), tile_ops.strided_rows(stride))


@jit
def _is_last(a: Int8ConvArgs, task: int) -> bool:
    """Whether the task is likely to be its thread's last in this step."""
    return a.turn - 1 <= task <= a.turn


@jit
def _next_weights(a: Int8ConvArgs, task: int) -> Floats:
    """Those of this thread's likely next task. With few pixels, it would otherwise wait for them to leave memory."""
    c, g = a.conv, a.conv.grouping
    if _is_last(a, task) and a.next_size:
        return a.next_first if task < a.turn else a.next_last
    column_task = (task + (1 if task < a.turn else -1)) % c.column_tasks
    first_panel = task_range(ceil_div(g.groups * g.group_outputs, PANEL), column_task, c.column_tasks)[0]
    return c.weights + first_panel * a.panel_size


@jit
def int8_conv(a: Int8ConvArgs, task: int, scratch: Floats) -> None:
    """One task: for each tile of pixels and each panel of outputs, sum in int32, then apply the epilogue."""
    c, w, g = a.conv, a.conv.window, a.conv.grouping
    taps, outputs = w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    pixels = w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, c.column_tasks)
    first_tile, end_tile = task_range(ceil_div(pixels, ROWS), row_task, c.row_tasks)
    first_panel, end_panel = task_range(ceil_div(outputs, PANEL), column_task, c.column_tasks)
    tiles, panels = end_tile - first_tile, end_panel - first_panel
    layout = layouts.int8_conv(tiles * ROWS, taps, panels * VECTORS, taps * g.depth // RUN_QUADS, ROWS * PANEL)
    totals, inputs, targets, sources, norms = carve(scratch, layout)
    fill_tables(c, first_tile, tiles, targets, sources)
    for vector in range(panels * VECTORS):
        inputs[vector] = first_input(g, first_panel * PANEL + vector * LANES) if g.groups > 1 else 0

    lines = ceil_div(w.channels, CACHE_LINE)
    pace = ceil_div(lines, panels)
    ahead = _next_weights(a, task)
    runs, wanted = taps * (g.depth // RUN_QUADS), a.next_size if _is_last(a, task) else panels * a.panel_size
    weight_pace = min(PANEL, ceil_div(wanted, max(1, tiles * panels * runs)))
    for tile in range(tiles):
        rows = min(ROWS, pixels - (first_tile + tile) * ROWS)
        if _checks_runs(a):
            _measure_runs(a, sources + tile * taps * ROWS, norms)
        for panel in range(first_panel, end_panel):
            own_inputs, weights = inputs + (panel - first_panel) * VECTORS, c.weights + panel * a.panel_size
            first, column = targets[tile * ROWS] + panel * PANEL, panel * PANEL
            _prefetch_epilogue(a, first)
            if taps == 1 and tile + 1 < tiles:  # x may be out of cache, so each panel prefetches some of the next tile
                for row in range(ROWS):
                    for line in range((panel - first_panel) * pace, min(lines, (panel - first_panel + 1) * pace)):
                        prefetch(c.x + (sources[(tile + 1) * ROWS + row] + line * CACHE_LINE))
            if INT16_SUMS and a.wide:
                _sum_wide_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals, norms)
            elif I8MM and _uses_i8mm(g):
                _sum_matrix_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals)
            else:
                _sum_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals, ahead, weight_pace)
                ahead = ahead + runs * weight_pace
            if column + PANEL <= outputs:  # a separate call, so that it compiles without masks
                int8_epilogue(a, totals, first, rows, column, PANEL)
            else:
                int8_epilogue(a, totals, first, rows, column, outputs - column)


@jit
def _max_squared_norm(weights: Floats) -> int:
    """The largest squared norm of inputs whose sums with this run of weights fit in int16, by Cauchy-Schwarz."""
    largest = 1
    for pair in range(2 * PANEL):
        norm = 0
        for k in range(RUN_QUADS):
            low, high = (signed_byte(weights + k * PANEL, 2 * pair), signed_byte(weights + k * PANEL, 2 * pair + 1))
            norm += low * low + high * high
        largest = max(largest, norm)
    return INT16_MAX * INT16_MAX // largest


@jit
def int8_pack(a: int8_arguments.Int8PackArgs, panel: int, scratch: Floats) -> None:
    g = a.grouping
    packed = a.packed + panel * a.panel_size
    for column in range(PANEL):
        output, total = panel * PANEL + column, 0
        first_row = output // g.group_outputs * g.group_inputs - first_input(g, output)
        for row in range(g.depth):
            connected = output < g.groups * g.group_outputs and 0 <= row - first_row < g.group_inputs
            place = (row - row % 2) * PANEL + 2 * column + row % 2 if _uses_i8mm(g) else row * PANEL + column
            for tap in range(a.taps):
                quad, at = 0, (output * g.group_inputs + row - first_row) * 4 * a.taps + tap
                for byte in range(4 if connected else 0):
                    weight = signed_byte(a.weight, at + byte * a.taps)
                    quad, total = quad | (weight & 255) << 8 * byte, total + weight
                store_integer(packed + (tap * g.depth * PANEL + place), quad)
        store_integer(packed + (a.taps * g.depth * PANEL + column), total * INPUT_OFFSET)
    limits, runs = packed + a.taps * g.depth * PANEL, g.depth // RUN_QUADS
    for tap in range(a.taps if INT16_SUMS and a.wide else 0):
        for run in range(runs):
            limit = _max_squared_norm(packed + (tap * g.depth + run * RUN_QUADS) * PANEL)
            store_integer(limits + (tap * runs + run), limit)


@jit
def quantize(a: int8_arguments.QuantizeArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    for pixel in range(first, end):
        for c in range(0, a.channels, PANEL):
            at, left = pixel * a.channels + c, a.channels - c
            store_uint8(a.y, at, load_row(a.x + at, left) * load_row(a.scale + c, left), left)


@jit
def unfold(a: int8_arguments.UnfoldArgs, task: int, scratch: Floats) -> None:
    """Quantize each padded row of the image to uint8, then copy out the window of every output column."""
    w, quads = a.window, a.length // 4
    row, scales, activations = carve(scratch, layouts.unfold(a.row_floats))
    before, length = w.pad_left * w.channels, w.in_width * w.channels
    for at in range(a.row_floats):
        scales[at] = a.scale[at % w.channels]
    fill_zeros(row, a.row_floats)
    first, end = task_range(w.images * w.out_height, task, a.tasks)
    for number in range(first, end):
        image, line = divmod(number, w.out_height)
        if 0 <= line - w.pad_top < w.in_height:
            copy(a.x + (image * w.in_height + line - w.pad_top) * length, row + before, length)
        else:
            fill_zeros(row + before, length)
        for at in range(0, a.row_floats, PANEL):
            zero_point = row_ops.splat_row(SIGNED_ZERO_POINT)
            values = fma_row(load_row(row + at, PANEL), load_row(scales + at, PANEL), zero_point)
            store_uint8(activations, at, values, PANEL)
        for column in range(w.out_width):
            y = a.y + (number * w.out_width + column) * quads
            for quad in range(quads):
                store_integer(y + quad, row_ops.quad_at(activations, column * w.stride_x * w.channels + 4 * quad))


@jit
def requantize(a: int8_arguments.RequantizeArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    for pixel in range(first, end):
        for c in range(0, a.channels, PANEL):
            at, left = pixel * a.channels + c, a.channels - c
            x = load_uint8(a.x, at, left) if a.uint8_x else load_row(a.x + at, left)
            y = fma_row(x, load_row(a.scale + c, left), load_row(a.bias + c, left))
            if present(a.residual):
                residual = load_uint8(a.residual, at, left) if a.uint8_residual else load_row(a.residual + at, left)
                y = fma_row(residual, load_row(a.residual_scale + c, left), y)
            if a.uint8_y:
                store_uint8(a.y, at, y, left)
            else:
                row_ops.store_row(a.y + at, y, left)
