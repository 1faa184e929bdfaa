"""Cutting a graph where a single tensor carries everything forward."""

from resrun.graph.graph import Graph, Node

Block = tuple[Node, ...]


def blocks(graph: Graph) -> list[Block]:
    """The nodes in runs that each take one tensor from the run before. A residual block is one run."""
    last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs.values()}
    last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
    alive, start, runs = set(graph.inputs), 0, []
    for index, node in enumerate(graph.nodes):
        alive = {value for value in (*alive, *node.outputs) if last_read.get(value, index) > index}
        if len(alive) == 1 or index == len(graph.nodes) - 1:
            runs.append(graph.nodes[start : index + 1])
            start = index + 1
    return runs
