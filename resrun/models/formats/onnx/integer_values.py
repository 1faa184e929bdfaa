"""Integer tensors computed at run time. The engine has only floats, so it holds their dequantized values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from resrun.errors import ModelError
from resrun.graph.int8_ops import FLOAT
from resrun.models.formats.onnx.translator import Translator
from resrun.models.formats.onnx.values import Activation, Constant, Quantization, Value

# These ops only select or move their first input's values, so they work on the dequantized values too.
_MOVING = "Expand Flatten Gather GlobalMaxPool Identity MaxPool Pad ReduceMax ReduceMin Reshape Shape Size"
_MOVING += " Slice Split Squeeze Tile Transpose Unsqueeze ArgMax ArgMin"
_EXACT = "Clip", "Concat", "Max", "Min", "Relu"  # integers stay integers


def as_numbers(t: Translator, x: Value) -> Value:
    """The integers that the file sees in `x`, as a float32 value."""
    if isinstance(x, Constant):
        return x if x.dtype == FLOAT else Constant(x.shape, FLOAT, lambda out: np.copyto(out, x.read()))
    if not x.quantization or (x.quantization.scale, x.quantization.zero) == (1, 0):
        return replace(x, quantization=None)
    moved = t.unary("linear", replace(x, quantization=None), 1 / x.quantization.scale, x.quantization.zero)
    return t.unary("round", moved, 1, np.iinfo(x.dtype).min)


def as_integers(x: Value, dtype: Any) -> Value:
    """The inverse of `as_numbers`: mark a float value that holds whole numbers as being of an integer dtype."""
    if isinstance(x, Constant):
        return Constant.of(np.rint(x.read()).astype(dtype))
    return replace(x, quantization=Quantization(1, 0, np.dtype(dtype)))


def translated(
    t: Translator, translate: Callable[..., Any], inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> Any:
    """Apply a float-only rule to inputs that may be quantized, and give its results the same quantization."""
    quantization = next((x.quantization for x in inputs if isinstance(x, Activation) and x.quantization), None)
    if not quantization:
        return translate(t, *inputs, **attributes)
    op, (first, *rest) = t.layer.op, inputs
    picks = op in _MOVING.split() or (op in ("Resize", "Upsample") and attributes.get("mode", "nearest") == "nearest")
    if picks and isinstance(first, Activation) and first.quantization:
        if op == "Pad":
            pads, filler, axes = (*rest, None, None)[:3]
            integer = t.array(filler).item() if filler else 0
            rest = [pads, Constant.of(quantization.scale * (integer - quantization.zero)), axes]
        result = translate(t, replace(first, quantization=None), *rest, **attributes)
    elif op in _EXACT:
        result = translate(t, *(x and as_numbers(t, x) for x in inputs), **attributes)
        quantization = Quantization(1, 0, quantization.dtype)
    else:
        raise ModelError(f"it works on computed values of {quantization.dtype}, and resrun runs only floats there")
    results = [result] if isinstance(result, Activation | Constant) else result
    return [
        replace(y, quantization=y.quantization or quantization) if isinstance(y, Activation) else y for y in results
    ]
