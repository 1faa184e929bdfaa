"""Resizing a picture to the very bytes that Pillow gives, and normalising it.

Each pass is a weighted sum of rows, in vectors. The horizontal pass therefore works on transposed bands of rows.
"""

from resrun.kernels import layouts
from resrun.kernels.arguments import NormalizeArgs, ResizeArgs, ResizeAxis, Scaling
from resrun.kernels.intrinsics import pixel_ops
from resrun.kernels.intrinsics.pixel_ops import FRACTION_BITS, add_weighted, transpose
from resrun.kernels.intrinsics.primitive import carve, floats_at, jit
from resrun.kernels.intrinsics.simd import LANES, Vector, load, splat, store
from resrun.kernels.pointer import Floats, Ints

START, TAPS, WEIGHTS = 0, 1, 2  # the fields of one output pixel's filter


@jit
def _weight(distance: float, radius: int) -> float:
    """The triangle, or Keys's cubic with a = -1/2."""
    x = abs(distance)
    if x >= radius:
        return 0.0
    if radius == 1:
        return 1 - x
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5


@jit
def _fill_filters(filters: Ints, axis: ResizeAxis, radius: int, mirrored: int) -> tuple[int, int]:
    """Returns the first source pixel that is read, and how many are. Each filter's START counts from that one.

    Rounding decides some weights, so the arithmetic is in Pillow's order, and in float64 but for the box.
    """
    step = (axis.end - axis.begin) * 1.0 / axis.scaled
    stretch = max(step, 1.0)
    reach, shrink, origin, end = radius * stretch, 1 / stretch, 0, 0
    for at in range(axis.kept):
        centre = axis.begin + (axis.first + at + 0.5) * step
        start, end = max(0, int(centre - reach + 0.5)), min(axis.side, int(centre + reach + 0.5))
        origin = origin if at else start
        own = filters + (axis.kept - 1 - at if mirrored else at) * (WEIGHTS + axis.most_taps)
        own[START], own[TAPS] = start - origin, end - start
        total = 0.0
        for source in range(start, end):
            total += _weight((source - centre + 0.5) * shrink, radius)
        for source in range(start, end):
            weight = _weight((source - centre + 0.5) * shrink, radius) / (total if total else 1.0)
            own[WEIGHTS + source - start] = int(weight * (1 << FRACTION_BITS) + (-0.5 if weight < 0 else 0.5))
    return origin, end - origin


@jit
def _filtered(rows: Floats, stride: int, own: Ints, count: int) -> Vector:
    red = green = blue = splat(0)
    rows = rows + own[START] * stride
    for tap in range(own[TAPS]):
        pixels, weight = load(rows + tap * stride, count), own[WEIGHTS + tap]
        red = add_weighted(red, pixels, 0, weight)
        green = add_weighted(green, pixels, 1, weight)
        blue = add_weighted(blue, pixels, 2, weight)
    return pixel_ops.rounded_pixels(red, green, blue)


@jit
def _put(between: Floats, kept: int, at: int, pixels: Vector, count: int) -> None:
    """Write pixels from number `at`: to `kept` in the second pass. The first gives 0 for it."""
    if kept:
        pixel_ops.store_rgb(kept + 3 * at, pixels, count)
    else:
        store(between + at, pixels, count)


@jit
def resize(a: ResizeArgs, task: int, scratch: Floats) -> None:
    across, down, band, tile, upright, between = carve(scratch, layouts.resize(a, LANES))
    left, width = _fill_filters(across, a.across, a.radius, a.mirrored)
    top, height = _fill_filters(down, a.down, a.radius, 0)
    source, stride = floats_at(a.picture) + (top * a.across.side + left), a.across.side
    for turn in range(2):
        kept = a.kept if turn else 0
        if turn != a.down_first:
            height = a.down.kept
            for y in range(height):
                own = down + y * (WEIGHTS + a.down.most_taps)
                for x in range(0, width, LANES):
                    _put(between, kept, y * width + x, _filtered(source + x, stride, own, width - x), width - x)
        else:
            read, width = width, a.across.kept
            for y in range(0, height, LANES):
                for x in range(0, read, LANES):
                    transpose(source + (y * stride + x), stride, height - y, read - x, band + x * LANES)
                for x in range(0, width, LANES):
                    for column in range(min(LANES, width - x)):
                        own = across + (x + column) * (WEIGHTS + a.across.most_taps)
                        store(tile + column * LANES, _filtered(band, LANES, own, LANES), LANES)
                    transpose(tile, LANES, width - x, LANES, upright)
                    for row in range(min(LANES, height - y)):
                        _put(between, kept, (y + row) * width + x, load(upright + row * LANES, LANES), width - x)
        source, stride = between, width


@jit
def _scaled(pixels: Vector, scaling: Scaling) -> Vector:
    return pixel_ops.channel_values(pixels, scaling.channel) * splat(scaling.scale) - splat(scaling.shift)


@jit
def normalize(a: NormalizeArgs, task: int, scratch: Floats) -> None:
    """It rounds the product before it subtracts, as NumPy does."""
    for at in range(0, a.length, LANES):
        count = a.length - at
        pixels = pixel_ops.load_rgb(a.pixels + 3 * at, count)
        first, second, third = _scaled(pixels, a.first), _scaled(pixels, a.second), _scaled(pixels, a.third)
        if a.channels_last:
            pixel_ops.store_interleaved(a.y + 12 * at, first, second, third, count)
        else:
            y = floats_at(a.y) + at
            store(y, first, count)
            store(y + a.length, second, count)
            store(y + 2 * a.length, third, count)
