"""C entry points: every kernel takes the same three machine words, so that one loop can call any."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, get_type_hints

from llvmlite import ir
from numba import cfunc, types

from resrun.kernels.intrinsics.primitive import F32, NUMBA_TYPES, Builder, Value, advance, primitive
from resrun.kernels.pointer import Floats, Ints


def c_function(function: Callable[..., Any]) -> Any:
    """Compile `function` with C's calling convention and the signature that its annotations give."""
    *parameters, result = (NUMBA_TYPES[hint] for hint in get_type_hints(function).values())
    return cfunc(result(*parameters), error_model="numpy")(function)


def kernel_entry(kernel: Callable[..., None], arguments: type) -> Any:
    """Wrap `kernel` in a C function that decodes its `arguments` tuple from 64-bit words, one per field."""
    _declare(arguments)

    def emit(b: Builder, words: Ints) -> Any:
        return _read(b, arguments, (b.load(advance(b, words, index)) for index in count()))

    emit.__annotations__["return"] = arguments
    unpack = primitive(emit)

    def entry(words: Ints, task: int, scratch: Floats) -> None:
        kernel(unpack(words), task, scratch)

    return c_function(entry)


def _declare(annotation: type) -> Any:
    if annotation not in NUMBA_TYPES:
        fields = [_declare(hint) for hint in get_type_hints(annotation).values()]
        NUMBA_TYPES[annotation] = types.BaseTuple.from_types(fields, annotation)
    return NUMBA_TYPES[annotation]


def _read(b: Builder, annotation: Any, words: Iterator[Value]) -> Value:
    """Emit the IR that builds a value of type `annotation` from the next `words`."""
    if annotation is int:
        return next(words)
    if annotation is float:
        return b.fptrunc(b.bitcast(next(words), ir.DoubleType()), F32)
    if annotation == Floats:
        return b.inttoptr(next(words), F32.as_pointer())
    fields = [_read(b, hint, words) for hint in get_type_hints(annotation).values()]
    uniform = isinstance(NUMBA_TYPES[annotation], types.NamedUniTuple)
    layout = ir.ArrayType(fields[0].type, len(fields)) if uniform else ir.LiteralStructType([f.type for f in fields])
    result = ir.Constant(layout, ir.Undefined)
    for index, field in enumerate(fields):
        result = b.insert_value(result, field, index)
    return result
