"""The weight gradient of `winograd.winograd`, by the transposes of its transforms.

At each of the 36 points, the sum over patches is a matrix product. It is taken back to 3x3 once, at the task's end.
"""

from resrun.kernels.arguments import WORK_FLOATS
from resrun.kernels.conv import outer_products
from resrun.kernels.indexing import ceil_div, share
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch
from resrun.kernels.intrinsics.simd import LANES, fma, load, splat, store
from resrun.kernels.intrinsics.tile import PANEL, ROWS, load_tile, prefetch_tile, spaced_rows, store_tile
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import StemWeightGradArgs, WinogradWeightGradArgs
from resrun.kernels.winograd import POINTS, Pair, Six, corner, count_patches, load_six, store_six, transform_input


@jit
def _spread_gradient(source: Floats, offsets: Ints, side: int) -> Six:
    d0, d1 = load(source + offsets[0], LANES), load(source + offsets[1], LANES)
    d2, d3 = load(source + offsets[2], LANES), load(source + offsets[3], LANES) if side == 4 else splat(0)
    inner, inner_odd = d0 + d2, d1 + d3
    outer, outer_odd = fma(splat(4), d2, d0), splat(2) * fma(splat(4), d3, d1)
    return d0, inner + inner_odd, inner - inner_odd, outer + outer_odd, outer - outer_odd, d3 if side == 4 else d2


@jit
def _collect_filter(m: Six, target: Floats, step: int, taps: int) -> None:
    inner, inner_odd, outer, outer_odd = splat(-1 / 6) * (m[1] + m[2]), m[1] - m[2], m[3] + m[4], m[3] - m[4]
    store(target, fma(splat(1 / 4), m[0], fma(splat(1 / 24), outer, inner)), LANES)
    store(target + step, fma(splat(-1 / 6), inner_odd, splat(1 / 12) * outer_odd), LANES)
    if taps == 3:
        store(target + 2 * step, fma(splat(1 / 6), outer, inner) + m[5], LANES)
    else:
        store(target + 2 * step, fma(splat(1 / 6), outer, inner), LANES)
        store(target + 3 * step, fma(splat(-1 / 6), inner_odd, fma(splat(1 / 3), outer_odd, m[5])), LANES)


@jit
def _transform_gradient(
    a: WinogradWeightGradArgs, patch: int, side: int, outputs: Pair, target: Floats, point_size: int, scratch: Floats
) -> None:
    """`outputs` are the first and their number."""
    w, table, work, dy = a.window, as_ints(scratch), scratch + 80, a.dy + outputs[0]
    image, top, left = corner(w, patch)
    for j in range(side):
        table[16 + j] = j * LANES
        for i in range(side):
            inside = (top + i < w.out_height) & (left + j < w.out_width)
            at = ((image * w.out_height + top + i) * w.out_width + left + j) * a.outputs
            table[side * j + i] = at if inside else a.zeros - a.dy
    for c in range(0, outputs[1], LANES):
        if c % LINE == 0:
            for pixel in range(side * side):
                prefetch(dy + (c + side * a.outputs) + table[pixel])
        for j in range(side):
            store_six(work + j * LANES, 4 * LANES, _spread_gradient(dy + c, table + side * j, side))
        for i in range(6):
            points = _spread_gradient(work + 4 * i * LANES, table + 16, side)
            store_six(target + (6 * i * point_size + c), point_size, points)


@jit
def winograd_weight_grad(a: WinogradWeightGradArgs, task: int, scratch: Floats) -> None:
    w, layout = a.window, a.layout
    run_inputs, run_outputs = w.channels // layout.runs, a.outputs // layout.runs
    rest, column_task = divmod(task, a.column_tasks)
    rest, row_task = divmod(rest, a.row_tasks)
    part, run_task = divmod(rest, a.run_tasks)
    first_run, end_run = share(layout.runs, run_task, a.run_tasks)
    first_vector, end_vector = share(run_outputs // LANES, row_task, a.row_tasks)
    first_panel, end_panel = share(run_inputs // PANEL, column_task, a.column_tasks)
    first, end = share(count_patches(w), part, layout.parts)
    runs, outputs, panels = end_run - first_run, (end_vector - first_vector) * LANES, end_panel - first_panel
    first_output, first_input = (
        first_run * run_outputs + first_vector * LANES,
        first_run * run_inputs + first_panel * PANEL,
    )
    tiles, pitch, panel_size = ceil_div(outputs, ROWS), runs * outputs + LINE, a.block_patches * PANEL + LINE

    # Each point has inputs[run, panel, patch, column], gradients[patch, run, output] and sums[run, tile, panel].
    point_size = runs * panels * panel_size + a.block_patches * pitch + LINE
    sum_size = runs * tiles * panels * ROWS * PANEL + LINE
    inputs = scratch + WORK_FLOATS
    gradients, sums = inputs + runs * panels * panel_size, inputs + POINTS * point_size
    blocks, rows = ceil_div(end - first, a.block_patches), spaced_rows(PANEL)
    channels, steps = (first_input, first_input + runs * panels * PANEL), (point_size, panel_size)
    for block in range(blocks):
        start, stop = share(end - first, block, blocks)
        patches = stop - start
        for patch in range(patches):
            number = first + start + patch
            transform_input(a.x, a.zeros, w, number, channels, inputs + patch * PANEL, steps, scratch)
            _transform_gradient(
                a, number, 4, (first_output, runs * outputs), gradients + patch * pitch, point_size, scratch
            )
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
            row = (part * layout.runs + first_run + run) * layout.tiles * ROWS + first_vector * LANES + output
            filters, tile = a.sums + (row * 9 * run_inputs + first_panel * PANEL), run * tiles + output // ROWS
            for c in range(0, panels * PANEL, LANES):
                source = sums + (((tile * panels + c // PANEL) * ROWS + output % ROWS) * PANEL + c % PANEL)
                for j in range(6):
                    _collect_filter(load_six(source + j * sum_size, 6 * sum_size), scratch + j * LANES, 6 * LANES, 3)
                for i in range(3):
                    target = filters + (3 * i * run_inputs + c)
                    _collect_filter(load_six(scratch + 6 * i * LANES, LANES), target, run_inputs, 3)


@jit
def stem_weight_grad(arguments: StemWeightGradArgs, task: int, scratch: Floats) -> None:
    """The inputs would not fill a panel, so here they are the tile's rows, and the outputs its columns."""
    a, w = arguments.phases, arguments.phases.window
    part, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = share(a.outputs // PANEL, column_task, a.column_tasks)
    first, end = share(count_patches(w), part, a.layout.parts)
    tiles, width, rows = ceil_div(w.channels, ROWS), ceil_div(w.channels, LANES) * LANES, spaced_rows(PANEL)
    input_size, gradient_size = a.block_patches * width + LINE, a.block_patches * PANEL + LINE
    inputs, sum_size = scratch + WORK_FLOATS, tiles * ROWS * PANEL
    gradients = inputs + POINTS * input_size
    sums, blocks = gradients + POINTS * gradient_size, ceil_div(end - first, a.block_patches)
    for block in range(blocks):
        start, stop = share(end - first, block, blocks)
        for patch in range(stop - start):
            number, target = first + start + patch, inputs + patch * width
            transform_input(a.x, a.zeros, w, number, (0, w.channels), target, (input_size, PANEL), scratch)
        target = sums
        for panel in range(first_panel, end_panel):
            for patch in range(stop - start):
                number, place = first + start + patch, gradients + patch * PANEL
                _transform_gradient(a, number, 3, (panel * PANEL, PANEL), place, gradient_size, scratch)
            for point in range(POINTS):
                for tile in range(tiles):
                    factors, columns = inputs + (point * input_size + tile * ROWS), gradients + point * gradient_size
                    terms = outer_products(factors, width, columns, stop - start, columns, 0)
                    store_tile(target, rows, terms + load_tile(target, rows, PANEL) if block else terms, PANEL)
                    target = target + ROWS * PANEL

    length, channels, taps = a.layout.panels * PANEL, w.channels // 4, scratch + 24 * LANES
    for output in range(first_panel * PANEL, end_panel * PANEL, LANES):
        filters = a.sums + (part * a.layout.tiles * ROWS + output) * length
        for row in range(w.channels):
            source = sums + ((output // PANEL - first_panel) * POINTS * sum_size + row * PANEL + output % PANEL)
            phase, channel = divmod(row, channels)
            for j in range(6):
                _collect_filter(load_six(source + j * sum_size, 6 * sum_size), scratch + j * LANES, 6 * LANES, 4)
            for i in range(4 - phase // 2):
                _collect_filter(load_six(scratch + 6 * i * LANES, LANES), taps, LANES, 4)
                for j in range(4 - phase % 2):
                    at = ((2 * i + phase // 2) * 7 + 2 * j + phase % 2) * channels + channel
                    for lane in range(LANES):
                        filters[lane * length + at] = taps[j * LANES + lane]
