"""Recognising the activations and norms that exporters write as arithmetic, so that they reach their own kernels.

Each is matched from its last node backwards, as soon as that is translated. The nodes that it replaces are left
unread, and pruned later.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from resrun.graph.layer_ops import Gate, GlobalResponseNorm
from resrun.graph.ops import Add, Op
from resrun.graph.tensor_ops import Binary, Reduce, Reshape, Unary
from resrun.models.formats.onnx.rules.norms import channel_norm, stored_eps
from resrun.models.formats.onnx.translator import TO_LAST, Translator
from resrun.models.formats.onnx.values import Activation, Constant, Value

LAST_OPS = "Add", "Mul", "Div"  # the ONNX ops that an idiom can end in
TOLERANCE = 1e-5  # relative: converters write 1/6 and the root of 2 to as few as six digits


def recognised(t: Translator, y: Value) -> Value:
    """`y` as the output of one op, if it ends an idiom. Otherwise `y` itself."""
    if isinstance(y, Constant) or y.quantization:
        return y
    if y.channels_first:
        inner = recognised(t, y.channels_first)
        return y if inner is y.channels_first else t.transpose(inner, TO_LAST)
    matcher = _Matcher(t)
    return matcher.activation(y.name) or matcher.layer_norm(y.name) or matcher.response_norm(y.name) or y


def _are_close(*pairs: tuple[float, float]) -> bool:
    return all(math.isclose(value, expected, rel_tol=TOLERANCE) for value, expected in pairs)


class _Matcher:
    """Values are passed by name. The empty name stands for no match, and matches nothing further."""

    def __init__(self, t: Translator) -> None:
        self._t = t

    def _op(self, value: str) -> Op | None:
        return node.op if (node := self._t.producers.get(value)) else None

    def _input(self, value: str, op: Op, role: str = "x") -> str:
        return self._t.producers[value].inputs[role] if self._op(value) == op else ""

    def _linear(self, value: str) -> tuple[str, float, float]:
        """(x, gain, offset), such that `value` is gain * x + offset."""
        gain, offset = 1.0, 0.0
        for _ in range(3):  # no idiom has a longer chain
            if isinstance(op := self._op(value), Unary) and op.function == "linear":
                value, gain, offset = self._input(value, op), gain * op.alpha, offset + gain * op.beta
        return value, gain, offset

    def _operands(self, value: str, function: str) -> Iterator[tuple[str, str]]:
        """The operands of an add or a multiply, in both orders."""
        op = self._op(value)
        if op in (Binary(function), Add() if function == "add" else Gate()):
            x, other = self._t.producers[value].inputs.values()
            if op == Gate() and isinstance(reshape := self._op(other), Reshape):
                other = self._input(other, reshape)
            yield from ((x, other), (other, x))

    def _with_vector(self, value: str, function: str) -> tuple[str, Constant | None]:
        """(x, vector), if `value` is x plus, or times, a constant."""
        vector = self._t.parameters.get(self._input(value, Binary(function), "other"))
        return self._input(value, Binary(function)) if vector else "", vector

    def _are_per_channel(self, x: Activation, axis: int, *vectors: Constant) -> bool:
        shape = tuple(size if each == axis else 1 for each, size in enumerate(x.shape))
        return all((1,) * (len(shape) - len(vector.shape)) + vector.shape == shape for vector in vectors)

    def _name_layer(self, kind: str, weight: Constant | None = None) -> None:
        """Name the next node for its weight or its module, and not for the last op of its idiom."""
        layer = self._t.layer
        if weight and weight.stored and weight.stored.name.endswith(".weight"):
            name = weight.stored.name.removesuffix(".weight")
        else:
            module = layer.name.removesuffix(f".{layer.op.lower()}")
            name = f"{module}.{kind}" if module == layer.name or not weight else module
        self._t.layer = replace(layer, name=name, op="LayerNormalization" if weight else layer.op)

    def activation(self, value: str) -> Value | None:
        """x times a gate of x, with constant factors anywhere: SiLU, GELU or Hardswish."""
        product, outer, offset = self._linear(value)
        for first, second in () if offset else self._operands(product, "multiply"):
            (x, inner, shift), (function, gated, gain) = self._linear(first), self._gate(second)
            if x == gated and not shift and _are_close((outer * inner * gain, 1)):
                self._name_layer(function)
                return self._t.unary(function, self._t.activations[x])
        return None

    def _gate(self, value: str) -> tuple[str, str, float]:
        """(function, x, gain), if `value` is gain * function(x) / x."""
        squashed, gain, offset = self._linear(value)
        if isinstance(op := self._op(squashed), Unary):
            x, slope, shift = self._linear(self._input(squashed, op))
            match op:
                case Unary("sigmoid" | "hardsigmoid") if (slope, shift, offset) == (1, 0, 0):
                    return "silu" if op.function == "sigmoid" else "hardswish", x, gain
                case Unary("erf") if _are_close((slope, math.sqrt(0.5)), (shift, 0), (offset, gain)):
                    return "gelu", x, 2 * gain
                case Unary("clip", 0, top) if _are_close((6 * slope, top), (2 * shift, top), (offset, 0)):
                    return "hardswish", x, gain * top
        return "", "", 0

    def layer_norm(self, value: str) -> Value | None:
        """(x - mean) / sqrt(variance + eps) * weight + bias, over one axis."""
        scaled, bias = self._with_vector(value, "add")
        quotient, weight = self._with_vector(scaled, "multiply")
        centred, deviation = (self._input(quotient, Binary("divide"), role) for role in ("x", "other"))
        variance, gain, eps = self._linear(self._input(deviation, Unary("power", 0.5)))
        mean = self._op(variance)
        if not (weight and bias and gain == 1 and isinstance(mean, Reduce) and mean == Reduce("mean", mean.axes[:1])):
            return None
        source, (axis,) = self._centred_from(centred, mean), mean.axes
        if not source or self._centred_from(self._squared_from(self._input(variance, mean)), mean) != source:
            return None
        if not self._are_per_channel(x := self._t.activations[source], axis, weight, bias):
            return None
        self._name_layer("norm", weight)
        return channel_norm(self._t, x, axis, weight, bias, eps)

    def _centred_from(self, value: str, mean: Reduce) -> str:
        x, centre = (self._input(value, Binary("subtract"), role) for role in ("x", "other"))
        return x if x in self._t.activations and self._input(centre, mean) == x else ""

    def _squared_from(self, value: str) -> str:
        x = next((x for x, other in self._operands(value, "multiply") if x == other), "")
        x = x or self._input(value, Unary("power", 2))
        return self._input(x, Unary("abs")) or x

    def response_norm(self, value: str) -> Value | None:
        """x + (x * n / (mean(n) + eps) * weight + bias), where n is each channel's L2 norm."""
        for source, response in self._operands(value, "add"):
            scaled, bias = self._with_vector(response, "add")
            product, weight = self._with_vector(scaled, "multiply")
            share = next((other for x, other in self._operands(product, "multiply") if x == source), "")
            norms, total = (self._input(share, Binary("divide"), role) for role in ("x", "other"))
            mean, gain, eps = self._linear(total)
            squares = self._input(self._input(norms, Unary("power", 0.5)), Reduce("sum", (2, 3)))
            is_share = gain == 1 and self._input(mean, Reduce("mean", (1,))) == norms
            x = self._t.activations.get(source)
            if not (x and weight and bias and is_share and self._squared_from(squares) == source):
                continue
            if len(x.shape) == 4 and self._are_per_channel(x, 1, weight, bias) and (held := stored_eps(eps)):
                self._name_layer("grn", weight)
                return self._t.emit(GlobalResponseNorm(held), x=x, weight=weight.as_stored(), bias=bias.as_stored())
        return None
