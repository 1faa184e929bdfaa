"""Reductions, and the normalisations that are made of them."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from resrun.graph.layer_ops import GroupNorm
from resrun.graph.ops import GlobalAvgPool, Softmax, require
from resrun.graph.tensor_ops import Pad
from resrun.models.formats.onnx.integer_values import as_integers, as_numbers
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import MOST_PIECES, Integers, Translator, checked_axis
from resrun.models.formats.onnx.values import Activation, Value

EXACT_INTEGERS = 1 << 24  # in float32

_PLAIN = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}


def reduced(t: Translator, function: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduce over `axes` with keepdims. A spatial mean becomes GlobalAvgPool."""
    if function == "mean" and isinstance(x, Activation) and x.channels_first and set(axes) == {1, 2}:
        return t.reshape(t.emit(GlobalAvgPool(), x=x.channels_first), (x.shape[0], 1, 1, x.shape[3]))
    if function == "mean" and isinstance(x, Activation) and len(x.shape) == 4 and set(axes) == {2, 3}:
        return t.reshape(t.emit(GlobalAvgPool(), x=x), (*x.shape[:2], 1, 1))
    return t.reduce(function, x, axes)


def _axes(t: Translator, x: Value, axes: Integers | None, none_if_empty: int) -> list[int]:
    given = [checked_axis(axis, len(x.shape)) for axis in t.integers(axes or ())]
    return given if given or none_if_empty else list(range(len(x.shape)))


def _without(t: Translator, x: Value, axes: Sequence[int]) -> Value:
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@rule(*_PLAIN, "ReduceL1", "ReduceL2", "ReduceSumSquare")
def reduction(
    t: Translator, x: Value, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    over, op = _axes(t, x, axes, noop_with_empty_axes), t.layer.op
    if op not in _PLAIN:
        x = t.unary("abs", x) if op == "ReduceL1" else t.unary("power", x, 2)
    y = reduced(t, _PLAIN.get(op, "sum"), x, over)
    y = t.unary("power", y, 0.5) if op == "ReduceL2" else y
    return y if keepdims else _without(t, y, over)


@rule("ReduceProd", constant=True)
def product(
    t: Translator, x: Value, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    over = tuple(_axes(t, x, axes, noop_with_empty_axes))
    return t.constant(t.array(x).prod(over, x.dtype, keepdims=bool(keepdims)))


@rule("ArgMax", "ArgMin")
def arg_extreme(t: Translator, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    """ArgMax from float ops: multiply a mask of the maxima by their positions, and take the largest product."""
    axis = checked_axis(axis, len(x.shape))
    count, x = x.shape[axis], t.unary("linear", as_numbers(t, x), 1 if t.layer.op == "ArgMax" else -1)
    require(count <= EXACT_INTEGERS, f"the axis may have at most {EXACT_INTEGERS:,} values")
    wins = t.unary("linear", t.unary("step", t.binary("subtract", t.reduce("max", x, [axis]), x)), -1, 1)
    positions = np.arange(count, dtype=np.float32)[:: 1 if select_last_index else -1]
    masked = t.binary("multiply", wins, t.constant(positions.reshape(-1, *[1] * (len(x.shape) - axis - 1))))
    y = t.reduce("max", masked, [axis])
    y = y if select_last_index else t.unary("linear", y, -1, count - 1)
    return as_integers(y if keepdims else _without(t, y, [axis]), np.int64)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Translator, x: Value) -> Value:
    return reduced(t, "max" if t.layer.op == "GlobalMaxPool" else "mean", x, range(2, len(x.shape)))


@rule("Softmax", "LogSoftmax")
def softmax(t: Translator, x: Value, *, axis: int | None = None) -> Value:
    is_old, rank = t.opset < 13, len(x.shape)  # the old one flattens everything from its axis on
    axis = checked_axis((1 if is_old else -1) if axis is None else axis, rank)
    has_rows = axis == 1 and (is_old or math.prod(x.shape[2:]) == 1)
    rows = t.reshape(x, (x.shape[0], math.prod(x.shape[1:]))) if has_rows else x
    axes = [1] if has_rows else range(axis, rank if is_old else axis + 1)
    if has_rows and t.layer.op == "Softmax":
        y = t.emit(Softmax(), x=rows)
    else:
        shifted = t.binary("subtract", rows, t.reduce("max", rows, axes))
        powers = t.unary("exp", shifted)
        if t.layer.op == "Softmax":
            y = t.binary("divide", powers, t.reduce("sum", powers, axes))
        else:
            y = t.binary("subtract", shifted, _log_of_sum(t, shifted, powers, axes))
    is_whole = math.prod(rows.shape[axis] for axis in axes) == math.prod(x.shape[1:]) and 0 not in axes
    if is_whole and t.layer.op == "LogSoftmax" and isinstance(y, Activation) and isinstance(rows, Activation):
        t.log_softmaxes[(y.channels_first or y).name] = rows.name
    return t.reshape(y, x.shape)


def _log_of_sum(t: Translator, shifted: Value, powers: Value, axes: Sequence[int]) -> Value:
    """log(sum(powers)), whose largest term is 1, computed as log1p of the rest so that they are not rounded away."""
    is_largest = t.unary("step", shifted, -1e-30)
    ties = t.unary("linear", t.reduce("sum", is_largest, axes), 1, -1)
    rest = t.binary("add", t.reduce("sum", t.binary("subtract", powers, is_largest), axes), ties)
    total = t.unary("linear", rest, 1, 1)
    lost = t.binary("subtract", rest, t.unary("linear", total, 1, -1))
    return t.binary("add", t.unary("log", total), t.binary("divide", lost, total))


@rule("InstanceNormalization", known=(1, 2))
def instance_norm(t: Translator, x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """InstanceNormalization as GroupNorm, which exporters write as this op between two reshapes."""
    require(len(x.shape) >= 3 and weight.shape == bias.shape == x.shape[1:2], "it needs a value for each channel")
    images, groups = x.shape[:2]
    maps = x.unshaped if isinstance(x, Activation) and x.unshaped else x
    if len(maps.shape) != 4 or maps.shape[0] != images or maps.shape[1] % groups:
        maps = x if len(x.shape) == 4 else t.reshape(x, (images, groups, math.prod(x.shape[2:]), 1))
    weight, bias = (t.constant(np.repeat(t.array(each), maps.shape[1] // groups)) for each in (weight, bias))
    return t.reshape(t.emit(GroupNorm(groups, epsilon), x=maps, weight=weight, bias=bias), x.shape)


@rule("LRN")
def local_response_norm(
    t: Translator, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(len(x.shape) >= 2 and 1 <= size <= MOST_PIECES, f"it needs channels, and a size from 1 to {MOST_PIECES}")
    before, after = ((0, count, *[0] * (len(x.shape) - 2)) for count in ((size - 1) // 2, size // 2))
    squares = t.emit(Pad(before, after), x=t.unary("power", x, 2))
    total = reduce(partial(t.binary, "add"), (t.slice(squares, 1, start, start + x.shape[1]) for start in range(size)))
    return t.binary("multiply", x, t.unary("power", t.unary("linear", total, alpha / size, bias), -beta))
