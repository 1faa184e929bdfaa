"""Writing int8 layers in ONNX's QDQ form: float ops between DequantizeLinear and QuantizeLinear, which runtimes fuse.

Runtimes fuse only per-tensor activation scales. resrun's per-channel ones are already folded into the weights and the
epilogues, so each uint8 activation is written with a scale of 1.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import (
    MOST_RUN_SUM,
    SIGNED_ZERO_POINT,
    UINT8,
    Int8Conv,
    Quantize,
    Requantize,
    Unfold,
    is_int8,
    value_types,
)
from resrun.graph.ops import MaxPool, Shape, Window
from resrun.graph.tensor_ops import Unary
from resrun.models.formats.onnx.translator import TO_FIRST, TO_LAST
from resrun.models.formats.onnx.writer import Writer, window_attributes

QDQ_OPSET = 19  # the first whose DequantizeLinear onnx's own reference evaluator runs
LEAST_FUSED_ADD = 16  # channels. A narrower residual add is cheap in floats, which spares it a rounding
MOST_BIAS = 2**30  # in units of the sum's scale, which leaves int32 room for the sum
LEAST_SCALE = 1e-20  # a dead filter's scale is tiny, and runtimes multiply scales together in float32

Tensor = NDArray[Any]


class _Layer(NamedTuple):
    """A convolution of the ONNX value `x`. `name` is for its weight's initializer."""

    x: str
    name: str
    weight: Tensor
    scale: Tensor
    bias: Tensor
    op: Int8Conv


def original_weight(stored: Tensor, shape: Shape) -> Tensor:
    """An int8 layer's weight of this shape, from the initializer that `QdqWriter` made of it."""
    if stored.ndim == 2:
        stored = stored.reshape(*shape[2:], shape[1], shape[0]).transpose(3, 2, 0, 1)
    return np.ascontiguousarray(stored.astype(np.int16) - SIGNED_ZERO_POINT * (stored.dtype == UINT8), np.int8)


class QdqWriter(Writer):
    """Writes any graph. A uint8 activation is named for its DequantizeLinear. Some nodes go unused, for pruning."""

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor]) -> None:
        super().__init__(graph)
        self._weights, self._types = weights, value_types(graph)
        self._nhwc_forms: dict[str, str] = {}  # of the values that have one already
        self._is_int8 = is_int8(graph)
        self.opset = QDQ_OPSET if self._is_int8 else self.opset

    def _op(self, node: Node) -> None:
        x = node.inputs.get("x", "")
        match op := node.op:
            case Int8Conv():
                self._conv(node, op)
            case Unfold():
                picks = self._constant(op.picks(self._parameters[node.inputs["scale"]][0]), np.float32)
                y = self._add("Conv", self._scaled(x, node.inputs["scale"]), picks, **window_attributes(op.window))
                self._rounded(self._add("Add", y, self._real(SIGNED_ZERO_POINT)))
            case Quantize() | Requantize():
                is_nhwc = x in self._nhwc_forms
                y = self._scaled(self._nhwc_forms.get(x, x), node.inputs["scale"], is_nhwc)
                y = self._add("Add", y, self._vector(node.inputs["bias"], is_nhwc)) if "bias" in node.inputs else y
                self._finish(node, y, is_nhwc)
            case MaxPool() if self._types[x] == UINT8:
                self._rounded(self._add("MaxPool", x, **window_attributes(op.window)))
            case Unary() if x in self._nhwc_forms:  # OpenVINO does not cancel the transposes around a GELU
                self._unary(op, self._nhwc_forms[x])
                self._add("Transpose", self.nodes[-1].output[0], perm=TO_FIRST)
            case _:
                super()._op(node)
        last = self.nodes[-1]
        if self._is_int8 and last.op_type == "Transpose" and tuple(last.attribute[0].ints) == TO_FIRST:
            self._nhwc_forms[node.output] = last.input[0]

    def _conv(self, node: Node, op: Int8Conv) -> None:
        layer, residual = self._operands(node, op), node.inputs.get("residual", "")
        factors = self._weights[node.inputs["residual_scale"]] if residual else np.ones(1)
        if op.result == "codes" and not residual:
            self._rounded(self._as_conv(layer))
        elif (
            op.result == "codes"
            and self._types[residual] == UINT8
            and len(factors) >= LEAST_FUSED_ADD
            and factors.min() >= 0
        ):
            # A fused Add has one scale for each operand, so depthwise layers bring each channel to `unit` and back.
            # In that unit the residual is from 0 to 255, so a branch past 255 either way only saturates the sum.
            unit = np.maximum(factors, 1)
            branch = self._as_conv(layer._replace(scale=layer.scale / unit, bias=layer.bias / unit))
            total = self._add(
                "Add", self._rounded(branch, 2, SIGNED_ZERO_POINT), self._rescaled(residual, factors / unit)
            )
            self._rescaled(self._rounded(total), unit)
        elif op.groups > 1 or layer.x != node.inputs["x"]:
            self._finish(node, self._as_conv(layer), is_nhwc=False)
        else:  # The sum has no known range, and ONNX Runtime gets floats from an int8 MatMul, but not from a Conv.
            self._finish(node, self._as_matmul(layer), is_nhwc=True)

    def _operands(self, node: Node, op: Int8Conv) -> _Layer:
        """The layer as stored; or a stem and its Unfold, as the one convolution of the image that they were."""
        weight, scale, bias = (self._weights[node.inputs[role]] for role in ("weight", "scale", "bias"))
        layer = _Layer(node.inputs["x"], node.inputs["weight"], weight, scale, bias, op)
        source, (height, _), (stride, _) = self._layers[layer.x], op.window.kernel, op.window.stride
        column = Window((height, 1), (stride, 1), dilation=(op.window.dilation[0], 1))
        if not (isinstance(source.op, Unfold) and op.window == column and op.groups == 1):
            return layer
        row, picks = source.op.window, source.op.picks(self._parameters[source.inputs["scale"]][0])
        window = Window((height, row.kernel[1]), (stride, row.stride[1]), row.padding, column.dilation)
        return _Layer(
            self._rounded(self._scaled(source.inputs["x"], source.inputs["scale"]), zero=SIGNED_ZERO_POINT),
            f"{layer.name}:refolded",
            np.einsum("oih,icw->ochw", weight[..., 0], picks[:, :, 0]).astype(np.int8),
            scale,
            bias + SIGNED_ZERO_POINT * scale * weight.sum((1, 2, 3), np.float64),
            replace(op, window=window),
        )

    def _as_conv(self, layer: _Layer) -> str:
        scale = np.maximum(layer.scale, np.maximum(np.abs(layer.bias) / MOST_BIAS, LEAST_SCALE)).astype(np.float32)
        weight = self._weight(layer._replace(scale=scale), 0)
        bias = self._dequantized(self._constant(np.rint(layer.bias / scale), np.int32), scale)
        return self._add("Conv", layer.x, weight, bias, group=layer.op.groups, **window_attributes(layer.op.window))

    def _as_matmul(self, layer: _Layer) -> str:
        """The convolution as NHWC. One-hot depthwise layers do its im2col: runtimes take longer over slices."""
        (outputs, channels, *kernel), window = layer.weight.shape, layer.op.window
        if window == Window((1, 1)):
            patches = self._nhwc(layer.x)
        else:
            taps = np.eye(math.prod(kernel)).reshape(-1, *kernel)
            parts = [self._depthwise(layer.x, tap, np.ones(channels), window) for tap in taps]
            stacked = self._rounded(self._add("Concat", *parts, axis=1)) if len(parts) > 1 else parts[0]
            patches = self._add("Transpose", stacked, perm=TO_LAST)
        matrix = self._weight(layer._replace(weight=layer.weight.transpose(2, 3, 1, 0).reshape(-1, outputs)), 1)
        return self._add("Add", self._add("MatMul", patches, matrix), self._constant(layer.bias, np.float32))

    def _finish(self, node: Node, y: str, is_nhwc: bool) -> None:
        """Add the node's residual to the floats `y`, and convert them to its result."""
        if residual := node.inputs.get("residual"):
            residual = self._nhwc(residual) if is_nhwc else residual
            y = self._add("Add", y, self._scaled(residual, node.inputs["residual_scale"], is_nhwc))
        if self._types[node.output] == UINT8:
            y = self._rounded(y)
        elif isinstance(node.op, Int8Conv) and node.op.result == "rectified":
            y = self._add("Relu", y)
        if is_nhwc:
            self._add("Transpose", y, perm=TO_FIRST)

    def _weight(self, layer: _Layer, axis: int) -> str:
        """Without VNNI, runtimes add two int8 products in 16 bits, and saturate. Weights that could are made uint8."""
        weight = layer.weight
        zero = SIGNED_ZERO_POINT if layer.op.wide and np.abs(weight, dtype=np.int16).max() > MOST_RUN_SUM // 2 else 0
        self.constants[layer.name] = (weight.astype(np.int16) + zero).astype(np.uint8) if zero else weight
        return self._dequantized(layer.name, layer.scale, axis, zero)

    def _dequantized(self, integers: str, scale: Tensor, axis: int = 0, zero: int = 0) -> str:
        scales = self._constant(np.maximum(scale, LEAST_SCALE), np.float32)
        zeros = self._constant(np.full(len(scale), zero), self.constants[integers].dtype.type)
        return self._add("DequantizeLinear", integers, scales, zeros, axis=axis)

    def _rounded(self, x: str, scale: float = 1, zero: int = 0) -> str:
        grid = self._real(scale), self._constant(zero, np.uint8)
        return self._add("DequantizeLinear", self._add("QuantizeLinear", x, *grid), *grid)

    def _depthwise(self, x: str, taps: Tensor, scale: Tensor, window: Window) -> str:
        weight = self._dequantized(self._constant(np.tile(taps, (len(scale), 1, 1, 1)), np.int8), scale)
        return self._rounded(self._add("Conv", x, weight, group=len(scale), **window_attributes(window)))

    def _rescaled(self, x: str, factors: Tensor) -> str:
        return self._depthwise(x, np.ones((1, 1)), factors, Window((1, 1)))

    def _vector(self, name: str, is_nhwc: bool) -> str:
        return self._constant(self._weights[name].reshape((-1,) if is_nhwc else (-1, 1, 1)), np.float32)

    def _scaled(self, x: str, scale: str, is_nhwc: bool = False) -> str:
        return x if (self._weights[scale] == 1).all() else self._add("Mul", x, self._vector(scale, is_nhwc))

    def _nhwc(self, x: str) -> str:
        if x not in self._nhwc_forms:
            self._nhwc_forms[x] = self._add("Transpose", x, perm=TO_LAST)
        return self._nhwc_forms[x]
