"""Recognising the ConvInteger form in which releases exported an int8 layer, and fusing it into that layer again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from resrun.errors import ModelError
from resrun.graph.graph import Node
from resrun.graph.int8_ops import (
    FLOAT,
    INT8,
    MOST_RUN_SUM,
    SIGNED_ZERO_POINT,
    UINT8,
    Int8Conv,
    Quantize,
    Requantize,
    Unfold,
    run_sums,
)
from resrun.graph.ops import Op
from resrun.models.formats.onnx.file import Body, OnnxNode
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.rules.windows import conv, conv_window
from resrun.models.formats.onnx.translator import Translator
from resrun.models.formats.onnx.values import Activation, Constant, Value

OP = "resrun.Int8"
_QUANTIZE_SUFFIX = ":codes"  # ends the name of a layer's Quantize, so that a profile counts it with that layer


class _Int8Matcher:
    def __init__(self, body: Body) -> None:
        self._constants = body.constants
        self._producers = {layer.outputs[0]: layer for layer in body.layers if layer.outputs}

    def _inputs(self, value: str, op: str, count: int) -> tuple[str, ...]:
        """The inputs of the node that computes `value`. Raises KeyError unless it is `op` with `count` inputs."""
        layer = self._producers[value]
        if (layer.op, len(layer.inputs)) != (op, count) or layer.attributes not in ({}, {"to": 1}):
            raise KeyError(value)
        return layer.inputs

    def _holds(self, name: str, expected: Any) -> bool:
        return self._constants[name].size <= 3 and self._constants[name].read().tolist() == expected

    def _with_vector(self, value: str, op: str) -> tuple[str, str]:
        x, per_channel = self._inputs(value, op, 2)
        vector, sizes = self._inputs(per_channel, "Reshape", 2)
        if not self._holds(sizes, [-1, 1, 1]) or len(self._constants[vector].shape) != 1:
            raise KeyError(value)
        return x, vector

    def _scaled(self, value: str) -> tuple[str, str]:
        cast, scale = self._with_vector(value, "Mul")
        return self._inputs(cast, "Cast", 1)[0], scale

    def _operands(self, y: str) -> dict[str, str]:
        inputs = {}
        try:
            product, inputs["bias"] = self._with_vector(y, "Add")
        except KeyError:
            y, residual = self._inputs(y, "Add", 2)
            inputs["residual"], inputs["residual_scale"] = self._scaled(residual)
            product, inputs["bias"] = self._with_vector(y, "Add")
        inputs["x"], inputs["scale"] = self._scaled(product)
        return inputs

    def match(self, last: OnnxNode) -> OnnxNode:
        """The int8 layer whose exported nodes end with `last`. Raises KeyError if the pattern does not match."""
        y, result, window = last.outputs[0], "floats", dict[str, Any]()
        if last.op == "Relu":
            (y,), result = self._inputs(y, "Relu", 1), "rectified"
        elif last.op == "QuantizeLinear":
            (y, scale, zero), result = self._inputs(y, "QuantizeLinear", 3), "codes"
            own_zero = SIGNED_ZERO_POINT if self._producers[y].op == "Conv" else 0
            if not (self._holds(scale, 1) and self._holds(zero, own_zero) and self._constants[zero].dtype == UINT8):
                raise KeyError(y)
        if result == "codes" and (picking := self._producers[y]).op == "Conv" and len(picking.inputs) == 2:
            x, scale = self._with_vector(picking.inputs[0], "Mul")
            inputs, window = {"x": x, "scale": scale, "picks": picking.inputs[1]}, dict(picking.attributes)
        elif result == "codes" and self._producers[y].op == "Mul":
            inputs = dict(zip(("x", "scale"), self._with_vector(y, "Mul"), strict=True))
        else:
            inputs = self._operands(y)
            if (sums := self._producers.get(inputs["x"])) and sums.op == "ConvInteger" and len(sums.inputs) == 2:
                (inputs["x"], inputs["weight"]), window = sums.inputs, dict(sums.attributes)
            elif result == "rectified":
                raise KeyError(y)
        attributes = {"roles": inputs, "result": result, **window}
        return OnnxNode(last.name, OP, tuple(inputs.values()), last.outputs, attributes)


def with_own_layers(body: Body) -> Body:
    """`body` with resrun's exported int8 layers fused again. Unchanged if another tool has altered their nodes."""
    matcher, layers = _Int8Matcher(body), []
    for layer in body.layers:
        try:
            layers.append(matcher.match(layer))
        except KeyError:
            layers.append(layer)
    joined = replace(body, layers=tuple(layers)).only(body.outputs)
    quantized = {
        layer.outputs[0] for layer in joined.layers if layer.op == OP and layer.attributes["result"] == "codes"
    }
    pools = [layer for layer in joined.layers if layer.op == "MaxPool" and layer.reads <= quantized]
    quantized.update(*(layer.outputs for layer in pools))
    others = [layer for layer in joined.layers if layer.op != OP and layer not in pools]
    integers = {layer.outputs[0] for layer in others if layer.op in ("QuantizeLinear", "ConvInteger")}
    leaks = quantized & set(body.outputs).union(*(layer.reads for layer in others))
    return body if leaks or any(layer.op == OP and layer.reads & integers for layer in joined.layers) else joined


@rule(OP, like=conv)
def own_layer(
    t: Translator, *values: Value, roles: Mapping[str, str], result: str, group: int = 1, **how: Any
) -> Value:
    """Emit the node of a fused int8 layer. The layer and its tensors keep the names that they were exported with."""
    given, inputs = dict(zip(roles.keys(), values, strict=True)), {}
    picks = given.pop("picks", None)
    for role, value in given.items():
        if isinstance(value, Constant) == (role in ("x", "residual")) or value.dtype != (
            INT8 if role == "weight" else FLOAT
        ):
            raise ModelError(f"its {role} is of the wrong kind")
        inputs[role] = value.name if isinstance(value, Activation) else t.names.new(roles[role])
        if isinstance(value, Constant):
            t.parameters[inputs[role]] = value
    op: Op = Requantize(result) if "bias" in given else Quantize()
    if weight := given.get("weight"):
        window = conv_window(weight, **how)
        op = Int8Conv(window, group, result, bool(run_sums(t.array(weight)).max() > MOST_RUN_SUM))
    op = Unfold(conv_window(picks, **how)) if picks else op
    (shape,) = op.shapes(**{role: value.shape for role, value in given.items()})
    if picks and isinstance(op, Unfold) and not np.array_equal(t.array(picks), op.picks(given["x"].shape[1])):
        raise ModelError("its weights are not those that resrun wrote")
    name = t.names.new(t.layer.outputs[0])
    name = name.removesuffix("_codes") + _QUANTIZE_SUFFIX if t.layer.outputs[0].endswith(_QUANTIZE_SUFFIX) else name
    t.producers[name] = Node(name, op, inputs, (name,))
    return t.noted(Activation(name, shape))
