"""A convolution's weight gradient: sums[output, (tap, input)] = the sum over pixels of dy * x.

It uses the forward pass's register tile, with pixels as the depth. Both operands are strided along that depth, so each
block of pixels is first packed. In bfloat16, two pixels make one unit of depth.
"""

from collections.abc import Callable

from resrun.kernels import layouts
from resrun.kernels.arguments import Geometry
from resrun.kernels.conv import outer_products
from resrun.kernels.indexing import ceil_div, next_pixel, pixel_at, task_range
from resrun.kernels.intrinsics import tile_ops
from resrun.kernels.intrinsics.bfloat16 import PER_FLOAT, activation_at, load_activations, paired
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch
from resrun.kernels.intrinsics.simd import LANES, Vector, fma, load, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, VECTORS, Tile
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.training_arguments import ScaleGradArgs, UnpackArgs, WeightGradArgs

# How far the copies prefetch, since the hardware does not follow long strides. Narrow pixels need the second.
PIXELS_AHEAD, FLOATS_AHEAD = 6, 2048


@jit
def _locate_pixels(w: Geometry, first: int, count: int, corners: Ints) -> None:
    """Set corners[pixel] to the offset, row and column in x of the top left corner of each pixel's window."""
    image, line, column = pixel_at(w, first)
    for pixel in range(count):
        y, x = line * w.stride_y - w.pad_top, column * w.stride_x - w.pad_left
        corners[3 * pixel] = ((image * w.in_height + y) * w.in_width + x) * w.channels
        corners[3 * pixel + 1] = y
        corners[3 * pixel + 2] = x
        image, line, column = next_pixel(w, image, line, column)


@jit
def _copy_gradients(dy: Floats, outputs: int, left: int, pixels: int, tiles: int, packed: Floats, size: int) -> None:
    """Pack dy as packed[tile, pixel, row]. A store may overrun into the next pixel, which is written afterwards."""
    ahead = max(2 * PER_FLOAT, FLOATS_AHEAD // outputs)
    for pixel in range(0, pixels, PER_FLOAT):
        source = dy + pixel * outputs
        for line in range(0, tiles * ROWS, 16):
            for later in range(PER_FLOAT):
                prefetch(source + ((ahead + later) * outputs + line))
        for tile in range(tiles):
            for row in range(0, ROWS, LANES):
                at = tile * ROWS + row
                values = load(source + at, left - at)
                if PER_FLOAT > 1:
                    values = paired(values, load(source + (outputs + at), left - at if pixel + 1 < pixels else 0))
                store(packed + (tile * size + pixel // PER_FLOAT * ROWS + row), values, LANES)


@jit
def _inputs_at(a: WeightGradArgs, source: Floats, corner: Ints, down: int, across: int, left: int) -> Vector:
    """Load a vector of x from `down` rows and `across` columns past a window's corner, or zeros in the padding."""
    w, y, x = a.window, corner[1] + down, corner[2] + across
    inside = (y >= 0) & (y < w.in_height) & (x >= 0) & (x < w.in_width)
    return load_activations(activation_at(source, corner[0]) if inside else a.zeros, left)


@jit
def _copy_inputs(a: WeightGradArgs, run: int, vector: int, pixels: int, corners: Ints, packed: Floats) -> None:
    """Pack x for one vector of the gradient's (tap, input) columns, as packed[pixel, :LANES]."""
    w, c = a.window, a.layout
    tap, k = divmod(vector, c.tap_vectors)
    tap_y, tap_x = divmod(min(tap, w.kernel_height * w.kernel_width - 1), w.kernel_width)
    down, across = tap_y * w.dilation_y, tap_x * w.dilation_x
    channel = run * c.run_groups * c.group_inputs + k * LANES
    source = activation_at(a.x, (down * w.in_width + across) * w.channels + channel)
    left = c.groups * c.group_inputs - channel
    ahead = activation_at(source, max(PIXELS_AHEAD, FLOATS_AHEAD // w.channels) * w.stride_x * w.channels)
    for pixel in range(0, pixels, PER_FLOAT):
        for each in range(PER_FLOAT):
            prefetch(activation_at(ahead, corners[3 * pixel] + each * w.stride_x * w.channels))
        values = _inputs_at(a, source, corners + 3 * pixel, down, across, left)
        if PER_FLOAT > 1:
            following, is_last = corners + 3 * (pixel + 1), pixel + 1 == pixels
            values = paired(values, splat(0) if is_last else _inputs_at(a, source, following, down, across, left))
        store(packed + pixel // PER_FLOAT * PANEL, values, LANES)


@jit
def _sum_with(add: Callable[[Tile, Floats, Floats], Tile], factors: Floats, inputs: Floats, depth: int) -> Tile:
    sums = tile_ops.zero_tile()
    for k in range(depth):
        sums = add(sums, factors + k * ROWS, inputs + k * PANEL)
    return sums


@jit
def _products(factors: Floats, inputs: Floats, depth: int, vectors: int) -> Tile:
    """The tile factors[:depth].T @ inputs[:depth], in its first `vectors` vectors."""
    if vectors == VECTORS:
        return outer_products(factors, ROWS, inputs, depth, factors, 0)
    if VECTORS > 3 and vectors == 3:
        return _sum_with(tile_ops.add_outer_product_3, factors, inputs, depth)
    if VECTORS > 2 and vectors == 2:
        return _sum_with(tile_ops.add_outer_product_2, factors, inputs, depth)
    return _sum_with(tile_ops.add_outer_product_1, factors, inputs, depth)


@jit
def weight_grad(a: WeightGradArgs, task: int, scratch: Floats) -> None:
    """One task: for each block of pixels, pack dy and x, then add their product to each tile of the gradient."""
    w, c = a.window, a.layout
    rest, column_task = divmod(task, a.column_tasks)
    rest, row_task = divmod(rest, a.row_tasks)
    split, run = divmod(rest, c.runs)
    first_tile, end_tile = task_range(c.tiles, row_task, a.row_tasks)
    first_panel, end_panel = task_range(c.panels, column_task, a.column_tasks)
    first, end = task_range(w.images * w.out_height * w.out_width, split, c.splits)
    tiles, outputs, width = end_tile - first_tile, c.groups * c.group_outputs, c.panels * PANEL
    output = run * c.run_groups * c.group_outputs + first_tile * ROWS
    sums, rows = a.sums + ((split * c.runs + run) * c.tiles + first_tile) * ROWS * width, tile_ops.strided_rows(width)

    layout, tile_size = layouts.weight_grad(a.block_pixels, tiles, ROWS, PANEL)
    inputs, gradients, corners = carve(scratch, layout)
    start = first
    while start < end:
        pixels = min(a.block_pixels, end - start)
        _locate_pixels(w, start, pixels, corners)
        dy = a.dy + (start * outputs + output)
        _copy_gradients(dy, outputs, outputs - output, pixels, tiles, gradients, tile_size)
        for panel in range(first_panel, end_panel):
            vectors = min(VECTORS, w.kernel_height * w.kernel_width * c.tap_vectors - panel * VECTORS)
            for vector in range(vectors):
                _copy_inputs(a, run, panel * VECTORS + vector, pixels, corners, inputs + vector * LANES)
            for tile in range(tiles):
                target, factors = sums + (tile * ROWS * width + panel * PANEL), gradients + tile * tile_size
                tile_ops.prefetch_tile(target, rows)
                block = _products(factors, inputs, ceil_div(pixels, PER_FLOAT), vectors)
                block = block if start == first else block + tile_ops.load_tile(target, rows, PANEL)
                tile_ops.store_tile(target, rows, block, PANEL)
        start += pixels


@jit
def unpack(a: UnpackArgs, task: int, scratch: Floats) -> None:
    """Add up the splits' partial sums of each filter, and write the filter in PyTorch's [input, tap] order."""
    c = a.layout
    width, inputs = c.panels * PANEL, c.group_inputs // a.merged_taps
    first, end = task_range(c.groups * c.group_outputs, task, a.tasks)
    for output in range(first, end):
        run, row = divmod(output, c.run_groups * c.group_outputs)
        sums = a.sums + (run * c.tiles * ROWS + row) * width
        for column in range(0, width, LANES):
            total = load(sums + column, LANES)
            for split in range(1, c.splits):
                total = total + load(sums + (split * c.runs * c.tiles * ROWS * width + column), LANES)
            store(scratch + column, total, LANES)
        own = scratch + row // c.group_outputs * c.group_inputs
        for tap in range(a.taps):
            source = own + (tap // a.merged_taps * c.tap_vectors * LANES + tap % a.merged_taps * inputs)
            target = a.gradient + (output * inputs * a.taps + tap)
            for k in range(inputs):
                target[k * a.taps] = source[k]


@jit
def scale_grad(a: ScaleGradArgs, task: int, scratch: Floats) -> None:
    """Backward through weight * scale. Per filter: d_weight = gradient * scale, d_scale = sum(gradient * weight)."""
    first, end = task_range(a.filters, task, a.tasks)
    for output in range(first, end):
        dot, scale = splat(0), splat(a.scale[output])
        for k in range(0, a.length, LANES):
            at, left = output * a.length + k, a.length - k
            gradient = load(a.gradient + at, left)
            dot = fma(gradient, load(a.weight + at, left), dot)
            store(a.out_gradient + at, gradient * scale, left)
        store(scratch, dot, LANES)
        total = 0.0
        for lane in range(LANES):
            total += scratch[lane]
        a.out_dot[output] = total
