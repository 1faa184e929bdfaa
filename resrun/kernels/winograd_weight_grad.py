"""The weight gradient of `winograd.winograd`, by the transposes of its transforms.

At each of the 36 points, the sum over patches is a matrix product. A task transforms it back to 3x3 once, at its end.
"""

from resrun.kernels import layouts
from resrun.kernels.conv import outer_products
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch
from resrun.kernels.intrinsics.simd import LANES, fma, load, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, load_tile, prefetch_tile, store_tile, strided_rows
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.layouts import POINTS
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import StemWeightGradArgs, WinogradWeightGradArgs
from resrun.kernels.winograd import Pair, Six, corner, count_patches, load_six, store_six, transform_input


@jit
def _gradient_1d(source: Floats, offsets: Ints, side: int) -> Six:
    """The transpose of the 1-D output transform (A d), for `side` values at `offsets`."""
    d0, d1 = load(source + offsets[0], LANES), load(source + offsets[1], LANES)
    d2, d3 = load(source + offsets[2], LANES), load(source + offsets[3], LANES) if side == 4 else splat(0)
    inner, inner_odd = d0 + d2, d1 + d3
    outer, outer_odd = fma(splat(4), d2, d0), splat(2) * fma(splat(4), d3, d1)
    return d0, inner + inner_odd, inner - inner_odd, outer + outer_odd, outer - outer_odd, d3 if side == 4 else d2


@jit
def _filter_gradient_1d(m: Six, target: Floats, stride: int, taps: int) -> None:
    """The transpose of the 1-D filter transform (G^T m). Stores `taps` vectors, `stride` apart."""
    inner, inner_odd, outer, outer_odd = splat(-1 / 6) * (m[1] + m[2]), m[1] - m[2], m[3] + m[4], m[3] - m[4]
    store(target, fma(splat(1 / 4), m[0], fma(splat(1 / 24), outer, inner)), LANES)
    store(target + stride, fma(splat(-1 / 6), inner_odd, splat(1 / 12) * outer_odd), LANES)
    if taps == 3:
        store(target + 2 * stride, fma(splat(1 / 6), outer, inner) + m[5], LANES)
    else:
        store(target + 2 * stride, fma(splat(1 / 6), outer, inner), LANES)
        store(target + 3 * stride, fma(splat(-1 / 6), inner_odd, fma(splat(1 / 3), outer_odd, m[5])), LANES)


@jit
def _transform_gradient(
    a: WinogradWeightGradArgs, patch: int, side: int, outputs: Pair, target: Floats, point_size: int, scratch: Floats
) -> None:
    """Transform one patch of dy to the 36 points. `outputs` is the first output channel and the number of them."""
    w, (table, work), dy = a.window, carve(scratch, layouts.patch_transform()), a.dy + outputs[0]
    image, top, left = corner(w, patch)
    for j in range(side):
        table[16 + j] = j * LANES
        for i in range(side):
            inside = (top + i < w.out_height) & (left + j < w.out_width)
            at = ((image * w.out_height + top + i) * w.out_width + left + j) * a.outputs
            table[side * j + i] = at if inside else a.zeros - a.dy
    for c in range(0, outputs[1], LANES):
        if c % CACHE_LINE == 0:
            for pixel in range(side * side):
                prefetch(dy + (c + side * a.outputs) + table[pixel])
        for j in range(side):
            store_six(work + j * LANES, 4 * LANES, _gradient_1d(dy + c, table + side * j, side))
        for i in range(6):
            points = _gradient_1d(work + 4 * i * LANES, table + 16, side)
            store_six(target + (6 * i * point_size + c), point_size, points)


@jit
def winograd_weight_grad(a: WinogradWeightGradArgs, task: int, scratch: Floats) -> None:
    """One task: transform x and dy by blocks of patches, sum their products, and transform those to 3x3 filters."""
    w, layout = a.window, a.layout
    run_inputs, run_outputs = w.channels // layout.runs, a.outputs // layout.runs
    rest, column_task = divmod(task, a.column_tasks)
    rest, row_task = divmod(rest, a.row_tasks)
    split, run_task = divmod(rest, a.run_tasks)
    first_run, end_run = task_range(layout.runs, run_task, a.run_tasks)
    first_vector, end_vector = task_range(run_outputs // LANES, row_task, a.row_tasks)
    first_panel, end_panel = task_range(run_inputs // PANEL, column_task, a.column_tasks)
    first, end = task_range(count_patches(w), split, layout.splits)
    runs, outputs, panels = end_run - first_run, (end_vector - first_vector) * LANES, end_panel - first_panel
    first_output = first_run * run_outputs + first_vector * LANES
    first_input, tiles = first_run * run_inputs + first_panel * PANEL, ceil_div(outputs, ROWS)
    regions, sizes = layouts.winograd_weight_grad(a.block_patches, runs, outputs, panels, ROWS, PANEL)
    (work, inputs, sums), (panel_size, pitch, point_size, sum_size) = carve(scratch, regions), sizes
    gradients = inputs + runs * panels * panel_size
    blocks, rows = ceil_div(end - first, a.block_patches), strided_rows(PANEL)
    channels, strides = (first_input, first_input + runs * panels * PANEL), (point_size, panel_size)
    for block in range(blocks):
        start, stop = task_range(end - first, block, blocks)
        patches = stop - start
        for patch in range(patches):
            number = first + start + patch
            transform_input(a.x, a.zeros, w, number, channels, inputs + patch * PANEL, strides, work)
            target = gradients + patch * pitch
            _transform_gradient(a, number, 4, (first_output, runs * outputs), target, point_size, work)
        pace = ceil_div(point_size, runs * tiles * panels * patches)
        for point in range(POINTS):
            ahead, target = inputs + (point + 1) * point_size, sums + point * sum_size
            for run in range(runs):
                for tile in range(tiles):
                    factors = gradients + (point * point_size + run * outputs + tile * ROWS)
                    for panel in range(run * panels, (run + 1) * panels):
                        prefetch_tile(target, rows)
                        columns = inputs + (point * point_size + panel * panel_size)
                        terms = outer_products(factors, pitch, columns, patches, ahead, pace)
                        store_tile(target, rows, terms + load_tile(target, rows, PANEL) if block else terms, PANEL)
                        ahead, target = ahead + patches * pace, target + ROWS * PANEL

    for run in range(runs):
        for output in range(outputs):
            row = (split * layout.runs + first_run + run) * layout.tiles * ROWS + first_vector * LANES + output
            filters, tile = a.sums + (row * 9 * run_inputs + first_panel * PANEL), run * tiles + output // ROWS
            for c in range(0, panels * PANEL, LANES):
                source = sums + (((tile * panels + c // PANEL) * ROWS + output % ROWS) * PANEL + c % PANEL)
                for j in range(6):
                    _filter_gradient_1d(load_six(source + j * sum_size, 6 * sum_size), work + j * LANES, 6 * LANES, 3)
                for i in range(3):
                    target = filters + (3 * i * run_inputs + c)
                    _filter_gradient_1d(load_six(work + 6 * i * LANES, LANES), target, run_inputs, 3)


@jit
def stem_weight_grad(arguments: StemWeightGradArgs, task: int, scratch: Floats) -> None:
    """The stem's inputs would not fill a panel, so here they are the tile's rows, and the outputs are its columns."""
    a, w = arguments.phases, arguments.phases.window
    split, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = task_range(a.outputs // PANEL, column_task, a.column_tasks)
    first, end = task_range(count_patches(w), split, a.layout.splits)
    tiles, width, rows = ceil_div(w.channels, ROWS), ceil_div(w.channels, LANES) * LANES, strided_rows(PANEL)
    regions, sizes = layouts.stem_weight_grad(a.block_patches, w.channels, end_panel - first_panel, ROWS, PANEL, LANES)
    (work, inputs, gradients, sums), (input_size, gradient_size, sum_size) = carve(scratch, regions), sizes
    blocks = ceil_div(end - first, a.block_patches)
    for block in range(blocks):
        start, stop = task_range(end - first, block, blocks)
        for patch in range(stop - start):
            number, target = first + start + patch, inputs + patch * width
            transform_input(a.x, a.zeros, w, number, (0, w.channels), target, (input_size, PANEL), work)
        target = sums
        for panel in range(first_panel, end_panel):
            for patch in range(stop - start):
                number, place = first + start + patch, gradients + patch * PANEL
                _transform_gradient(a, number, 3, (panel * PANEL, PANEL), place, gradient_size, work)
            for point in range(POINTS):
                for tile in range(tiles):
                    factors, columns = inputs + (point * input_size + tile * ROWS), gradients + point * gradient_size
                    terms = outer_products(factors, width, columns, stop - start, columns, 0)
                    store_tile(target, rows, terms + load_tile(target, rows, PANEL) if block else terms, PANEL)
                    target = target + ROWS * PANEL

    length, channels, taps = a.layout.panels * PANEL, w.channels // 4, work + 24 * LANES
    for output in range(first_panel * PANEL, end_panel * PANEL, LANES):
        filters = a.sums + (split * a.layout.tiles * ROWS + output) * length
        for row in range(w.channels):
            source = sums + ((output // PANEL - first_panel) * POINTS * sum_size + row * PANEL + output % PANEL)
            phase, channel = divmod(row, channels)
            for j in range(6):
                _filter_gradient_1d(load_six(source + j * sum_size, 6 * sum_size), work + j * LANES, 6 * LANES, 4)
            for i in range(4 - phase // 2):
                _filter_gradient_1d(load_six(work + 6 * i * LANES, LANES), taps, LANES, 4)
                for j in range(4 - phase % 2):
                    at = ((2 * i + phase // 2) * 7 + 2 * j + phase % 2) * channels + channel
                    for lane in range(LANES):
                        filters[lane * length + at] = taps[j * LANES + lane]
