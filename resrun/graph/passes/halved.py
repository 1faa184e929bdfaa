"""Which values a network in bfloat16 holds in 16 bits."""

from collections.abc import Collection, Mapping

from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT, value_types
from resrun.graph.layer_ops import Gate
from resrun.graph.ops import Affine, Pool, Shape, Weighted


def halved(graph: Graph, inputs: Mapping[str, Shape], results: Collection[str]) -> frozenset[str]:
    """The maps that a fused graph's layers make, but for the network's own `results`."""
    shapes, types = graph.shapes(inputs), value_types(graph)
    layers = (node.output for node in graph.nodes if isinstance(node.op, Weighted | Affine | Gate | Pool))
    layers = (value for value in layers if types[value] == FLOAT)
    return frozenset(value for value in layers if len(shapes[value]) == 4 and value not in results)
