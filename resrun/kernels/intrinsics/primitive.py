"""Declaring functions that kernels can call: in Numba (`jit`), or as LLVM IR (`primitive`)."""

import operator
from collections.abc import Callable
from inspect import getmembers, isfunction
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, get_type_hints

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, register_jitable

from resrun.kernels import layouts
from resrun.kernels.pointer import Floats, Ints

P = ParamSpec("P")
R = TypeVar("R")
Builder = Any  # llvmlite is untyped
Value = Any

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()

# The Numba type behind each annotation.
NUMBA_TYPES: dict[object, Any] = {
    type(None): types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    Floats: types.CPointer(types.float32),
    Ints: types.CPointer(types.int64),
}


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function into its callers. Nothing in it may raise, so `range` takes constant steps only."""
    options = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Callable[P, R], njit(function, **options))


def primitive(emit: Callable[Concatenate[Builder, P], R], spelled: object = None) -> Callable[P, R]:
    """Let kernels call `emit` as an intrinsic, or through the operator `spelled`.

    `emit` runs at compile time, on an IR builder and IR values. Its annotations give the Numba signature.
    """
    hints = get_type_hints(emit)
    result = NUMBA_TYPES[hints.pop("return")]
    signature = result(*(NUMBA_TYPES[hint] for hint in list(hints.values())[1:]))
    key = spelled or emit
    infer_global(key, types.Function(type(emit.__name__, (ConcreteTemplate,), {"key": key, "cases": [signature]})))

    def lower(context: Any, builder: Builder, _: object, values: list[Value]) -> Value:
        value = cast(Any, emit)(builder, *values)
        return context.get_dummy_value() if value is None else value

    lower_builtin(key, *signature.args)(lower)
    return cast(Callable[P, R], emit)


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def advance(b: Builder, pointer: Value, elements: Value) -> Value:
    return b.gep(pointer, [I64(elements) if isinstance(elements, int) else elements])


def _advance_floats(b: Builder, pointer: Floats, elements: int) -> Floats:
    return cast(Floats, advance(b, pointer, elements))


def _advance_ints(b: Builder, pointer: Ints, elements: int) -> Ints:
    return cast(Ints, advance(b, pointer, elements))


def _distance(b: Builder, end: Floats, start: Floats) -> int:
    return cast(int, b.ashr(b.sub(b.ptrtoint(end, I64), b.ptrtoint(start, I64)), I64(2)))


primitive(_advance_floats, operator.add)
primitive(_advance_ints, operator.add)
primitive(_distance, operator.sub)


@primitive
def float32(b: Builder, value: float) -> float:
    """Cast to float32. Numba types a literal as float64, which would promote the whole expression."""
    return value


@primitive
def present(b: Builder, pointer: Floats) -> bool:
    return cast(bool, cgutils.is_not_null(b, pointer))


@primitive
def as_ints(b: Builder, pointer: Floats) -> Ints:
    return cast(Ints, b.bitcast(pointer, I64.as_pointer()))


@primitive
def floats_at(b: Builder, address: int) -> Floats:
    return cast(Floats, b.inttoptr(address, F32.as_pointer()))


def _carve(context: object, start: Any, layout: Any) -> Any:
    """`carve(scratch, layout)` returns a pointer to each region of a layout from `layouts`."""
    kinds = [NUMBA_TYPES[Floats if isinstance(region, types.Integer) else Ints] for region in layout]

    def emit(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
        at, pointers = values[0], []
        for kind, size in zip(kinds, cgutils.unpack_tuple(b, values[1]), strict=True):
            pointers.append(b.bitcast(at, context.get_value_type(kind)))
            at = advance(b, pointers[-1], size if kind == start else b.extract_value(size, 0))
        return context.make_tuple(b, signature.return_type, pointers)

    return types.Tuple(kinds)(start, layout), emit


carve: Callable[[Floats, layouts.Layout], Any] = intrinsic(_carve)
for _, _function in getmembers(layouts, isfunction):  # lets kernels call these plain Python functions
    register_jitable(error_model="numpy", forceinline=True)(_function)


def emit_prefetch(b: Builder, pointer: Value, locality: int) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


@primitive
def prefetch(b: Builder, pointer: Floats) -> None:
    """Prefetch a cache line into L2. Any address is safe."""
    emit_prefetch(b, pointer, locality=2)
