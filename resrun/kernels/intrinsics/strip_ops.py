"""A strip: one pixel's STRIP sums, held in registers; and the bit masks that say which terms to add to it."""

from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics import bfloat16, simd
from resrun.kernels.intrinsics.bfloat16 import PARTS, PER_FLOAT
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, emit_prefetch, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, ZEROS, Vector, Vectors
from resrun.kernels.isa import CACHE_LINE, MASK_BITS
from resrun.kernels.pointer import Floats

STRIP = ISA.strip
PLACES = range(STRIP // LANES)


class Strip(Vectors):
    """STRIP floats."""


simd.declare_vectors(Strip, len(PLACES))


@primitive
def zero_strip(b: Builder) -> Strip:
    return cast(Strip, simd.emit_array(b, [ZEROS for _ in PLACES]))


@primitive
def load_strip(b: Builder, pointer: Floats) -> Strip:
    return cast(Strip, simd.emit_array(b, [simd.emit_load(b, advance(b, pointer, place * LANES)) for place in PLACES]))


@primitive
def store_strip(b: Builder, pointer: Floats, strip: Strip) -> None:
    for place in PLACES:
        simd.emit_store(b, advance(b, pointer, place * LANES), b.extract_value(strip, place))


def _prefetch(b: Builder, pointer: Floats, floats: int) -> None:
    for start in range(0, floats, CACHE_LINE):
        emit_prefetch(b, advance(b, pointer, start), locality=3)


@primitive
def prefetch_strip(b: Builder, pointer: Floats) -> None:
    _prefetch(b, pointer, STRIP)


@primitive
def load_bfloat16_strip(b: Builder, pointer: Floats) -> Strip:
    places = (bfloat16.emit_activation_at(b, pointer, place * LANES) for place in PLACES)
    return cast(Strip, simd.emit_array(b, [bfloat16.emit_load_activations(b, place) for place in places]))


@primitive
def store_bfloat16_strip(b: Builder, pointer: Floats, strip: Strip) -> None:
    for place in PLACES:
        target = bfloat16.emit_activation_at(b, pointer, place * LANES)
        bfloat16.emit_store_activations(b, target, b.extract_value(strip, place))


@primitive
def prefetch_bfloat16_strip(b: Builder, pointer: Floats) -> None:
    _prefetch(b, pointer, STRIP // PER_FLOAT)


@primitive
def prefetch_word(b: Builder, pointer: Floats) -> None:
    _prefetch(b, pointer, MASK_BITS)


@primitive
def relu_strip(b: Builder, strip: Strip) -> Strip:
    return cast(Strip, simd.emit_each(b, simd.emit_relu, strip))


def _weights_at(b: Builder, weights: Floats, panel_stride: int, place: int) -> Value:
    """Load vector number `place` of a row of weights, which spans panels that are `panel_stride` apart."""
    panel, column = divmod(place, ISA.tile_vectors)
    return simd.emit_load(b, advance(b, advance(b, weights, b.mul(panel_stride, I64(panel))), column * LANES))


@primitive
def add_multiple(b: Builder, sums: Strip, factor: float, weights: Floats, panel_stride: int) -> Strip:
    """sums += factor * a row of weights."""
    vectors, factors = [], [bfloat16.emit_factor(b, factor, part) for part in PARTS]
    for place in PLACES:
        row = _weights_at(b, weights, panel_stride, place)
        vectors.append(b.extract_value(sums, place))
        for part in PARTS:
            vectors[-1] = bfloat16.emit_term(b, factors[part], bfloat16.emit_part(b, row, part), vectors[-1])
    return cast(Strip, simd.emit_array(b, vectors))


@primitive
def add_strip_product(b: Builder, sums: Vector, x: Strip, weights: Floats, panel_stride: int) -> Vector:
    """sums += each vector of x times its weights. Two independent chains of FMAs hide their latency."""
    chains = [sums, None]
    for place in PLACES:
        factors, chain = (b.extract_value(x, place), _weights_at(b, weights, panel_stride, place)), chains[place % 2]
        chains[place % 2] = b.fmul(*factors) if chain is None else simd.emit_fma(b, *factors, chain)
    return cast(Vector, b.fadd(*chains))


@primitive
def nonzero_bits(b: Builder, pointer: Floats) -> int:
    """Bit k says whether pointer[k] is not zero, for MASK_BITS floats."""
    bits = I64(0)
    for start in range(0, MASK_BITS, LANES):
        lanes = b.bitcast(bfloat16.emit_is_nonzero(b, simd.emit_load(b, advance(b, pointer, start))), ir.IntType(LANES))
        bits = b.or_(bits, b.shl(b.zext(lanes, I64), I64(start)))
    return cast(int, bits)


@primitive
def shift_in_nonzero(b: Builder, bits: Vector, x: Vector) -> Vector:
    """In each lane, taken as 32 bits: 2 * bits + (x != 0)."""
    integers = ir.VectorType(I32, LANES)
    old = b.bitcast(bits, integers)
    return cast(Vector, b.bitcast(b.sub(b.add(old, old), b.sext(bfloat16.emit_is_nonzero(b, x), integers)), VECTOR))


@primitive
def join_bits(b: Builder, low: Floats, high: Floats) -> int:
    """A 64-bit mask from two 32-bit masks that `shift_in_nonzero` built."""
    words = [b.zext(b.load(b.bitcast(word, I32.as_pointer()), typ=I32), I64) for word in (low, high)]
    return cast(int, b.or_(words[0], b.shl(words[1], I64(32))))


@primitive
def lowest_bit(b: Builder, bits: int) -> int:
    """The index of the lowest set bit. `bits` must not be 0."""
    return cast(int, call(b, "llvm.cttz.i64", I64, bits, ir.IntType(1)(1)))


@primitive
def count_bits(b: Builder, bits: int) -> int:
    return cast(int, call(b, "llvm.ctpop.i64", I64, bits))
