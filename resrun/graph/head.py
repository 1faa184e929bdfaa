"""The end of a classifier: its last layer, and the features that this reads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from resrun.graph.graph import Graph, Node
from resrun.graph.layer_ops import Dropout, LayerNorm
from resrun.graph.ops import BatchNorm, Conv, Dense, GlobalAvgPool, Op, Product, Relu, Shape
from resrun.graph.tensor_ops import ACTIVATIONS, Binary, Reduce, Reshape, Unary


class Pooled(NamedTuple):
    """How a classifier gets from its last feature map to its scores."""

    feature_map: str  # the input of the global average pool
    neck: tuple[Node, ...]  # the layers between that pool and the classifier, in running order
    weight: str | None  # the classifier's, if there is one


class Head:
    """The chain of last layers that leads to the scores. Each reads exactly one value that depends on the image."""

    def __init__(self, graph: Graph) -> None:
        varying = graph.depending_on(graph.inputs)
        producers = {value: node for value, node in graph.producers.items() if value in varying}
        self._graph, self._line, value = graph, list[tuple[Node, str]](), graph.outputs[0]  # from the end back
        while value in producers and len(sources := varying.intersection(producers[value].inputs.values())) == 1:
            self._line.append((producers[value], value := sources.pop()))
        # Back to the last layer with weights, by each node's first input. A stored bias or scale is passed over.
        self._tail, value = list[Op](), graph.outputs[0]
        while value in producers and not (self._tail and isinstance(self._tail[-1], Product)):
            node = producers[value]
            value, *others = (source for source in node.inputs.values() if source in varying)
            if others or not isinstance(node.op, Binary | Reshape):
                self._tail.append(node.op)

    @property
    def may_be_missing(self) -> bool:
        """Whether the output could be features: it is normalised, or follows an activation, as SqueezeNet's does."""
        after, last = self._tail[:-1], next(reversed(self._tail), None)
        if isinstance(last, Dense):
            unlike_scores = Binary("divide"), *(ACTIVATIONS[name] for name in ("gelu", "hardswish", "relu6"))
            return any(op in unlike_scores or isinstance(op, Relu | BatchNorm | LayerNorm) for op in after)
        return not isinstance(last, Conv) or not all(
            isinstance(op, GlobalAvgPool | Reduce) or (isinstance(op, Unary) and op.function == "linear")
            for op in after
        )

    def _is_linear(self, node: Node) -> bool:
        return isinstance(node.op, Dense) and node.inputs["weight"] in self._graph.parameters

    @property
    def linear(self) -> Node | None:
        """The last layer, if it is a dense one that can be fitted or replaced."""
        return next((node for node, _ in self._line[:1] if self._is_linear(node)), None)

    def features(self, shapes: Mapping[str, Shape]) -> str | None:
        """The input of the dense layer, or convolution, that gives one score for each class.

        After that layer there may be others that keep the number of values, as an imported bias or reshape does.
        """
        (image,) = self._graph.inputs
        for node, source in self._line:
            if isinstance(node.op, Dense | Conv):
                return source if source != image and shapes[source][0] == shapes[image][0] else None
            if math.prod(shapes[source]) != math.prod(shapes[node.output]):
                return None
        return None

    @property
    def pooled(self) -> Pooled | None:
        """The average-pooled feature map and what follows it, if that is a chain of plain layers."""
        layers = [node for node, _ in self._line if not isinstance(node.op, Reshape | Dropout)]
        weight = layers.pop(0).inputs["weight"] if layers and self._is_linear(layers[0]) else None
        for count, node in enumerate(layers):
            if isinstance(node.op, GlobalAvgPool):
                return Pooled(node.inputs["x"], tuple(reversed(layers[:count])), weight)
            if not isinstance(node.op, Dense | Conv | BatchNorm | LayerNorm | Relu | Unary):
                break
        return None

    @property
    def ends_in_features(self) -> bool:
        """Whether the output is pooled features, with no classifier after them."""
        return bool((pooled := self.pooled) and not pooled.weight)
