"""Whether a checkpoint's stem was trained with a max pool, as far as its first two BatchNorms show that.

The first one's weight and bias give the mean of each channel after the ReLU. A max pool raises those means, and the
second one's running means are a linear function of them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import BatchNorm, Conv, MaxPool, Relu
from resrun.models.input_statistics import input_statistics

_RISES = np.arange(-0.3, 1.5, 0.025)  # in deviations of a channel
# With the pool, photos give 0.25 to 0.8 and very smooth images 0.1. Without it, all give -0.1 to 0.03.
_LEAST_WITH_POOL, _MOST_WITHOUT = 0.2, 0.01
_MOST_MISFIT = 0.4
_LEAST_BATCHES = 500  # running means start at zero, so younger ones are too low


def check_stem_pool(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> None:
    """Raise if the BatchNorm statistics clearly contradict the presence or absence of the stem's max pool."""
    has_pool = any(isinstance(node.op, MaxPool) for node in graph.nodes[:4])
    layers = [node for node in graph.nodes[:6] if not isinstance(node.op, MaxPool)][:5]
    if [type(node.op) for node in layers] != [Conv, BatchNorm, Relu, Conv, BatchNorm] or "layer1" not in layers[3].name:
        return
    _, first, _, conv, second = layers
    if has_pool and 0 < weights[f"{second.name}.num_batches_tracked"] < _LEAST_BATCHES:
        return
    rise = _rise(first.inputs, conv.inputs, second.inputs, weights) if input_statistics(graph, weights) else None
    if rise is None:
        return
    if rise < _MOST_WITHOUT if has_pool else rise > _LEAST_WITH_POOL:
        raise ModelError(
            f"a stem like its own usually has {'a' if has_pool else 'no'} max pool, but its BatchNorm statistics are "
            f"those of a stem {'without' if has_pool else 'with'} one. "
            "Give --variant max-pool if the stem has one, or --variant no-max-pool if it has none"
        )


def _rise(
    first: Mapping[str, str], conv: Mapping[str, str], second: Mapping[str, str], weights: Mapping[str, NDArray[Any]]
) -> float | None:
    """The shift, in standard deviations, of the stem's activations that best explains the next BatchNorm's means."""
    scale, shift = np.abs(weights[first["weight"]]) + 1e-9, weights[first["bias"]]
    deviations = np.sqrt(weights[second["variance"]] + 1e-5)
    means = (weights[second["mean"]] - (weights[conv["bias"]] if "bias" in conv else 0)) / deviations
    gains = weights[conv["weight"]].sum((2, 3)) / deviations[:, None]
    z = np.clip(shift / scale + _RISES[:, None], -1e9, 1e9)
    rectified = z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2 + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    misfits = np.sqrt(np.square(means - (scale * rectified) @ gains.T).mean(1))
    return float(_RISES[misfits.argmin()]) if misfits.min() < _MOST_MISFIT else None
