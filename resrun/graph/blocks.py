"""Cutting a graph into blocks, at the points where only one activation is alive."""

from resrun.graph.graph import Graph, Node

Block = tuple[Node, ...]


def blocks(graph: Graph) -> list[Block]:
    """Consecutive groups of nodes, each reading one tensor from the group before. A residual block is one group."""
    last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs.values()}
    last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
    alive, start, runs = set(graph.inputs), 0, []
    for index, node in enumerate(graph.nodes):
        alive = {value for value in (*alive, *node.outputs) if last_read.get(value, index) > index}
        if len(alive) == 1 or index == len(graph.nodes) - 1:
            runs.append(graph.nodes[start : index + 1])
            start = index + 1
    return runs
