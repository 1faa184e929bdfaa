"""A convolution's weight gradient in bfloat16 on AMX. It writes the same sums as `weight_grad`.

The product sums over the cells of a `Grid`, a chunk at a time. Each bfloat16 pair joins a cell of the chunk's first
half with the matching cell of its second half, not with its neighbour, so that every tap's offset is whole pairs.
"""

from resrun.kernels import layouts
from resrun.kernels.grid import cell_at, input_at, is_pixel, next_cell, tap_at
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import amx
from resrun.kernels.intrinsics.bfloat16 import activation_at, joined, load_activations, paired
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch
from resrun.kernels.intrinsics.simd import Vector, load, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS
from resrun.kernels.isa import CACHE_LINE, MATRIX, SQUARE
from resrun.kernels.layouts import CELLS_AHEAD
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import MatrixWeightGradArgs


@jit
def _inputs_at(x: Floats, source: Ints, at: int, left: int) -> Vector:
    if at % SQUARE == 0:
        prefetch(activation_at(x, source[CELLS_AHEAD] + at))
    return load_activations(activation_at(x, source[0] + at), left) if source[0] >= 0 else splat(0)


@jit
def _copy_inputs(
    a: MatrixWeightGradArgs, x: Floats, inputs: int, first: int, words: int, sources: Ints, planes: Floats
) -> None:
    """Copy a chunk of x, as bfloat16 pairs of cells, to planes[square, phase, cell, input in square]."""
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
    """Copy a chunk of dy, transposed and in bfloat16, to rows[output, cell]. Padding cells get zeros."""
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
            amx.transpose(work, rows + (at * (a.chunk_words + CACHE_LINE) + start), a.chunk_words + CACHE_LINE)


@jit
def matrix_weight_grad(a: MatrixWeightGradArgs, task: int, scratch: Floats) -> None:
    """One task: for each chunk of pixels, copy x and dy, then add their product to each square of the gradient."""
    w, c, grid = a.window, a.layout, a.grid
    rest, column_task = divmod(task, a.column_tasks)
    rest, row_task = divmod(rest, a.row_tasks)
    split, run = divmod(rest, c.runs)
    groups = min(c.run_groups, c.groups - run * c.run_groups)
    first_row, end_row = task_range(ceil_div(c.run_groups * c.group_outputs, SQUARE), row_task, a.row_tasks)
    first_column, end_column = task_range(ceil_div(c.run_groups * c.group_inputs, SQUARE), column_task, a.column_tasks)
    inputs = min(groups * c.group_inputs, end_column * SQUARE) - first_column * SQUARE
    outputs = min(groups * c.group_outputs, end_row * SQUARE) - first_row * SQUARE
    x = activation_at(a.x, run * c.run_groups * c.group_inputs + first_column * SQUARE)
    dy = a.dy + (run * c.run_groups * c.group_outputs + first_row * SQUARE)
    width, pitch, phases = c.panels * PANEL, a.chunk_words + CACHE_LINE, grid.phases_y * grid.phases_x
    sums = a.sums + (((split * c.runs + run) * c.tiles * ROWS + first_row * SQUARE) * width + first_column * SQUARE)
    plane_floats = (end_column - first_column) * phases * a.plane
    layout = layouts.matrix_weight_grad(a.chunk_words, grid.reach, end_row - first_row, plane_floats)
    work, rows, planes, sources = carve(scratch, layout)

    first, end = task_range(grid.cells, split, c.splits)
    chunks = ceil_div(end - first, 2 * a.chunk_words)
    amx.configure_amx(MATRIX)
    for chunk in range(chunks):
        start, stop = task_range(end - first, chunk, chunks)
        steps = ceil_div(stop - start, SQUARE)
        _copy_inputs(a, x, inputs, first + start, steps * MATRIX, sources, planes)
        _copy_gradients(a, dy, outputs, first + start, stop - start, sources, rows, work)
        for row in range(0, outputs, SQUARE):
            for tap in range(w.kernel_height * w.kernel_width):
                phase, further = tap_at(w, grid, tap)
                for square in range(ceil_div(inputs, SQUARE)):
                    target = sums + (row * width + tap * c.tap_vectors * MATRIX + square * SQUARE)
                    columns = planes + ((square * phases + phase) * a.plane + further * SQUARE)
                    if chunk:
                        amx.load_square(target, width)
                    else:
                        amx.clear_square()
                    for at in range(0, steps * MATRIX, MATRIX):
                        amx.add_square_products(rows + (row * pitch + at), pitch, columns + at * SQUARE, SQUARE)
                    amx.store_square(target, width)
    amx.release_amx()
