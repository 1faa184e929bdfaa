"""Finding the features that a classifier's last layer reads."""

import math
from collections.abc import Mapping

from resrun.graph.graph import Graph
from resrun.graph.ops import Conv, Dense, Shape


def features_of(graph: Graph, shapes: Mapping[str, Shape]) -> str | None:
    """The input of the dense layer, or convolution, that gives one score for each class. None if there is none.

    After that layer there may be others that keep the number of values, as an imported bias or reshape does.
    """
    varying = set(graph.inputs)
    for node in graph.nodes:
        if varying.intersection(node.inputs.values()):
            varying.update(node.outputs)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    value = graph.outputs[0]
    while value in makers:
        node = makers[value]
        sources = varying.intersection(node.inputs.values())
        if len(sources) != 1:
            return None
        source = sources.pop()
        if isinstance(node.op, Dense | Conv):
            return source if source in makers and shapes[source][0] == shapes[graph.inputs[0]][0] else None
        if math.prod(shapes[source]) != math.prod(shapes[value]):
            return None
        value = source
    return None
