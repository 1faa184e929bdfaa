"""A line is one row of the tile as floats. These read and write lines as floats, bfloat16, integer sums or codes."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, cast

from llvmlite import ir

from resrun.kernels.intrinsics.halves import emit_activation_at, emit_load_activations, emit_store_activations
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import (
    ISA,
    LANES,
    VECTOR,
    Vector,
    declare_value_type,
    emit_array,
    emit_fma,
    emit_load,
    emit_relu,
    emit_splat,
    emit_store,
    whole_or_part,
)
from resrun.kernels.intrinsics.tile import PANEL, VECTORS
from resrun.kernels.pointer import Floats

I8 = ir.IntType(8)
INTEGERS, CODES, QUADS = ir.VectorType(I32, LANES), ir.VectorType(I8, PANEL), ir.VectorType(I32, PANEL // 4)

PART = ir.VectorType(I8, LANES)


class Line:
    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...


declare_value_type(Line, ir.ArrayType(VECTOR, VECTORS))


def _each(b: Builder, emit: Callable[..., Value], *lines: Line) -> Line:
    return cast(Line, emit_array(b, [emit(*(b.extract_value(line, v) for line in lines)) for v in range(VECTORS)]))


def _places(b: Builder, pointer: Floats, count: Value) -> list[tuple[Value, Value]]:
    return [(advance(b, pointer, at), count and b.sub(count, I64(at))) for at in range(0, PANEL, LANES)]


def _lanes(b: Builder, first: Value, second: Value, lanes: range) -> Value:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _byte(b: Builder, pointer: Floats, index: Value) -> Value:
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [index], source_etype=I8)


def _first_quads(b: Builder, count: Value) -> Value:
    one = b.insert_element(ir.Constant(QUADS, None), b.trunc(count, I32), I32(0))
    starts = ir.Constant(QUADS, list(range(0, PANEL, 4)))
    return b.icmp_signed("<", starts, b.shuffle_vector(one, one, ir.Constant(QUADS, None)))


@primitive
def load_line(b: Builder, pointer: Floats, count: int) -> Line:
    def emit(limit: Value) -> Value:
        return emit_array(b, [emit_load(b, *place) for place in _places(b, pointer, limit)])

    return cast(Line, whole_or_part(b, count, PANEL, emit))


@primitive
def store_line(b: Builder, pointer: Floats, line: Line, count: int) -> None:
    def emit(limit: Value) -> None:
        for index, (place, left) in enumerate(_places(b, pointer, limit)):
            emit_store(b, place, b.extract_value(line, index), left)

    whole_or_part(b, count, PANEL, emit)


def _half_places(b: Builder, pointer: Floats, first: Value, count: Value) -> list[tuple[Value, Value]]:
    start = emit_activation_at(b, pointer, first)
    return [(emit_activation_at(b, start, at), count and b.sub(count, I64(at))) for at in range(0, PANEL, LANES)]


@primitive
def load_halves(b: Builder, pointer: Floats, first: int, count: int) -> Line:
    def emit(limit: Value) -> Value:
        return emit_array(b, [emit_load_activations(b, *place) for place in _half_places(b, pointer, first, limit)])

    return cast(Line, whole_or_part(b, count, PANEL, emit))


@primitive
def store_halves(b: Builder, pointer: Floats, first: int, line: Line, count: int) -> None:
    def emit(limit: Value) -> None:
        for index, (place, left) in enumerate(_half_places(b, pointer, first, limit)):
            emit_store_activations(b, place, b.extract_value(line, index), left)

    whole_or_part(b, count, PANEL, emit)


@primitive
def line_of(b: Builder, value: float) -> Line:
    return cast(Line, emit_array(b, [emit_splat(b, value)] * VECTORS))


@primitive
def from_integers(b: Builder, line: Line) -> Line:
    return _each(b, lambda vector: b.sitofp(b.bitcast(vector, INTEGERS), VECTOR), line)


@primitive
def load_codes(b: Builder, pointer: Floats, first: int, count: int) -> Line:
    """At most `count` codes, a multiple of 4, from the byte numbered `first`."""
    place = b.bitcast(_byte(b, pointer, first), QUADS.as_pointer())

    def emit(limit: Value) -> Value:
        if limit is None:  # apart, so that each widens as it loads
            starts = (b.bitcast(_byte(b, place, I64(at)), PART.as_pointer()) for at in range(0, PANEL, LANES))
            parts = [b.load(start, align=4, typ=PART) for start in starts]
        else:
            mask, zeros = _first_quads(b, limit), ir.Constant(QUADS, None)
            quads = call(b, f"llvm.masked.load.v{QUADS.count}i32.p0", QUADS, place, I32(4), mask, zeros)
            codes = b.bitcast(quads, CODES)
            parts = [_lanes(b, codes, codes, range(at, at + LANES)) for at in range(0, PANEL, LANES)]
        return emit_array(b, [b.sitofp(b.zext(part, INTEGERS), VECTOR) for part in parts])

    return cast(Line, whole_or_part(b, count, PANEL, emit))


def _saturated(b: Builder, parts: list[Value]) -> Value:
    """A line of integers as bytes."""
    if LANES == 16 and ISA.dot != "portable":  # LLVM would narrow each vector alone, in three times the instructions
        halves = ir.VectorType(ir.IntType(16), 2 * LANES)
        pairs = [call(b, "llvm.x86.avx512.packssdw.512", halves, *parts[at : at + 2]) for at in (0, 2)]
        mixed = b.bitcast(call(b, "llvm.x86.avx512.packuswb.512", CODES, *pairs), QUADS)
        return b.shuffle_vector(mixed, mixed, ir.Constant(QUADS, [quad % 4 * 4 + quad // 4 for quad in range(LANES)]))
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [_lanes(b, parts[at], parts[at + 1], both) for at in range(0, len(parts), 2)]
    (whole,) = parts
    for bound, limit in ("smax", 0), ("smin", 255):
        whole = call(b, f"llvm.{bound}.v{PANEL}i32", whole.type, whole, ir.Constant(whole.type, [limit] * PANEL))
    return b.bitcast(b.trunc(whole, CODES), QUADS)


@primitive
def store_codes(b: Builder, pointer: Floats, first: int, line: Line, count: int) -> None:
    """Round and clip the line, and write it as `load_codes` reads."""
    parts, most = [], ir.Constant(VECTOR, [255.0] * LANES)
    for index in range(VECTORS):
        vector = b.extract_value(line, index)
        vector = b.select(b.fcmp_ordered(">", vector, most), most, vector)  # x86 turns an overflow negative
        parts.append(call(b, f"llvm.lrint.v{LANES}i32.v{LANES}f32", INTEGERS, vector))
    quads, place = _saturated(b, parts), b.bitcast(_byte(b, pointer, first), QUADS.as_pointer())

    def emit(limit: Value) -> None:
        if limit is None:
            b.store(quads, place, align=4)
        else:
            call(
                b,
                f"llvm.masked.store.v{QUADS.count}i32.p0",
                ir.VoidType(),
                quads,
                place,
                I32(4),
                _first_quads(b, limit),
            )

    whole_or_part(b, count, PANEL, emit)


@primitive
def fma_line(b: Builder, x: Line, y: Line, addend: Line) -> Line:
    return _each(b, lambda *vectors: emit_fma(b, *vectors), x, y, addend)


@primitive
def relu_line(b: Builder, line: Line) -> Line:
    return _each(b, lambda vector: emit_relu(b, vector), line)


def _multiply(b: Builder, x: Line, y: Line) -> Line:
    return _each(b, b.fmul, x, y)


def _add(b: Builder, x: Line, y: Line) -> Line:
    return _each(b, b.fadd, x, y)


primitive(_multiply, operator.mul)
primitive(_add, operator.add)


@primitive
def largest_codes(b: Builder, first: Vector, second: Vector) -> Vector:
    """Each lane is a quad."""
    codes = ir.VectorType(I8, 4 * LANES)
    largest = call(b, f"llvm.umax.v{codes.count}i8", codes, b.bitcast(first, codes), b.bitcast(second, codes))
    return cast(Vector, b.bitcast(largest, VECTOR))


@primitive
def signed_byte(b: Builder, pointer: Floats, index: int) -> int:
    return cast(int, b.sext(b.load(_byte(b, pointer, index), typ=I8), I64))


@primitive
def quad_at(b: Builder, pointer: Floats, index: int) -> int:
    """The four bytes from the one numbered `index`."""
    return cast(int, b.zext(b.load(b.bitcast(_byte(b, pointer, index), I32.as_pointer()), align=1, typ=I32), I64))


@primitive
def store_integer(b: Builder, pointer: Floats, value: int) -> None:
    """Its low 32 bits."""
    b.store(b.trunc(value, I32), b.bitcast(pointer, I32.as_pointer()))
