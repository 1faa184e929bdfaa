"""Convolution as a matrix product whose rows are found through a table of offsets.

Rows are output pixels and columns are output channels. The sum runs over the window's taps and each
tap's input channels. A task takes a run of rows by a run of column panels. Dense layers are the 1x1 case.
"""

from resrun.kernels.arguments import ConvArgs
from resrun.kernels.indexing import ceil_div, first_input, next_pixel, panel_floats, panel_width, pixel_at, share
from resrun.kernels.intrinsics.halves import PER_FLOAT, activation_at
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile import (
    PANEL,
    ROWS,
    UNROLL,
    VECTORS,
    ColumnOffsets,
    Rows,
    Tile,
    add_grouped_product,
    add_grouped_products,
    add_half_products,
    add_lanewise_products,
    add_outer_product,
    add_product,
    add_products,
    load_rounded_tile,
    load_tile,
    prefetch_rounded_tile,
    prefetch_tile,
    read_columns,
    read_rows,
    relu_tile,
    spaced_rows,
    store_rounded_tile,
    store_tile,
    zero_tile,
)
from resrun.kernels.pointer import Floats, Ints


@jit
def fill_tables(a: ConvArgs, first_tile: int, tiles: int, targets: Ints, sources: Ints) -> None:
    """targets[tile, row] is a pixel's offset in y. sources[tile, tap, row] is the offset in x that it reads."""
    w = a.window
    taps, last = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width - 1
    image, line, column = pixel_at(w, first_tile * ROWS)
    for tile in range(tiles):
        for row in range(ROWS):
            targets[tile * ROWS + row] = image * a.y_image_step + line * a.y_row_step + column * a.y_pixel_step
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
    """places[row] is where the gates of that pixel's image begin."""
    image = targets[0] // a.y_image_step
    for row in range(rows if present(a.gates) else 0):
        image += targets[row] >= (image + 1) * a.y_image_step
        places[row] = image * a.y_pixel_step


@jit
def accumulate(
    sums: Tile, x: Floats, rows: Rows, weights: Floats, depth: int, count: int, ahead: Floats, pace: int
) -> Tile:
    """Add `depth` rank-1 products to `count` columns, along x's rows. Prefetch `ahead`, moving `pace` for each."""
    k = 0
    while VECTORS > 2 and count <= PANEL // 2 and k + UNROLL <= depth:  # half of fewer would wait for its own sums
        prefetch(ahead + k * pace)
        sums = add_half_products(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        sums = add_products(sums, x + k, rows, weights + k * PANEL)
        k += UNROLL
    while k < depth:
        sums = add_product(sums, x + k, rows, weights + k * PANEL)
        k += 1
    return sums


@jit
def outer_products(x: Floats, step: int, weights: Floats, depth: int, ahead: Floats, pace: int) -> Tile:
    """The same where a product's factors are neighbours, and the next one's are `step` further."""
    k, sums = 0, zero_tile()
    while k + UNROLL <= depth:
        prefetch(ahead + k * pace)
        for i in range(UNROLL):
            sums = add_outer_product(sums, x + (k + i) * step, weights + (k + i) * PANEL)
        k += UNROLL
    while k < depth:
        sums = add_outer_product(sums, x + k * step, weights + k * PANEL)
        k += 1
    return sums


@jit
def accumulate_grouped(sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats, depth: int) -> Tile:
    whole = depth - depth % LANES
    for k in range(0, whole, LANES):
        sums = add_grouped_products(sums, x + k, rows, columns, weights + k * PANEL)
    for k in range(whole, depth):
        sums = add_grouped_product(sums, x + k, rows, columns, weights + k * PANEL)
    return sums


@jit
def conv(a: ConvArgs, task: int, scratch: Floats) -> None:
    w, g = a.window, a.grouping
    taps, outputs = w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = share(ceil_div(w.images * w.out_height * w.out_width, ROWS), row_task, a.row_tasks)
    first_panel, end_panel = share(ceil_div(outputs, panel_width(g)), column_task, a.column_tasks)
    tiles = end_tile - first_tile
    inputs = as_ints(scratch)
    targets = inputs + VECTORS
    gates, sources = targets + tiles * ROWS, targets + 2 * tiles * ROWS
    fill_tables(a, first_tile, tiles, targets, sources)
    locate_gates(a, targets, tiles * ROWS, gates)

    depth_blocks = ceil_div(g.depth, a.block_depth)
    blocks = max(1, ceil_div(taps, a.block_taps) * depth_blocks)  # with no taps, y is still written
    panel_size, is_rounded = panel_floats(taps, g.depth), PER_FLOAT > 1 and present(a.rounded)
    pace = ceil_div(PANEL, tiles)  # so that the tiles together fetch one block of weights
    for block in range(blocks):
        first_tap, first_k = block // depth_blocks * a.block_taps, block % depth_blocks * a.block_depth
        end_tap, depth = min(taps, first_tap + a.block_taps), min(a.block_depth, g.depth - first_k)
        block_start, block_rows = (first_tap * g.depth + first_k) * PANEL, (end_tap - first_tap) * depth
        for panel in range(first_panel, end_panel):
            column = panel * panel_width(g)
            y, count = a.y + column, min(panel_width(g), outputs - column)
            for vector in range(VECTORS):
                inputs[vector] = first_k + (first_input(g, column + vector * LANES) if g.groups > 1 else 0)
            columns, x = read_columns(inputs), a.x + inputs[0]
            shares_inputs = g.span > LANES or (g.span > 1 and inputs[0] == inputs[VECTORS - 1])
            block_weights = a.weights + (panel * panel_size + block_start)
            # Late layers stream their weights from memory, so fetch the next block during this one.
            ahead = block_weights + panel_size
            if panel == end_panel - 1 and block < blocks - 1:
                ahead = a.weights + (first_panel * panel_size + block_start + block_rows * PANEL)
            adds_residual = block == 0 and present(a.residual)
            residual, rounded = activation_at(a.residual, column), activation_at(a.rounded, column)
            adds_rounded, rounds = adds_residual and is_rounded, block == blocks - 1 and is_rounded
            for tile in range(tiles):
                rows = read_rows(targets + tile * ROWS)
                if adds_rounded or rounds:
                    prefetch_rounded_tile(residual if adds_rounded else rounded, rows)
                if not is_rounded or blocks > 1:
                    prefetch_tile(a.residual + column if adds_residual and not is_rounded else y, rows)
                sums = load_tile(a.bias + column if block == 0 else a.zeros, spaced_rows(0), count)
                weights = block_weights
                for tap in range(first_tap, end_tap):
                    rows = read_rows(sources + (tile * taps + tap) * ROWS)
                    if g.groups > 1:  # each panel reads other lines of x, in more streams than hardware follows
                        prefetch_tile(x + max(count, g.depth), rows)
                    elif panel == first_panel and taps == 1 and tile + 1 < tiles:  # x may be far out of cache
                        following = read_rows(sources + (tile + 1) * ROWS)
                        for k in range(0, depth, PANEL):
                            prefetch_tile(x + k, following)
                    if shares_inputs:
                        sums = accumulate(sums, x, rows, weights, depth, count, ahead, pace)
                    elif g.span == 1:
                        sums = add_lanewise_products(sums, x, rows, weights, depth, count)
                    else:
                        sums = accumulate_grouped(sums, a.x, rows, columns, weights, depth)
                    weights = weights + g.depth * PANEL
                    ahead = ahead + depth * pace
                if present(a.gates):
                    sums = sums * load_tile(a.gates + column, read_rows(gates + tile * ROWS), count)
                rows = read_rows(targets + tile * ROWS)
                if adds_rounded:
                    sums = sums + load_rounded_tile(residual, rows, count)
                elif adds_residual or block > 0:
                    sums = sums + load_tile(a.residual + column if adds_residual else y, rows, count)
                if a.relu and block == blocks - 1:
                    sums = relu_tile(sums)
                if rounds:
                    store_rounded_tile(rounded, rows, sums, count)
                else:
                    store_tile(y, rows, sums, count)
