"""A strip: one row of STRIP sums that stay in registers, and the bit masks that say which terms to add to it."""

import operator
from typing import TYPE_CHECKING, Self, cast

from llvmlite import ir

from resrun.kernels.intrinsics.halves import (
    PARTS,
    PER_FLOAT,
    emit_activation_at,
    emit_factor,
    emit_is_nonzero,
    emit_load_activations,
    emit_part,
    emit_store_activations,
    emit_term,
)
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, emit_prefetch, primitive
from resrun.kernels.intrinsics.simd import (
    ISA,
    LANES,
    VECTOR,
    ZEROS,
    Vector,
    declare_value_type,
    emit_array,
    emit_fma,
    emit_load,
    emit_relu,
    emit_store,
)
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats

STRIP = ISA.strip
PLACES = range(STRIP // LANES)


class Strip:
    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...


declare_value_type(Strip, ir.ArrayType(VECTOR, len(PLACES)))


@primitive
def zero_strip(b: Builder) -> Strip:
    return cast(Strip, emit_array(b, [ZEROS for _ in PLACES]))


@primitive
def load_strip(b: Builder, pointer: Floats) -> Strip:
    return cast(Strip, emit_array(b, [emit_load(b, advance(b, pointer, place * LANES)) for place in PLACES]))


@primitive
def store_strip(b: Builder, pointer: Floats, strip: Strip) -> None:
    for place in PLACES:
        emit_store(b, advance(b, pointer, place * LANES), b.extract_value(strip, place))


@primitive
def prefetch_strip(b: Builder, pointer: Floats) -> None:
    for start in range(0, STRIP, LINE):
        emit_prefetch(b, advance(b, pointer, start), locality=3)


@primitive
def load_rounded_strip(b: Builder, pointer: Floats) -> Strip:
    places = (emit_activation_at(b, pointer, place * LANES) for place in PLACES)
    return cast(Strip, emit_array(b, [emit_load_activations(b, place) for place in places]))


@primitive
def store_rounded_strip(b: Builder, pointer: Floats, strip: Strip) -> None:
    for place in PLACES:
        emit_store_activations(b, emit_activation_at(b, pointer, place * LANES), b.extract_value(strip, place))


@primitive
def prefetch_rounded_strip(b: Builder, pointer: Floats) -> None:
    for start in range(0, STRIP // PER_FLOAT, LINE):
        emit_prefetch(b, advance(b, pointer, start), locality=3)


@primitive
def prefetch_word(b: Builder, pointer: Floats) -> None:
    for start in range(0, WORD, LINE):
        emit_prefetch(b, advance(b, pointer, start), locality=3)


@primitive
def relu_strip(b: Builder, strip: Strip) -> Strip:
    return cast(Strip, emit_array(b, [emit_relu(b, b.extract_value(strip, place)) for place in PLACES]))


def _add_strips(b: Builder, x: Strip, y: Strip) -> Strip:
    return cast(Strip, emit_array(b, [b.fadd(b.extract_value(x, p), b.extract_value(y, p)) for p in PLACES]))


def _multiply_strips(b: Builder, x: Strip, y: Strip) -> Strip:
    return cast(Strip, emit_array(b, [b.fmul(b.extract_value(x, p), b.extract_value(y, p)) for p in PLACES]))


primitive(_add_strips, operator.add)
primitive(_multiply_strips, operator.mul)


def _weights_at(b: Builder, weights: Floats, panel_step: int, place: int) -> Value:
    """A row of weights lies in panels that are `panel_step` apart."""
    panel, column = divmod(place, ISA.tile_vectors)
    return emit_load(b, advance(b, advance(b, weights, b.mul(panel_step, I64(panel))), column * LANES))


@primitive
def add_multiple(b: Builder, sums: Strip, factor: float, weights: Floats, panel_step: int) -> Strip:
    """sums += factor * a row of weights."""
    vectors, factors = [], [emit_factor(b, factor, part) for part in PARTS]
    for place in PLACES:
        row = _weights_at(b, weights, panel_step, place)
        vectors.append(b.extract_value(sums, place))
        for part in PARTS:
            vectors[-1] = emit_term(b, factors[part], emit_part(b, row, part), vectors[-1])
    return cast(Strip, emit_array(b, vectors))


@primitive
def add_strip_product(b: Builder, sums: Vector, x: Strip, weights: Floats, panel_step: int) -> Vector:
    """sums += the vectors of x * a row of weights, in two chains, which a CPU overlaps sooner than one."""
    chains = [sums, None]
    for place in PLACES:
        factors, chain = (b.extract_value(x, place), _weights_at(b, weights, panel_step, place)), chains[place % 2]
        chains[place % 2] = b.fmul(*factors) if chain is None else emit_fma(b, *factors, chain)
    return cast(Vector, b.fadd(*chains))


@primitive
def nonzero_bits(b: Builder, pointer: Floats) -> int:
    """Bit k says whether pointer[k] is not zero, for WORD floats."""
    bits = I64(0)
    for start in range(0, WORD, LANES):
        lanes = b.bitcast(emit_is_nonzero(b, emit_load(b, advance(b, pointer, start))), ir.IntType(LANES))
        bits = b.or_(bits, b.shl(b.zext(lanes, I64), I64(start)))
    return cast(int, bits)


@primitive
def shift_in_nonzero(b: Builder, bits: Vector, x: Vector) -> Vector:
    """In each lane, taken as 32 bits: 2 * bits + (x != 0)."""
    integers = ir.VectorType(I32, LANES)
    old = b.bitcast(bits, integers)
    return cast(Vector, b.bitcast(b.sub(b.add(old, old), b.sext(emit_is_nonzero(b, x), integers)), VECTOR))


@primitive
def join_bits(b: Builder, low: Floats, high: Floats) -> int:
    """One word from two lanes that `shift_in_nonzero` filled."""
    halves = [b.zext(b.load(b.bitcast(half, I32.as_pointer()), typ=I32), I64) for half in (low, high)]
    return cast(int, b.or_(halves[0], b.shl(halves[1], I64(32))))


@primitive
def lowest_bit(b: Builder, bits: int) -> int:
    """Its index. `bits` must not be 0."""
    return cast(int, call(b, "llvm.cttz.i64", I64, bits, ir.IntType(1)(1)))


@primitive
def count_bits(b: Builder, bits: int) -> int:
    return cast(int, call(b, "llvm.ctpop.i64", I64, bits))
