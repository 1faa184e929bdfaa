"""Depthwise convolution and its weight gradient.

A task first stages one panel of channels of a band of input rows, with its padding, as `Bands` describes. The band is a
copy of x or, in an inverted residual block, is computed from the block's narrow input. The expanded tensor then never
leaves the cache.
"""

from resrun.kernels import layouts
from resrun.kernels.activations import Function, with_activation
from resrun.kernels.arguments import Bands, DepthwiseArgs, Geometry, Strides
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import segment_ops, tile_ops
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, load, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS
from resrun.kernels.isa import SEGMENT
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.projection import expand
from resrun.kernels.training_arguments import DepthwiseWeightGradArgs


@jit
def _band_at(w: Geometry, b: Bands, band: int) -> tuple[int, int, int]:
    """A band's image, its first row of output, and its number of those rows."""
    image, place = divmod(band, b.per_image)
    return image, place * b.rows, min(b.rows, w.out_height - place * b.rows)


@jit
def _locate_inputs(
    w: Geometry, b: Bands, band: int, strides: Strides, staged: Floats, cells: Ints, sources: Ints
) -> int:
    """Zero the band's padding. List the other pixels' offsets in a plane and in x, and return their number."""
    (image, top, lines), pixels, cell = _band_at(w, b, band), 0, 0
    for line in range(b.height - (b.rows - lines) * w.stride_y):
        y = top * w.stride_y + line - w.pad_top
        width, source = w.in_width if 0 <= y < w.in_height else 0, image * strides.image + y * strides.row
        for phase in range(w.stride_x):
            left = phase - w.pad_left  # the column of x that this phase starts at
            first = min(b.width, max(0, ceil_div(-left, w.stride_x)))
            end = min(b.width, max(first, ceil_div(width - left, w.stride_x)))
            at, step = source + (left + first * w.stride_x) * strides.pixel, w.stride_x * strides.pixel
            for column in range(first, end):
                cells[pixels], sources[pixels] = cell + column * LANES, at
                pixels, at = pixels + 1, at + step
            for plane in range(b.planes):
                fill_zeros(staged + (plane * b.plane + cell), first * LANES)
                fill_zeros(staged + (plane * b.plane + cell + end * LANES), (b.width - end) * LANES)
            cell += b.width * LANES
    for extra in range(pixels, pixels + ROWS if pixels else 0):  # so that every tile is whole
        cells[extra], sources[extra] = cells[pixels - 1], sources[pixels - 1]
    return pixels


@jit
def _locate_runs(w: Geometry, b: Bands, runs: Ints) -> tuple[int, int]:
    """Divide the taps into runs that read adjacent staged pixels. List each one's offset, first tap and length.

    Returns the number of runs, and the distance between a run's taps.
    """
    count, spacing = 0, w.stride_x if w.dilation_x == 1 else w.kernel_width
    for tap_y in range(w.kernel_height):
        for tap_x in range(w.kernel_width):
            if tap_x // spacing % SEGMENT == 0:
                further, phase = divmod(tap_x * w.dilation_x, w.stride_x)
                runs[3 * count] = ((tap_y * w.dilation_y * w.stride_x + phase) * b.width + further) * LANES
                runs[3 * count + 1] = (tap_y * w.kernel_width + tap_x) * PANEL
                runs[3 * count + 2] = min(SEGMENT, ceil_div(w.kernel_width - tap_x, spacing))
                count += 1
    return count, spacing * PANEL


@jit
def _copy_band(b: Bands, x: Floats, sources: Ints, pixels: int, count: int, staged: Floats, cells: Ints) -> None:
    for first in range(0, pixels, ROWS):  # the tables end in copies, so this needs no remainder
        rows = tile_ops.read_rows(sources + min(first + 6 * ROWS, pixels))
        for c in range(0, count, LANES):
            source, target = activation_at(x, c), staged + c // LANES * b.plane
            tile_ops.prefetch_activations(source, rows)
            for row in range(ROWS):
                values = load_activations(activation_at(source, sources[first + row]), count - c)
                store(target + cells[first + row], values, LANES)


@jit
def _finish(activate: Function, a: DepthwiseArgs, row: Floats, start: int, count: int, totals: Floats) -> None:
    """Apply the epilogue to a row of sums, store it from offset `start`, and add it to `totals`."""
    for c in range(0, count, LANES):
        at, total = start + c, load(totals + c, LANES)
        for column in range(a.window.out_width):
            y = load(row + (c * a.bands.width + column * LANES), LANES)
            if present(a.residual):
                y = y + load_activations(activation_at(a.residual, at), count - c)
            y = activate(y)
            prefetch(activation_at(a.y, at + a.y_strides.row))
            store_activations(activation_at(a.y, at), y, count - c)
            at, total = at + a.y_strides.pixel, total + y
        store(totals + c, total, LANES)


@jit
def depthwise(a: DepthwiseArgs, task: int, scratch: Floats) -> None:
    w, b, expands = a.window, a.bands, present(a.expansion.weights)
    band, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = task_range(ceil_div(w.channels, PANEL), column_task, a.column_tasks)
    staged, row, totals, cells, sources, runs = carve(scratch, layouts.depthwise(w, b, PANEL, PANEL, ROWS))
    inputs = _locate_inputs(w, b, band, a.x_strides, staged, cells, sources)
    (image, top, lines), (run_count, spacing) = _band_at(w, b, band), _locate_runs(w, b, runs)
    for panel in range(first_panel, end_panel):
        first, count = panel * PANEL, min(PANEL, w.channels - panel * PANEL)
        if expands:
            expand(a.expansion, a.x, sources, inputs, panel, count, staged, cells, b.plane, False)
        else:
            _copy_band(b, activation_at(a.x, first), sources, inputs, count, staged, cells)
        weights = a.weights + panel * layouts.packed_panel(w.kernel_height * w.kernel_width, PANEL)
        planes = ceil_div(count, LANES)
        fill_zeros(totals, PANEL)
        for line in range(lines):
            for plane in range(planes):
                x, own = (
                    staged + (plane * b.plane + line * w.stride_y * w.stride_x * b.width * LANES),
                    weights + plane * LANES,
                )
                bias = segment_ops.splat_segment(load(a.bias + (first + plane * LANES), count - plane * LANES))
                for at in range(0, w.out_width * LANES, SEGMENT * LANES):
                    sums = bias
                    for run in range(0, 3 * run_count, 3):
                        sums = segment_ops.add_taps(
                            sums, x + (at + runs[run]), own + runs[run + 1], spacing, runs[run + 2]
                        )
                    segment_ops.store_segment(row + (plane * b.width * LANES + at), sums)
            # The activations run apart from the sums, since behind those chains of additions they would not overlap.
            at = image * a.y_strides.image + (top + line) * a.y_strides.row + first
            with_activation(a.activation, _finish, a, row, at, count, totals)
        if present(a.band_sums):
            copy(totals, a.band_sums + (band * w.channels + first), count)


@jit
def depthwise_weight_grad(a: DepthwiseWeightGradArgs, task: int, scratch: Floats) -> None:
    """For each band and panel, sum dy * x for every tap in scratch memory, and add that to the split's sums."""
    w, b, taps = a.window, a.bands, a.window.kernel_height * a.window.kernel_width
    split, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = task_range(ceil_div(w.channels, PANEL), column_task, a.column_tasks)
    first_band, end_band = task_range(w.images * b.per_image, split, a.splits)
    staged, _, totals, cells, sources, runs = carve(scratch, layouts.depthwise(w, b, PANEL, taps * PANEL, ROWS))
    run_count, spacing = _locate_runs(w, b, runs)
    for band in range(first_band, end_band):
        inputs, (image, top, lines) = (
            _locate_inputs(w, b, band, a.x_strides, staged, cells, sources),
            _band_at(w, b, band),
        )
        for first in range(first_panel * PANEL, end_panel * PANEL, PANEL):
            count = min(PANEL, w.channels - first)
            _copy_band(b, activation_at(a.x, first), sources, inputs, count, staged, cells)
            fill_zeros(totals, taps * PANEL)
            for line in range(lines):
                for column in range(0, w.out_width, SEGMENT):
                    x = staged + (line * w.stride_y * w.stride_x * b.width + column) * LANES
                    dy = a.dy + (((image * w.out_height + top + line) * w.out_width + column) * w.channels + first)
                    for c in range(0, count, LANES):
                        for pixel in range(3 * SEGMENT, 4 * SEGMENT):
                            prefetch(dy + (pixel * w.channels + c))
                        own = segment_ops.load_segment(dy + c, w.channels, w.out_width - column, count - c)
                        for run in range(0, 3 * run_count, 3):
                            segment_ops.add_tap_gradients(
                                own, x + runs[run], totals + (runs[run + 1] + c), spacing, runs[run + 2]
                            )
                        x = x + b.plane
            for tap in range(taps):
                sums = a.sums + ((split * taps + tap) * w.channels + first)
                for c in range(0, count, LANES):
                    earlier = load(sums + c, count - c) if band > first_band else splat(0)
                    store(sums + c, earlier + load(totals + (tap * PANEL + c), LANES), count - c)
