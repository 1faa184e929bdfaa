"""One row of the register tile, for epilogues: loading and storing it as float32, bfloat16, int32 or uint8."""

from collections.abc import Callable
from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics import simd
from resrun.kernels.intrinsics.bfloat16 import emit_activation_at, emit_load_activations, emit_store_activations
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, Vector, Vectors
from resrun.kernels.intrinsics.tile_ops import PANEL, VECTORS
from resrun.kernels.pointer import Floats

I8 = ir.IntType(8)
INTEGERS, UINT8S, QUADS = ir.VectorType(I32, LANES), ir.VectorType(I8, PANEL), ir.VectorType(I32, PANEL // 4)

VECTOR_BYTES = ir.VectorType(I8, LANES)


class TileRow(Vectors):
    """PANEL floats."""


simd.declare_vectors(TileRow, VECTORS)


def _load(b: Builder, pointer: Floats, count: int, move: Callable[..., Value], read: Callable[..., Value]) -> TileRow:
    """`move` advances a pointer by some elements of the row's dtype, and `read` loads a vector of them."""

    def emit(limit: Value) -> Value:
        starts = range(0, PANEL, LANES)
        return simd.emit_array(b, [read(b, move(b, pointer, at), limit and b.sub(limit, I64(at))) for at in starts])

    return cast(TileRow, simd.full_or_masked(b, count, PANEL, emit))


def _store(
    b: Builder, pointer: Floats, row: TileRow, count: int, move: Callable[..., Value], write: Callable[..., None]
) -> None:
    def emit(limit: Value) -> None:
        for at in range(0, PANEL, LANES):
            write(b, move(b, pointer, at), b.extract_value(row, at // LANES), limit and b.sub(limit, I64(at)))

    simd.full_or_masked(b, count, PANEL, emit)


def _byte(b: Builder, pointer: Floats, index: Value) -> Value:
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [index], source_etype=I8)


def _first_quads(b: Builder, count: Value) -> Value:
    one = b.insert_element(ir.Constant(QUADS, None), b.trunc(count, I32), I32(0))
    starts = ir.Constant(QUADS, list(range(0, PANEL, 4)))
    return b.icmp_signed("<", starts, b.shuffle_vector(one, one, ir.Constant(QUADS, None)))


@primitive
def load_row(b: Builder, pointer: Floats, count: int) -> TileRow:
    return _load(b, pointer, count, advance, simd.emit_load)


@primitive
def store_row(b: Builder, pointer: Floats, row: TileRow, count: int) -> None:
    _store(b, pointer, row, count, advance, simd.emit_store)


@primitive
def load_bfloat16(b: Builder, pointer: Floats, first: int, count: int) -> TileRow:
    return _load(b, emit_activation_at(b, pointer, first), count, emit_activation_at, emit_load_activations)


@primitive
def store_bfloat16(b: Builder, pointer: Floats, first: int, row: TileRow, count: int) -> None:
    _store(b, emit_activation_at(b, pointer, first), row, count, emit_activation_at, emit_store_activations)


@primitive
def splat_row(b: Builder, value: float) -> TileRow:
    return cast(TileRow, simd.emit_array(b, [simd.emit_splat(b, value)] * VECTORS))


@primitive
def from_integers(b: Builder, row: TileRow) -> TileRow:
    """Convert a row whose bits are int32 sums to float32."""
    return cast(TileRow, simd.emit_each(b, lambda b, vector: b.sitofp(b.bitcast(vector, INTEGERS), VECTOR), row))


@primitive
def load_uint8(b: Builder, pointer: Floats, first: int, count: int) -> TileRow:
    """Load at most `count` uint8 values, a multiple of 4, from byte `first`, as float32."""
    place = b.bitcast(_byte(b, pointer, first), QUADS.as_pointer())

    def emit(limit: Value) -> Value:
        if limit is None:  # separate loads, so that each is widened as it is loaded
            starts = (b.bitcast(_byte(b, place, I64(at)), VECTOR_BYTES.as_pointer()) for at in range(0, PANEL, LANES))
            vectors = [b.load(start, align=4, typ=VECTOR_BYTES) for start in starts]
        else:
            mask, zeros = _first_quads(b, limit), ir.Constant(QUADS, None)
            quads = call(b, f"llvm.masked.load.v{QUADS.count}i32.p0", QUADS, place, I32(4), mask, zeros)
            loaded = b.bitcast(quads, UINT8S)
            vectors = [simd.emit_shuffle(b, loaded, loaded, range(at, at + LANES)) for at in range(0, PANEL, LANES)]
        return simd.emit_array(b, [b.sitofp(b.zext(each, INTEGERS), VECTOR) for each in vectors])

    return cast(TileRow, simd.full_or_masked(b, count, PANEL, emit))


def _saturated(b: Builder, vectors: list[Value]) -> Value:
    """Clip a row of int32 vectors to 0..255, and pack it as bytes."""
    if LANES == 16 and ISA.dot != "portable":  # LLVM would narrow each vector alone, in three times the instructions
        int16s = ir.VectorType(ir.IntType(16), 2 * LANES)
        pairs = [call(b, "llvm.x86.avx512.packssdw.512", int16s, *vectors[at : at + 2]) for at in (0, 2)]
        mixed = b.bitcast(call(b, "llvm.x86.avx512.packuswb.512", UINT8S, *pairs), QUADS)
        return b.shuffle_vector(mixed, mixed, ir.Constant(QUADS, [quad % 4 * 4 + quad // 4 for quad in range(LANES)]))
    while len(vectors) > 1:
        both = range(2 * vectors[0].type.count)
        vectors = [simd.emit_shuffle(b, vectors[at], vectors[at + 1], both) for at in range(0, len(vectors), 2)]
    (whole,) = vectors
    for bound, limit in ("smax", 0), ("smin", 255):
        whole = call(b, f"llvm.{bound}.v{PANEL}i32", whole.type, whole, ir.Constant(whole.type, [limit] * PANEL))
    return b.bitcast(b.trunc(whole, UINT8S), QUADS)


@primitive
def store_uint8(b: Builder, pointer: Floats, first: int, row: TileRow, count: int) -> None:
    """Round the row, clip it to 0..255, and store at most `count` bytes from byte `first`."""
    vectors, most = [], ir.Constant(VECTOR, [255.0] * LANES)
    for index in range(VECTORS):
        vector = b.extract_value(row, index)
        vector = b.select(b.fcmp_ordered(">", vector, most), most, vector)  # x86 turns an overflow negative
        vectors.append(call(b, f"llvm.lrint.v{LANES}i32.v{LANES}f32", INTEGERS, vector))
    quads, place = _saturated(b, vectors), b.bitcast(_byte(b, pointer, first), QUADS.as_pointer())

    def emit(limit: Value) -> None:
        if limit is None:
            b.store(quads, place, align=4)
        else:
            name = f"llvm.masked.store.v{QUADS.count}i32.p0"
            call(b, name, ir.VoidType(), quads, place, I32(4), _first_quads(b, limit))

    simd.full_or_masked(b, count, PANEL, emit)


@primitive
def fma_row(b: Builder, x: TileRow, y: TileRow, addend: TileRow) -> TileRow:
    return cast(TileRow, simd.emit_each(b, simd.emit_fma, x, y, addend))


@primitive
def spilled_row(b: Builder, row: TileRow) -> Floats:
    return simd.emit_spill(b, row)


@primitive
def relu_row(b: Builder, row: TileRow) -> TileRow:
    return cast(TileRow, simd.emit_each(b, simd.emit_relu, row))


@primitive
def maximum_uint8(b: Builder, first: Vector, second: Vector) -> Vector:
    """The element-wise maximum of two vectors, taken as uint8."""
    kind = ir.VectorType(I8, 4 * LANES)
    largest = call(b, f"llvm.umax.v{4 * LANES}i8", kind, b.bitcast(first, kind), b.bitcast(second, kind))
    return cast(Vector, b.bitcast(largest, VECTOR))


@primitive
def signed_byte(b: Builder, pointer: Floats, index: int) -> int:
    return cast(int, b.sext(b.load(_byte(b, pointer, index), typ=I8), I64))


@primitive
def quad_at(b: Builder, pointer: Floats, index: int) -> int:
    """The four bytes from byte `index`, as an unsigned integer."""
    return cast(int, b.zext(b.load(b.bitcast(_byte(b, pointer, index), I32.as_pointer()), align=1, typ=I32), I64))


@primitive
def store_integer(b: Builder, pointer: Floats, value: int) -> None:
    """Store the low 32 bits of `value`."""
    b.store(b.trunc(value, I32), b.bitcast(pointer, I32.as_pointer()))
