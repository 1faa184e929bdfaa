"""A convolution's weight gradient in bfloat16 on AMX. It writes the same sums as `weight_grad`.

The cells of a `Grid` are the depth of the product, a chunk at a time. A word pairs a cell of the chunk's first half
with that of its second, and not with its neighbour, so that every tap can begin on a word.
"""

from resrun.kernels.grid import cell_at, input_at, is_pixel, next_cell, tap_at
from resrun.kernels.indexing import ceil_div, share
from resrun.kernels.intrinsics.amx import (
    add_square_products,
    claim_matrices,
    clear_square,
    load_square,
    release_matrices,
    store_square,
    transpose,
)
from resrun.kernels.intrinsics.halves import activation_at, joined, load_activations, paired
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch
from resrun.kernels.intrinsics.simd import Vector, load, splat, store
from resrun.kernels.intrinsics.tile import PANEL, ROWS
from resrun.kernels.isa import LINE, MATRIX, SQUARE
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import CELLS_AHEAD, MatrixWeightGradArgs


@jit
def _inputs_at(x: Floats, source: Ints, at: int, left: int) -> Vector:
    if at % SQUARE == 0:
        prefetch(activation_at(x, source[CELLS_AHEAD] + at))
    return load_activations(activation_at(x, source[0] + at), left) if source[0] >= 0 else splat(0)


@jit
def _copy_inputs(
    a: MatrixWeightGradArgs, x: Floats, inputs: int, first: int, words: int, sources: Ints, planes: Floats
) -> None:
    """planes[square, phase, cell, input in square]"""
    grid, phases = a.grid, a.grid.phases_y * a.grid.phases_x
    for phase in range(phases):
        cell, (phase_y, phase_x) = cell_at(grid, first), divmod(phase, grid.phases_x)
        for number in range(2 * words + grid.reach + CELLS_AHEAD):
            sources[number] = input_at(a.window, grid, cell, phase_y, phase_x)
            cell = next_cell(grid, cell)
        for word in range(words + grid.reach):
            for square in range(ceil_div(inputs, SQUARE)):
                target = planes + ((square * phases + phase) * a.plane + word * SQUARE)
                for half in range(0, SQUARE, MATRIX):
                    at = square * SQUARE + half
                    low = _inputs_at(x, sources + word, at, inputs - at)
                    store(target + half, joined(low, _inputs_at(x, sources + (words + word), at, inputs - at)), MATRIX)


@jit
def _gradients_at(dy: Floats, source: Ints, at: int, left: int) -> Vector:
    prefetch(dy + (source[CELLS_AHEAD] + at))
    return load(dy + (source[0] + at), left) if source[0] >= 0 else splat(0)


@jit
def _copy_gradients(
    a: MatrixWeightGradArgs, dy: Floats, outputs: int, first: int, cells: int, sources: Ints, rows: Floats, work: Floats
) -> None:
    """rows[output, cell], with zeros for the cells that are no pixels or are past the chunk."""
    w, cell, words = a.window, cell_at(a.grid, first), MATRIX * ceil_div(cells, SQUARE)
    channels = a.layout.groups * a.layout.group_outputs
    for number in range(2 * words + CELLS_AHEAD):
        pixel = (cell[0] * w.out_height + cell[1]) * w.out_width + cell[2]
        sources[number] = pixel * channels if is_pixel(w, cell) & (number < cells) else -1
        cell = next_cell(a.grid, cell)
    for start in range(0, words, MATRIX):
        for at in range(0, SQUARE * ceil_div(outputs, SQUARE), MATRIX):
            for word in range(MATRIX):
                low = _gradients_at(dy, sources + (start + word), at, outputs - at)
                high = _gradients_at(dy, sources + (words + start + word), at, outputs - at)
                store(work + word * MATRIX, paired(low, high), MATRIX)
            transpose(work, rows + (at * (a.chunk_words + LINE) + start), a.chunk_words + LINE)


@jit
def matrix_weight_grad(a: MatrixWeightGradArgs, task: int, scratch: Floats) -> None:
    w, c, grid = a.window, a.layout, a.grid
    rest, column_task = divmod(task, a.column_tasks)
    rest, row_task = divmod(rest, a.row_tasks)
    part, run = divmod(rest, c.runs)
    groups = min(c.run_groups, c.groups - run * c.run_groups)
    first_row, end_row = share(ceil_div(c.run_groups * c.group_outputs, SQUARE), row_task, a.row_tasks)
    first_column, end_column = share(ceil_div(c.run_groups * c.group_inputs, SQUARE), column_task, a.column_tasks)
    inputs = min(groups * c.group_inputs, end_column * SQUARE) - first_column * SQUARE
    outputs = min(groups * c.group_outputs, end_row * SQUARE) - first_row * SQUARE
    x = activation_at(a.x, run * c.run_groups * c.group_inputs + first_column * SQUARE)
    dy = a.dy + (run * c.run_groups * c.group_outputs + first_row * SQUARE)
    width, pitch, phases = c.panels * PANEL, a.chunk_words + LINE, grid.phases_y * grid.phases_x
    sums = a.sums + (((part * c.runs + run) * c.tiles * ROWS + first_row * SQUARE) * width + first_column * SQUARE)
    rows = scratch + MATRIX * MATRIX
    planes = rows + (end_row - first_row) * SQUARE * pitch
    sources = as_ints(planes + (end_column - first_column) * phases * a.plane)

    first, end = share(grid.cells, part, c.parts)
    chunks = ceil_div(end - first, 2 * a.chunk_words)
    claim_matrices(MATRIX)
    for chunk in range(chunks):
        start, stop = share(end - first, chunk, chunks)
        steps = ceil_div(stop - start, SQUARE)
        _copy_inputs(a, x, inputs, first + start, steps * MATRIX, sources, planes)
        _copy_gradients(a, dy, outputs, first + start, stop - start, sources, rows, scratch)
        for row in range(0, outputs, SQUARE):
            for tap in range(w.kernel_height * w.kernel_width):
                phase, further = tap_at(w, grid, tap)
                for square in range(ceil_div(inputs, SQUARE)):
                    target = sums + (row * width + tap * c.tap_vectors * MATRIX + square * SQUARE)
                    columns = planes + ((square * phases + phase) * a.plane + further * SQUARE)
                    if chunk:
                        load_square(target, width)
                    else:
                        clear_square()
                    for at in range(0, steps * MATRIX, MATRIX):
                        add_square_products(rows + (row * pitch + at), pitch, columns + at * SQUARE, SQUARE)
                    store_square(target, width)
    release_matrices()
