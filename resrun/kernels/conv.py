"""Direct convolution, as a matrix product that finds its input rows through a table of offsets, without im2col.

Rows are output pixels and columns are output channels. The sum runs over the window's taps and each tap's input
channels. A task takes a range of row tiles by a range of column panels. A linear layer is the 1x1 case.
"""

from resrun.kernels import layouts
from resrun.kernels.activations import Function, with_activation
from resrun.kernels.arguments import Activation, ConvArgs
from resrun.kernels.indexing import ceil_div, first_input, next_pixel, panel_width, pixel_at, task_range
from resrun.kernels.intrinsics import tile_ops
from resrun.kernels.intrinsics.bfloat16 import PER_FLOAT, activation_at, store_activations
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, load, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, UNROLL, VECTORS, ColumnOffsets, Rows, Tile
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import Floats, Ints

NARROW_AHEAD = 1024  # floats that a layer with few outputs prefetches ahead


@jit
def _prefetch_run(start: Floats, length: int) -> None:
    for at in range(0, length, CACHE_LINE):
        prefetch(start + at)


@jit
def _fill_evenly(table: Ints, value: int, step: int) -> None:
    for row in range(ROWS):
        table[row], value = value, value + step


@jit
def _fill_within_line(a: ConvArgs, image: int, line: int, column: int, targets: Ints, sources: Ints) -> bool:
    """Fill one tile's tables quickly, if its windows are clear of the padding. Returns whether they are."""
    w = a.window
    top, left = line * w.stride_y - w.pad_top, column * w.stride_x - w.pad_left
    bottom = top + (w.kernel_height - 1) * w.dilation_y
    right = left + (ROWS - 1) * w.stride_x + (w.kernel_width - 1) * w.dilation_x
    if (top < 0) | (left < 0) | (bottom >= w.in_height) | (right >= w.in_width):
        return False
    _fill_evenly(
        targets, image * a.y_image_stride + line * a.y_row_stride + column * a.y_pixel_stride, a.y_pixel_stride
    )
    for tap_y in range(w.kernel_height):
        for tap_x in range(w.kernel_width):
            first = (image * w.in_height + top + tap_y * w.dilation_y) * w.in_width + left + tap_x * w.dilation_x
            _fill_evenly(sources, first * w.channels, w.stride_x * w.channels)
            sources = sources + ROWS
    return True


@jit
def fill_tables(a: ConvArgs, first_tile: int, tiles: int, targets: Ints, sources: Ints) -> None:
    """Set targets[tile, row] to each pixel's offset in y, and sources[tile, tap, row] to the offset it reads in x."""
    w = a.window
    taps, last = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width - 1
    image, line, column = pixel_at(w, first_tile * ROWS)
    for tile in range(tiles):
        if column + ROWS < w.out_width and _fill_within_line(
            a, image, line, column, targets + tile * ROWS, sources + tile * taps * ROWS
        ):
            column += ROWS
            continue
        for row in range(ROWS):
            targets[tile * ROWS + row] = image * a.y_image_stride + line * a.y_row_stride + column * a.y_pixel_stride
            at = tile * taps * ROWS + row
            for tap_y in range(w.kernel_height):
                y = line * w.stride_y + tap_y * w.dilation_y - w.pad_top
                for tap_x in range(w.kernel_width):
                    x = column * w.stride_x + tap_x * w.dilation_x - w.pad_left
                    inside = (y >= 0) & (y < w.in_height) & (x >= 0) & (x < w.in_width)
                    sources[at] = ((image * w.in_height + y) * w.in_width + x) * w.channels if inside else a.zeros - a.x
                    at += ROWS
            # Rows past the end repeat the last pixel, so that every tile is whole.
            if (first_tile + tile) * ROWS + row < last:
                image, line, column = next_pixel(w, image, line, column)


@jit
def locate_gates(a: ConvArgs, targets: Ints, rows: int, places: Ints) -> None:
    """Set places[row] to the offset in `a.gates` of the image that the row's pixel belongs to."""
    image = targets[0] // a.y_image_stride
    for row in range(rows if present(a.gates) else 0):
        image += targets[row] >= (image + 1) * a.y_image_stride
        places[row] = image * a.y_pixel_stride


@jit
def accumulate(
    sums: Tile, x: Floats, rows: Rows, weights: Floats, depth: int, count: int, ahead: Floats, pace: int
) -> Tile:
    """sums += x[rows, :depth] @ weights[:depth, :count]. Prefetches from `ahead`, `pace` floats per input channel."""
    k = 0
    while count <= LANES and k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        sums = tile_ops.add_products_1(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while VECTORS > 2 and count <= 2 * LANES and k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        sums = tile_ops.add_products_2(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while VECTORS > 3 and count <= 3 * LANES and k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        sums = tile_ops.add_products_3(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        sums = tile_ops.add_products(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while count <= PANEL // 2 and k < depth:
        sums = tile_ops.add_half_product(sums, x + k, rows, weights + k * PANEL)
        k += 1
    while k < depth:
        sums = tile_ops.add_product(sums, x + k, rows, weights + k * PANEL)
        k += 1
    return sums


@jit
def outer_products(x: Floats, stride: int, weights: Floats, depth: int, ahead: Floats, pace: int) -> Tile:
    """The tile x[:depth, :ROWS].T @ weights[:depth], where x's rows are `stride` apart. Prefetches as `accumulate`."""
    k, sums = 0, tile_ops.zero_tile()
    while k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        for i in range(UNROLL):
            sums = tile_ops.add_outer_product(sums, x + (k + i) * stride, weights + (k + i) * PANEL)
        k += UNROLL
    while k < depth:
        sums = tile_ops.add_outer_product(sums, x + k * stride, weights + k * PANEL)
        k += 1
    return sums


@jit
def accumulate_grouped(sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats, depth: int) -> Tile:
    """As `accumulate`, but each vector of the tile reads its own input channels, from its offset in `columns`."""
    whole = depth - depth % LANES
    for k in range(0, whole, LANES):
        sums = tile_ops.add_grouped_products(sums, x + k, rows, columns, weights + k * PANEL)
    for k in range(whole, depth):
        sums = tile_ops.add_grouped_product(sums, x + k, rows, columns, weights + k * PANEL)
    return sums


@jit
def store_activated(
    activate: Function, values: Floats, y: Floats, targets: Ints, stride: int, count: int, rounds: bool
) -> None:
    """Activate `count` columns of a spilled tile, and store their vectors `stride` apart. `rounds`: y is bfloat16."""
    for column in range(0, count, LANES):
        for row in range(ROWS):
            value, at = activate(load(values + (row * PANEL + column), LANES)), targets[row] + column // LANES * stride
            if rounds:
                store_activations(activation_at(y, at), value, count - column)
            else:
                store(y + at, value, count - column)


@jit
def conv(a: ConvArgs, task: int, scratch: Floats) -> None:
    convolve(a, a.x, task, scratch)


@jit
def convolve(a: ConvArgs, source: Floats, task: int, scratch: Floats) -> None:
    """For each cache block, panel and tile, accumulate in registers, then apply the epilogue and store.

    `source` is a.x or, for a window without padding, any memory with its layout.
    """
    w, g = a.window, a.grouping
    taps, outputs = w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = task_range(ceil_div(w.images * w.out_height * w.out_width, ROWS), row_task, a.row_tasks)
    first_panel, end_panel = task_range(ceil_div(outputs, panel_width(g)), column_task, a.column_tasks)
    tiles = end_tile - first_tile
    inputs, targets, gates, sources = carve(scratch, layouts.conv(tiles * ROWS, taps, VECTORS))
    fill_tables(a, first_tile, tiles, targets, sources)
    locate_gates(a, targets, tiles * ROWS, gates)

    depth_blocks = ceil_div(g.depth, a.block_depth)
    blocks = max(1, ceil_div(taps, a.block_taps) * depth_blocks)  # with no taps, y is still written
    panel_size, is_bfloat16 = layouts.packed_panel(taps * g.depth, PANEL), PER_FLOAT > 1 and present(a.y_bfloat16)
    is_narrow = 2 * outputs <= PANEL  # then a tile of y is a short run, and takes too little time to hide a prefetch
    pace = ceil_div(PANEL, tiles)  # so that, between them, the tiles prefetch one block of weights
    for block in range(blocks):
        first_tap, first_k = block // depth_blocks * a.block_taps, block % depth_blocks * a.block_depth
        end_tap, depth = min(taps, first_tap + a.block_taps), min(a.block_depth, g.depth - first_k)
        block_start, block_rows = (first_tap * g.depth + first_k) * PANEL, (end_tap - first_tap) * depth
        for panel in range(first_panel, end_panel):
            column = panel * panel_width(g)
            y, count = a.y + column, min(panel_width(g), outputs - column)
            for vector in range(VECTORS):
                inputs[vector] = first_k + (first_input(g, column + vector * LANES) if g.groups > 1 else 0)
            columns, x = tile_ops.read_columns(inputs), source + inputs[0]
            shares_inputs = g.span > LANES or (g.span > 1 and inputs[0] == inputs[VECTORS - 1])
            block_weights = a.weights + (panel * panel_size + block_start)
            # Late layers stream their weights from memory, so fetch the next block during this one.
            ahead = block_weights + panel_size
            if panel == end_panel - 1 and block < blocks - 1:
                ahead = a.weights + (first_panel * panel_size + block_start + block_rows * PANEL)
            adds_residual = block == 0 and present(a.residual)
            residual, y_bfloat16 = activation_at(a.residual, column), activation_at(a.y_bfloat16, column)
            adds_bfloat16, rounds = adds_residual and is_bfloat16, block == blocks - 1 and is_bfloat16
            for tile in range(tiles):
                rows = tile_ops.read_rows(targets + tile * ROWS)
                if is_narrow and taps == 1 and depth * ROWS < NARROW_AHEAD:
                    _prefetch_run(x + (sources[tile * ROWS] + 2 * NARROW_AHEAD), ROWS * depth)
                if adds_bfloat16 or rounds:
                    tile_ops.prefetch_bfloat16_tile(residual if adds_bfloat16 else y_bfloat16, rows)
                if is_narrow and not is_bfloat16:
                    _prefetch_run(y + (targets[tile * ROWS] + NARROW_AHEAD), ROWS * outputs)
                elif not is_bfloat16 or blocks > 1:
                    tile_ops.prefetch_tile(a.residual + column if adds_residual and not is_bfloat16 else y, rows)
                sums = tile_ops.load_tile(a.bias + column if block == 0 else a.zeros, tile_ops.strided_rows(0), count)
                weights = block_weights
                for tap in range(first_tap, end_tap):
                    rows = tile_ops.read_rows(sources + (tile * taps + tap) * ROWS)
                    if g.groups > 1:  # each panel reads other cache lines of x: too many for the hardware prefetcher
                        tile_ops.prefetch_tile(x + max(count, g.depth), rows)
                    elif panel == first_panel and taps == 1 and tile + 1 < tiles:  # x may be far out of cache
                        following = tile_ops.read_rows(sources + (tile + 1) * ROWS)
                        for k in range(0, depth, CACHE_LINE):
                            tile_ops.prefetch_line(x + k, following)
                    if shares_inputs:
                        sums = accumulate(sums, x, rows, weights, depth, count, ahead, pace)
                    elif g.span == 1:
                        sums = tile_ops.add_lanewise_products(sums, x, rows, weights, depth, count)
                    else:
                        sums = accumulate_grouped(sums, source, rows, columns, weights, depth)
                    weights = weights + g.depth * PANEL
                    ahead = ahead + depth * pace
                if present(a.gates):
                    sums = sums * tile_ops.load_tile(a.gates + column, tile_ops.read_rows(gates + tile * ROWS), count)
                rows = tile_ops.read_rows(targets + tile * ROWS)
                if adds_bfloat16:
                    sums = sums + tile_ops.load_bfloat16_tile(residual, rows, count)
                elif adds_residual or block > 0:
                    sums = sums + tile_ops.load_tile(a.residual + column if adds_residual else y, rows, count)
                if a.activation > Activation.RELU and block == blocks - 1:
                    values, out, own = tile_ops.spilled(sums), y_bfloat16 if rounds else y, targets + tile * ROWS
                    with_activation(a.activation, store_activated, values, out, own, LANES, count, rounds)
                    continue
                if a.activation and block == blocks - 1:
                    sums = tile_ops.relu_tile(sums)
                if rounds:
                    tile_ops.store_bfloat16_tile(y_bfloat16, rows, sums, count)
                else:
                    tile_ops.store_tile(y, rows, sums, count)
