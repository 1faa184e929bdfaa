"""Choosing the layers to quantize, and refusing a network that int8 would make neither faster nor smaller."""

import math
from collections.abc import Collection, Iterable, Mapping

from resrun.errors import ModelError, UsageError
from resrun.graph.graph import Node, multiply_adds
from resrun.graph.int8_ops import FLOAT, is_int8, parameter_bytes
from resrun.graph.ops import Shape
from resrun.graph.passes.int8 import candidates, stem
from resrun.models.network import Network
from resrun.models.stages import stages_of

# int8 about halves a layer's time, and quarters its size. Below this share, quantizing the inputs uses up the gain.
LEAST_SHARE = 0.25


def chosen_layers(network: Network, shapes: Mapping[str, Shape], keep_float: Collection[str]) -> list[Node]:
    """The fused convolutions to run in int8. Those at or under a name in `keep_float` are left out."""
    graph = network.graph
    if is_int8(graph):
        raise UsageError(f"{network.name} is already an int8 model")
    first, layers = stem(graph, shapes), candidates(graph, shapes)
    layers = [first, *layers] if first and layers else layers
    _require_gain(network, layers, shapes)
    layers = _drop_named(layers, keep_float, stages_of(graph))
    if layers in ([], [first]):
        raise UsageError("that keeps every layer in float32, and leaves none for int8")
    return layers


def gains_from_int8(network: Network) -> bool:
    try:
        chosen_layers(network, network.graph.shapes_for(network.preprocessing.shape), ())
    except (ModelError, UsageError):
        return False
    return True


def _require_gain(network: Network, layers: list[Node], shapes: Mapping[str, Shape]) -> None:
    fault = "has no layer to put in int8"
    if layers:
        work, all_work = (sum(multiply_adds(node, shapes) for node in nodes) for nodes in (layers, network.graph.nodes))
        size = FLOAT.itemsize * sum(math.prod(shapes[layer.inputs["weight"]]) for layer in layers)
        shares = work / all_work, size / parameter_bytes(network.graph)
        if max(shares) >= LEAST_SHARE:
            return
        fault = (
            f"would be about as slow and as large in int8, which could take only {shares[0]:.0%} of its multiply-adds "
            f"and {shares[1]:.0%} of its weights"
        )
    raise ModelError(
        f"{network.name} {fault}. int8 needs convolutions that follow a ReLU or a LayerNorm, are not depthwise, and "
        "have channels in multiples of 4. "
        "Use this model as it is, or train a ResNet, such as resnet18, and quantize that"
    )


def _drop_named(layers: list[Node], names: Iterable[str], stages: Mapping[str, int]) -> list[Node]:
    kept: set[str] = set()
    for name in names:
        under = {layer.name for layer in layers if f"{layer.name}.".startswith(f"{name}.")}
        under = under or {layer.name for layer in layers if name == f"layer{stages[layer.name]}"}
        if not under:
            raise UsageError(f"no layer that would be int8 has the name {name!r}; `resrun profile` lists the layers")
        kept |= under
    return [layer for layer in layers if layer.name not in kept]
