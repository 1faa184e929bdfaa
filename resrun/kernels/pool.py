"""Max and average pooling, and their gradients."""

import math

from resrun.kernels.arguments import AvgPoolArgs, Counted, MaxPoolArgs, Sliding
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, pixel_at, share
from resrun.kernels.int8_arguments import PoolCodesArgs
from resrun.kernels.intrinsics.codes import largest_codes
from resrun.kernels.intrinsics.halves import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import jit, present
from resrun.kernels.intrinsics.simd import LANES, load, maximum, splat, store, where_equal
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import PoolGradArgs


@jit
def _clip(start: int, taps: int, dilation: int, size: int) -> tuple[int, int]:
    """The first position inside the image along one axis, and the number of taps inside."""
    if start >= 0 and start + (taps - 1) * dilation < size:
        return start, taps
    skipped = max(0, ceil_div(-start, dilation))
    return start + skipped * dilation, min(taps, ceil_div(size - start, dilation)) - skipped


@jit
def _window_at(w: Sliding, pixel: int) -> tuple[int, int, int]:
    """The part of an output pixel's window that is inside the image: its offset in x, its rows and its columns."""
    image, line, column = pixel_at(w, pixel)
    y, rows = _clip(line * w.stride_y - w.pad_top, w.kernel_height, w.dilation_y, w.in_height)
    x, columns = _clip(column * w.stride_x - w.pad_left, w.kernel_width, w.dilation_x, w.in_width)
    return ((image * w.in_height + y) * w.in_width + x) * w.channels, rows, columns


@jit
def _divisor(w: Sliding, counted: Counted, pixel: int) -> int:
    _, line, column = pixel_at(w, pixel)
    y, x = line * w.stride_y - w.pad_top + counted.top, column * w.stride_x - w.pad_left + counted.left
    rows = _clip(y, w.kernel_height, w.dilation_y, counted.top + w.in_height + counted.bottom)[1]
    return rows * _clip(x, w.kernel_width, w.dilation_x, counted.left + w.in_width + counted.right)[1]


@jit
def _tap(w: Sliding, row: int, column: int) -> int:
    return (row * w.dilation_y * w.in_width + column * w.dilation_x) * w.channels


@jit
def max_pool(a: MaxPoolArgs, task: int, scratch: Floats) -> None:
    w = a.window
    start, end = share(w.images * w.out_height * w.out_width, task, a.tasks)
    for pixel in range(start, end):
        corner, rows, columns = _window_at(w, pixel)
        for c in range(0, w.channels, 2 * LANES):  # two vectors, which share a cache line and the loops' work
            y, left = activation_at(a.y, pixel * w.channels + c), w.channels - c
            first = second = splat(-math.inf)
            for row in range(rows):
                for column in range(columns):
                    x = activation_at(a.x, corner + c + _tap(w, row, column))
                    first = maximum(first, load_activations(x, left))
                    second = maximum(second, load_activations(activation_at(x, LANES), left - LANES))
            store_activations(y, first, left)
            store_activations(activation_at(y, LANES), second, left - LANES)


@jit
def pool_codes(arguments: PoolCodesArgs, task: int, scratch: Floats) -> None:
    a, w = arguments.pool, arguments.pool.window
    start, end = share(w.images * w.out_height * w.out_width, task, a.tasks)
    for pixel in range(start, end):
        corner, rows, columns = _window_at(w, pixel)
        for c in range(0, w.channels, LANES):
            left, best = w.channels - c, splat(0)
            for row in range(rows):
                for column in range(columns):
                    best = largest_codes(best, load(a.x + (corner + c + _tap(w, row, column)), left))
            store(a.y + (pixel * w.channels + c), best, left)


@jit
def avg_pool(a: AvgPoolArgs, task: int, scratch: Floats) -> None:
    w = a.window
    first, end = share(w.images * w.out_height * w.out_width, task, a.tasks)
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
def pool_grad(a: PoolGradArgs, task: int, scratch: Floats) -> None:
    """A task owns a band of dx's rows. It goes through every window that reaches them, and writes only its own."""
    w, (image, band) = a.window, divmod(task, a.bands)
    top, bottom = share(w.in_height, band, a.bands)
    line = w.in_width * w.channels
    start, stop = (image * w.in_height + top) * line, (image * w.in_height + bottom) * line
    fill_zeros(a.dx + start, stop - start)
    first = max(0, ceil_div(top + w.pad_top - (w.kernel_height - 1) * w.dilation_y, w.stride_y))
    end = min(w.out_height, ceil_div(bottom + w.pad_top, w.stride_y))
    for pixel in range((image * w.out_height + first) * w.out_width, (image * w.out_height + end) * w.out_width):
        corner, rows, columns = _window_at(w, pixel)
        weight = splat(1 / _divisor(w, a.counted, pixel))
        for c in range(0, w.channels, LANES):
            out, left = pixel * w.channels + c, w.channels - c
            unclaimed = load(a.dy + out, left)
            for row in range(rows):
                for column in range(columns):
                    at = corner + _tap(w, row, column) + c
                    if present(a.x):
                        x, y = activation_at(a.x, at), activation_at(a.y, out)
                        part = where_equal(load_activations(x, left), load_activations(y, left), unclaimed)
                        unclaimed = unclaimed - part
                    else:
                        part = unclaimed * weight
                    if start <= at < stop:
                        store(a.dx + at, load(a.dx + at, left) + part, left)
