"""SIMD vectors as Numba values, as wide as the instruction set's."""

import json
import operator
import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Self, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from resrun.kernels.intrinsics.primitive import F32, I32, I64, NUMBA_TYPES, Builder, Value, advance, call, primitive
from resrun.kernels.isa import COMPILED_ISA, InstructionSet, current_isa, host_features
from resrun.kernels.pointer import Floats

ISA = InstructionSet(**json.loads(os.environ[COMPILED_ISA])) if COMPILED_ISA in os.environ else current_isa()
LANES = ISA.lanes
VECTOR = ir.VectorType(F32, LANES)
ZEROS = ir.Constant(VECTOR, None)
EXPONENT_SHIFT = 1.5 * 2**23 + 127  # adding it rounds a float, and leaves a biased exponent in the low bits
EXP2_SERIES = 0.001326473895, 0.009671516716, 0.05550733581, 0.2402224243, 0.6931470037, 1  # minimax from -0.5 to 0.5
HAS_AVX512 = ISA.name == "avx512" and "+avx512dq" in host_features()
ALL_LANES, CURRENT_ROUNDING = ir.IntType(16)(-1), I32(4)


class Vector:
    """LANES floats in a register."""

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __sub__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...
        def __truediv__(self, other: Self) -> Self: ...


class Vectors:
    """Several vectors in registers. `declare_vectors` gives a subclass its size, and its + and * operators."""

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...


def declare_value_type(annotation: type, llvm_type: Any) -> None:
    numba_class = type(annotation.__name__, (types.Type,), {})
    register_model(numba_class)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, llvm_type))
    NUMBA_TYPES[annotation] = numba_class(annotation.__name__)


declare_value_type(Vector, VECTOR)


def _constant(value: float) -> Value:
    return ir.Constant(VECTOR, [float(value)] * LANES)


def emit_array(b: Builder, values: list[Value]) -> Any:
    array = ir.Constant(ir.ArrayType(values[0].type, len(values)), ir.Undefined)
    for index, value in enumerate(values):
        array = b.insert_value(array, value, index)
    return array


def emit_each(b: Builder, emit: Callable[..., Value], *operands: Value) -> Any:
    """Apply `emit(b, *vectors)` at each position of some `Vectors` of one type."""
    indices = range(operands[0].type.count)
    return emit_array(b, [emit(b, *(b.extract_value(each, index) for each in operands)) for index in indices])


def emit_spill(b: Builder, vectors: Value) -> Floats:
    """Store some `Vectors` on the stack."""
    place = cgutils.alloca_once(b, vectors.type)
    for index in range(vectors.type.count):
        b.store(b.extract_value(vectors, index), cgutils.gep_inbounds(b, place, 0, index))
    return cast(Floats, b.bitcast(place, F32.as_pointer()))


def emit_shuffle(b: Builder, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Pick lanes from the two vectors, which are numbered as if they were concatenated."""
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_splat(b: Builder, scalar: Value) -> Value:
    first = b.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined), scalar, I32(0))
    return b.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, LANES), None))


def first_lanes(b: Builder, count: Value) -> Value:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return b.icmp_signed("<", lanes, emit_splat(b, b.trunc(count, I32)))


def emit_load(b: Builder, pointer: Value, count: Value = None) -> Value:
    """Load a whole vector, or its first `count` lanes and then zeros."""
    pointer = b.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        return b.load(pointer, align=4)
    return call(b, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, pointer, I32(4), first_lanes(b, count), ZEROS)


def emit_store(b: Builder, pointer: Value, vector: Value, count: Value = None) -> None:
    pointer = b.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        b.store(vector, pointer, align=4)
    else:
        call(b, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, I32(4), first_lanes(b, count))


def full_or_masked(b: Builder, count: Value, whole: int, emit: Callable[[Value], Value]) -> Value:
    """Branch to `emit(None)` if `count` >= `whole`, else to the masked `emit(count)`, which is slow on some CPUs."""
    results = []
    with b.if_else(b.icmp_signed(">=", count, I64(whole)), likely=True) as branches:
        for branch, limit in zip(branches, (None, count), strict=True):
            with branch:
                results.append((emit(limit), b.block))
    if results[0][0] is None:
        return None
    merged = b.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return merged


def emit_fma(b: Builder, x: Value, y: Value, addend: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", VECTOR, x, y, addend)


def emit_assembly(b: Builder, text: str, constraints: str, result: Any, *operands: Value) -> Value:
    """Inline assembly, for an instruction that LLVM would not select, or would reorder until registers spilled."""
    return b.asm(ir.FunctionType(result, [each.type for each in operands]), text, constraints, operands, True)


def emit_relu(b: Builder, x: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, ZEROS), ZEROS, x)  # in this order NaN survives, as in PyTorch


@primitive
def splat(b: Builder, scalar: float) -> Vector:
    return cast(Vector, emit_splat(b, scalar))


@primitive
def load(b: Builder, pointer: Floats, count: int) -> Vector:
    """Read at most `count` floats. The other lanes are zero."""
    return cast(Vector, full_or_masked(b, count, LANES, lambda limit: emit_load(b, pointer, limit)))


@primitive
def load_strided(b: Builder, pointer: Floats, stride: int, count: int) -> Vector:
    """Gather at most `count` floats that are `stride` apart. The other lanes repeat the first."""

    def emit(limit: Value) -> Value:
        vector = ZEROS
        for lane in range(LANES):
            at = b.mul(stride, I64(lane))
            at = at if limit is None else b.select(b.icmp_signed("<", I64(lane), limit), at, I64(0))
            vector = b.insert_element(vector, b.load(advance(b, pointer, at)), I32(lane))
        return vector

    return cast(Vector, full_or_masked(b, count, LANES, emit))


@primitive
def store(b: Builder, pointer: Floats, vector: Vector, count: int) -> None:
    """Write at most `count` floats."""
    full_or_masked(b, count, LANES, lambda limit: emit_store(b, pointer, vector, limit))


@primitive
def fma(b: Builder, x: Vector, y: Vector, addend: Vector) -> Vector:
    return cast(Vector, emit_fma(b, x, y, addend))


@primitive
def relu(b: Builder, x: Vector) -> Vector:
    return cast(Vector, emit_relu(b, x))


@primitive
def at_most(b: Builder, x: Vector, bound: Vector) -> Vector:
    """As `minimum` in one instruction, for a bound that is not NaN."""
    return cast(Vector, b.select(b.fcmp_ordered(">", x, bound), bound, x))


@primitive
def absolute(b: Builder, x: Vector) -> Vector:
    return cast(Vector, call(b, f"llvm.fabs.v{LANES}f32", VECTOR, x))


@primitive
def maximum(b: Builder, best: Vector, x: Vector) -> Vector:
    """The larger of each pair, or NaN where either is."""
    larger, bits = b.select(b.fcmp_ordered(">", x, best), x, best), ir.VectorType(I32, LANES)
    spoilt = b.sext(b.fcmp_unordered("uno", x, x), bits)  # all ones, which is a NaN
    return cast(Vector, b.bitcast(b.or_(b.bitcast(larger, bits), spoilt), VECTOR))


@primitive
def minimum(b: Builder, best: Vector, x: Vector) -> Vector:
    return cast(Vector, b.select(b.or_(b.fcmp_ordered("<", x, best), b.fcmp_unordered("uno", x, x)), x, best))


@primitive
def add_lanes(b: Builder, x: Vector) -> float:
    """The sum of all lanes, by pairwise addition."""
    sums: Value = x
    while half := sums.type.count // 2:
        sums = b.fadd(*(emit_shuffle(b, sums, sums, range(start, start + half)) for start in (0, half)))
    return cast(float, b.extract_element(sums, I32(0)))


@primitive
def nearest(b: Builder, x: Vector) -> Vector:
    """Round to nearest, ties to even, for |x| < 2 ** 22. Before SSE4, `rint` would call the C library."""
    shift = _constant(1.5 * 2**23)
    return cast(Vector, b.fsub(b.fadd(x, shift), shift))


def _emit_power_of_two(b: Builder, exponent: Value) -> Value:
    integers = ir.VectorType(I32, LANES)
    bits = b.bitcast(b.fadd(exponent, _constant(EXPONENT_SHIFT)), integers)
    return b.bitcast(b.shl(bits, ir.Constant(integers, [23] * LANES)), VECTOR)


@primitive
def power_of_two(b: Builder, exponent: Vector) -> Vector:
    """2 ** exponent, for integers from -126 to 127."""
    return cast(Vector, _emit_power_of_two(b, exponent))


@primitive
def exp2(b: Builder, x: Vector) -> Vector:
    """2 ** x within 2e-7, as a power of two times a polynomial of the rest. It may be 0 or inf beyond 2 ** +-126."""
    if HAS_AVX512:
        rest = call(b, "llvm.x86.avx512.mask.reduce.ps.512", VECTOR, x, I32(8), ZEROS, ALL_LANES, CURRENT_ROUNDING)
    else:
        for test, bound in ("<", _constant(-127)), (">", _constant(128)):  # whose powers come out as 0 and inf
            x = b.select(b.fcmp_ordered(test, x, bound), bound, x)
        rest = b.fsub(x, b.fsub(b.fadd(x, _constant(EXPONENT_SHIFT)), _constant(EXPONENT_SHIFT)))
    series = reduce(lambda total, term: emit_fma(b, total, rest, term), map(_constant, EXP2_SERIES))
    if HAS_AVX512:
        operands = series, b.fsub(x, rest), ZEROS, ALL_LANES, CURRENT_ROUNDING
        return cast(Vector, call(b, "llvm.x86.avx512.mask.scalef.ps.512", VECTOR, *operands))
    return cast(Vector, b.fmul(series, _emit_power_of_two(b, x)))


@primitive
def square_root(b: Builder, x: Vector) -> Vector:
    return cast(Vector, call(b, f"llvm.sqrt.v{LANES}f32", VECTOR, x))


@primitive
def where_positive(b: Builder, test: Vector, x: Vector) -> Vector:
    """x in the lanes where `test` is above zero, else zero."""
    return cast(Vector, b.select(b.fcmp_ordered(">", test, ZEROS), x, ZEROS))


@primitive
def first_of(b: Builder, x: Vector, count: int) -> Vector:
    """x in its first `count` lanes, else zero."""
    return cast(
        Vector, full_or_masked(b, count, LANES, lambda n: x if n is None else b.select(first_lanes(b, n), x, ZEROS))
    )


@primitive
def where_equal(b: Builder, first: Vector, second: Vector, x: Vector) -> Vector:
    return cast(Vector, b.select(b.fcmp_ordered("==", first, second), x, ZEROS))


def _define_operator(kind: type, name: str, instruction: str) -> None:
    def emit(b: Builder, x: Value, y: Value) -> Value:
        return getattr(b, instruction)(x, y)

    def apply(b: Builder, x: Value, y: Value) -> Value:
        return emit(b, x, y) if kind is Vector else emit_each(b, emit, x, y)

    apply.__annotations__ |= dict.fromkeys(("x", "y", "return"), kind)
    primitive(apply, getattr(operator, name))


def declare_vectors(kind: type[Vectors], count: int) -> None:
    declare_value_type(kind, ir.ArrayType(VECTOR, count))
    _define_operator(kind, "add", "fadd")
    _define_operator(kind, "mul", "fmul")


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(Vector, _name, _instruction)
