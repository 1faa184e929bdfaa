"""The depthwise kernels' register tile: one vector of channels for SEGMENT adjacent pixels of a row.

Adjacent taps read nearly the same pixels, so a window of inputs slides through registers, at one new load for each tap.
"""

from collections.abc import Callable
from typing import cast

from resrun.kernels.intrinsics import simd
from resrun.kernels.intrinsics.primitive import I64, Builder, Value, advance, primitive
from resrun.kernels.intrinsics.simd import LANES, Vector, Vectors
from resrun.kernels.isa import SEGMENT
from resrun.kernels.pointer import Floats


class Segment(Vectors):
    """SEGMENT vectors."""


simd.declare_vectors(Segment, SEGMENT)


def _slide(b: Builder, x: Floats, taps: int, state: Value, step: Callable[[int, list[Value], Value], Value]) -> Value:
    """Emit `state = step(tap, x[tap : tap + SEGMENT], state)` for up to SEGMENT taps, with an exit after each."""
    window, done, exits = (
        [simd.emit_load(b, advance(b, x, at * LANES)) for at in range(SEGMENT - 1)],
        b.append_basic_block(),
        [],
    )
    for tap in range(SEGMENT):
        window.append(simd.emit_load(b, advance(b, x, len(window) * LANES)))
        state = step(tap, window[tap:], state)
        exits.append((state, b.block))
        following = b.append_basic_block()
        b.cbranch(b.icmp_signed(">", taps, I64(tap + 1)), following, done)
        b.position_at_end(following)
    b.unreachable()
    b.position_at_end(done)
    merged = b.phi(state.type)
    for each in exits:
        merged.add_incoming(*each)
    return merged


@primitive
def add_taps(b: Builder, sums: Segment, x: Floats, weights: Floats, stride: int, taps: int) -> Segment:
    """sums[pixel] += x[pixel + tap] * weights[tap * stride], for 1 to SEGMENT taps. x is an array of vectors."""

    def step(tap: int, window: list[Value], sums: Value) -> Value:
        weight = simd.emit_load(b, advance(b, weights, b.mul(stride, I64(tap))))
        return simd.emit_each(
            b, lambda b, value, total: simd.emit_fma(b, value, weight, total), simd.emit_array(b, window), sums
        )

    return cast(Segment, _slide(b, x, taps, sums, step))


@primitive
def add_tap_gradients(b: Builder, dy: Segment, x: Floats, sums: Floats, stride: int, taps: int) -> None:
    """sums[tap * stride] += the sum over pixels of x[pixel + tap] * dy[pixel], for 1 to SEGMENT taps."""

    def step(tap: int, window: list[Value], dy: Value) -> Value:
        total = b.fmul(window[0], b.extract_value(dy, 0))
        for pixel in range(1, SEGMENT):
            total = simd.emit_fma(b, window[pixel], b.extract_value(dy, pixel), total)
        place = advance(b, sums, b.mul(stride, I64(tap)))
        simd.emit_store(b, place, b.fadd(simd.emit_load(b, place), total))
        return dy

    _slide(b, x, taps, dy, step)


@primitive
def splat_segment(b: Builder, vector: Vector) -> Segment:
    return cast(Segment, simd.emit_array(b, [vector] * SEGMENT))


@primitive
def load_segment(b: Builder, x: Floats, stride: int, pixels: int, count: int) -> Segment:
    """Load at most `count` floats of at most `pixels` pixels that are `stride` apart. The rest is zero."""

    def emit(limit: Value) -> Value:
        places = (advance(b, x, b.mul(stride, I64(pixel))) for pixel in range(SEGMENT))
        counts = (limit and b.select(b.icmp_signed(">", pixels, I64(pixel)), count, I64(0)) for pixel in range(SEGMENT))
        return simd.emit_array(b, [simd.emit_load(b, *each) for each in zip(places, counts, strict=True)])

    is_whole = b.icmp_signed(">=", pixels, I64(SEGMENT))
    return cast(Segment, simd.full_or_masked(b, b.select(is_whole, count, I64(0)), LANES, emit))


@primitive
def store_segment(b: Builder, y: Floats, segment: Segment) -> None:
    for pixel in range(SEGMENT):
        simd.emit_store(b, advance(b, y, pixel * LANES), b.extract_value(segment, pixel))
