"""Matrix products and BatchNorm."""

import math

from resrun.graph.ops import BatchNorm, Conv, Dense, Window, require
from resrun.graph.tensor_ops import broadcast
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import TO_LAST, Translator
from resrun.models.formats.onnx.values import Activation, Constant, Value

STACKED_GEMM = 29  # the opset from which a Gemm's first operand may have any rank
LEAST_EPSILON = 1e-30  # that a model file holds


@rule("Gemm")
def gemm(
    t: Translator,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Value:
    if t.opset < STACKED_GEMM:  # files that came from Caffe2 leave the flattening to the Gemm
        a, b = (t.reshape(m, (m.shape[0], math.prod(m.shape[1:]))) if len(m.shape) > 2 else m for m in (a, b))
    *stack, last = range(len(a.shape))
    x = t.transpose(a, (*stack[:-1], last, *stack[-1:])) if transA else a
    weight, c = b if transB else t.transpose(b, (1, 0)), t.unary("linear", c, beta) if c and beta else None
    if c and alpha == 1 and c.shape in (weight.shape[:1], (1, *weight.shape[:1])):
        return _dense(t, x, weight, t.reshape(c, weight.shape[:1]))
    y = t.unary("linear", _dense(t, x, weight), alpha)
    return t.binary("add", y, c) if c and all(y.shape) else y


def _dense(t: Translator, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """A linear layer on the last axis of x."""
    require(
        len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:],
        f"{x.shape} does not fit a weight of {weight.shape}",
    )
    shape = *x.shape[:-1], weight.shape[0]
    if not all(x.shape + weight.shape):
        return t.expand(bias, shape) if bias and all(shape) else Constant.of(0.0, shape)
    if isinstance(x, Activation) and x.channels_first and isinstance(weight, Constant):  # on each pixel
        return t.transpose(t.emit(Conv(Window((1, 1))), x=x.channels_first, weight=weight, bias=bias), TO_LAST)
    rows = t.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return t.reshape(t.emit(Dense(), x=rows, weight=weight, bias=bias), shape)


@rule("MatMul")
def matmul(t: Translator, a: Value, b: Value) -> Value:
    depth = b.shape[-2:][:1]
    require(bool(depth) and a.shape[-1:] == depth, f"{a.shape} and {b.shape} cannot be multiplied")
    stack = broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]  # a vector has none
    if len(b.shape) <= 2:
        weight = t.transpose(t.reshape(b, (*depth, math.prod(columns))), (1, 0))
        return t.reshape(_dense(t, a, weight), (*stack, *rows, *columns))
    # A stack of products is a 1x1 convolution with a group for each.
    count, height = math.prod(stack), math.prod(rows)
    a, b = (t.reshape(t.expand(m, (*stack, 1, 1)), (count, *m.shape[-2:])) for m in (_as_matrix(t, a), b))
    x = t.reshape(t.transpose(a, (0, 2, 1)), (1, count * depth[0], height, 1))
    weight = t.reshape(t.transpose(b, (0, 2, 1)), (count * columns[0], *depth, 1, 1))
    y = t.reshape(t.emit(Conv(Window((1, 1)), count), x=x, weight=weight), (count, *columns, height))
    return t.reshape(t.transpose(y, (0, 2, 1)), (*stack, *rows, *columns))


def _as_matrix(t: Translator, x: Value) -> Value:
    return t.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x


@rule("BatchNormalization")
def batch_norm(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Value]:
    require(0 <= epsilon <= 1 and 0 <= momentum <= 1, "epsilon and momentum must be from 0 to 1")
    parts = weight, bias, mean, variance
    if len(x.shape) in (2, 4) and not training_mode and all(isinstance(part, Constant) for part in parts):
        # The file holds these as float32. ONNX's momentum is 1 minus PyTorch's.
        op = BatchNorm(max(float(f"{epsilon:.7g}"), LEAST_EPSILON), round(1 - momentum, 6))
        return [t.emit(op, x=x, weight=weight, bias=bias, mean=mean, variance=variance)]
    per_channel = x.shape[1:2] + (1,) * (len(x.shape) - 2)
    weight, bias, mean, variance = (t.reshape(part, per_channel) for part in parts)
    running = []
    if training_mode:
        axes, old = [axis for axis in range(len(x.shape)) if axis != 1], (mean, variance)
        mean = t.reduce("mean", x, axes)
        variance = t.reduce("mean", t.unary("power", t.binary("subtract", x, mean), 2), axes)
        for stays, new in zip(old, (mean, variance), strict=True):
            moved = t.binary("add", t.unary("linear", stays, momentum), t.unary("linear", new, 1 - momentum))
            running.append(t.reshape(moved, x.shape[1:2]))
    scale = t.binary("multiply", weight, t.unary("power", t.unary("linear", variance, 1, epsilon), -0.5))
    return [t.binary("add", t.binary("multiply", t.binary("subtract", x, mean), scale), bias), *running]
