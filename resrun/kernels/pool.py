"""Max and average pooling, and their gradients."""

import math

from resrun.kernels import layouts
from resrun.kernels.arguments import AvgPoolArgs, CountedPadding, Geometry, MaxPoolArgs
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, pixel_at, task_range
from resrun.kernels.int8_arguments import Uint8MaxPoolArgs
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import carve, jit, present
from resrun.kernels.intrinsics.row_ops import maximum_uint8
from resrun.kernels.intrinsics.simd import LANES, load, maximum, splat, store, where_equal
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import PoolGradArgs


@jit
def _clip(start: int, taps: int, dilation: int, size: int) -> tuple[int, int]:
    """Clip a window to the image along one axis. Returns its first position inside, and its number of taps inside."""
    if start >= 0 and start + (taps - 1) * dilation < size:
        return start, taps
    skipped = max(0, ceil_div(-start, dilation))
    return start + skipped * dilation, min(taps, ceil_div(size - start, dilation)) - skipped


@jit
def _window_at(w: Geometry, pixel: int) -> tuple[int, int, int]:
    """An output pixel's window, clipped to the image: its offset in x, its number of rows and of columns."""
    image, line, column = pixel_at(w, pixel)
    y, rows = _clip(line * w.stride_y - w.pad_top, w.kernel_height, w.dilation_y, w.in_height)
    x, columns = _clip(column * w.stride_x - w.pad_left, w.kernel_width, w.dilation_x, w.in_width)
    return ((image * w.in_height + y) * w.in_width + x) * w.channels, rows, columns


@jit
def _divisor(w: Geometry, counted: CountedPadding, pixel: int) -> int:
    _, line, column = pixel_at(w, pixel)
    y, x = line * w.stride_y - w.pad_top + counted.top, column * w.stride_x - w.pad_left + counted.left
    rows = _clip(y, w.kernel_height, w.dilation_y, counted.top + w.in_height + counted.bottom)[1]
    return rows * _clip(x, w.kernel_width, w.dilation_x, counted.left + w.in_width + counted.right)[1]


@jit
def _tap(w: Geometry, row: int, column: int) -> int:
    return (row * w.dilation_y * w.in_width + column * w.dilation_x) * w.channels


@jit
def max_pool(a: MaxPoolArgs, task: int, scratch: Floats) -> None:
    w, whole = a.window, a.window.channels - a.window.channels % (4 * LANES)
    start, end = task_range(w.images * w.out_height * w.out_width, task, a.tasks)
    for pixel in range(start, end):
        corner, rows, columns = _window_at(w, pixel)
        y = activation_at(a.y, pixel * w.channels)
        for c in range(0, whole, 4 * LANES):  # four vectors at a time, to amortise the loops
            first = second = third = fourth = splat(-math.inf)
            for row in range(rows):
                for column in range(columns):
                    x = activation_at(a.x, corner + c + _tap(w, row, column))
                    first = maximum(first, load_activations(x, LANES))
                    second = maximum(second, load_activations(activation_at(x, LANES), LANES))
                    third = maximum(third, load_activations(activation_at(x, 2 * LANES), LANES))
                    fourth = maximum(fourth, load_activations(activation_at(x, 3 * LANES), LANES))
            store_activations(activation_at(y, c), first, LANES)
            store_activations(activation_at(y, c + LANES), second, LANES)
            store_activations(activation_at(y, c + 2 * LANES), third, LANES)
            store_activations(activation_at(y, c + 3 * LANES), fourth, LANES)
        for c in range(whole, w.channels, LANES):
            best, left = splat(-math.inf), w.channels - c
            for row in range(rows):
                for column in range(columns):
                    best = maximum(best, load_activations(activation_at(a.x, corner + c + _tap(w, row, column)), left))
            store_activations(activation_at(y, c), best, left)


@jit
def uint8_max_pool(arguments: Uint8MaxPoolArgs, task: int, scratch: Floats) -> None:
    a, w = arguments.pool, arguments.pool.window
    start, end = task_range(w.images * w.out_height * w.out_width, task, a.tasks)
    for pixel in range(start, end):
        corner, rows, columns = _window_at(w, pixel)
        for c in range(0, w.channels, LANES):
            left, best = w.channels - c, splat(0)
            for row in range(rows):
                for column in range(columns):
                    best = maximum_uint8(best, load(a.x + (corner + c + _tap(w, row, column)), left))
            store(a.y + (pixel * w.channels + c), best, left)


@jit
def avg_pool(a: AvgPoolArgs, task: int, scratch: Floats) -> None:
    w = a.window
    first, end = task_range(w.images * w.out_height * w.out_width, task, a.tasks)
    for pixel in range(first, end):
        corner, rows, columns = _window_at(w, pixel)
        weight = splat(1 / _divisor(w, a.counted, pixel))
        for c in range(0, w.channels, LANES):
            left, total = w.channels - c, splat(0)
            for row in range(rows):
                line = splat(0)  # a sum per row keeps the rounding small on large images
                for column in range(columns):
                    line = line + load(a.x + (corner + _tap(w, row, column) + c), left)
                total = total + line
            store(a.y + (pixel * w.channels + c), total * weight, left)


@jit
def _route_to_maximum(x: Floats, y: Floats, dy: Floats, unclaimed: Floats, dx: Floats, c: int, left: int) -> None:
    """Where x equals the window's maximum y, add dy to dx. `unclaimed` gets the rest, so a tie counts once."""
    offered, largest = load(dy + c, left), load_activations(activation_at(y, c), left)
    taken = where_equal(load_activations(activation_at(x, c), left), largest, offered)
    store(unclaimed + c, offered - taken, left)
    store(dx + c, load(dx + c, left) + taken, left)


@jit
def pool_grad(a: PoolGradArgs, task: int, scratch: Floats) -> None:
    """Each task computes a band of dx's rows. It visits every window that overlaps the band, and writes only there."""
    w, (image, band) = a.window, divmod(task, a.bands)
    top, bottom = task_range(w.in_height, band, a.bands)
    line, whole = w.in_width * w.channels, w.channels - w.channels % LANES
    unclaimed, elsewhere = carve(scratch, layouts.two_rows(w.channels))  # `elsewhere` absorbs other bands' rows
    start, stop = (image * w.in_height + top) * line, (image * w.in_height + bottom) * line
    fill_zeros(a.dx + start, stop - start)
    first = max(0, ceil_div(top + w.pad_top - (w.kernel_height - 1) * w.dilation_y, w.stride_y))
    end = min(w.out_height, ceil_div(bottom + w.pad_top, w.stride_y))
    for pixel in range((image * w.out_height + first) * w.out_width, (image * w.out_height + end) * w.out_width):
        corner, rows, columns = _window_at(w, pixel)
        weight = splat(0 if present(a.x) else 1 / _divisor(w, a.counted, pixel))
        dy, y = a.dy + pixel * w.channels, activation_at(a.y, pixel * w.channels)
        for row in range(rows):
            for column in range(columns):
                at = corner + _tap(w, row, column)
                x, dx = activation_at(a.x, at), a.dx + at if start <= at < stop else elsewhere
                if present(a.x):
                    for c in range(0, whole, LANES):
                        _route_to_maximum(x, y, dy, unclaimed, dx, c, LANES)
                    if whole < w.channels:
                        _route_to_maximum(x, y, dy, unclaimed, dx, whole, w.channels - whole)
                    dy = unclaimed
                else:
                    for c in range(0, w.channels, LANES):
                        left = w.channels - c
                        store(dx + c, load(dx + c, left) + load(dy + c, left) * weight, left)
