"""Computing an op at import, where all its inputs are constants. Integers stay exact."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.reference import compute
from resrun.graph.graph import Node
from resrun.graph.ops import Op
from resrun.graph.tensor_ops import Binary, Concat, Reduce, Slice


def fold(op: Op, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """Constant folding: compute `op` in NumPy. The result has the dtype of the first input."""
    first = next(iter(inputs.values()))
    match op:
        case Binary("divide") if first.dtype.kind != "f":  # ONNX rounds towards zero
            result = (first - np.fmod(first, inputs["other"])) // inputs["other"]
        case Binary(function):
            result = getattr(np, function)(first, inputs["other"])
        case Concat(axis):
            result = np.concatenate(list(inputs.values()), axis)
        case Slice(axis, start, stop, step):
            result = first[(*[slice(None)] * axis, slice(start, stop, step))].copy()
        case Reduce("max" | "min" as function, axes) if not first.size:
            result = getattr(np, function)(
                first, axes, keepdims=True, initial=_extremes(first.dtype)[function == "min"]
            )
        case Reduce("mean", axes) if not first.size:
            result = first.sum(axes, keepdims=True) * math.nan
        case _:
            result = compute(Node("", op, {role: role for role in inputs}, ("",)), inputs)[""]
    return np.asarray(result, first.dtype)


def _extremes(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
