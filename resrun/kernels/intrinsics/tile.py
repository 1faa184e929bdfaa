"""The register tile: ROWS x PANEL sums that stay in registers while a product is accumulated."""

import operator
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Self, cast

from llvmlite import ir

from resrun.kernels.intrinsics.halves import (
    PARTS,
    PER_FLOAT,
    emit_activation_at,
    emit_factors,
    emit_load_activations,
    emit_part,
    emit_store_activations,
    emit_term,
)
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, emit_prefetch, primitive
from resrun.kernels.intrinsics.simd import (
    ISA,
    LANES,
    VECTOR,
    declare_value_type,
    emit_array,
    emit_assembly,
    emit_load,
    emit_relu,
    emit_store,
    whole_or_part,
)
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import Floats, Ints

ROWS, VECTORS, PANEL = ISA.tile_rows, ISA.tile_vectors, ISA.panel
UNROLL = 4
LANEWISE = not (ISA.pairs or ISA.integers)  # a lane of those holds several channels
TILE = ir.ArrayType(VECTOR, ROWS * VECTORS)
CELLS = [(row, column) for row in range(ROWS) for column in range(VECTORS)]


class Tile:
    """ROWS x VECTORS vectors."""

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...


class Rows:
    """One offset for each of a tile's rows, held in registers."""


class ColumnOffsets:
    """One offset for each of a tile's vectors, held in registers."""


declare_value_type(Tile, TILE)
declare_value_type(Rows, ir.ArrayType(I64, ROWS))
declare_value_type(ColumnOffsets, ir.ArrayType(I64, VECTORS))


def emit_tile(b: Builder, cell: Callable[[int, int], Value]) -> Tile:
    return cast(Tile, emit_array(b, [cell(row, column) for row, column in CELLS]))


def emit_cell(b: Builder, tile: Tile, row: int, column: int) -> Value:
    return b.extract_value(tile, row * VECTORS + column)


def emit_row(b: Builder, base: Floats, rows: Rows, row: int) -> Value:
    return advance(b, base, b.extract_value(rows, row))


def emit_column(b: Builder, base: Floats, columns: ColumnOffsets, column: int) -> Value:
    """Hidden from LLVM, which would keep an address for each cell of the tile, and spill them."""
    start = advance(b, base, b.extract_value(columns, column))
    return emit_assembly(b, "", "=r,0", start.type, start)


def _place(b: Builder, base: Floats, rows: Rows, cell: tuple[int, int], count: Value, rounded: bool) -> list[Value]:
    """Where a cell is, and how many of its row's `count` values are left for it."""
    move, start = emit_activation_at if rounded else advance, cell[1] * LANES
    place = move(b, move(b, base, b.extract_value(rows, cell[0])), start)
    return [place, None if count is None else b.sub(count, I64(start))]


@primitive
def read_rows(b: Builder, offsets: Ints) -> Rows:
    return cast(Rows, emit_array(b, [b.load(advance(b, offsets, row)) for row in range(ROWS)]))


@primitive
def spaced_rows(b: Builder, step: int) -> Rows:
    return cast(Rows, emit_array(b, [b.mul(step, I64(row)) for row in range(ROWS)]))


@primitive
def read_columns(b: Builder, offsets: Ints) -> ColumnOffsets:
    return cast(ColumnOffsets, emit_array(b, [b.load(advance(b, offsets, column)) for column in range(VECTORS)]))


@primitive
def zero_tile(b: Builder) -> Tile:
    return cast(Tile, ir.Constant(TILE, None))


def _load(b: Builder, base: Floats, rows: Rows, count: int, rounded: bool) -> Tile:
    read = emit_load_activations if rounded else emit_load

    def emit(limit: Value) -> Tile:
        return emit_tile(b, lambda row, column: read(b, *_place(b, base, rows, (row, column), limit, rounded)))

    return cast(Tile, whole_or_part(b, count, PANEL, emit))


def _store(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int, rounded: bool) -> None:
    def emit(limit: Value) -> None:
        for cell in CELLS:
            place, left = _place(b, base, rows, cell, limit, rounded)
            (emit_store_activations if rounded else emit_store)(b, place, emit_cell(b, tile, *cell), left)

    whole_or_part(b, count, PANEL, emit)


def _prefetch(b: Builder, base: Floats, rows: Rows, rounded: bool) -> None:
    for cell in CELLS:
        if cell[1] * LANES % (LINE * PER_FLOAT**rounded) == 0:
            emit_prefetch(b, _place(b, base, rows, cell, None, rounded)[0], locality=3)


@primitive
def load_tile(b: Builder, base: Floats, rows: Rows, count: int) -> Tile:
    """Read at most `count` floats of each row."""
    return _load(b, base, rows, count, rounded=False)


@primitive
def store_tile(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int) -> None:
    """Write at most `count` floats of each row."""
    _store(b, base, rows, tile, count, rounded=False)


@primitive
def prefetch_tile(b: Builder, base: Floats, rows: Rows) -> None:
    _prefetch(b, base, rows, rounded=False)


@primitive
def prefetch_line(b: Builder, base: Floats, rows: Rows) -> None:
    """One for each row."""
    for row in range(ROWS):
        emit_prefetch(b, emit_row(b, base, rows, row), locality=3)


@primitive
def load_rounded_tile(b: Builder, base: Floats, rows: Rows, count: int) -> Tile:
    return _load(b, base, rows, count, rounded=True)


@primitive
def store_rounded_tile(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int) -> None:
    _store(b, base, rows, tile, count, rounded=True)


@primitive
def prefetch_rounded_tile(b: Builder, base: Floats, rows: Rows) -> None:
    _prefetch(b, base, rows, rounded=True)


@primitive
def relu_tile(b: Builder, tile: Tile) -> Tile:
    return emit_tile(b, lambda row, column: emit_relu(b, emit_cell(b, tile, row, column)))


def _add_tiles(b: Builder, x: Tile, y: Tile) -> Tile:
    return emit_tile(b, lambda row, column: b.fadd(emit_cell(b, x, row, column), emit_cell(b, y, row, column)))


def _multiply_tiles(b: Builder, x: Tile, y: Tile) -> Tile:
    return emit_tile(b, lambda row, column: b.fmul(emit_cell(b, x, row, column), emit_cell(b, y, row, column)))


primitive(_add_tiles, operator.add)
primitive(_multiply_tiles, operator.mul)


def _add_steps(
    b: Builder, sums: Tile, weights: Floats, depth: int, factor: Callable[[int, int, int], Value], width: int = PANEL
) -> Tile:
    """`factor` takes a row, a step and a part."""
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    for k, part in product(range(depth), PARTS):
        starts = range(k * PANEL, k * PANEL + width, LANES)
        vectors = [emit_part(b, emit_load(b, advance(b, weights, start)), part) for start in starts]
        for row in range(ROWS):
            own = factor(row, k, part)
            for column, vector in enumerate(vectors):
                cells[row, column] = emit_term(b, own, vector, cells[row, column])
    return emit_tile(b, lambda row, column: cells[row, column])


def _add_along_rows(
    b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats, depth: int, width: int = PANEL
) -> Tile:
    factors = [emit_factors(b, emit_row(b, x, rows, row), depth) for row in range(ROWS)]
    return _add_steps(b, sums, weights, depth, lambda row, k, part: factors[row](k, part), width)


@primitive
def add_product(b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """sums[r, :] += x[rows[r]] * weights[:PANEL]"""
    return _add_along_rows(b, sums, x, rows, weights, 1)


@primitive
def add_products(b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """UNROLL steps of `add_product`."""
    return _add_along_rows(b, sums, x, rows, weights, UNROLL)


@primitive
def add_half_products(b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
    """The same for the first half of the panel."""
    return _add_along_rows(b, sums, x, rows, weights, UNROLL, PANEL // 2)


@primitive
def add_outer_product(b: Builder, sums: Tile, x: Floats, weights: Floats) -> Tile:
    """sums[r, :] += x[r] * weights[:PANEL]"""
    factor = emit_factors(b, x, ROWS)
    return _add_steps(b, sums, weights, 1, lambda row, _, part: factor(row, part))


def _add_by_vector(
    b: Builder, sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats, depth: int
) -> Tile:
    """One vector of the tile after another, so that few addresses are in registers at once."""
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    starts = [emit_column(b, x, columns, column) for column in range(VECTORS)]  # between products, they cause spills
    for column, start in enumerate(starts):
        factors = [emit_factors(b, emit_row(b, start, rows, row), depth) for row in range(ROWS)]
        for k, part in product(range(depth), PARTS):
            vector = emit_part(b, emit_load(b, advance(b, weights, k * PANEL + column * LANES)), part)
            for row in range(ROWS):
                cells[row, column] = emit_term(b, factors[row](k, part), vector, cells[row, column])
    return emit_tile(b, lambda row, column: cells[row, column])


@primitive
def add_grouped_product(b: Builder, sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats) -> Tile:
    """As `add_product`, but vector v takes its factor from x[rows[r] + columns[v]]."""
    return _add_by_vector(b, sums, x, rows, columns, weights, 1)


@primitive
def add_grouped_products(
    b: Builder, sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats
) -> Tile:
    """LANES steps of `add_grouped_product`."""
    return _add_by_vector(b, sums, x, rows, columns, weights, LANES)


def _add_lanewise(b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats, steps: range, count: Value) -> Tile:
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    for column, k in product(range(VECTORS), steps):
        vector = emit_load(b, advance(b, weights, k * PANEL + column * LANES))
        partners = ir.Constant(ir.VectorType(I32, LANES), [lane ^ k for lane in range(LANES)])
        for row in range(ROWS):
            inputs = emit_load(b, *_place(b, x, rows, (row, column), count, rounded=False))
            cells[row, column] = emit_term(b, b.shuffle_vector(inputs, inputs, partners), vector, cells[row, column])
        emit_assembly(b, "", "~{memory}", ir.VoidType())  # else LLVM keeps the inputs for the next step, and spills
    return emit_tile(b, lambda row, column: cells[row, column])


@primitive
def add_lanewise_products(
    b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats, depth: int, count: int
) -> Tile:
    """sums[r, c] += x[rows[r] + (c ^ k)] * weights[k, c], for `count` columns and k below a power of two."""
    if not LANEWISE:
        return sums

    def emit(limit: Value) -> Tile:
        total, first = _add_lanewise(b, sums, x, rows, weights, range(1), limit), 1
        while 2 * first < LANES:
            before = b.block
            with b.if_then(b.icmp_signed(">", depth, I64(first))):
                more, after = _add_lanewise(b, total, x, rows, weights, range(first, 2 * first), limit), b.block
            merged = b.phi(TILE)
            merged.add_incoming(total, before)
            merged.add_incoming(more, after)
            total, first = merged, 2 * first
        return total

    return cast(Tile, whole_or_part(b, count, PANEL, emit))
