"""Loading, storing and multiplying activations in the dtype that the kernels are being built for.

A bfloat16 is the upper 16 bits of a float32, so two channels fill one 32-bit word. In the build for int8 Winograd, an
"activation" is two uint8 channels, which a lane holds as two int16.
"""

from collections.abc import Callable
from functools import cache
from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics import simd
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, ZEROS, Vector, emit_assembly
from resrun.kernels.isa import host_features
from resrun.kernels.pointer import Floats

I16 = ir.IntType(16)
BITS, BFLOAT16S = ir.VectorType(I32, LANES), ir.VectorType(I16, LANES)
INT16S, UINT8S = ir.VectorType(I16, 2 * LANES), ir.VectorType(ir.IntType(8), 2 * LANES)
IS_16_BIT = ISA.activation_dtype != "float32"
PER_FLOAT = 2 if IS_16_BIT else 1  # activations in 32 bits
_DOT = ("portable" if ISA.bfloat16_dot == "amx" else ISA.bfloat16_dot) if ISA.product_dtype == "bfloat16" else "float32"
PARTS = range(2 if _DOT == "portable" else 1)  # the portable form multiplies each bfloat16 of a pair separately
_HAS_REGISTER = {"avx512": "+avx512f", "avx2": "+avx2"}.get(ISA.name) in host_features()  # as wide as a vector
_BY_LANE = ISA.name == "neon" and _DOT != "portable"


def _bits(value: int) -> Value:
    return ir.Constant(BITS, [value] * LANES)


def _rounded(b: Builder, x: Value) -> Value:
    """Round float32 to bfloat16 (to nearest, ties to even), in the low 16 bits of each lane. NaN stays NaN."""
    if ISA.bfloat16_dot in ("vdpbf16ps", "amx"):
        return b.zext(emit_assembly(b, "vcvtneps2bf16 $1, $0", "=v,v", BFLOAT16S, x), BITS)
    bits = b.bitcast(x, BITS)
    nearest = b.add(b.add(bits, _bits(0x7FFF)), b.and_(b.lshr(bits, _bits(16)), _bits(1)))
    return b.select(b.fcmp_unordered("uno", x, x), _bits(0x7FC0), b.lshr(nearest, _bits(16)))


def emit_part(b: Builder, words: Value, part: int) -> Value:
    """An operand for `emit_term`: `words` itself, or in the portable form, bfloat16 number `part` as a float32."""
    if _DOT != "portable":
        return words
    bits = b.bitcast(words, BITS)
    return b.bitcast(b.and_(bits, _bits(-0x10000)) if part else b.shl(bits, _bits(16)), VECTOR)


def emit_factor(b: Builder, word: Value, part: int) -> Value:
    """Broadcast one 32-bit word of input to every lane, as an operand for `emit_term`."""
    if _DOT == "bfdot":  # bfdot takes a lane number, and LLVM would broadcast the lane first
        return b.insert_element(ir.Constant(VECTOR, ir.Undefined), word, I32(0)), 0
    factor = simd.emit_splat(b, word)
    if _DOT == "portable" and _HAS_REGISTER:  # else LLVM extracts the bfloat16 in an integer register, which is slow
        factor = emit_assembly(b, "", "=v,0", VECTOR, factor)
    return emit_part(b, factor, part)


def emit_factors(b: Builder, run: Value, length: int) -> Callable[[int, int], Value]:
    """A function (index, part) -> `emit_factor` of `length` contiguous words. Arm loads them as whole vectors."""
    vector_at = cache(lambda first: simd.emit_load(b, advance(b, run, first)))

    def factor(index: int, part: int) -> Value:
        first, lane = index - index % LANES, index % LANES
        if not _BY_LANE or first + LANES > length:
            return emit_factor(b, b.load(advance(b, run, index)), part)
        words = vector_at(first)
        return (words, lane) if _DOT == "bfdot" else b.shuffle_vector(words, words, _bits(lane))

    return factor


def emit_pair_term(b: Builder, factor: Value, weights: Value, sums: Value) -> Value:
    """sums += the dot product of two int16 pairs in each 32-bit lane. For x86 only."""
    if ISA.dot == "vnni":
        prefix, constraints = ("", "=v,0,v,v") if LANES == 16 else ("{vex} ", "=x,0,x,x")
        return emit_assembly(b, f"{prefix}vpdpwssd $3, $2, $0", constraints, sums.type, sums, factor, weights)
    text, both = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", ir.LiteralStructType([sums.type] * 2)
    return b.extract_value(emit_assembly(b, text, "=v,=v,0,v,v", both, sums, factor, weights), 0)


def emit_term(b: Builder, factor: Value, weights: Value, sums: Value) -> Value:
    """sums + factor * weights, by the instruction for this build's dtype."""
    if ISA.product_dtype == "int16":
        return emit_pair_term(b, factor, weights, sums)
    if _DOT == "vdpbf16ps":
        return emit_assembly(b, "vdpbf16ps $3, $2, $0", "=v,0,v,v", VECTOR, sums, factor, weights)
    if _DOT == "bfdot":
        words, lane = factor
        return emit_assembly(b, f"bfdot $0.4s, $2.8h, $3.2h[{lane}]", "=w,0,w,w", VECTOR, sums, weights, words)
    return simd.emit_fma(b, factor, weights, sums)


def emit_is_nonzero(b: Builder, words: Value) -> Value:
    if IS_16_BIT:  # as a float32, a pair with only its low value would be a denormal, and read as zero
        return b.icmp_unsigned("!=", b.bitcast(words, BITS), _bits(0))
    return b.fcmp_unordered("!=", words, ZEROS)  # NaN counts as nonzero, so that it propagates


@primitive
def paired(b: Builder, low: Vector, high: Vector) -> Vector:
    """Round two float32 vectors to bfloat16, and pack them as a pair in each lane."""
    return cast(Vector, b.bitcast(b.or_(_rounded(b, low), b.shl(_rounded(b, high), _bits(16))), VECTOR))


@primitive
def joined(b: Builder, low: Vector, high: Vector) -> Vector:
    """As `paired`, for values that are already exact in bfloat16."""
    return cast(Vector, b.bitcast(b.or_(b.lshr(b.bitcast(low, BITS), _bits(16)), b.bitcast(high, BITS)), VECTOR))


def emit_activation_at(b: Builder, pointer: Value, index: Value) -> Value:
    if not IS_16_BIT:
        return advance(b, pointer, index)
    index = I64(index) if isinstance(index, int) else index
    return b.bitcast(b.gep(b.bitcast(pointer, I16.as_pointer()), [index], source_etype=I16), pointer.type)


def emit_load_activations(b: Builder, pointer: Value, count: Value = None) -> Value:
    if not IS_16_BIT:
        return simd.emit_load(b, pointer, count)
    place, name = b.bitcast(pointer, BFLOAT16S.as_pointer()), f"llvm.masked.load.v{LANES}i16.p0"
    if count is None:
        narrow = b.load(place, align=2, typ=BFLOAT16S)
    else:
        narrow = call(b, name, BFLOAT16S, place, I32(2), simd.first_lanes(b, count), ir.Constant(BFLOAT16S, None))
    if ISA.product_dtype == "int16":
        return b.bitcast(b.zext(b.bitcast(narrow, UINT8S), INT16S), VECTOR)
    return b.bitcast(b.shl(b.zext(narrow, BITS), _bits(16)), VECTOR)


def emit_store_activations(b: Builder, pointer: Value, vector: Value, count: Value = None) -> None:
    if not IS_16_BIT:
        simd.emit_store(b, pointer, vector, count)
        return
    place, narrow = b.bitcast(pointer, BFLOAT16S.as_pointer()), b.trunc(_rounded(b, vector), BFLOAT16S)
    if count is None:
        b.store(narrow, place, align=2)
    else:
        call(b, f"llvm.masked.store.v{LANES}i16.p0", ir.VoidType(), narrow, place, I32(2), simd.first_lanes(b, count))


@primitive
def activation_at(b: Builder, pointer: Floats, index: int) -> Floats:
    return cast(Floats, emit_activation_at(b, pointer, index))


@primitive
def load_activations(b: Builder, pointer: Floats, count: int) -> Vector:
    """Load at most `count` activations of this build's dtype, widened to 32-bit lanes."""
    return cast(Vector, simd.full_or_masked(b, count, LANES, lambda limit: emit_load_activations(b, pointer, limit)))


@primitive
def store_activations(b: Builder, pointer: Floats, vector: Vector, count: int) -> None:
    """Store at most `count` lanes in this build's activation dtype."""
    simd.full_or_masked(b, count, LANES, lambda limit: emit_store_activations(b, pointer, vector, limit))


def _plus_integers(b: Builder, x: Vector, times: int, y: Vector, kind: Value) -> Vector:
    factors = b.insert_element(ir.Constant(kind, None), b.trunc(times, kind.element), I32(0))
    factors = b.shuffle_vector(factors, factors, ir.Constant(ir.VectorType(I32, kind.count), None))
    return cast(Vector, b.bitcast(b.add(b.bitcast(x, kind), b.mul(factors, b.bitcast(y, kind))), VECTOR))


@primitive
def plus(b: Builder, x: Vector, times: int, y: Vector) -> Vector:
    """x + times * y, for vectors from `load_activations`: in float32, or in int16 for int8 Winograd."""
    if ISA.product_dtype == "int16":
        return _plus_integers(b, x, times, y, INT16S)
    return cast(Vector, simd.emit_fma(b, simd.emit_splat(b, b.sitofp(times, VECTOR.element)), y, x))


@primitive
def plus_sums(b: Builder, x: Vector, times: int, y: Vector) -> Vector:
    """x + times * y in int32, wrapping on overflow."""
    return _plus_integers(b, x, times, y, BITS)


@primitive
def shift_sums(b: Builder, x: Vector, bits: int) -> Vector:
    """Arithmetic right shift of int32 lanes."""
    return cast(Vector, b.bitcast(b.ashr(b.bitcast(x, BITS), simd.emit_splat(b, b.trunc(bits, I32))), VECTOR))
