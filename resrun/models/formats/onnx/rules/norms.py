"""LayerNormalization."""

import math

from resrun.graph.layer_ops import LayerNorm
from resrun.graph.ops import require
from resrun.graph.tensor_ops import broadcast
from resrun.models.formats.onnx.rules.layers import LEAST_EPSILON
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import TO_FIRST, TO_LAST, Translator, checked_axis
from resrun.models.formats.onnx.values import Activation, Constant, Value


def stored_eps(epsilon: float) -> float | None:
    """A float32 epsilon as it was typed. None if a model file cannot hold it."""
    return float(f"{epsilon:.7g}") if LEAST_EPSILON <= epsilon <= 1 else None


def channel_norm(t: Translator, x: Value, axis: int, weight: Value, bias: Value, epsilon: float) -> Value | None:
    """A LayerNorm node, if `axis` holds the channels of NCHW, of NHWC or of pooled features. Otherwise None."""
    eps, channels = stored_eps(epsilon), x.shape[axis]
    are_stored = all(isinstance(each, Constant) and each.size == channels for each in (weight, bias))
    if not (eps and are_stored and isinstance(x, Activation) and axis):
        return None
    op, parameters = LayerNorm(eps), {"weight": t.reshape(weight, [channels]), "bias": t.reshape(bias, [channels])}
    if x.unshaped and x.unshaped.shape == (x.shape[0], channels):
        return t.reshape(t.emit(op, x=x.unshaped, **parameters), x.shape)
    if (len(x.shape), axis) == (4, 3):
        return t.transpose(t.emit(op, x=t.transpose(x, TO_FIRST), **parameters), TO_LAST)
    return t.emit(op, x=x, **parameters) if len(x.shape) in (2, 4) and axis == 1 else None


@rule("LayerNormalization")
def layer_norm(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(checked_axis(axis, len(x.shape)), len(x.shape))
    shapes = [each.shape for each in (weight, bias) if each]
    require(all(broadcast(x.shape, shape) == x.shape for shape in shapes), f"its parameters do not fit {x.shape}")
    is_plain = len(axes) == 1 and all(shape[-1:] == (math.prod(shape),) for shape in shapes)
    if is_plain and not any(t.layer.outputs[1:]):
        shift = bias or Constant.of(0.0, weight.shape)
        if y := channel_norm(t, x, axes[0], weight, shift, epsilon):
            return [y]
    mean = t.reduce("mean", x, axes)
    centred = t.binary("subtract", x, mean)
    variance = t.reduce("mean", t.unary("power", centred, 2), axes)
    inverse = t.unary("power", t.unary("linear", variance, 1, epsilon), -0.5)
    y = t.binary("multiply", t.binary("multiply", centred, inverse), weight)
    return [t.binary("add", y, bias) if bias else y, mean, inverse]
