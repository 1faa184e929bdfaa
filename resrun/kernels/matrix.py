"""Convolution in bfloat16 or int8 on AMX, whose rows of inputs must be evenly spaced.

A task copies its share of x onto a `Grid`, where each tap is then a fixed offset. It sums a square at a time, and
finishes the last square's rows meanwhile, since vectors and matrices have units of their own.
"""

from collections.abc import Callable
from typing import TypeVar

from resrun.kernels.arguments import Blocking, ConvArgs, Grid, MatrixConvArgs
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.grid import cell_at, input_at, is_pixel, next_cell, tap_at
from resrun.kernels.indexing import ceil_div, first_input, panel_width, share
from resrun.kernels.int8 import finish_rows
from resrun.kernels.int8_arguments import Int8ConvArgs, Int8MatrixConvArgs
from resrun.kernels.intrinsics.amx import (
    add_square_products,
    claim_matrices,
    clear_square,
    release_matrices,
    store_square,
)
from resrun.kernels.intrinsics.codes import load_halves, load_line, relu_line, store_halves, store_line
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch, present
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.isa import LINE, MATRIX, SQUARE
from resrun.kernels.pointer import Floats, Ints

Ending = TypeVar("Ending")
Finish = Callable[[Ending, Floats, int, int, int, int], None]  # as `finish_rows`
Fetch = Callable[[Ending, Ints, int], None]  # what that will touch for these targets, from this column
TOTALS = SQUARE * PANEL


@jit
def _copy_planes(c: ConvArgs, b: Blocking, first: int, cells: int, planes: Floats) -> None:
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
    """Where each product reads in the planes, in the order of the weights."""
    w, steps = c.window, c.grouping.depth // b.step
    for tap in range(w.kernel_height * w.kernel_width):
        phase, further = tap_at(w, b.grid, tap)
        for step in range(steps):
            offsets[tap * steps + step] = phase * b.plane + further * b.pitch + step * b.step


@jit
def _locate_cells(c: ConvArgs, grid: Grid, first: int, cells: int, targets: Ints, runs: Ints) -> None:
    """targets[cell] is its pixel's offset in y. runs[cell] pixels of one image lie in a row from there, or none."""
    w, cell = c.window, cell_at(grid, first)
    is_dense = grid.width == w.out_width and c.y_row_step == w.out_width * c.y_pixel_step
    for number in range(cells):
        image, line, column = cell
        targets[number] = image * c.y_image_step + line * c.y_row_step + column * c.y_pixel_step
        runs[number] = ((w.out_height - line if is_dense else 1) * w.out_width - column) * is_pixel(w, cell)
        cell = next_cell(grid, cell)


@jit
def _fetched(start: Floats, lines: int) -> Floats:
    for line in range(lines):
        prefetch(start + line * LINE)
    return start + lines * LINE


@jit
def _convolve(
    c: ConvArgs, b: Blocking, ending: Ending, finish: Finish[Ending], fetch: Fetch[Ending], task: int, scratch: Floats
) -> None:
    w, g, grid = c.window, c.grouping, b.grid
    outputs, width = g.groups * g.group_outputs, panel_width(g)
    steps = w.kernel_height * w.kernel_width * g.depth // b.step
    row_task, column_task = divmod(task, c.column_tasks)
    first_block, end_block = share(ceil_div(grid.cells, SQUARE), row_task, c.row_tasks)
    first_panel, end_panel = share(ceil_div(outputs, width), column_task, c.column_tasks)
    first, blocks = first_block * SQUARE, end_block - first_block
    totals, planes = scratch, scratch + 2 * TOTALS
    offsets = as_ints(planes + grid.phases_y * grid.phases_x * b.plane)
    targets, runs = offsets + steps, offsets + (steps + blocks * SQUARE)
    in_place = max(0, min(blocks, b.in_place - first_block))
    _locate_steps(c, b, offsets)
    _locate_cells(c, grid, first, blocks * SQUARE, targets, runs)
    _copy_planes(c, b, first + in_place * SQUARE, (blocks - in_place) * SQUARE + grid.reach, planes)

    claim_matrices(b.step)
    turns = steps * ceil_div(width, SQUARE)
    last_totals, last_cell, last_column, last_count = totals + TOTALS, 0, 0, 0
    for band in range(ceil_div(end_panel - first_panel, b.band)):
        start = first_panel + band * b.band
        end = min(end_panel, start + b.band)
        # The next band's weights are fetched during this one, and the next block's inputs too where they are in place.
        ahead = c.weights + end * b.panel_size
        pace = ceil_div(b.panel_size, LINE * turns * blocks) if end < end_panel else 0
        for block in range(blocks):
            inputs, pitch = planes + (block - in_place) * SQUARE * b.pitch, b.pitch
            following, x_pace = c.x + (first + (block + 1) * SQUARE) * w.channels, 0
            if block < in_place:
                inputs, pitch = c.x + (first + block * SQUARE) * w.channels, w.channels
                x_pace = ceil_div(SQUARE * pitch, LINE * turns * (end - start)) if band == 0 else 0
            for panel in range(start, end):
                column = panel * width
                x, count = inputs + (first_input(g, column) if g.groups > 1 else 0), min(width, outputs - column)
                for half in range(2):  # of this panel's columns, and of the last one's rows
                    weights = c.weights + (panel * b.panel_size + half * SQUARE)
                    if half * SQUARE < count:
                        clear_square()
                        for step in range(steps):
                            add_square_products(x + offsets[step], pitch, weights + step * b.step * PANEL, PANEL)
                            ahead, following = _fetched(ahead, pace), _fetched(following, x_pace)
                    fetch(ending, targets + (block * SQUARE + half * MATRIX), column)
                    cell, rows = last_cell + half * MATRIX, last_totals + half * MATRIX * PANEL
                    _finish_runs(ending, finish, rows, targets + cell, runs + cell, last_column, last_count)
                    if half * SQUARE < count:
                        store_square(totals + half * SQUARE, PANEL)
                totals, last_totals = last_totals, totals
                last_cell, last_column, last_count = block * SQUARE, column, count
    release_matrices()
    for half in range(2):
        cell, rows = last_cell + half * MATRIX, last_totals + half * MATRIX * PANEL
        _finish_runs(ending, finish, rows, targets + cell, runs + cell, last_column, last_count)


@jit
def _finish_runs(
    ending: Ending, finish: Finish[Ending], totals: Floats, targets: Ints, runs: Ints, column: int, count: int
) -> None:
    row = 0
    while row < MATRIX and count:
        rows = min(runs[row], MATRIX - row)
        if count == PANEL:  # compiled apart, with no masks
            finish(ending, totals + row * PANEL, targets[row] + column, rows, column, PANEL)
        else:
            finish(ending, totals + row * PANEL, targets[row] + column, rows, column, count)
        row += max(1, rows)


@jit
def _finish_floats(c: ConvArgs, totals: Floats, first: int, rows: int, column: int, count: int) -> None:
    bias, step = load_line(c.bias + column, count), c.y_pixel_step
    is_usual = present(c.rounded) and c.relu and not present(c.gates)
    if is_usual and not present(c.residual):  # the two usual endings have loops without branches
        for row in range(rows):
            store_halves(c.rounded, first + row * step, relu_line(load_line(totals + row * PANEL, PANEL) + bias), count)
    elif is_usual:
        for row in range(rows):
            y = load_line(totals + row * PANEL, PANEL) + bias + load_halves(c.residual, first + row * step, count)
            store_halves(c.rounded, first + row * step, relu_line(y), count)
    else:
        for row in range(rows):
            y, at = load_line(totals + row * PANEL, PANEL) + bias, first + row * step
            if present(c.gates):
                y = y * load_line(c.gates + (first // c.y_image_step * step + column), count)
            if present(c.residual) and present(c.rounded):
                y = y + load_halves(c.residual, at, count)
            elif present(c.residual):
                y = y + load_line(c.residual + at, count)
            y = relu_line(y) if c.relu else y
            if present(c.rounded):
                store_halves(c.rounded, at, y, count)
            else:
                store_line(c.y + at, y, count)


@jit
def _fetch_rows(start: Floats, shift: int, targets: Ints, column: int) -> None:
    """Each word holds 2 ** `shift` values."""
    for row in range(MATRIX):
        for at in range(0, PANEL >> shift, LINE):
            prefetch(start + ((targets[row] + column >> shift) + at))


@jit
def _fetch_floats(c: ConvArgs, targets: Ints, column: int) -> None:
    if present(c.rounded):
        _fetch_rows(c.residual if present(c.residual) else c.rounded, 1, targets, column)
    else:
        _fetch_rows(c.residual if present(c.residual) else c.y, 0, targets, column)


@jit
def _fetch_integers(a: Int8ConvArgs, targets: Ints, column: int) -> None:
    ending, is_coded = (a.conv.residual, a.coded_residual) if present(a.conv.residual) else (a.conv.y, a.coded_y)
    if is_coded:
        _fetch_rows(ending, 2, targets, column)
    else:
        _fetch_rows(ending, 0, targets, column)


@jit
def matrix_conv(a: MatrixConvArgs, task: int, scratch: Floats) -> None:
    _convolve(a.conv, a.blocking, a.conv, _finish_floats, _fetch_floats, task, scratch)


@jit
def int8_matrix_conv(a: Int8MatrixConvArgs, task: int, scratch: Floats) -> None:
    _convolve(a.ending.conv, a.blocking, a.ending, finish_rows, _fetch_integers, task, scratch)
