"""Ops that make constants, and those that only shape arithmetic needs."""

import math

import numpy as np

from resrun.errors import ModelError
from resrun.models.formats.onnx.file import Body
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import FOLDING_BYTES, Integers, Translator
from resrun.models.formats.onnx.values import Constant, Value, checked_shape

_FUNCTIONS = {
    "And": "logical_and",
    "Ceil": "ceil",
    "Equal": "equal",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mod": "mod",
    "Not": "logical_not",
    "Or": "logical_or",
    "Where": "where",
}


@rule("Constant")
def constant(
    t: Translator,
    *,
    value: Constant | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    if value_float is not None or value_floats is not None:
        return Constant.of(np.array(value_floats if value_float is None else value_float, np.float32))
    if isinstance(value, Constant):
        return value
    return Constant.of(np.array(value_ints if value_int is None else value_int, np.int64))


@rule("Shape")
def shape(t: Translator, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return Constant.of(np.array(x.shape[start:end], np.int64))


@rule("Size")
def size(t: Translator, x: Value) -> Value:
    return Constant.of(np.int64(math.prod(x.shape)))


@rule("ConstantOfShape", constant=True)
def constant_of_shape(t: Translator, sizes: Integers, *, value: Constant | None = None) -> Value:
    return Constant.of(0.0 if value is None else t.array(value).reshape(()), t.integers(sizes))


@rule("Range", constant=True)
def arange(t: Translator, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (t.array(value).item() for value in (start, limit, delta))
    (count,) = checked_shape((max(0, math.ceil((last - first) / step)),))
    t.allowance.spend(0, FOLDING_BYTES * count)
    return t.constant((first + step * np.arange(count)).astype(start.dtype))


@rule(*_FUNCTIONS, constant=True)
def function(t: Translator, *inputs: Value, fmod: int = 0) -> Value:
    count = math.prod(checked_shape(np.broadcast_shapes(*(value.shape for value in inputs))))
    t.allowance.spend(0, FOLDING_BYTES * count)
    apply = getattr(np, "fmod" if fmod else _FUNCTIONS[t.layer.op])
    if len(inputs) != getattr(apply, "nin", 3):  # NumPy would take one more as the place for the result
        raise ModelError(f"it cannot have {len(inputs)} inputs")
    return t.constant(apply(*map(t.array, inputs)))


@rule("If", constant=True)
def branch(t: Translator, condition: Value, *, then_branch: Body, else_branch: Body) -> Body:
    return then_branch if t.array(condition).item() else else_branch
