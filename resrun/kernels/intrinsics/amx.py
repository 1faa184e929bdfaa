"""Intel AMX. Four of its tile registers hold a 32x32 square of sums, two the left operand, and two the right.

The registers are fixed in inline assembly, and belong to one task from `configure_amx` to `release_amx`.
"""

from llvmlite import ir
from numba.core import cgutils

from resrun.kernels.intrinsics.bfloat16 import BITS
from resrun.kernels.intrinsics.primitive import I32, I64, Builder, Value, advance, primitive
from resrun.kernels.intrinsics.simd import ISA, emit_assembly, emit_load, emit_store
from resrun.kernels.isa import MATRIX
from resrun.kernels.pointer import Floats

SETTINGS = ir.VectorType(ir.IntType(8), 64)
PRODUCT = "tdpbf16ps" if ISA.product_dtype == "bfloat16" else "tdpbusd"
QUARTERS = (0, 0), (0, 1), (1, 0), (1, 1)


def _emit(b: Builder, text: str, *operands: Value) -> None:
    emit_assembly(b, text, ",".join([*"r" * len(operands), "~{memory}"]), ir.VoidType(), *operands)


def _load(b: Builder, register: int, start: Value, pitch: Value, hint: str = "") -> None:
    _emit(b, f"tileloadd{hint} ($0,$1,4), %tmm{register}", start, pitch)


def _quarter(b: Builder, start: Value, pitch: Value, row: int, column: int) -> Value:
    return advance(b, start, b.add(b.mul(pitch, I64(row * MATRIX)), I64(column * MATRIX)))


@primitive
def configure_amx(b: Builder, step: int) -> None:
    """Set the registers' shapes, so that each product sums over `step` 32-bit words, at most MATRIX."""
    settings, place = SETTINGS([1] + [0] * 63), cgutils.alloca_once(b, SETTINGS)
    shapes = [(I64(MATRIX), I64(MATRIX))] * 4 + [(I64(MATRIX), step)] * 2 + [(step, I64(MATRIX))] * 2
    for register, (rows, words) in enumerate(shapes):
        for at, value in (16 + 2 * register, b.mul(words, I64(4))), (48 + register, rows):
            settings = b.insert_element(settings, b.trunc(value, SETTINGS.element), I32(at))
    b.store(settings, place)
    _emit(b, "ldtilecfg ($0)", place)


@primitive
def release_amx(b: Builder) -> None:
    _emit(b, "tilerelease")


@primitive
def clear_square(b: Builder) -> None:
    for register in range(4):
        _emit(b, f"tilezero %tmm{register}")


@primitive
def add_square_products(b: Builder, rows: Floats, row_pitch: int, columns: Floats, column_pitch: int) -> None:
    """sums[r, c] += rows[r * row_pitch + k] * columns[k * column_pitch + c], for each word k of one step."""
    for register, (row, column) in enumerate(QUARTERS):
        if column == 0:
            _load(b, 4 + row, _quarter(b, rows, row_pitch, row, 0), row_pitch)
        if row == 0:  # the columns are read once, so the hint keeps them from evicting the rows from L1
            _load(b, 6 + column, _quarter(b, columns, column_pitch, 0, column), column_pitch, "t1")
        _emit(b, f"{PRODUCT} %tmm{6 + column}, %tmm{4 + row}, %tmm{register}")


@primitive
def load_square(b: Builder, sums: Floats, pitch: int) -> None:
    for register, quarter in enumerate(QUARTERS):
        _load(b, register, _quarter(b, sums, pitch, *quarter), pitch, "t1")


@primitive
def store_square(b: Builder, sums: Floats, pitch: int) -> None:
    for register, quarter in enumerate(QUARTERS):
        _emit(b, f"tilestored %tmm{register}, ($0,$1,4)", _quarter(b, sums, pitch, *quarter), pitch)


@primitive
def transpose(b: Builder, matrix: Floats, target: Floats, pitch: int) -> None:
    """Transpose 16x16 words into `target`. Each round interleaves the first half of the rows with the second."""
    rows, half = [emit_load(b, advance(b, matrix, row * MATRIX)) for row in range(MATRIX)], MATRIX // 2
    mixes = [BITS([start + lane // 2 + lane % 2 * MATRIX for lane in range(MATRIX)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [b.shuffle_vector(rows[row], rows[half + row], mix) for row in range(half) for mix in mixes]
    for row, vector in enumerate(rows):
        emit_store(b, advance(b, target, b.mul(pitch, I64(row))), vector)
