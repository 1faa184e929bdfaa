"""bfloat16: the upper half of a float. Two neighbours fill the 32 bits that a kernel otherwise takes for one float.

Kernels that go through these compile in two forms, by the record's `halves`. With `integers` there is a third, in which
an activation is two codes, and a lane holds them as 16-bit integers.
"""

from collections.abc import Callable
from functools import cache
from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import (
    ISA,
    LANES,
    VECTOR,
    ZEROS,
    Vector,
    emit_assembly,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    first_lanes,
    whole_or_part,
)
from resrun.kernels.isa import host_features
from resrun.kernels.pointer import Floats

I16 = ir.IntType(16)
BITS, HALVES = ir.VectorType(I32, LANES), ir.VectorType(I16, LANES)
SHORTS, CODES = ir.VectorType(I16, 2 * LANES), ir.VectorType(ir.IntType(8), 2 * LANES)
PER_FLOAT = 2 if ISA.halves else 1
_WAY = ("portable" if ISA.half_dot == "amx" else ISA.half_dot) if ISA.pairs else "float32"
PARTS = range(2 if _WAY == "portable" else 1)  # the instructions that one product takes
_HAS_REGISTER = {"avx512": "+avx512f", "avx2": "+avx2"}.get(ISA.name) in host_features()  # as wide as a vector
_BY_LANE = ISA.name == "neon" and _WAY != "portable"


def _bits(value: int) -> Value:
    return ir.Constant(BITS, [value] * LANES)


def _rounded(b: Builder, x: Value) -> Value:
    """To the nearest, or the even one, in the low half of each lane. NaN stays NaN."""
    if ISA.half_dot in ("vdpbf16ps", "amx"):
        return b.zext(emit_assembly(b, "vcvtneps2bf16 $1, $0", "=v,v", HALVES, x), BITS)
    bits = b.bitcast(x, BITS)
    nearest = b.add(b.add(bits, _bits(0x7FFF)), b.and_(b.lshr(bits, _bits(16)), _bits(1)))
    return b.select(b.fcmp_unordered("uno", x, x), _bits(0x7FC0), b.lshr(nearest, _bits(16)))


def emit_part(b: Builder, words: Value, part: int) -> Value:
    """An operand for `emit_term`. The portable form takes each half as a float, whose products are exact."""
    if _WAY != "portable":
        return words
    bits = b.bitcast(words, BITS)
    return b.bitcast(b.and_(bits, _bits(-0x10000)) if part else b.shl(bits, _bits(16)), VECTOR)


def emit_factor(b: Builder, word: Value, part: int) -> Value:
    """One word as the operand that every lane shares."""
    if _WAY == "bfdot":  # in assembly, with its lane's number, since LLVM would first copy the lane to the others
        return b.insert_element(ir.Constant(VECTOR, ir.Undefined), word, I32(0)), 0
    factor = emit_splat(b, word)
    if _WAY == "portable" and _HAS_REGISTER:  # else LLVM takes the half in an integer register, and moves it over
        factor = emit_assembly(b, "", "=v,0", VECTOR, factor)
    return emit_part(b, factor, part)


def emit_factors(b: Builder, run: Value, length: int) -> Callable[[int, int], Value]:
    """The same for `length` words in a row, by index and part. Arm loads a vector of them once, and picks its lanes."""
    vector_at = cache(lambda first: emit_load(b, advance(b, run, first)))

    def factor(index: int, part: int) -> Value:
        first, lane = index - index % LANES, index % LANES
        if not _BY_LANE or first + LANES > length:
            return emit_factor(b, b.load(advance(b, run, index)), part)
        words = vector_at(first)
        return (words, lane) if _WAY == "bfdot" else b.shuffle_vector(words, words, _bits(lane))

    return factor


def emit_pair_term(b: Builder, factor: Value, weights: Value, sums: Value) -> Value:
    """On x86: two 16-bit integers times two, added to each 32-bit lane."""
    if ISA.dot == "vnni":
        prefix, constraints = ("", "=v,0,v,v") if LANES == 16 else ("{vex} ", "=x,0,x,x")
        return emit_assembly(b, f"{prefix}vpdpwssd $3, $2, $0", constraints, sums.type, sums, factor, weights)
    text, both = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", ir.LiteralStructType([sums.type] * 2)
    return b.extract_value(emit_assembly(b, text, "=v,=v,0,v,v", both, sums, factor, weights), 0)


def emit_term(b: Builder, factor: Value, weights: Value, sums: Value) -> Value:
    if ISA.integers:
        return emit_pair_term(b, factor, weights, sums)
    if _WAY == "vdpbf16ps":
        return emit_assembly(b, "vdpbf16ps $3, $2, $0", "=v,0,v,v", VECTOR, sums, factor, weights)
    if _WAY == "bfdot":
        words, lane = factor
        return emit_assembly(b, f"bfdot $0.4s, $2.8h, $3.2h[{lane}]", "=w,0,w,w", VECTOR, sums, weights, words)
    return emit_fma(b, factor, weights, sums)


def emit_is_nonzero(b: Builder, words: Value) -> Value:
    if ISA.halves:  # as a float, a word with only its low half would be a denormal, and taken for zero
        return b.icmp_unsigned("!=", b.bitcast(words, BITS), _bits(0))
    return b.fcmp_unordered("!=", words, ZEROS)  # NaN counts, so that it flows on


@primitive
def paired(b: Builder, low: Vector, high: Vector) -> Vector:
    """In each lane, the two values as halves."""
    return cast(Vector, b.bitcast(b.or_(_rounded(b, low), b.shl(_rounded(b, high), _bits(16))), VECTOR))


@primitive
def joined(b: Builder, low: Vector, high: Vector) -> Vector:
    """The same for values that are rounded already."""
    return cast(Vector, b.bitcast(b.or_(b.lshr(b.bitcast(low, BITS), _bits(16)), b.bitcast(high, BITS)), VECTOR))


def emit_activation_at(b: Builder, pointer: Value, index: Value) -> Value:
    if not ISA.halves:
        return advance(b, pointer, index)
    index = I64(index) if isinstance(index, int) else index
    return b.bitcast(b.gep(b.bitcast(pointer, I16.as_pointer()), [index], source_etype=I16), pointer.type)


def emit_load_activations(b: Builder, pointer: Value, count: Value = None) -> Value:
    if not ISA.halves:
        return emit_load(b, pointer, count)
    place, name = b.bitcast(pointer, HALVES.as_pointer()), f"llvm.masked.load.v{LANES}i16.p0"
    if count is None:
        halves = b.load(place, align=2, typ=HALVES)
    else:
        halves = call(b, name, HALVES, place, I32(2), first_lanes(b, count), ir.Constant(HALVES, None))
    if ISA.integers:
        return b.bitcast(b.zext(b.bitcast(halves, CODES), SHORTS), VECTOR)
    return b.bitcast(b.shl(b.zext(halves, BITS), _bits(16)), VECTOR)


def emit_store_activations(b: Builder, pointer: Value, vector: Value, count: Value = None) -> None:
    if not ISA.halves:
        emit_store(b, pointer, vector, count)
        return
    place, halves = b.bitcast(pointer, HALVES.as_pointer()), b.trunc(_rounded(b, vector), HALVES)
    if count is None:
        b.store(halves, place, align=2)
    else:
        call(b, f"llvm.masked.store.v{LANES}i16.p0", ir.VoidType(), halves, place, I32(2), first_lanes(b, count))


@primitive
def activation_at(b: Builder, pointer: Floats, index: int) -> Floats:
    return cast(Floats, emit_activation_at(b, pointer, index))


@primitive
def load_activations(b: Builder, pointer: Floats, count: int) -> Vector:
    """As `load`."""
    return cast(Vector, whole_or_part(b, count, LANES, lambda limit: emit_load_activations(b, pointer, limit)))


@primitive
def store_activations(b: Builder, pointer: Floats, vector: Vector, count: int) -> None:
    """As `store`."""
    whole_or_part(b, count, LANES, lambda limit: emit_store_activations(b, pointer, vector, limit))


def _plus_integers(b: Builder, x: Vector, times: int, y: Vector, kind: Value) -> Vector:
    factors = b.insert_element(ir.Constant(kind, None), b.trunc(times, kind.element), I32(0))
    factors = b.shuffle_vector(factors, factors, ir.Constant(ir.VectorType(I32, kind.count), None))
    return cast(Vector, b.bitcast(b.add(b.bitcast(x, kind), b.mul(factors, b.bitcast(y, kind))), VECTOR))


@primitive
def plus(b: Builder, x: Vector, times: int, y: Vector) -> Vector:
    """x + times * y, for what `load_activations` gives."""
    if ISA.integers:
        return _plus_integers(b, x, times, y, SHORTS)
    return cast(Vector, emit_fma(b, emit_splat(b, b.sitofp(times, VECTOR.element)), y, x))


@primitive
def plus_sums(b: Builder, x: Vector, times: int, y: Vector) -> Vector:
    """The same for 32-bit integers, which wrap."""
    return _plus_integers(b, x, times, y, BITS)


@primitive
def shift_sums(b: Builder, x: Vector, bits: int) -> Vector:
    """Down, keeping the sign."""
    return cast(Vector, b.bitcast(b.ashr(b.bitcast(x, BITS), emit_splat(b, b.trunc(bits, I32))), VECTOR))
