"""Arithmetic and activations."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from resrun.errors import ModelError
from resrun.graph.int8_ops import FLOAT
from resrun.models.formats.onnx.integer_values import as_integers, as_numbers
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.storage import working_dtype
from resrun.models.formats.onnx.translator import Translator, checked_axis
from resrun.models.formats.onnx.values import Activation, Constant, Value

_UNARY: dict[str, tuple[str, float, float]] = {
    "Abs": ("abs", 0, 0),
    "Erf": ("erf", 0, 0),
    "Exp": ("exp", 0, 0),
    "HardSwish": ("hardswish", 0, 0),
    "Log": ("log", 0, 0),
    "Neg": ("linear", -1, 0),
    "Reciprocal": ("power", -1, 0),
    "Relu": ("clip", 0, math.inf),
    "Sigmoid": ("sigmoid", 0, 0),
    "Sqrt": ("power", 0.5, 0),
    "Tanh": ("tanh", 0, 0),
}
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "pow"}
_OF_MANY = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


@rule(*_UNARY)
def unary(t: Translator, x: Value) -> Value:
    function, alpha, beta = _UNARY[t.layer.op]
    return t.unary(function, x, alpha, beta)


@rule(*_BINARY)
def binary(t: Translator, x: Value, other: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    if broadcast and axis is not None:  # before opset 7, the second operand says where it lines up
        other = _from_axis(t, other, checked_axis(axis, len(x.shape)), len(x.shape))
    if x.dtype != FLOAT and isinstance(other, Activation):
        raise ModelError(f"it makes {x.dtype} of computed floats, and resrun runs only floats")
    return t.binary(_BINARY[t.layer.op], x, other)


def _from_axis(t: Translator, value: Value, axis: int, rank: int) -> Value:
    return t.reshape(value, value.shape + (1,) * (rank - axis - len(value.shape)))


@rule(*_OF_MANY)
def of_many(t: Translator, *inputs: Value) -> Value:
    result = reduce(partial(t.binary, _OF_MANY[t.layer.op]), inputs)
    return t.unary("linear", result, 1 / len(inputs)) if t.layer.op == "Mean" else result


@rule("LeakyRelu")
def leaky_relu(t: Translator, x: Value, *, alpha: float = 0.01) -> Value:
    return t.unary("leaky_relu", x, alpha)


@rule("PRelu")
def prelu(t: Translator, x: Value, slope: Value) -> Value:
    if t.opset < 7 and len(slope.shape) == 1:
        slope = _from_axis(t, slope, 1, len(x.shape))
    below = t.binary("multiply", t.unary("clip", x, -math.inf, 0), slope)
    return t.binary("add", t.unary("clip", x, 0, math.inf), below)


@rule("Clip")
def clip(t: Translator, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (
        bound if isinstance(bound, Activation | Constant) else Constant.of(default if bound is None else float(bound))
        for bound, default in ((min, -math.inf), (max, math.inf))
    )
    if (least := t.scalar(low)) is not None and (most := t.scalar(high)) is not None and least <= most:
        return t.unary("clip", x, least, most)
    return t.binary("minimum", t.binary("maximum", x, low), high)


@rule("HardSigmoid")
def hard_sigmoid(t: Translator, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:  # PyTorch's
        return t.unary("hardsigmoid", x)
    return t.unary("clip", t.unary("linear", x, alpha, beta), 0, 1)


@rule("Gelu")
def gelu(t: Translator, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return t.unary("gelu", x)
    if approximate != "tanh":
        raise ModelError(f"there is no approximation {approximate!r}")
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    gain = 2 * math.sqrt(2 / math.pi)
    slope = t.unary("linear", t.unary("power", x, 2), 0.044715 * gain, gain)
    return t.binary("multiply", x, t.unary("sigmoid", t.binary("multiply", x, slope)))


@rule("Identity")
def identity(t: Translator, x: Value) -> Value:
    return x


@rule("Dropout")
def dropout(
    t: Translator,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Constant | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> tuple[Value, Value]:
    if training_mode and t.array(training_mode).item() and not (isinstance(ratio, Constant) and t.scalar(ratio) == 0):
        raise ModelError("it drops values at random, as in training. Export the model after model.eval()")
    return x, Constant.of(True if t.opset >= 10 else 1.0, x.shape)


@rule("Cast", takes_integers=True)
def cast(t: Translator, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(t, x, working_dtype(to))


@rule("CastLike", takes_integers=True)
def cast_like(t: Translator, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(t, x, like.dtype)


def _converted(t: Translator, x: Value, dtype: np.dtype[Any]) -> Value:
    if x.dtype == dtype:  # every kind of float is float32 here
        return x
    is_lossless = dtype in (FLOAT, np.int32) or np.can_cast(x.dtype, dtype)
    if isinstance(x, Activation) and x.quantization and is_lossless:
        return as_numbers(t, x) if dtype == FLOAT else as_integers(as_numbers(t, x), dtype)
    if isinstance(x, Activation):
        raise ModelError(f"it turns computed floats into {dtype}, and resrun runs only floats")
    return t.constant(t.array(x).astype(dtype))
