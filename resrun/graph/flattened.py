"""Shape checks for a classifier whose flatten and linear layer may be sized for another image size."""

from collections.abc import Mapping
from dataclasses import replace

from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Dense, GlobalAvgPool, Shape
from resrun.graph.tensor_ops import FLATTEN, Reshape


def is_flat(value: str, producers: Mapping[str, Node]) -> bool:
    """Whether a value of a classifier is (N, features). It needs no image size."""
    while node := producers.get(value):
        if isinstance(node.op, Reshape):
            return len(node.op.sizes) == 2
        if isinstance(node.op, Dense | GlobalAvgPool):
            return True
        value = next((source for source in node.inputs.values() if source in producers), "")
    return False


def logits_shape(graph: Graph, x: Shape) -> Shape:
    """The output's shape for input `x`, assuming that a flattened feature map fits the linear layer after it."""
    image = {graph.inputs[0]: x}
    for index, (node, following) in enumerate(zip(graph.nodes, graph.nodes[1:], strict=False)):
        if node.op == FLATTEN and isinstance(following.op, Dense) and following.inputs["x"] == node.output:
            shapes = replace(graph, nodes=graph.nodes[:index]).shapes(image)
            flat, features = shapes[node.inputs["x"]], shapes.get(following.inputs["weight"], (0, 0))[:2][-1]
            if len(flat) == 4 and flat[2:] != (1, 1) and features % flat[1] == 0:
                rest = replace(graph, nodes=graph.nodes[index + 1 :])
                return rest.shapes(shapes | {node.output: (x[0], features)})[graph.outputs[0]]
    return graph.shapes(image)[graph.outputs[0]]
