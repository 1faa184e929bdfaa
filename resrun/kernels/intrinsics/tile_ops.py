"""The register tile: ROWS x PANEL sums that stay in registers while a product is accumulated."""

from collections.abc import Callable
from itertools import product
from typing import cast

from llvmlite import ir

from resrun.kernels.intrinsics import bfloat16, simd
from resrun.kernels.intrinsics.bfloat16 import PARTS, PER_FLOAT
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, emit_prefetch, primitive
from resrun.kernels.intrinsics.simd import ISA, LANES, VECTOR, Vectors
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import Floats, Ints

ROWS, VECTORS, PANEL = ISA.tile_rows, ISA.tile_vectors, ISA.panel
UNROLL = 4
LANEWISE = ISA.product_dtype == "float32"  # in other dtypes, a lane holds several channels
TILE = ir.ArrayType(VECTOR, ROWS * VECTORS)
CELLS = [(row, column) for row in range(ROWS) for column in range(VECTORS)]


class Tile(Vectors):
    """ROWS x VECTORS vectors."""


class Rows:
    """One offset for each of a tile's rows, held in registers."""


class ColumnOffsets:
    """One offset for each of a tile's vectors, held in registers."""


simd.declare_vectors(Tile, len(CELLS))
simd.declare_value_type(Rows, ir.ArrayType(I64, ROWS))
simd.declare_value_type(ColumnOffsets, ir.ArrayType(I64, VECTORS))


def emit_tile(b: Builder, cell: Callable[[int, int], Value]) -> Tile:
    return cast(Tile, simd.emit_array(b, [cell(row, column) for row, column in CELLS]))


def emit_cell(b: Builder, tile: Tile, row: int, column: int) -> Value:
    return b.extract_value(tile, row * VECTORS + column)


def emit_row(b: Builder, base: Floats, rows: Rows, row: int) -> Value:
    return advance(b, base, b.extract_value(rows, row))


def emit_column(b: Builder, base: Floats, columns: ColumnOffsets, column: int) -> Value:
    """base + columns[column], hidden from LLVM, which would otherwise precompute every cell's address and spill."""
    start = advance(b, base, b.extract_value(columns, column))
    return simd.emit_assembly(b, "", "=r,0", start.type, start)


def _place(b: Builder, base: Floats, rows: Rows, cell: tuple[int, int], count: Value, is_bf16: bool) -> list[Value]:
    """The address of one vector of the tile, and how many of the row's `count` values remain from there."""
    move, start = bfloat16.emit_activation_at if is_bf16 else advance, cell[1] * LANES
    row = move(b, base, b.extract_value(rows, cell[0]))
    if count is None:
        return [move(b, row, start), None]
    # Even with an empty mask, an address in an unmapped page would cost hundreds of cycles.
    left = b.sub(count, I64(start))
    return [move(b, row, b.select(b.icmp_signed(">", left, I64(0)), I64(start), I64(0))), left]


@primitive
def read_rows(b: Builder, offsets: Ints) -> Rows:
    return cast(Rows, simd.emit_array(b, [b.load(advance(b, offsets, row)) for row in range(ROWS)]))


@primitive
def strided_rows(b: Builder, stride: int) -> Rows:
    return cast(Rows, simd.emit_array(b, [b.mul(stride, I64(row)) for row in range(ROWS)]))


@primitive
def read_columns(b: Builder, offsets: Ints) -> ColumnOffsets:
    return cast(ColumnOffsets, simd.emit_array(b, [b.load(advance(b, offsets, column)) for column in range(VECTORS)]))


@primitive
def zero_tile(b: Builder) -> Tile:
    return cast(Tile, ir.Constant(TILE, None))


def _load(b: Builder, base: Floats, rows: Rows, count: int, is_bf16: bool) -> Tile:
    read = bfloat16.emit_load_activations if is_bf16 else simd.emit_load

    def emit(limit: Value) -> Tile:
        return emit_tile(b, lambda row, column: read(b, *_place(b, base, rows, (row, column), limit, is_bf16)))

    return cast(Tile, simd.full_or_masked(b, count, PANEL, emit))


def _store(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int, is_bf16: bool) -> None:
    write = bfloat16.emit_store_activations if is_bf16 else simd.emit_store

    def emit_cells(cells: list[tuple[int, int]], limit: Value) -> None:
        for cell in cells:
            place, left = _place(b, base, rows, cell, limit, is_bf16)
            write(b, place, emit_cell(b, tile, *cell), left)

    def emit(limit: Value) -> None:
        if limit is None:
            return emit_cells(CELLS, None)
        for column in range(VECTORS):
            with b.if_then(b.icmp_signed(">", limit, I64(column * LANES))):
                emit_cells(CELLS[column::VECTORS], limit)
        return None

    simd.full_or_masked(b, count, PANEL, emit)


def _prefetch(b: Builder, base: Floats, rows: Rows, is_bf16: bool) -> None:
    for cell in CELLS:
        if cell[1] * LANES % (CACHE_LINE * PER_FLOAT**is_bf16) == 0:
            emit_prefetch(b, _place(b, base, rows, cell, None, is_bf16)[0], locality=3)


@primitive
def load_tile(b: Builder, base: Floats, rows: Rows, count: int) -> Tile:
    """Read at most `count` floats of each row."""
    return _load(b, base, rows, count, is_bf16=False)


@primitive
def store_tile(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int) -> None:
    """Write at most `count` floats of each row."""
    _store(b, base, rows, tile, count, is_bf16=False)


@primitive
def prefetch_tile(b: Builder, base: Floats, rows: Rows) -> None:
    _prefetch(b, base, rows, is_bf16=False)


@primitive
def prefetch_line(b: Builder, base: Floats, rows: Rows) -> None:
    """Prefetch one cache line for each of the tile's rows."""
    for row in range(ROWS):
        emit_prefetch(b, emit_row(b, base, rows, row), locality=3)


@primitive
def prefetch_activations(b: Builder, base: Floats, rows: Rows) -> None:
    """As `prefetch_line`, where `rows` counts activations of this build's dtype."""
    for row in range(ROWS):
        emit_prefetch(b, bfloat16.emit_activation_at(b, base, b.extract_value(rows, row)), locality=3)


@primitive
def load_bfloat16_tile(b: Builder, base: Floats, rows: Rows, count: int) -> Tile:
    return _load(b, base, rows, count, is_bf16=True)


@primitive
def store_bfloat16_tile(b: Builder, base: Floats, rows: Rows, tile: Tile, count: int) -> None:
    _store(b, base, rows, tile, count, is_bf16=True)


@primitive
def prefetch_bfloat16_tile(b: Builder, base: Floats, rows: Rows) -> None:
    _prefetch(b, base, rows, is_bf16=True)


@primitive
def spilled(b: Builder, vectors: Tile) -> Floats:
    """The tile in stack memory, as [row, column], for an epilogue that is too long to repeat for each vector."""
    return simd.emit_spill(b, vectors)


@primitive
def relu_tile(b: Builder, tile: Tile) -> Tile:
    return cast(Tile, simd.emit_each(b, simd.emit_relu, tile))


def _add_steps(
    b: Builder, sums: Tile, weights: Floats, depth: int, factor: Callable[[int, int, int], Value], width: int = PANEL
) -> Tile:
    """Add `depth` rank-1 products to the tile. `factor(row, k, part)` emits the broadcast input."""
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    for k, part in product(range(depth), PARTS):
        starts = range(k * PANEL, k * PANEL + width, LANES)
        vectors = [bfloat16.emit_part(b, simd.emit_load(b, advance(b, weights, start)), part) for start in starts]
        for row in range(ROWS):
            own = factor(row, k, part)
            for column, vector in enumerate(vectors):
                cells[row, column] = bfloat16.emit_term(b, own, vector, cells[row, column])
    return emit_tile(b, lambda row, column: cells[row, column])


def _products(depth: int, vectors: int) -> Callable[[Tile, Floats, Rows, Floats], Tile]:
    """sums[r, :] += x[rows[r] + k] * weights[k, :] for k below `depth`, in the panel's first few vectors."""

    def add(b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats) -> Tile:
        factors = [bfloat16.emit_factors(b, emit_row(b, x, rows, row), depth) for row in range(ROWS)]
        return _add_steps(
            b, sums, weights, depth, lambda row, k, part: factors[row](k, part), min(PANEL, vectors * LANES)
        )

    return primitive(add)


add_product, add_half_product = _products(1, VECTORS), _products(1, VECTORS // 2)
add_products_1, add_products_2, add_products_3, add_products = (_products(UNROLL, n) for n in (1, 2, 3, VECTORS))


def _outer_product(vectors: int) -> Callable[[Tile, Floats, Floats], Tile]:
    """sums[r, :] += x[r] * weights[:PANEL], in the panel's first few vectors."""

    def add(b: Builder, sums: Tile, x: Floats, weights: Floats) -> Tile:
        factor = bfloat16.emit_factors(b, x, ROWS)
        return _add_steps(b, sums, weights, 1, lambda row, _, part: factor(row, part), min(PANEL, vectors * LANES))

    return primitive(add)


add_outer_product_1, add_outer_product_2, add_outer_product_3, add_outer_product = map(
    _outer_product, (1, 2, 3, VECTORS)
)


def _add_by_vector(
    b: Builder, sums: Tile, x: Floats, rows: Rows, columns: ColumnOffsets, weights: Floats, depth: int
) -> Tile:
    """Add `depth` grouped products, one vector of columns at a time, so that few addresses are live at once."""
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    starts = [emit_column(b, x, columns, column) for column in range(VECTORS)]  # computed later, they would spill
    for column, start in enumerate(starts):
        factors = [bfloat16.emit_factors(b, emit_row(b, start, rows, row), depth) for row in range(ROWS)]
        for k, part in product(range(depth), PARTS):
            vector = bfloat16.emit_part(b, simd.emit_load(b, advance(b, weights, k * PANEL + column * LANES)), part)
            for row in range(ROWS):
                cells[row, column] = bfloat16.emit_term(b, factors[row](k, part), vector, cells[row, column])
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
    """Add the terms k in `steps` of `add_lanewise_products`. A shuffle gives each lane the input (lane xor k)."""
    cells = {cell: emit_cell(b, sums, *cell) for cell in CELLS}
    for column, k in product(range(VECTORS), steps):
        vector = simd.emit_load(b, advance(b, weights, k * PANEL + column * LANES))
        partners = ir.Constant(ir.VectorType(I32, LANES), [lane ^ k for lane in range(LANES)])
        for row in range(ROWS):
            inputs = simd.emit_load(b, *_place(b, x, rows, (row, column), count, is_bf16=False))
            shuffled = b.shuffle_vector(inputs, inputs, partners)
            cells[row, column] = bfloat16.emit_term(b, shuffled, vector, cells[row, column])
        simd.emit_assembly(b, "", "~{memory}", ir.VoidType())  # else LLVM keeps the inputs live, and spills
    return emit_tile(b, lambda row, column: cells[row, column])


@primitive
def add_lanewise_products(
    b: Builder, sums: Tile, x: Floats, rows: Rows, weights: Floats, depth: int, count: int
) -> Tile:
    """For narrow groups: sums[r, c] += x[rows[r] + (c ^ k)] * weights[k, c], for k below `depth`, a power of two."""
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

    return cast(Tile, simd.full_or_masked(b, count, PANEL, emit))
