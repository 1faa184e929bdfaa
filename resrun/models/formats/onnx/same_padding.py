"""Recovering TensorFlow's padding from the pixel counts that it came to at one image size."""

from dataclasses import replace

from resrun.errors import ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Conv, Shape, Window
from resrun.graph.tensor_ops import Pad


def _strided_windows(graph: Graph) -> list[tuple[Node, Window]]:
    windows = ((node, getattr(node.op, "window", None)) for node in graph.nodes)
    return [(node, w) for node, w in windows if isinstance(w, Window) and max(w.stride) > 1 and not w.same]


def _has_uneven_window(graph: Graph) -> bool:
    return any(window.padding[:2] != window.padding[2:] for _, window in _strided_windows(graph))


def pads_unevenly(graph: Graph) -> bool:
    """Whether the graph has padding that may have been computed from the image size."""
    pads = any(isinstance(node.op, Pad) and node.op.before != node.op.after for node in graph.nodes)
    return pads or _has_uneven_window(graph)


def with_same_padding(graph: Graph, image: Shape) -> Graph:
    """The graph with `same="upper"` in its strided layers, if all are convolutions that are padded so for `image`.

    Even padding alone is no sign of it. With a stride of 1, the padding does not depend on the size.
    """
    if not _has_uneven_window(graph):
        return graph
    shapes, changed = graph.shapes_for(image), dict[str, Node]()
    for node, window in _strided_windows(graph):
        same = replace(window, padding=(0, 0, 0, 0), same="upper")
        if not isinstance(node.op, Conv) or same.sides(shapes[node.inputs["x"]]) != window.padding:
            return graph
        if any(window.padding):
            changed[node.name] = replace(node, op=replace(node.op, window=same))
    return graph.rewritten(lambda node: [changed.get(node.name, node)])


def is_same_at(image: Shape, graph: Graph, other: Graph) -> bool:
    """Whether two graphs are the same for `image`, however their convolutions state the padding."""
    try:
        return graph == other or _padded_in_pixels(graph, image) == _padded_in_pixels(other, image)
    except ShapeError:
        return False


def _padded_in_pixels(graph: Graph, image: Shape) -> Graph:
    shapes = graph.shapes_for(image)

    def explicit(node: Node) -> list[Node]:
        if not isinstance(op := node.op, Conv):
            return [node]
        window = replace(op.window, padding=op.window.sides(shapes[node.inputs["x"]]), same=None)
        return [replace(node, op=replace(op, window=window))]

    return graph.rewritten(explicit)
