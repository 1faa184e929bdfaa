"""Convolution of codes by int8 weights, on `conv`'s tables and panels; packing its weights; and making codes.

The weights are small, so a task's panels stay in cache together, and each tile's sums are made whole at once.
"""

from resrun.kernels.arguments import Grouping
from resrun.kernels.conv import fill_tables
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.indexing import ceil_div, first_input, share
from resrun.kernels.int8_arguments import (
    RUN_QUADS,
    UNFOLDED_ZERO,
    Int8ConvArgs,
    Int8PackArgs,
    QuantizeArgs,
    RecodeArgs,
    UnfoldArgs,
)
from resrun.kernels.intrinsics.codes import (
    fma_line,
    from_integers,
    line_of,
    load_codes,
    load_line,
    quad_at,
    relu_line,
    signed_byte,
    store_codes,
    store_integer,
    store_line,
)
from resrun.kernels.intrinsics.integer_tile import (
    CODE_OFFSET,
    MATRICES,
    NARROW,
    add_grouped_quad,
    add_grouped_quads,
    add_grouped_wide_quad,
    add_matrix_run,
    add_matrix_step,
    add_quad,
    add_run,
    add_wide_quad,
    from_matrices,
    run_energy,
    settle,
    store_totals,
)
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile import (
    PANEL,
    ROWS,
    UNROLL,
    VECTORS,
    load_tile,
    prefetch_line,
    prefetch_tile,
    read_columns,
    read_rows,
    spaced_rows,
    zero_tile,
)
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import Floats, Ints

LARGEST_SHORT = (1 << 15) - 1


@jit
def _sum_tile(a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats) -> None:
    w, g = a.conv.window, a.conv.grouping
    taps, x = w.kernel_height * w.kernel_width, a.conv.x + inputs[0]
    sums = load_tile(weights + taps * g.depth * PANEL, spaced_rows(0), PANEL)
    if NARROW:
        store_totals(totals, sums)
        sums = zero_tile()
    whole = g.depth - g.depth % RUN_QUADS if g.span == PANEL else 0
    for tap in range(taps):
        rows = read_rows(sources + tap * ROWS)
        for k in range(0, whole, RUN_QUADS):
            sums = settle(totals, add_run(sums, x + k, rows, weights + k * PANEL))
        for first in range(whole, g.depth, RUN_QUADS):
            end = min(first + RUN_QUADS, g.depth)
            if g.span == PANEL:
                for k in range(first, end):
                    sums = add_quad(sums, x + k, rows, weights + k * PANEL)
            else:
                columns, rest = read_columns(inputs), end - (end - first) % UNROLL
                for k in range(first, rest, UNROLL):
                    sums = add_grouped_quads(sums, a.conv.x + k, rows, columns, weights + k * PANEL)
                for k in range(rest, end):
                    sums = add_grouped_quad(sums, a.conv.x + k, rows, columns, weights + k * PANEL)
            sums = settle(totals, sums)
        weights = weights + g.depth * PANEL
    if not NARROW:
        store_totals(totals, sums)


@jit
def _takes_matrices(g: Grouping) -> bool:
    return MATRICES and g.span == PANEL and g.depth % 2 == 0


@jit
def _sum_matrix_tile(a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats) -> None:
    w, depth, x, sums = a.conv.window, a.conv.grouping.depth, a.conv.x + inputs[0], zero_tile()
    whole = depth - depth % RUN_QUADS
    for tap in range(w.kernel_height * w.kernel_width):
        rows = read_rows(sources + tap * ROWS)
        for k in range(0, whole, RUN_QUADS):
            sums = add_matrix_run(sums, x + k, rows, weights + k * PANEL)
        for k in range(whole, depth, 2):
            sums = add_matrix_step(sums, x + k, rows, weights + k * PANEL)
        weights = weights + depth * PANEL
    store_totals(totals, from_matrices(sums))


@jit
def _checks_runs(a: Int8ConvArgs) -> bool:
    return NARROW and a.wide != 0 and a.conv.grouping.groups == 1


@jit
def _measure_runs(a: Int8ConvArgs, sources: Ints, energies: Ints) -> None:
    w, runs = a.conv.window, a.conv.grouping.depth // RUN_QUADS
    for tap in range(w.kernel_height * w.kernel_width):
        rows = read_rows(sources + tap * ROWS)
        for run in range(runs):
            energies[tap * runs + run] = run_energy(a.conv.x + run * RUN_QUADS, rows)


@jit
def _sum_wide_tile(
    a: Int8ConvArgs, sources: Ints, inputs: Ints, weights: Floats, totals: Floats, energies: Ints
) -> None:
    """For weights beyond the bound, on a CPU that sums in 16 bits. Most runs of codes are small enough for that."""
    w, g, x = a.conv.window, a.conv.grouping, a.conv.x + inputs[0]
    taps, runs = w.kernel_height * w.kernel_width, g.depth // RUN_QUADS if _checks_runs(a) else 0
    limits = weights + taps * g.depth * PANEL
    store_totals(totals, zero_tile())
    for tap in range(taps):
        rows = read_rows(sources + tap * ROWS)
        for run in range(runs + (runs * RUN_QUADS < g.depth)):
            first = run * RUN_QUADS
            if run < runs and energies[tap * runs + run] <= quad_at(limits + (tap * runs + run), 0):
                settle(totals, add_run(zero_tile(), x + first, rows, weights + first * PANEL))
                continue
            sums, end = load_tile(totals, spaced_rows(PANEL), PANEL), first + RUN_QUADS if run < runs else g.depth
            if g.span == PANEL:
                for k in range(first, end):
                    sums = add_wide_quad(sums, x + k, rows, weights + k * PANEL)
            else:
                for k in range(first, end):
                    sums = add_grouped_wide_quad(sums, a.conv.x + k, rows, read_columns(inputs), weights + k * PANEL)
            store_totals(totals, sums)
        weights = weights + g.depth * PANEL


@jit
def finish_rows(a: Int8ConvArgs, totals: Floats, first: int, rows: int, column: int, count: int) -> None:
    """Scale the sums, add the bias and the residual, and write them from the place numbered `first`."""
    c, step = a.conv, a.conv.y_pixel_step
    scale, bias = load_line(a.scale + column, count), load_line(c.bias + column, count)
    if a.coded_y and not present(c.residual):  # the two usual endings have loops without branches
        for row in range(rows):
            y = fma_line(from_integers(load_line(totals + row * PANEL, PANEL)), scale, bias)
            store_codes(c.y, first + row * step, y, count)
    elif a.coded_y and a.coded_residual:
        residual_scale = load_line(a.residual_scale + column, count)
        for row in range(rows):
            y = fma_line(from_integers(load_line(totals + row * PANEL, PANEL)), scale, bias)
            y = fma_line(load_codes(c.residual, first + row * step, count), residual_scale, y)
            store_codes(c.y, first + row * step, y, count)
    else:
        for row in range(rows):
            y, at = fma_line(from_integers(load_line(totals + row * PANEL, PANEL)), scale, bias), first + row * step
            if present(c.residual):
                residual = load_codes(c.residual, at, count) if a.coded_residual else load_line(c.residual + at, count)
                y = fma_line(residual, load_line(a.residual_scale + column, count), y)
            if a.coded_y:
                store_codes(c.y, at, y, count)
            else:
                store_line(c.y + at, relu_line(y) if c.relu else y, count)


@jit
def _fetch_ending(a: Int8ConvArgs, first: int) -> None:
    """What `finish_rows` will touch for the next tile of this panel."""
    c, step = a.conv, a.conv.y_pixel_step
    ending, is_coded = (c.residual, a.coded_residual) if present(c.residual) else (c.y, a.coded_y)
    if is_coded:
        prefetch_line(ending + ((first + ROWS * step) >> 2), spaced_rows(step >> 2))
    else:
        prefetch_tile(ending + (first + ROWS * step), spaced_rows(step))


@jit
def int8_conv(a: Int8ConvArgs, task: int, scratch: Floats) -> None:
    c, w, g = a.conv, a.conv.window, a.conv.grouping
    taps, outputs = w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    pixels = w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, c.column_tasks)
    first_tile, end_tile = share(ceil_div(pixels, ROWS), row_task, c.row_tasks)
    first_panel, end_panel = share(ceil_div(outputs, PANEL), column_task, c.column_tasks)
    tiles, panels = end_tile - first_tile, end_panel - first_panel
    totals, inputs = scratch, as_ints(scratch + ROWS * PANEL)
    targets = inputs + panels * VECTORS
    sources = targets + tiles * ROWS
    energies = sources + tiles * taps * ROWS
    fill_tables(c, first_tile, tiles, targets, sources)
    for vector in range(panels * VECTORS):
        inputs[vector] = first_input(g, first_panel * PANEL + vector * LANES) if g.groups > 1 else 0

    lines = ceil_div(w.channels, LINE)
    pace = ceil_div(lines, panels)
    for tile in range(tiles):
        rows = min(ROWS, pixels - (first_tile + tile) * ROWS)
        if _checks_runs(a):
            _measure_runs(a, sources + tile * taps * ROWS, energies)
        for panel in range(first_panel, end_panel):
            own_inputs, weights = inputs + (panel - first_panel) * VECTORS, c.weights + panel * a.panel_size
            first, column = targets[tile * ROWS] + panel * PANEL, panel * PANEL
            _fetch_ending(a, first)
            if taps == 1 and tile + 1 < tiles:  # x may be far out of cache. Each panel fetches its share
                for row in range(ROWS):
                    for line in range((panel - first_panel) * pace, min(lines, (panel - first_panel + 1) * pace)):
                        prefetch(c.x + (sources[(tile + 1) * ROWS + row] + line * LINE))
            if NARROW and a.wide:
                _sum_wide_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals, energies)
            elif MATRICES and _takes_matrices(g):
                _sum_matrix_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals)
            else:
                _sum_tile(a, sources + tile * taps * ROWS, own_inputs, weights, totals)
            if column + PANEL <= outputs:  # compiled apart, with no masks
                finish_rows(a, totals, first, rows, column, PANEL)
            else:
                finish_rows(a, totals, first, rows, column, outputs - column)


@jit
def _most_energy(weights: Floats) -> int:
    """Of codes whose sums with this run of a panel fit in 16 bits, by the Cauchy-Schwarz inequality."""
    largest = 1
    for pair in range(2 * PANEL):
        energy = 0
        for k in range(RUN_QUADS):
            low, high = signed_byte(weights + k * PANEL, 2 * pair), signed_byte(weights + k * PANEL, 2 * pair + 1)
            energy += low * low + high * high
        largest = max(largest, energy)
    return LARGEST_SHORT * LARGEST_SHORT // largest


@jit
def int8_pack(a: Int8PackArgs, panel: int, scratch: Floats) -> None:
    g = a.grouping
    packed = a.packed + panel * a.panel_size
    for column in range(PANEL):
        output, total = panel * PANEL + column, 0
        first_row = output // g.group_outputs * g.group_inputs - first_input(g, output)
        for row in range(g.depth):
            connected = output < g.groups * g.group_outputs and 0 <= row - first_row < g.group_inputs
            place = (row - row % 2) * PANEL + 2 * column + row % 2 if _takes_matrices(g) else row * PANEL + column
            for tap in range(a.taps):
                quad, at = 0, (output * g.group_inputs + row - first_row) * 4 * a.taps + tap
                for byte in range(4 if connected else 0):
                    weight = signed_byte(a.weight, at + byte * a.taps)
                    quad, total = quad | (weight & 255) << 8 * byte, total + weight
                store_integer(packed + (tap * g.depth * PANEL + place), quad)
        store_integer(packed + (a.taps * g.depth * PANEL + column), total * CODE_OFFSET)
    limits, runs = packed + a.taps * g.depth * PANEL, g.depth // RUN_QUADS
    for tap in range(a.taps if NARROW and a.wide else 0):
        for run in range(runs):
            store_integer(limits + (tap * runs + run), _most_energy(packed + (tap * g.depth + run * RUN_QUADS) * PANEL))


@jit
def quantize(a: QuantizeArgs, task: int, scratch: Floats) -> None:
    first, end = share(a.pixels, task, a.tasks)
    for pixel in range(first, end):
        for c in range(0, a.channels, PANEL):
            at, left = pixel * a.channels + c, a.channels - c
            store_codes(a.y, at, load_line(a.x + at, left) * load_line(a.scale + c, left), left)


@jit
def unfold(a: UnfoldArgs, task: int, scratch: Floats) -> None:
    w, quads = a.window, a.length // 4
    row, scales, codes = scratch, scratch + a.row_floats, scratch + 2 * a.row_floats
    before, length = w.pad_left * w.channels, w.in_width * w.channels
    for at in range(a.row_floats):
        scales[at] = a.scale[at % w.channels]
    fill_zeros(row, a.row_floats)
    first, end = share(w.images * w.out_height, task, a.tasks)
    for number in range(first, end):
        image, line = divmod(number, w.out_height)
        if 0 <= line - w.pad_top < w.in_height:
            copy(a.x + (image * w.in_height + line - w.pad_top) * length, row + before, length)
        else:
            fill_zeros(row + before, length)
        for at in range(0, a.row_floats, PANEL):
            values = fma_line(load_line(row + at, PANEL), load_line(scales + at, PANEL), line_of(UNFOLDED_ZERO))
            store_codes(codes, at, values, PANEL)
        for column in range(w.out_width):
            y = a.y + (number * w.out_width + column) * quads
            for quad in range(quads):
                store_integer(y + quad, quad_at(codes, column * w.stride_x * w.channels + 4 * quad))


@jit
def recode(a: RecodeArgs, task: int, scratch: Floats) -> None:
    first, end = share(a.pixels, task, a.tasks)
    for pixel in range(first, end):
        for c in range(0, a.channels, PANEL):
            at, left = pixel * a.channels + c, a.channels - c
            x = load_codes(a.x, at, left) if a.coded_x else load_line(a.x + at, left)
            y = fma_line(x, load_line(a.scale + c, left), load_line(a.bias + c, left))
            if present(a.residual):
                residual = load_codes(a.residual, at, left) if a.coded_residual else load_line(a.residual + at, left)
                y = fma_line(residual, load_line(a.residual_scale + c, left), y)
            if a.coded_y:
                store_codes(a.y, at, y, left)
            else:
                store_line(a.y + at, y, left)
