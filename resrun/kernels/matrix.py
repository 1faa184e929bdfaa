"""Convolution in bfloat16 or int8 on AMX, which needs its input rows evenly spaced.

A task copies its range of x onto a `Grid`, where each tap is a constant offset. While AMX sums one square, the vector
units apply the epilogue to the square before it.
"""

from collections.abc import Callable
from typing import TypeVar

from resrun.kernels import layouts
from resrun.kernels.activations import activated_row
from resrun.kernels.arguments import Activation, Blocking, ConvArgs, Grid, MatrixConvArgs
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.grid import cell_at, input_at, is_pixel, next_cell, tap_at
from resrun.kernels.indexing import ceil_div, first_input, panel_width, task_range
from resrun.kernels.int8 import int8_epilogue
from resrun.kernels.int8_arguments import Int8ConvArgs, Int8MatrixConvArgs
from resrun.kernels.intrinsics import amx
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.row_ops import load_bfloat16, load_row, relu_row, store_bfloat16, store_row
from resrun.kernels.intrinsics.tile_ops import PANEL
from resrun.kernels.isa import CACHE_LINE, MATRIX, SQUARE
from resrun.kernels.pointer import Floats, Ints

Epilogue = TypeVar("Epilogue")
Finish = Callable[[Epilogue, Floats, int, int, int, int], None]  # as `int8_epilogue`
Fetch = Callable[[Epilogue, Ints, int], None]  # prefetches what the epilogue will touch for these targets


@jit
def _copy_planes(c: ConvArgs, b: Blocking, first: int, cells: int, planes: Floats) -> None:
    """Copy the inputs of `cells` cells, from cell `first`, into each phase's plane, with zeros for padding."""
    g, grid, cell = c.grouping, b.grid, cell_at(b.grid, first)
    length = g.depth if g.groups == 1 else g.groups * g.group_inputs
    for number in range(cells):
        for phase_y in range(grid.phases_y):
            for phase_x in range(grid.phases_x):
                target = planes + ((phase_y * grid.phases_x + phase_x) * b.plane + number * b.pitch)
                source = input_at(c.window, grid, cell, phase_y, phase_x)
                if source >= 0:
                    copy(c.x + source, target, length)
                else:
                    fill_zeros(target, length)
        cell = next_cell(grid, cell)


@jit
def _locate_steps(c: ConvArgs, b: Blocking, offsets: Ints) -> None:
    """Set `offsets` to where each AMX product reads in the planes, in the order of the packed weights."""
    w, steps = c.window, c.grouping.depth // b.step
    for tap in range(w.kernel_height * w.kernel_width):
        phase, further = tap_at(w, b.grid, tap)
        for step in range(steps):
            offsets[tap * steps + step] = phase * b.plane + further * b.pitch + step * b.step


@jit
def _locate_cells(c: ConvArgs, grid: Grid, first: int, cells: int, targets: Ints, runs: Ints) -> None:
    """Set targets[cell] to its offset in y, and runs[cell] to how many pixels are contiguous in y from there."""
    w, cell = c.window, cell_at(grid, first)
    is_dense = grid.width == w.out_width and c.y_row_stride == w.out_width * c.y_pixel_stride
    for number in range(cells):
        image, line, column = cell
        targets[number] = image * c.y_image_stride + line * c.y_row_stride + column * c.y_pixel_stride
        runs[number] = ((w.out_height - line if is_dense else 1) * w.out_width - column) * is_pixel(w, cell)
        cell = next_cell(grid, cell)


@jit
def _prefetch_lines(start: Floats, lines: int) -> Floats:
    for line in range(lines):
        prefetch(start + line * CACHE_LINE)
    return start + lines * CACHE_LINE


@jit
def _convolve(
    c: ConvArgs,
    b: Blocking,
    epilogue: Epilogue,
    finish: Finish[Epilogue],
    fetch: Fetch[Epilogue],
    task: int,
    scratch: Floats,
) -> None:
    """One task of the convolution. `finish` applies `epilogue` to the sums, and `fetch` prefetches for it."""
    w, g, grid = c.window, c.grouping, b.grid
    outputs, width = g.groups * g.group_outputs, panel_width(g)
    steps = w.kernel_height * w.kernel_width * g.depth // b.step
    row_task, column_task = divmod(task, c.column_tasks)
    first_block, end_block = task_range(ceil_div(grid.cells, SQUARE), row_task, c.row_tasks)
    first_panel, end_panel = task_range(ceil_div(outputs, width), column_task, c.column_tasks)
    first, blocks = first_block * SQUARE, end_block - first_block
    layout = layouts.matrix_conv(b, steps, blocks * SQUARE, PANEL)
    totals, last_totals, planes, offsets, targets, runs = carve(scratch, layout)
    in_place = max(0, min(blocks, b.in_place - first_block))
    _locate_steps(c, b, offsets)
    _locate_cells(c, grid, first, blocks * SQUARE, targets, runs)
    _copy_planes(c, b, first + in_place * SQUARE, (blocks - in_place) * SQUARE + grid.reach, planes)

    amx.configure_amx(b.step)
    turns = steps * ceil_div(width, SQUARE)
    last_cell, last_column, last_count = 0, 0, 0
    for band in range(ceil_div(end_panel - first_panel, b.band)):
        start = first_panel + band * b.band
        end = min(end_panel, start + b.band)
        # Prefetch the next band's weights, and the next block's inputs if those are read from x directly.
        ahead = c.weights + end * b.panel_size
        pace = ceil_div(b.panel_size, CACHE_LINE * turns * blocks) if end < end_panel else 0
        for block in range(blocks):
            inputs, pitch = planes + (block - in_place) * SQUARE * b.pitch, b.pitch
            following, x_pace = c.x + (first + (block + 1) * SQUARE) * w.channels, 0
            if block < in_place:
                inputs, pitch = c.x + (first + block * SQUARE) * w.channels, w.channels
                x_pace = ceil_div(SQUARE * pitch, CACHE_LINE * turns * (end - start)) if band == 0 else 0
            for panel in range(start, end):
                column = panel * width
                x, count = inputs + (first_input(g, column) if g.groups > 1 else 0), min(width, outputs - column)
                for half in range(2):  # sums half of this panel's columns, and finishes half of the last one's rows
                    weights = c.weights + (panel * b.panel_size + half * SQUARE)
                    if half * SQUARE < count:
                        amx.clear_square()
                        for step in range(steps):
                            amx.add_square_products(x + offsets[step], pitch, weights + step * b.step * PANEL, PANEL)
                            ahead, following = _prefetch_lines(ahead, pace), _prefetch_lines(following, x_pace)
                    fetch(epilogue, targets + (block * SQUARE + half * MATRIX), column)
                    cell, rows = last_cell + half * MATRIX, last_totals + half * MATRIX * PANEL
                    _apply_epilogue(epilogue, finish, rows, targets + cell, runs + cell, last_column, last_count)
                    if half * SQUARE < count:
                        amx.store_square(totals + half * SQUARE, PANEL)
                totals, last_totals = last_totals, totals
                last_cell, last_column, last_count = block * SQUARE, column, count
    amx.release_amx()
    for half in range(2):
        cell, rows = last_cell + half * MATRIX, last_totals + half * MATRIX * PANEL
        _apply_epilogue(epilogue, finish, rows, targets + cell, runs + cell, last_column, last_count)


@jit
def _apply_epilogue(
    epilogue: Epilogue, finish: Finish[Epilogue], totals: Floats, targets: Ints, runs: Ints, column: int, count: int
) -> None:
    """Call `finish` on each contiguous run of pixels among MATRIX rows of sums, skipping the padding cells."""
    row = 0
    while row < MATRIX and count:
        rows = min(runs[row], MATRIX - row)
        if count == PANEL:  # a separate call, so that it compiles without masks
            finish(epilogue, totals + row * PANEL, targets[row] + column, rows, column, PANEL)
        else:
            finish(epilogue, totals + row * PANEL, targets[row] + column, rows, column, count)
        row += max(1, rows)


@jit
def _float_epilogue(c: ConvArgs, totals: Floats, first: int, rows: int, column: int, count: int) -> None:
    """Apply the bias, gates, residual and activation to `rows` rows of sums, and store them from element `first`."""
    bias, stride = load_row(c.bias + column, count), c.y_pixel_stride
    is_usual = present(c.y_bfloat16) and c.activation == Activation.RELU and not present(c.gates)
    if is_usual and not present(c.residual):  # the two common epilogues get loops without branches
        for row in range(rows):
            y = load_row(totals + row * PANEL, PANEL) + bias
            store_bfloat16(c.y_bfloat16, first + row * stride, relu_row(y), count)
    elif is_usual:
        for row in range(rows):
            y = load_row(totals + row * PANEL, PANEL) + bias + load_bfloat16(c.residual, first + row * stride, count)
            store_bfloat16(c.y_bfloat16, first + row * stride, relu_row(y), count)
    else:
        for row in range(rows):
            y, at = load_row(totals + row * PANEL, PANEL) + bias, first + row * stride
            if present(c.gates):
                y = y * load_row(c.gates + (first // c.y_image_stride * stride + column), count)
            if present(c.residual) and present(c.y_bfloat16):
                y = y + load_bfloat16(c.residual, at, count)
            elif present(c.residual):
                y = y + load_row(c.residual + at, count)
            y = activated_row(y, c.activation)
            if present(c.y_bfloat16):
                store_bfloat16(c.y_bfloat16, at, y, count)
            else:
                store_row(c.y + at, y, count)


@jit
def _prefetch_rows(start: Floats, shift: int, targets: Ints, column: int) -> None:
    """Prefetch a panel's width at each of MATRIX `targets`. Each 32-bit word holds 2 ** `shift` values."""
    for row in range(MATRIX):
        for at in range(0, PANEL >> shift, CACHE_LINE):
            prefetch(start + ((targets[row] + column >> shift) + at))


@jit
def _prefetch_floats(c: ConvArgs, targets: Ints, column: int) -> None:
    if present(c.y_bfloat16):
        _prefetch_rows(c.residual if present(c.residual) else c.y_bfloat16, 1, targets, column)
    else:
        _prefetch_rows(c.residual if present(c.residual) else c.y, 0, targets, column)


@jit
def _prefetch_int8(a: Int8ConvArgs, targets: Ints, column: int) -> None:
    epilogue, is_uint8 = (a.conv.residual, a.uint8_residual) if present(a.conv.residual) else (a.conv.y, a.uint8_y)
    if is_uint8:
        _prefetch_rows(epilogue, 2, targets, column)
    else:
        _prefetch_rows(epilogue, 0, targets, column)


@jit
def matrix_conv(a: MatrixConvArgs, task: int, scratch: Floats) -> None:
    _convolve(a.conv, a.blocking, a.conv, _float_epilogue, _prefetch_floats, task, scratch)


@jit
def int8_matrix_conv(a: Int8MatrixConvArgs, task: int, scratch: Floats) -> None:
    _convolve(a.epilogue.conv, a.blocking, a.epilogue, int8_epilogue, _prefetch_int8, task, scratch)
