"""Depthwise convolution and its weight gradient.

A task first stages one panel of channels of a band of input rows in scratch memory, with its padding, so every tap is
a constant offset. The band is a copy of x or, in an inverted residual block, is computed from the block's narrow input.
The expanded tensor then never leaves the cache.
"""

from collections.abc import Callable

from resrun.kernels import layouts
from resrun.kernels.activations import activated
from resrun.kernels.arguments import Bands, DepthwiseArgs, Geometry, PointwiseArgs
from resrun.kernels.conv import accumulate, store_activated
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import tile_ops
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, load, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, VECTORS, Rows, Tile
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import DepthwiseWeightGradArgs

PIXELS_AHEAD = 4  # that a copy prefetches; at most ROWS


@jit
def _repeat_last(table: Ints, length: int) -> None:
    """Add ROWS copies of the last entry, so that every tile is whole."""
    for extra in range(ROWS if length else 0):
        table[length + extra] = table[length - 1]


@jit
def _locate_inputs(w: Geometry, b: Bands, band: int, stride: int, staged: Floats, cells: Ints, sources: Ints) -> int:
    """Zero the band's padding. List the other pixels' offsets in `staged` and in x, and return their number."""
    image, top = band // b.per_image, band % b.per_image * b.rows
    height, pixels = b.height - max(0, top + b.rows - w.out_height) * w.stride_y, 0
    for line in range(height):
        y = top * w.stride_y + line - w.pad_top
        first = min(b.width, max(0, w.pad_left))
        end = max(first, min(b.width, w.in_width + w.pad_left)) if 0 <= y < w.in_height else first
        cell, source = line * b.width * b.pitch, ((image * w.in_height + y) * w.in_width - w.pad_left) * stride
        fill_zeros(staged + cell, first * b.pitch)
        fill_zeros(staged + (cell + end * b.pitch), (b.width - end) * b.pitch)
        for column in range(first, end):
            cells[pixels], sources[pixels] = cell + column * b.pitch, source + column * stride
            pixels += 1
    _repeat_last(cells, pixels)
    _repeat_last(sources, pixels)
    return pixels


@jit
def _locate_windows(w: Geometry, b: Bands, band: int, windows: Ints) -> int:
    """List the offset in the staged band of each output pixel's window. Returns the band's output rows."""
    lines = min(b.rows, w.out_height - band % b.per_image * b.rows)
    for line in range(lines):
        for column in range(w.out_width):
            windows[line * w.out_width + column] = (line * w.stride_y * b.width + column * w.stride_x) * b.pitch
    _repeat_last(windows, lines * w.out_width)
    return lines


@jit
def _locate_taps(w: Geometry, b: Bands, taps: Ints) -> None:
    for tap_y in range(w.kernel_height):
        for tap_x in range(w.kernel_width):
            taps[tap_y * w.kernel_width + tap_x] = (tap_y * w.dilation_y * b.width + tap_x * w.dilation_x) * b.pitch
    _repeat_last(taps, w.kernel_height * w.kernel_width)


@jit
def _copy_band(x: Floats, sources: Ints, pixels: int, count: int, staged: Floats, cells: Ints) -> None:
    for pixel in range(pixels):
        source, ahead = activation_at(x, sources[pixel]), activation_at(x, sources[pixel + PIXELS_AHEAD])
        for c in range(0, count, LANES):
            prefetch(activation_at(ahead, c))
            store(staged + (cells[pixel] + c), load_activations(activation_at(source, c), count - c), LANES)


@jit
def _expand_band(
    p: PointwiseArgs, x: Floats, panel: int, sources: Ints, pixels: int, count: int, staged: Floats, cells: Ints
) -> None:
    """Compute one panel of the 1x1 convolution `p` into the band."""
    size, tiles = layouts.packed_panel(p.depth, PANEL), ceil_div(pixels, ROWS)
    weights, pace, whole = p.weights + panel * size, ceil_div(PANEL, max(1, tiles)), ceil_div(count, LANES) * LANES
    for tile in range(tiles):
        sums = tile_ops.load_tile(p.bias + panel * PANEL, tile_ops.strided_rows(0), count)
        rows, ahead = tile_ops.read_rows(sources + tile * ROWS), weights + (size + tile * p.depth * pace)
        sums = accumulate(sums, x, rows, weights, p.depth, count, ahead, pace)
        store_activated(sums, p.activation, staged, cells + tile * ROWS, whole, False)


@jit
def _sum_with(
    add: Callable[[Tile, Floats, Rows, Floats], Tile],
    sums: Tile,
    x: Floats,
    rows: Rows,
    offsets: Ints,
    factors: Floats,
    terms: int,
) -> Tile:
    for term in range(terms):
        sums = add(sums, x + offsets[term], rows, factors + term * PANEL)
    return sums


@jit
def _sum_products(sums: Tile, x: Floats, rows: Rows, offsets: Ints, factors: Floats, terms: int, count: int) -> Tile:
    """sums[r, c] += x[rows[r] + offsets[term] + c] * factors[term, c], for the vectors that hold `count` columns."""
    if count <= LANES:
        return _sum_with(tile_ops.add_channelwise_1, sums, x, rows, offsets, factors, terms)
    if VECTORS > 2 and count <= 2 * LANES:
        return _sum_with(tile_ops.add_channelwise_2, sums, x, rows, offsets, factors, terms)
    if VECTORS > 3 and count <= 3 * LANES:
        return _sum_with(tile_ops.add_channelwise_3, sums, x, rows, offsets, factors, terms)
    return _sum_with(tile_ops.add_channelwise, sums, x, rows, offsets, factors, terms)


@jit
def _finish(a: DepthwiseArgs, sums: Tile, first: int, targets: Ints, rows: int, count: int, totals: Floats) -> None:
    """Apply the epilogue to `rows` rows of the tile, store them from channel `first`, and add them to `totals`."""
    values = tile_ops.spilled(sums)
    for c in range(0, count, LANES):
        total, left = load(totals + c, LANES), count - c
        for row in range(rows):
            at, y = targets[row] + first + c, load(values + (row * PANEL + c), LANES)
            if present(a.residual):
                y = y + load_activations(activation_at(a.residual, at), left)
            y = activated(y, a.activation)
            store_activations(activation_at(a.y, at), y, left)
            total = total + y
        store(totals + c, total, LANES)


@jit
def depthwise(a: DepthwiseArgs, task: int, scratch: Floats) -> None:
    w, b, expands = a.window, a.bands, present(a.expansion.weights)
    band, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = task_range(ceil_div(w.channels, PANEL), column_task, a.column_tasks)
    staged, totals, cells, sources, windows, targets, taps = carve(scratch, layouts.depthwise(w, b, PANEL, ROWS))
    inputs = _locate_inputs(w, b, band, a.expansion.depth if expands else w.channels, staged, cells, sources)
    lines, terms = _locate_windows(w, b, band, windows), w.kernel_height * w.kernel_width
    _locate_taps(w, b, taps)
    corner = band // b.per_image * a.y_image_stride + band % b.per_image * b.rows * a.y_row_stride
    for line in range(lines):
        for column in range(w.out_width):
            targets[line * w.out_width + column] = corner + line * a.y_row_stride + column * a.y_pixel_stride
    pixels = lines * w.out_width
    _repeat_last(targets, pixels)

    for panel in range(first_panel, end_panel):
        first, count = panel * PANEL, min(PANEL, w.channels - panel * PANEL)
        if expands:
            _expand_band(a.expansion, a.x, panel, sources, inputs, count, staged, cells)
        else:
            _copy_band(activation_at(a.x, first), sources, inputs, count, staged, cells)
        weights = a.weights + panel * layouts.packed_panel(terms, PANEL)
        fill_zeros(totals, PANEL)
        for pixel in range(0, pixels, ROWS):
            tile_ops.prefetch_bfloat16_tile(activation_at(a.y, first), tile_ops.read_rows(targets + pixel))
            sums = tile_ops.load_tile(a.bias + first, tile_ops.strided_rows(0), count)
            sums = _sum_products(sums, staged, tile_ops.read_rows(windows + pixel), taps, weights, terms, count)
            _finish(a, sums, first, targets + pixel, min(ROWS, pixels - pixel), count, totals)
        for c in range(0, count if present(a.band_sums) else 0, LANES):
            store(a.band_sums + (band * w.channels + first + c), load(totals + c, LANES), count - c)


@jit
def depthwise_weight_grad(a: DepthwiseWeightGradArgs, task: int, scratch: Floats) -> None:
    """The forward pass with taps and pixels exchanged: a tile's rows are taps, and the sum runs over a band of dy."""
    w, b = a.window, a.bands
    split, column_task = divmod(task, a.column_tasks)
    first_panel, end_panel = task_range(ceil_div(w.channels, PANEL), column_task, a.column_tasks)
    first_band, end_band = task_range(w.images * b.per_image, split, a.splits)
    layout = layouts.depthwise_weight_grad(w, b, PANEL, ROWS)
    staged, gradients, cells, sources, windows, targets, taps = carve(scratch, layout)
    terms = w.kernel_height * w.kernel_width
    _locate_taps(w, b, taps)
    for tap in range(terms):
        targets[tap] = (split * terms + tap) * w.channels
    _repeat_last(targets, terms)

    for band in range(first_band, end_band):
        inputs = _locate_inputs(w, b, band, w.channels, staged, cells, sources)
        pixels = _locate_windows(w, b, band, windows) * w.out_width
        dy = a.dy + (band // b.per_image * w.out_height + band % b.per_image * b.rows) * w.out_width * w.channels
        for first in range(first_panel * PANEL, end_panel * PANEL, PANEL):
            count = min(PANEL, w.channels - first)
            _copy_band(activation_at(a.x, first), sources, inputs, count, staged, cells)
            for pixel in range(pixels):
                for c in range(0, count, LANES):
                    source = dy + (pixel * w.channels + first + c)
                    prefetch(source + PIXELS_AHEAD * w.channels)
                    store(gradients + (pixel * PANEL + c), load(source, count - c), LANES)
            for tap in range(0, terms, ROWS):
                rows = tile_ops.read_rows(taps + tap)
                sums = _sum_products(tile_ops.zero_tile(), staged, rows, windows, gradients, pixels, count)
                rows = tile_ops.read_rows(targets + tap)
                if band > first_band:
                    sums = sums + tile_ops.load_tile(a.sums + first, rows, count)
                tile_ops.store_tile(a.sums + first, rows, sums, count)
