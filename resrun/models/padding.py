"""Which padding a checkpoint's strided layers were trained with, as far as its BatchNorm statistics show that.

At stride 2 on an even size, PyTorch's padding puts one more row and column of zeros before the image than after it,
and TensorFlow's does the opposite. Taps that meet zeros more often add less to the layer's running mean.
"""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.graph.graph import Graph, Node
from resrun.graph.ops import BatchNorm, Conv, Op, Relu
from resrun.graph.tensor_ops import Unary
from resrun.models.families.variant import TENSORFLOW

Floats = NDArray[np.float64]
Tensors = Mapping[str, NDArray[Any]]

_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 64) for index in range(64)])
_LEAST_CHANNELS = 32
# In standard errors. Layers with odd input sizes, where both paddings agree, gave up to 5, and others up to 25.
_SURE, _DOUBTFUL = 8, 6


def _activated(op: Op, x: Floats) -> Any:
    match op:
        case Relu():
            return np.maximum(x, 0)
        case Unary("clip"):
            return x.clip(op.alpha, op.beta)
        case Unary("hardswish"):
            return x * (x / 6 + 0.5).clip(0, 1)
    return x * (1 + np.tanh(x / 2)) / 2


def padding_shown(graph: Graph, weights: Tensors) -> str | None:
    """The variant that the strided depthwise layers clearly show, "plain" or "tensorflow", or else None."""
    found = []
    for before, act, conv, after in zip(*(graph.nodes[skip:] for skip in range(4)), strict=False):
        is_strided = isinstance(conv.op, Conv) and conv.op.window.stride == (2, 2)
        has_norms = isinstance(before.op, BatchNorm) and isinstance(after.op, BatchNorm)
        if (
            is_strided
            and has_norms
            and isinstance(act.op, Relu | Unary)
            and graph.parameters[conv.inputs["weight"]][1] == 1
        ):
            found.append(_leaning(before, act, conv, after, weights))
    least, most = min(found, default=0), max(found, default=0)
    if most > _SURE and least > -_DOUBTFUL:
        return TENSORFLOW
    return "plain" if least < -_SURE and most < _DOUBTFUL else None


def _leaning(before: Node, act: Node, conv: Node, after: Node, weights: Tensors) -> float:
    """How much more the taps before the middle add than those after it, in standard errors."""
    scale, shift, own_variance = (
        weights[before.inputs[role]].astype(np.float64) for role in ("weight", "bias", "variance")
    )
    means, variances = (weights[after.inputs[role]].astype(np.float64) for role in ("mean", "variance"))
    alive = (own_variance > 1e-3) & (variances > 1e-6)
    inputs = _activated(act.op, shift[:, None] + scale[:, None] * _QUANTILES)  # if they are normally distributed
    filters = weights[conv.inputs["weight"]][:, 0].astype(np.float64)
    means -= weights[conv.inputs["bias"]] if "bias" in conv.inputs else 0
    if alive.sum() < _LEAST_CHANNELS or not means.any():
        return 0.0
    taps = (filters.sum(1) + filters.sum(2)) * inputs.mean(1)[:, None]  # by their row or column
    middle = taps.shape[1] // 2
    mirrored = taps[:, ::-1]
    terms = np.hstack([(taps + mirrored)[:, : middle + 1], (taps - mirrored)[:, :middle]])
    # The error grows with that of the inputs' mean, and with how much the borders differ from the rest.
    noise = inputs.std(1) * np.hypot(filters.sum((1, 2)), np.linalg.norm(filters, axis=(1, 2))) + 1e-9
    terms, means = (terms / noise[:, None])[alive], (means / noise)[alive]
    trust = np.ones(len(means))
    for _ in range(20):  # Huber's regression, as some channels are far from normal
        inverse = np.linalg.pinv(terms.T @ (terms * trust[:, None]))
        shares = inverse @ (terms.T @ (means * trust))
        errors = means - terms @ shares
        trust = np.minimum(1, (np.median(np.abs(errors)) + 1e-12) / (np.abs(errors) + 1e-12))
    scores = terms @ inverse[-1] * errors * trust
    return float(shares[-1] / (np.linalg.norm(scores) + 1e-12))
