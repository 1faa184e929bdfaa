"""Quantized ops, as float ones with the same rounding. `integer_layers` then moves what it can to the int8 kernels."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError
from resrun.graph.int8_ops import FLOAT, INT8, UINT8, UINT8_MAX
from resrun.graph.ops import require
from resrun.graph.tensor_ops import Binary
from resrun.models.formats.onnx.integer_values import as_integers, as_numbers
from resrun.models.formats.onnx.rules.elementwise import leaky_relu
from resrun.models.formats.onnx.rules.layers import gemm, matmul
from resrun.models.formats.onnx.rules.table import RULES, rule
from resrun.models.formats.onnx.rules.windows import conv, pool
from resrun.models.formats.onnx.storage import working_dtype
from resrun.models.formats.onnx.translator import Translator, checked_axis
from resrun.models.formats.onnx.values import Activation, Constant, Levels, Quantization, Value

ORT = "com.microsoft."  # the domain of ONNX Runtime's own ops
LEAST_SCALE = 1e-30
_ONE = Constant.of(1.0)

Given = Value | None


def _along(t: Translator, vector: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point, shaped to broadcast against x."""
    if len(vector.shape) > 1:
        return vector
    if math.prod(vector.shape) == 1:
        return t.reshape(vector, ())
    axis = checked_axis(axis, len(x.shape))
    require(vector.shape == (x.shape[axis],), f"{vector.shape} values do not fit axis {axis} of {x.shape}")
    return t.reshape(vector, vector.shape + (1,) * (len(x.shape) - axis - 1))


def _quantization(t: Translator, scale: Value, zero: Given, dtype: np.dtype[Any]) -> Quantization | None:
    """The per-tensor quantization, or None if the scale or the zero point is per channel or not constant."""
    factor, offset = t.scalar(scale), t.scalar(zero) if zero else 0
    if not factor or offset is None:
        return None
    return Quantization(factor, int(offset), dtype) if LEAST_SCALE < factor < math.inf else None


def _dequantized(t: Translator, x: Value, scale: Value, zero: Given, axis: int = 1) -> Value:
    """Dequantize: (x - zero) * scale."""
    if isinstance(x, Activation) and x.quantization and x.quantization == _quantization(t, scale, zero, x.dtype):
        return replace(x, quantization=None)
    scale, zero = (_along(t, each, x, axis) for each in (scale, zero or Constant.of(0)))
    if not (isinstance(x, Constant) and isinstance(scale, Constant) and isinstance(zero, Constant)):
        return t.binary("multiply", t.binary("subtract", as_numbers(t, x), as_numbers(t, zero)), scale)
    levels = Levels(x, t.array(zero), t.array(scale))
    require(np.broadcast_shapes(x.shape, zero.shape, scale.shape) == x.shape, "its scale does not fit its input")

    def fill(out: NDArray[Any]) -> None:
        out[...] = x.read()
        out -= levels.zero
        out *= levels.scale

    return Constant(x.shape, FLOAT, fill, levels)


def _quantized(
    t: Translator, x: Value, scale: Value, zero: Given, axis: int = 1, dtype: np.dtype[Any] = UINT8
) -> Value:
    """Quantize: x / scale, rounded, plus zero, clipped to the dtype."""
    if (dtype := zero.dtype if zero else dtype) not in (UINT8, INT8):
        raise ModelError(f"it quantizes to {dtype}, and resrun runs only int8 and uint8")
    lowest = int(np.iinfo(dtype).min)
    if isinstance(x, Activation) and (quantization := _quantization(t, scale, zero, dtype)):
        y = t.unary("round", as_numbers(t, x), quantization.scale, lowest - quantization.zero)
        assert isinstance(y, Activation)
        return replace(y, quantization=quantization)
    scale, zero = (_along(t, each, x, axis) for each in (scale, zero or Constant.of(0)))
    scaled = t.emit(Binary("divide"), x=as_numbers(t, x), other=scale)
    # Each rounding covers 256 values, and any of 511 may come into range with the zero point.
    whole = t.binary("add", t.unary("round", scaled, 1, 0), t.unary("round", scaled, 1, -UINT8_MAX))
    return as_integers(t.unary("round", t.binary("add", whole, as_numbers(t, zero)), 1, lowest), dtype)


def _require_no_blocks(block_size: int) -> None:
    if block_size:
        raise ModelError("it has a scale for each block, and resrun takes one for a tensor or for each channel")


@rule("QuantizeLinear", f"{ORT}QuantizeLinear", takes_integers=True, known=(1,))
def quantize_linear(
    t: Translator,
    x: Value,
    scale: Value,
    zero: Given = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    _require_no_blocks(block_size)
    return _quantized(t, x, scale, zero, axis, working_dtype(output_dtype) if output_dtype else UINT8)


@rule("DequantizeLinear", f"{ORT}DequantizeLinear", takes_integers=True, known=(1,))
def dequantize_linear(
    t: Translator,
    x: Value,
    scale: Value,
    zero: Given = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    _require_no_blocks(block_size)
    return _dequantized(t, x, scale, zero, axis)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(t: Translator, x: Value) -> list[Value]:
    """In a classifier each image has its own range, as it has in a batch of one."""
    axes = range(int(t.of_images), len(x.shape))
    least, most = t.unary("clip", t.reduce("min", x, axes), -math.inf, 0), t.reduce("max", x, axes)
    spread = t.binary("subtract", t.unary("clip", most, 0, math.inf), least)
    # An input of zeros gets a scale of 1.
    spread = t.binary("maximum", spread, t.unary("linear", spread, -1 / LEAST_SCALE, UINT8_MAX))
    scale = t.emit(Binary("divide"), x=spread, other=Constant.of(float(UINT8_MAX)))
    zero = t.unary("round", t.binary("divide", t.unary("linear", least, -1), scale), 1, 0)
    if not t.of_images:
        scale, zero = t.reshape(scale, ()), t.reshape(zero, ())
    return [_quantized(t, x, scale, zero := as_integers(zero, UINT8)), scale, zero]


def _filled(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """`inputs` padded with None to `count`, since a file may leave out trailing optional inputs."""
    return inputs + (None,) * (count - len(inputs))


@rule("ConvInteger", takes_integers=True, like=conv)
def conv_integer(
    t: Translator, x: Value, weight: Value, x_zero: Given = None, weight_zero: Given = None, **window: Any
) -> Value:
    return as_integers(
        conv(t, _dequantized(t, x, _ONE, x_zero), _dequantized(t, weight, _ONE, weight_zero, 0), **window), np.int32
    )


@rule("MatMulInteger", takes_integers=True)
def matmul_integer(t: Translator, a: Value, b: Value, a_zero: Given = None, b_zero: Given = None) -> Value:
    return as_integers(matmul(t, _dequantized(t, a, _ONE, a_zero, -2), _dequantized(t, b, _ONE, b_zero, -1)), np.int32)


@rule("QLinearConv", takes_integers=True, like=conv, known=(1, 4, 6))
def linear_conv(t: Translator, *inputs: Any, **window: Any) -> Value:
    x, x_scale, x_zero, weight, scale, zero, y_scale, y_zero, bias = _filled(inputs, 9)
    bias = bias and _dequantized(t, bias, t.binary("multiply", x_scale, scale), None, 0)
    y = conv(t, _dequantized(t, x, x_scale, x_zero), _dequantized(t, weight, scale, zero, 0), bias, **window)
    return _quantized(t, y, y_scale, y_zero)


@rule("QLinearMatMul", takes_integers=True, known=(1, 4, 6))
def linear_matmul(t: Translator, *inputs: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    y = matmul(t, _dequantized(t, a, a_scale, a_zero, -2), _dequantized(t, b, b_scale, b_zero, -1))
    return _quantized(t, y, y_scale, y_zero, -2)


@rule(f"{ORT}QGemm", takes_integers=True)
def linear_gemm(t: Translator, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = _filled(inputs, 9)
    c = c and _dequantized(t, c, t.binary("multiply", a_scale, b_scale), None, -1)
    a, b = _dequantized(t, a, a_scale, a_zero), _dequantized(t, b, b_scale, b_zero, 0 if transB else 1)
    y = gemm(t, a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantized(t, y, y_scale, y_zero) if y_scale else y


def _as_float_op(t: Translator, operands: tuple[Any, ...], y_scale: Value, y_zero: Given, **attributes: Any) -> Value:
    """Run a QLinear op as dequantize, its float op, quantize. `operands` are (value, scale, zero point) triples."""
    if attributes.pop("channels_last", 0):
        raise ModelError("ONNX Runtime has optimized it for one machine. Use the file from before that step")
    t.layer = replace(t.layer, op=t.layer.op.removeprefix(f"{ORT}QLinear"))
    reals = (_dequantized(t, *operands[start : start + 3]) for start in range(0, len(operands), 3))
    y = RULES[t.layer.op].translate(t, *reals, **attributes)
    assert isinstance(y, Activation | Constant)
    return _quantized(t, y, y_scale, y_zero, dtype=operands[0].dtype)


@rule(f"{ORT}QLinearAdd", f"{ORT}QLinearMul", takes_integers=True)
def linear_binary(t: Translator, *inputs: Any) -> Value:
    return _as_float_op(t, inputs[:6], *_filled(inputs[6:], 2))


@rule(f"{ORT}QLinearConcat", takes_integers=True)
def linear_concat(t: Translator, y_scale: Value, y_zero: Given, *operands: Any, axis: int) -> Value:
    return _as_float_op(t, operands, y_scale, y_zero, axis=axis)


@rule(f"{ORT}QLinearAveragePool", f"{ORT}QLinearGlobalAveragePool", takes_integers=True, like=pool)
def linear_pool(t: Translator, *inputs: Any, channels_last: int = 0, **window: Any) -> Value:
    return _as_float_op(t, inputs[:3], *_filled(inputs[3:], 2), channels_last=channels_last, **window)


@rule(f"{ORT}QLinearSigmoid", f"{ORT}QLinearLeakyRelu", takes_integers=True, like=leaky_relu)
def linear_activation(t: Translator, *inputs: Any, **slope: Any) -> Value:
    return _as_float_op(t, inputs[:3], *_filled(inputs[3:], 2), **slope)


@rule(f"{ORT}QLinearSoftmax", takes_integers=True)
def linear_softmax(t: Translator, *inputs: Any, opset: int, axis: int = -1) -> Value:
    files, t.opset = t.opset, opset
    y = _as_float_op(t, inputs[:3], *_filled(inputs[3:], 2), axis=axis)
    t.opset = files
    return y
