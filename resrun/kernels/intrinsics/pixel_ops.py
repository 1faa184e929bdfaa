"""Vectors of pixels. A lane holds a pixel's red, green, blue and spare bytes, or an int32 sum, bitcast to a float."""

from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics.primitive import F32, I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import (
    LANES,
    VECTOR,
    Vector,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    full_or_masked,
)
from resrun.kernels.pointer import Floats

FRACTION_BITS = 22  # of a filter's weights, as in Pillow
INT32S, PADDED_BYTES = ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
RGB_BYTES = ir.VectorType(ir.IntType(8), 3 * LANES)


def _ints(value: int) -> Value:
    return ir.Constant(INT32S, [value] * LANES)


def _channel(b: Builder, pixels: Value, channel: Value) -> Value:
    bits = emit_splat(b, b.trunc(b.mul(channel, I64(8)), I32))
    return b.and_(b.lshr(b.bitcast(pixels, INT32S), bits), _ints(255))


def _rgb_mask(b: Builder, count: Value) -> Value:
    """Which of a vector's 3 * LANES values belong to its first `count` pixels."""
    limit = emit_splat(b, b.trunc(count, I32))
    pixel_of = ir.Constant(ir.VectorType(I32, 3 * LANES), [at // 3 for at in range(3 * LANES)])
    return b.icmp_signed("<", pixel_of, emit_shuffle(b, limit, limit, [0] * 3 * LANES))


def _store_triples(b: Builder, address: Value, values: Value, count: Value) -> None:
    pointer, kind = b.inttoptr(address, values.type.as_pointer()), "f32" if values.type.element == F32 else "i8"

    def emit(limit: Value) -> None:
        if limit is None:
            b.store(values, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{3 * LANES}{kind}.p0"
            call(b, name, ir.VoidType(), values, pointer, I32(1), _rgb_mask(b, limit))

    full_or_masked(b, count, LANES, emit)


@primitive
def add_weighted(b: Builder, sums: Vector, pixels: Vector, channel: int, weight: int) -> Vector:
    products = b.mul(_channel(b, pixels, channel), emit_splat(b, b.trunc(weight, I32)))
    return cast(Vector, b.bitcast(b.add(b.bitcast(sums, INT32S), products), VECTOR))


@primitive
def rounded_pixels(b: Builder, red: Vector, green: Vector, blue: Vector) -> Vector:
    """Pixels from each channel's fixed-point sums, rounded and clipped to a byte."""
    pixels = _ints(0)
    for channel, sums in enumerate((red, green, blue)):
        value = b.ashr(b.add(b.bitcast(sums, INT32S), _ints(1 << FRACTION_BITS - 1)), _ints(FRACTION_BITS))
        for test, bound in ("<", _ints(0)), (">", _ints(255)):
            value = b.select(b.icmp_signed(test, value, bound), bound, value)
        pixels = b.or_(pixels, b.shl(value, _ints(8 * channel)))
    return cast(Vector, b.bitcast(pixels, VECTOR))


@primitive
def channel_values(b: Builder, pixels: Vector, channel: int) -> Vector:
    """One channel of the pixels, as floats from 0 to 255."""
    return cast(Vector, b.sitofp(_channel(b, pixels, channel), VECTOR))


@primitive
def load_rgb(b: Builder, address: int, count: int) -> Vector:
    """Read at most `count` pixels of 3 bytes."""
    pointer, zeros = b.inttoptr(address, RGB_BYTES.as_pointer()), ir.Constant(RGB_BYTES, None)

    def emit(limit: Value) -> Value:
        if limit is None:
            packed = b.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.v{3 * LANES}i8.p0"
            packed = call(b, name, RGB_BYTES, pointer, I32(1), _rgb_mask(b, limit), zeros)
        places = [at // 4 * 3 + min(at % 4, 2) for at in range(4 * LANES)]
        return b.bitcast(emit_shuffle(b, packed, packed, places), VECTOR)

    return cast(Vector, full_or_masked(b, count, LANES, emit))


@primitive
def store_rgb(b: Builder, address: int, pixels: Vector, count: int) -> None:
    """Write at most `count` pixels, as 3 bytes each."""
    padded = b.bitcast(pixels, PADDED_BYTES)
    _store_triples(b, address, emit_shuffle(b, padded, padded, [at for at in range(4 * LANES) if at % 4 < 3]), count)


@primitive
def store_interleaved(b: Builder, address: int, first: Vector, second: Vector, third: Vector, count: int) -> None:
    """Write at most `count` pixels, as 3 floats each."""
    halves = emit_shuffle(b, first, second, range(2 * LANES)), emit_shuffle(b, third, third, range(2 * LANES))
    _store_triples(b, address, emit_shuffle(b, *halves, [at % 3 * LANES + at // 3 for at in range(3 * LANES)]), count)


@primitive
def transpose(b: Builder, source: Floats, stride: int, rows: int, columns: int, tile: Floats) -> None:
    """Write a whole LANES x LANES tile, having read at most `rows` rows of at most `columns` values."""

    def emit(limit: Value) -> None:
        places = (b.select(b.icmp_signed("<", I64(row), rows), I64(row), I64(0)) for row in range(LANES))
        vectors = [emit_load(b, advance(b, source, b.mul(row, stride)), limit) for row in places]
        half, zipped = LANES // 2, [at // 2 + at % 2 * LANES for at in range(2 * LANES)]
        for _ in range(LANES.bit_length() - 1):  # each round zips the two halves of the rows
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [emit_shuffle(b, *pair, zipped[start : start + LANES]) for pair in pairs for start in (0, LANES)]
        for row, vector in enumerate(vectors):
            emit_store(b, advance(b, tile, row * LANES), vector)

    full_or_masked(b, columns, LANES, emit)
