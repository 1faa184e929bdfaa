"""Graphs whose constants are for one image size."""

from dataclasses import replace

from resrun.errors import ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Shape
from resrun.graph.tensor_ops import Reduce, Reshape, Slice

_EDGE = 3  # a slice this near an edge is part of a padding or a shift, and no crop


def may_hold_its_size(graph: Graph, image: Shape, *, is_own: bool) -> bool:
    """Whether the graph may have its image size baked in, because it sums over the image or crops it.

    An exporter writes `h * w` and `h // 2` as constants. resrun's own export fixes the size only where it must.
    """
    try:
        own, larger = graph.shapes_for(image), graph.shapes_for((image[0], *(2 * side for side in image[1:])))
    except ShapeError:
        return False  # its layers refuse other sizes themselves
    for node in graph.nodes:
        match node.op:
            case Reduce("sum", axes):
                pass
            case Slice(axis, start, stop) if any(abs(end or 0) > _EDGE for end in (start, stop)):
                axes = (axis,)
            case _:
                continue
        x = node.inputs["x"]
        if any(own[x][axis] != larger[x][axis] for axis in axes):
            return True
    return is_own


def pinned(graph: Graph, image: Shape, advice: str) -> Graph:
    """The graph with two no-op reshapes in front, which raise ShapeError for any other height and width."""
    (source,), (_, height, width) = graph.inputs, image
    # The names explain the refusal, and no other name has a space.
    first, second = (f"{source} has a fixed {side} ({advice})" for side in ("height", "width"))
    checks = (
        Node(first, Reshape((0, 0, height, 0)), {"x": source}, (first,)),
        Node(second, Reshape((0, 0, 0, width)), {"x": first}, (second,)),
    )
    return replace(graph, nodes=(*checks, *(node.rewired({source: second}) for node in graph.nodes)))
