"""The register tile on integers. Each step multiplies a quad of codes by a quad of weights in every 32-bit lane.

A CPU with a dot product adds all four into the lane. The others keep two 16-bit sums there, which `settle` moves to
memory after each run. Tiles stay typed as floats, so that `tile` moves them; here their bits are taken as integers.
"""

from itertools import product
from typing import Any, cast

from llvmlite import ir

from resrun.kernels.int8_arguments import RUN_QUADS
from resrun.kernels.intrinsics.primitive import I32, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, emit_load, emit_splat, emit_store
from resrun.kernels.intrinsics.tile import (
    CELLS,
    PANEL,
    ROWS,
    VECTORS,
    ColumnOffsets,
    Rows,
    Tile,
    emit_cell,
    emit_row,
    emit_tile,
)
from resrun.kernels.pointer import Floats

BYTES, HALVES, WHOLES = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
NARROW = ISA.dot in ("pairs", "portable")
SUMS = HALVES if NARROW else WHOLES
CODE_OFFSET = 128 * (ISA.dot == "sdot")  # Arm's takes signed codes, so they are moved down, and the sums start higher


def _filled(kind: Any, value: int) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def _low_and_high(b: Builder, vector: Value, kind: Any, signed: bool) -> tuple[Value, Value]:
    """The two halves of each lane, widened."""
    vector, half, down = b.bitcast(vector, kind), _filled(kind, kind.element.width // 2), b.ashr if signed else b.lshr
    return down(b.shl(vector, half), half), down(vector, half)


def _multiply_add(b: Builder, sums: Value, codes: Value, weights: Value) -> Value:
    """`sums` of None are zeros."""
    codes, weights = b.bitcast(codes, BYTES), b.bitcast(weights, BYTES)
    if ISA.dot == "pairs":  # in assembly, because LLVM would sum a run as a tree, which does not fit in the registers
        if sums is None:
            return _assembly(b, "vpmaddubsw $2, $1, $0", "=v,v,v", HALVES, codes, weights)
        text, both = "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0", ir.LiteralStructType([HALVES, HALVES])
        return b.extract_value(_assembly(b, text, "=v,=v,0,v,v", both, sums, codes, weights), 0)
    sums = ir.Constant(SUMS, None) if sums is None else sums
    if ISA.dot == "vnni":
        quads = b.bitcast(codes, WHOLES), b.bitcast(weights, WHOLES)
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WHOLES, sums, *quads)
    if ISA.dot == "sdot":
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WHOLES, sums, weights, codes)
    for pair in zip(_low_and_high(b, codes, HALVES, False), _low_and_high(b, weights, HALVES, True), strict=True):
        sums = b.add(sums, b.mul(*pair))
    return sums


def _assembly(b: Builder, text: str, constraints: str, result: Any, *operands: Value) -> Value:
    return b.asm(ir.FunctionType(result, [each.type for each in operands]), text, constraints, operands, True)


def _widened(b: Builder, sums: Value) -> Value:
    if ISA.dot == "pairs":
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return call(b, name, WHOLES, b.bitcast(sums, HALVES), _filled(HALVES, 1))
    return b.add(*_low_and_high(b, sums, WHOLES, True)) if NARROW else b.bitcast(sums, WHOLES)


def _quad(b: Builder, codes: Value, step: int, steps: int) -> Value:
    """One of the `steps` quads at `codes`, in every lane."""
    if not CODE_OFFSET:
        return emit_splat(b, b.load(advance(b, codes, step)))
    # A vector of quads is moved down at once, and the dot product picks its lane.
    whole = steps % LANES == 0
    quads = emit_load(b, advance(b, codes, step - step % LANES)) if whole else emit_splat(b, b.load(codes))
    moved = b.bitcast(b.xor(b.bitcast(quads, BYTES), _filled(BYTES, -CODE_OFFSET)), WHOLES)
    return b.shuffle_vector(moved, moved, _filled(ir.VectorType(I32, LANES), step % LANES))


def _add_steps(b: Builder, tile: Tile | None, starts: list[Value], rows: Rows, weights: Floats, steps: int) -> Tile:
    """`starts` are where the tile's vectors read their codes: one for all, or one each."""
    sums = {cell: None if tile is None else b.bitcast(emit_cell(b, tile, *cell), SUMS) for cell in CELLS}
    for first, start in enumerate(starts):
        columns = range(first, VECTORS, len(starts))
        for step in range(steps):
            vectors = {column: emit_load(b, advance(b, weights, step * PANEL + column * LANES)) for column in columns}
            for row in range(ROWS):
                codes = _quad(b, emit_row(b, start, rows, row), step, steps)
                for column in columns:
                    sums[row, column] = _multiply_add(b, sums[row, column], codes, vectors[column])
    return emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_run(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """The tile must be new or settled."""
    return _add_steps(b, None if NARROW else tile, [x], rows, weights, RUN_QUADS)


@primitive
def add_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    return _add_steps(b, tile, [x], rows, weights, 1)


@primitive
def add_grouped_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats) -> Tile:
    """As `add_quad`, but vector v takes its codes from x[rows[r] + columns[v]]."""
    starts = [advance(b, x, b.extract_value(columns, column)) for column in range(VECTORS)]
    return _add_steps(b, tile, starts, rows, weights, 1)


def _add_wide_pairs(b: Builder, sums: Value, codes: Value, weights: Value) -> Value:
    """Two 16-bit codes times two 16-bit weights, into each 32-bit lane."""
    if ISA.dot == "pairs":
        text, both = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", ir.LiteralStructType([WHOLES, WHOLES])
        return b.extract_value(_assembly(b, text, "=v,=v,0,v,v", both, sums, codes, weights), 0)
    return b.add(sums, b.add(*_low_and_high(b, b.mul(codes, weights), WHOLES, True)))  # one product fits in 16 bits


def _add_wide_step(b: Builder, tile: Tile, starts: list[Value], rows: Rows, weights: Floats) -> Tile:
    """The even bytes of each quad, then the odd ones: both at once would not fit in the registers."""
    sums = {cell: b.bitcast(emit_cell(b, tile, *cell), WHOLES) for cell in CELLS}
    for (first, start), half in product(enumerate(starts), (0, 1)):
        columns = range(first, VECTORS, len(starts))
        vectors = {
            column: _low_and_high(b, emit_load(b, advance(b, weights, column * LANES)), HALVES, True)[half]
            for column in columns
        }
        for row in range(ROWS):
            codes = _low_and_high(b, emit_splat(b, b.load(emit_row(b, start, rows, row))), HALVES, False)[half]
            for column in columns:
                sums[row, column] = _add_wide_pairs(b, sums[row, column], codes, vectors[column])
    return emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_wide_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """As `add_quad`, for any weights. The tile holds 32-bit sums, and is never settled."""
    return _add_wide_step(b, tile, [x], rows, weights)


@primitive
def add_grouped_wide_quad(
    b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats
) -> Tile:
    starts = [advance(b, x, b.extract_value(columns, column)) for column in range(VECTORS)]
    return _add_wide_step(b, tile, starts, rows, weights)


@primitive
def store_totals(b: Builder, totals: Floats, tile: Tile) -> None:
    for row, column in CELLS:
        emit_store(b, advance(b, totals, row * PANEL + column * LANES), emit_cell(b, tile, row, column))


def _add_to_totals(b: Builder, totals: Floats, tile: Tile) -> None:
    for row, column in CELLS:
        place = advance(b, totals, row * PANEL + column * LANES)
        total = b.add(b.bitcast(emit_load(b, place), WHOLES), _widened(b, emit_cell(b, tile, row, column)))
        emit_store(b, place, b.bitcast(total, VECTOR))


@primitive
def settle(b: Builder, totals: Floats, tile: Tile) -> Tile:
    """Make the tile ready for another run. `totals` are ROWS x PANEL 32-bit integers."""
    if not NARROW:
        return tile
    _add_to_totals(b, totals, tile)
    return cast(Tile, ir.Constant(cast(Value, tile).type, None))


@primitive
def finish(b: Builder, totals: Floats, tile: Tile) -> None:
    """After the last `settle`, leave the whole sums in `totals`."""
    if not NARROW:
        _add_to_totals(b, totals, tile)
