"""The pass that inserts casts. Every kernel call goes through it, so no kernel reads a buffer of the wrong dtype."""

from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from resrun.graph.int8_ops import FLOAT
from resrun.graph.passes.bfloat16 import DType
from resrun.kernels.pointer import Activations, Floats


def with_casts(arguments: Any, dtype: DType, cast: Callable[[Floats, DType], Floats]) -> Any:
    """The kernel's `arguments`, with each `Activations` field cast to `dtype` and each `Floats` field to float32."""
    fields = list(arguments)
    for index, annotation in _annotations(arguments.__class__):
        if isinstance(fields[index], tuple):
            fields[index] = with_casts(fields[index], dtype, cast)
        elif annotation in (Activations, Floats):
            fields[index] = cast(fields[index], dtype if annotation == Activations else FLOAT)
    return arguments._make(fields)


@cache
def _annotations(arguments: type) -> list[tuple[int, object]]:
    """The index and annotation of each field that is not a number."""
    hints = get_type_hints(arguments, include_extras=True).values()
    return [(index, hint) for index, hint in enumerate(hints) if hint not in (int, float)]
