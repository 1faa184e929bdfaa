"""The register tile in int8. Each 32-bit lane multiplies a quad of uint8 inputs by a quad of int8 weights.

A CPU with a dot product instruction adds all four products into the lane. Other CPUs keep two int16 sums there, which
`flush_sums16` adds to int32 totals after each run of quads. Tiles stay typed as float32, and are bitcast here.
"""

from itertools import product
from typing import Any, cast

from llvmlite import ir

from resrun.kernels.int8_arguments import RUN_QUADS
from resrun.kernels.intrinsics import simd, tile_ops
from resrun.kernels.intrinsics.bfloat16 import emit_pair_term
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, call, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, emit_assembly, emit_load, emit_splat
from resrun.kernels.intrinsics.tile_ops import CELLS, PANEL, ROWS, UNROLL, VECTORS, ColumnOffsets, Rows, Tile, emit_cell
from resrun.kernels.pointer import Floats

INT8S, INT16S, INT32S = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
INT16_SUMS = ISA.dot in ("pairs", "portable")
I8MM = ISA.dot == "i8mm"  # 2x2 sums in a vector, from two quads of each of two rows and two columns
SUMS = INT16S if INT16_SUMS else INT32S
INPUT_OFFSET = 128 * (ISA.dot == "sdot")  # sdot needs signed inputs, so 128 is subtracted and added back later


def _filled(kind: Any, value: int) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def _low_and_high(b: Builder, vector: Value, kind: Any, signed: bool) -> tuple[Value, Value]:
    """The low and the high half of each lane of type `kind`, each extended to the lane's width."""
    vector, half, down = b.bitcast(vector, kind), _filled(kind, kind.element.width // 2), b.ashr if signed else b.lshr
    return down(b.shl(vector, half), half), down(vector, half)


def _multiply_add(b: Builder, sums: Value, inputs: Value, weights: Value) -> Value:
    """sums + the dot products of the quads in `inputs` and `weights`. None stands for sums of zero."""
    inputs, weights = b.bitcast(inputs, INT8S), b.bitcast(weights, INT8S)
    if ISA.dot == "pairs":  # in assembly, because LLVM would sum a run as a tree, which does not fit in the registers
        if sums is None:
            return emit_assembly(b, "vpmaddubsw $2, $1, $0", "=v,v,v", INT16S, inputs, weights)
        text, both = "vpmaddubsw $4, $3, $1; vpaddw $1, $0, $0", ir.LiteralStructType([INT16S, INT16S])
        return b.extract_value(emit_assembly(b, text, "=v,=v,0,v,v", both, sums, inputs, weights), 0)
    sums = ir.Constant(SUMS, None) if sums is None else sums
    if ISA.dot == "vnni":
        prefix, constraints = ("", "=v,0,v,v") if LANES == 16 else ("{vex} ", "=x,0,x,x")
        return emit_assembly(b, f"{prefix}vpdpbusd $3, $2, $0", constraints, INT32S, sums, inputs, weights)
    if ISA.dot == "i8mm":
        return call(b, "llvm.aarch64.neon.usdot.v4i32.v16i8", INT32S, sums, inputs, weights)
    if ISA.dot == "sdot":
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT32S, sums, weights, inputs)
    for pair in zip(_low_and_high(b, inputs, INT16S, False), _low_and_high(b, weights, INT16S, True), strict=True):
        sums = b.add(sums, b.mul(*pair))
    return sums


def _widened(b: Builder, sums: Value) -> Value:
    """Add each pair of int16 sums into one int32."""
    if ISA.dot == "pairs":
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return call(b, name, INT32S, b.bitcast(sums, INT16S), _filled(INT16S, 1))
    return b.add(*_low_and_high(b, sums, INT32S, True))


def _quad(b: Builder, inputs: Value, step: int, steps: int) -> Value:
    """Broadcast quad number `step`, of the `steps` quads at `inputs`, to every lane."""
    if ISA.dot not in ("sdot", "i8mm"):
        return emit_splat(b, b.load(advance(b, inputs, step)))
    # Load and offset a whole vector of quads at once. The dot product instruction picks its lane.
    whole = steps % LANES == 0
    quads = emit_load(b, advance(b, inputs, step - step % LANES)) if whole else emit_splat(b, b.load(inputs))
    moved = b.bitcast(b.xor(b.bitcast(quads, INT8S), _filled(INT8S, -INPUT_OFFSET)), INT32S)
    return b.shuffle_vector(moved, moved, _filled(ir.VectorType(I32, LANES), step % LANES))


def _add_steps(b: Builder, tile: Tile | None, starts: list[Value], rows: Rows, weights: Floats, steps: int) -> Tile:
    """Add the products of `steps` quads to the tile. `starts` holds one input pointer, or one for each vector."""
    sums = {cell: None if tile is None else b.bitcast(emit_cell(b, tile, *cell), SUMS) for cell in CELLS}
    for first, start in enumerate(starts):
        columns = range(first, VECTORS, len(starts))
        for step in range(steps):
            vectors = {column: emit_load(b, advance(b, weights, step * PANEL + column * LANES)) for column in columns}
            for row in range(ROWS):
                inputs = _quad(b, tile_ops.emit_row(b, start, rows, row), step, steps)
                for column in columns:
                    sums[row, column] = _multiply_add(b, sums[row, column], inputs, vectors[column])
    return tile_ops.emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_run(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """Add the products of RUN_QUADS quads. With int16 sums, the tile must be new or just flushed."""
    return _add_steps(b, None if INT16_SUMS else tile, [x], rows, weights, RUN_QUADS)


@primitive
def add_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    return _add_steps(b, tile, [x], rows, weights, 1)


@primitive
def add_grouped_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats) -> Tile:
    """As `add_quad`, but vector v reads its inputs from x[rows[r] + columns[v]]."""
    starts = [tile_ops.emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_steps(b, tile, starts, rows, weights, 1)


@primitive
def add_grouped_quads(b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats) -> Tile:
    """UNROLL steps of `add_grouped_quad`."""
    starts = [tile_ops.emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_steps(b, tile, starts, rows, weights, UNROLL)


def _pairs(b: Builder, first: Value, second: Value, half: int) -> Value:
    """Concatenate the low two lanes of `first` and `second`, or if `half` is 1, their high two."""
    return simd.emit_shuffle(b, first, second, [2 * half + lane for lane in (0, 1, 4, 5)])


def _add_matrices(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats, quads: int) -> Tile:
    """Add `quads` quads by i8mm. Cell (r + half, v) holds rows r and r + 1 of two of vector v's columns."""
    sums = {cell: b.bitcast(emit_cell(b, tile, *cell), INT32S) for cell in CELLS}
    for step in range(0, quads, 2):
        kind = VECTOR if quads % LANES == 0 else ir.VectorType(VECTOR.element, 2)
        starts = (advance(b, tile_ops.emit_row(b, x, rows, row), step - step % kind.count) for row in range(ROWS))
        loaded = [b.load(b.bitcast(start, kind.as_pointer()), align=4, typ=kind) for start in starts]
        lanes = ir.Constant(INT32S, [step % kind.count + lane for lane in (0, 1, kind.count, kind.count + 1)])
        inputs = {row: b.shuffle_vector(loaded[row], loaded[row + 1], lanes) for row in range(0, ROWS, 2)}
        for column, half in product(range(VECTORS), (0, 1)):
            vector = emit_load(b, advance(b, weights, step * PANEL + (2 * column + half) * LANES))
            for row, own in inputs.items():
                operands = sums[row + half, column], b.bitcast(own, INT8S), b.bitcast(vector, INT8S)
                sums[row + half, column] = call(b, "llvm.aarch64.neon.usmmla.v4i32.v16i8", INT32S, *operands)
    return tile_ops.emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_matrix_run(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    return _add_matrices(b, tile, x, rows, weights, RUN_QUADS) if I8MM else tile


@primitive
def add_matrix_step(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """Add the products of two quads, by i8mm."""
    return _add_matrices(b, tile, x, rows, weights, 2) if I8MM else tile


@primitive
def from_matrices(b: Builder, tile: Tile) -> Tile:
    """Rearrange i8mm's 2x2 blocks of sums into the tile's usual rows."""

    def cell(row: int, column: int) -> Value:
        first = row - row % 2
        return _pairs(b, emit_cell(b, tile, first, column), emit_cell(b, tile, first + 1, column), row % 2)

    return tile_ops.emit_tile(b, cell) if I8MM else tile


def _add_wide_pairs(b: Builder, sums: Value, inputs: Value, weights: Value) -> Value:
    """sums += the dot product of two int16 inputs and two int16 weights, in each 32-bit lane."""
    if ISA.dot == "pairs":
        return emit_pair_term(b, inputs, weights, sums)
    return b.add(sums, b.add(*_low_and_high(b, b.mul(inputs, weights), INT32S, True)))  # one product fits in 16 bits


def _add_wide_step(b: Builder, tile: Tile, starts: list[Value], rows: Rows, weights: Floats) -> Tile:
    """Add one quad in int32: its even bytes, then its odd ones, since both at once would spill registers."""
    sums = {cell: b.bitcast(emit_cell(b, tile, *cell), INT32S) for cell in CELLS}
    for (first, start), half in product(enumerate(starts), (0, 1)):
        columns = range(first, VECTORS, len(starts))
        loaded = ((column, emit_load(b, advance(b, weights, column * LANES))) for column in columns)
        vectors = {column: _low_and_high(b, vector, INT16S, True)[half] for column, vector in loaded}
        for row in range(ROWS):
            quad = emit_splat(b, b.load(tile_ops.emit_row(b, start, rows, row)))
            inputs = _low_and_high(b, quad, INT16S, False)[half]
            for column in columns:
                sums[row, column] = _add_wide_pairs(b, sums[row, column], inputs, vectors[column])
    return tile_ops.emit_tile(b, lambda row, column: b.bitcast(sums[row, column], VECTOR))


@primitive
def add_wide_quad(b: Builder, tile: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """As `add_quad`, for weights of any size. The tile holds int32 sums, so it needs no flushing."""
    return _add_wide_step(b, tile, [x], rows, weights)


@primitive
def add_grouped_wide_quad(
    b: Builder, tile: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats
) -> Tile:
    starts = [tile_ops.emit_column(b, x, columns, column) for column in range(VECTORS)]
    return _add_wide_step(b, tile, starts, rows, weights)


@primitive
def run_squared_norm(b: Builder, x: Floats, rows: Rows) -> int:
    """The largest sum of squares of the inputs that `add_run` would combine in any one int16 sum."""
    count, largest = 4 * RUN_QUADS, ir.Constant(ir.VectorType(I32, 2), None)
    run = ir.VectorType(INT8S.element, count)
    for row in range(ROWS):
        inputs = b.load(b.bitcast(tile_ops.emit_row(b, x, rows, row), run.as_pointer()), align=4, typ=run)
        inputs = b.zext(inputs, ir.VectorType(I32, count))
        squares = b.mul(inputs, inputs)
        sums = b.add(*(simd.emit_shuffle(b, squares, squares, range(start, count, 2)) for start in (0, 1)))
        while (half := sums.type.count // 2) > 1:
            sums = b.add(*(simd.emit_shuffle(b, sums, sums, range(start, start + half)) for start in (0, half)))
        largest = call(b, "llvm.smax.v2i32", largest.type, largest, sums)
    return cast(int, b.zext(call(b, "llvm.vector.reduce.smax.v2i32", I32, largest), I64))


@primitive
def store_totals(b: Builder, totals: Floats, tile: Tile) -> None:
    for row, column in CELLS:
        simd.emit_store(b, advance(b, totals, row * PANEL + column * LANES), emit_cell(b, tile, row, column))


@primitive
def flush_sums16(b: Builder, totals: Floats, tile: Tile) -> Tile:
    """Add a tile of int16 sums to the int32 `totals`, and return it zeroed. With int32 sums, does nothing."""
    if not INT16_SUMS:
        return tile
    for row, column in CELLS:
        place = advance(b, totals, row * PANEL + column * LANES)
        total = b.add(b.bitcast(emit_load(b, place), INT32S), _widened(b, emit_cell(b, tile, row, column)))
        simd.emit_store(b, place, b.bitcast(total, VECTOR))
    return cast(Tile, ir.Constant(cast(Value, tile).type, None))
