"""The register tile on integers. Each step multiplies a quad of codes by a quad of weights in every 32-bit lane.

A CPU with a dot product adds all four into the lane. The others keep two 16-bit sums there, which `settle` moves to
memory after each run. Tiles stay typed as floats, so that `tile` moves them; here their bits are taken as integers.
"""

from itertools import product
from typing import Any, cast

from llvmlite import ir

from resrun.kernels.int8_arguments import RUN_QUADS
from resrun.kernels.intrinsics.halves import emit_pair_term
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, emit_assembly, emit_load, emit_splat, emit_store
from resrun.kernels.intrinsics.tile import (
    CELLS,
    PANEL,
    ROWS,
    UNROLL,
    VECTORS,
    ColumnOffsets,
    Rows,
    Tile,
    emit_cell,
    emit_column,
    emit_row,
    emit_tile,
)
from resrun.kernels.pointer import Floats

BYTES, HALVES, WHOLES = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
NARROW = ISA.dot in ("pairs", "portable")
MATRICES = ISA.dot == "i8mm"  # 2x2 sums in a vector, from two quads of each of two rows and two columns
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
            return emit_assembly(b, "vpmaddubsw $2, $1, $0", "=v,v,v", HALVES, codes, weights)
        text, both = "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0", ir.LiteralStructType([HALVES, HALVES])
        return b.extract_value(emit_assembly(b, text, "=v,=v,0,v,v", both, sums, codes, weights), 0)
    sums = ir.Constant(SUMS, None) if sums is None else sums
    if ISA.dot == "vnni":
        prefix, constraints = ("", "=v,0,v,v") if LANES == 16 else ("{vex} ", "=x,0,x,x")
        return emit_assembly(b, f"{prefix}vpdpbusd $3, $2, $0", constraints, WHOLES, sums, codes, weights)
    if ISA.dot == "i8mm":
        return call(b, "llvm.aarch64.neon.usdot.v4i32.v16i8", WHOLES, sums, codes, weights)
    if ISA.dot == "sdot":
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WHOLES, sums, weights, codes)
    for pair in zip(_low_and_high(b, codes, HALVES, False), _low_and_high(b, weights, HALVES, True), strict=True):
        sums = b.add(sums, b.mul(*pair))
    return sums


def _widened(b: Builder, sums: Value) -> Value:
    if ISA.dot == "pairs":
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return call(b, name, WHOLES, b.bitcast(sums, HALVES), _filled(HALVES, 1))
    return b.add(*_low_and_high(b, sums, WHOLES, True))


def _quad(b: Builder, codes: Value, step: int, steps: int) -> Value:
    """One of the `steps` quads at `codes`, in every lane."""
    if ISA.dot not in ("sdot", "i8mm"):
        return emit_splat(b, b.load(advance(b, codes, step)))
    # A vector of quads is loaded and moved down at once, and the dot product picks its lane.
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
    starts = [emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_steps(b, tile, starts, rows, weights, 1)


@primitive
def add_grouped_quads(b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats) -> Tile:
    """UNROLL steps of `add_grouped_quad`."""
    starts = [emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_steps(b, tile, starts, rows, weights, UNROLL)


def _pairs(b: Builder, first: Value, second: Value, half: int) -> Value:
    """The low or the high two lanes of each."""
    return b.shuffle_vector(first, second, ir.Constant(WHOLES, [2 * half + lane for lane in (0, 1, 4, 5)]))


def _add_matrices(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats, quads: int) -> Tile:
    """Cell (r + half, v) has rows r and r + 1 of the low or the high two columns of vector v."""
    sums = {cell: b.bitcast(emit_cell(b, tile, *cell), WHOLES) for cell in CELLS}
    for step in range(0, quads, 2):
        kind = VECTOR if quads % LANES == 0 else ir.VectorType(VECTOR.element, 2)
        starts = (advance(b, emit_row(b, x, rows, row), step - step % kind.count) for row in range(ROWS))
        loaded = [b.load(b.bitcast(start, kind.as_pointer()), align=4, typ=kind) for start in starts]
        lanes = ir.Constant(WHOLES, [step % kind.count + lane for lane in (0, 1, kind.count, kind.count + 1)])
        codes = {row: b.shuffle_vector(loaded[row], loaded[row + 1], lanes) for row in range(0, ROWS, 2)}
        for column, half in product(range(VECTORS), (0, 1)):
            vector = emit_load(b, advance(b, weights, step * PANEL + (2 * column + half) * LANES))
            for row, own in codes.items():
                operands = sums[row + half, column], b.bitcast(own, BYTES), b.bitcast(vector, BYTES)
                sums[row + half, column] = call(b, "llvm.aarch64.neon.usmmla.v4i32.v16i8", WHOLES, *operands)
    return emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_matrix_run(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    return _add_matrices(b, tile, x, rows, weights, RUN_QUADS) if MATRICES else tile


@primitive
def add_matrix_step(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """Two quads."""
    return _add_matrices(b, tile, x, rows, weights, 2) if MATRICES else tile


@primitive
def from_matrices(b: Builder, tile: Tile) -> Tile:
    def cell(row: int, column: int) -> Value:
        first = row - row % 2
        return _pairs(b, emit_cell(b, tile, first, column), emit_cell(b, tile, first + 1, column), row % 2)

    return emit_tile(b, cell) if MATRICES else tile


def _add_wide_pairs(b: Builder, sums: Value, codes: Value, weights: Value) -> Value:
    """Two 16-bit codes times two 16-bit weights, into each 32-bit lane."""
    if ISA.dot == "pairs":
        return emit_pair_term(b, codes, weights, sums)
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
    starts = [emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_wide_step(b, tile, starts, rows, weights)


@primitive
def run_energy(b: Builder, x: Floats, rows: Rows) -> int:
    """The largest sum of squares of the codes that `add_run` would put into one 16-bit sum."""

    def lanes(vector: Value, picked: range) -> Value:
        return b.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(picked)), list(picked)))

    count, largest = 4 * RUN_QUADS, ir.Constant(ir.VectorType(I32, 2), None)
    run = ir.VectorType(BYTES.element, count)
    for row in range(ROWS):
        codes = b.load(b.bitcast(emit_row(b, x, rows, row), run.as_pointer()), align=4, typ=run)
        codes = b.zext(codes, ir.VectorType(I32, count))
        squares = b.mul(codes, codes)
        sums = b.add(lanes(squares, range(0, count, 2)), lanes(squares, range(1, count, 2)))
        while (half := sums.type.count // 2) > 1:
            sums = b.add(lanes(sums, range(half)), lanes(sums, range(half, 2 * half)))
        largest = call(b, "llvm.smax.v2i32", largest.type, largest, sums)
    return cast(int, b.zext(call(b, "llvm.vector.reduce.smax.v2i32", I32, largest), I64))


@primitive
def store_totals(b: Builder, totals: Floats, tile: Tile) -> None:
    for row, column in CELLS:
        emit_store(b, advance(b, totals, row * PANEL + column * LANES), emit_cell(b, tile, row, column))


@primitive
def settle(b: Builder, totals: Floats, tile: Tile) -> Tile:
    """Make the tile ready for another run. `totals` are ROWS x PANEL 32-bit integers."""
    if not NARROW:
        return tile
    for row, column in CELLS:
        place = advance(b, totals, row * PANEL + column * LANES)
        total = b.add(b.bitcast(emit_load(b, place), WHOLES), _widened(b, emit_cell(b, tile, row, column)))
        emit_store(b, place, b.bitcast(total, VECTOR))
    return cast(Tile, ir.Constant(cast(Value, tile).type, None))
