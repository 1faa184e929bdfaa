"""Weights for a network that has not been trained."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.graph.graph import Graph
from resrun.graph.layer_ops import ChannelConv, GlobalResponseNorm, GroupNorm, LayerNorm, LayerScale, Standardise
from resrun.graph.ops import BatchNorm, Conv, ConvTranspose, Dense
from resrun.graph.tensor_ops import TensorOp
from resrun.models.network import Network, batch_counters

CONVNEXT_DEVIATION, FIRST_LAYER_SCALE = 0.02, 1e-6  # from its paper


def fresh_weights(
    graph: Graph, seed: int, old: Mapping[str, NDArray[Any]] = MappingProxyType({})
) -> dict[str, NDArray[Any]]:
    """Draw from the distributions that torchvision's ResNet or ConvNeXt starts with. Tensor ops keep `old` operands."""
    random = np.random.default_rng(seed)
    weights: dict[str, NDArray[Any]] = {name: np.zeros(shape, np.float32) for name, shape in graph.parameters.items()}
    is_convnext = any(isinstance(node.op, LayerScale | GlobalResponseNorm) for node in graph.nodes)
    for node in graph.nodes:
        own = {role: weights[name] for role, name in node.inputs.items() if name in weights}
        if isinstance(node.op, TensorOp):
            weights |= {name: old[name] for name in node.inputs.values() if name in weights}
        elif isinstance(node.op, Conv | ConvTranspose | Standardise) and "weight" in own:  # He's normal, by fan-out
            is_depthwise = isinstance(node.op, Conv) and 1 < node.op.groups == len(own["weight"])
            fan_out = (1 if is_depthwise else len(own["weight"])) * math.prod(own["weight"].shape[2:])
            random.standard_normal(dtype=np.float32, out=own["weight"])
            own["weight"] *= CONVNEXT_DEVIATION if is_convnext else math.sqrt(2 / fan_out)
        elif isinstance(node.op, Dense | ChannelConv):
            bound = 1 / math.sqrt(own["weight"][0].size)
            for tensor in own.values():
                random.random(dtype=np.float32, out=tensor)
                tensor *= 2 * bound
                tensor -= bound
        elif isinstance(node.op, BatchNorm):
            own["weight"].fill(1)
            own["variance"].fill(1)
        elif isinstance(node.op, GroupNorm | LayerNorm):
            own["weight"].fill(1)
        elif isinstance(node.op, LayerScale):
            own["weight"].fill(FIRST_LAYER_SCALE)
    return weights | {name: np.zeros((), np.int64) for name in batch_counters(graph)}


def looks_untrained(network: Network) -> bool:
    """Whether every convolution and norm has a bias of exactly zero, as only untrained ones do."""
    layers = [n for n in network.graph.nodes if isinstance(n.op, Conv | BatchNorm | GroupNorm) and "bias" in n.inputs]
    return bool(layers) and not any(network.weights[node.inputs["bias"]].any() for node in layers)
