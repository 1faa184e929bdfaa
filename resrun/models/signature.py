"""How a classifier's file names and shapes its input and its results, for `Model.run`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.backend import Array
from resrun.errors import ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Shape
from resrun.graph.tensor_ops import FLATTEN, Concat

JOINED = ":outputs"


class FileOutput(NamedTuple):
    value: str
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class AllOutputs:
    """An ONNX file's outputs, as branches off its `classifier`. They share its weights, so training updates both."""

    classifier: Graph
    whole: Graph
    outputs: Mapping[str, FileOutput]
    weights: dict[str, NDArray[Any]]  # that only the branches have

    def added_to(self, graph: Graph) -> Graph:
        """`graph`, which contains the classifier, plus the value JOINED: all outputs flattened and concatenated."""
        own = {node.name for node in self.classifier.nodes}
        rows = [f"{JOINED} {index}" for index in range(len(self.outputs))]
        nodes = [node for node in self.whole.nodes if node.name not in own]
        nodes += [
            Node(row, FLATTEN, {"x": y.value}, (row,)) for row, y in zip(rows, self.outputs.values(), strict=True)
        ]
        nodes.append(Node(JOINED, Concat(1), dict(zip(Concat.roles(len(rows)), rows, strict=True)), (JOINED,)))
        return replace(graph, parameters=self.whole.parameters, nodes=(*graph.nodes, *nodes))

    def empty(self, x: Shape) -> dict[str, NDArray[Any]]:
        """The outputs for images of this shape, yet to be filled. Raises ShapeError if they do not fit."""
        shapes = self.whole.shapes_for(x[1:], max(1, x[0]))
        return {name: np.empty((x[0], *shapes[y.value][1:]), y.dtype) for name, y in self.outputs.items()}

    @staticmethod
    def fill(outputs: Mapping[str, NDArray[Any]], joined: Array) -> None:
        ends = np.cumsum([math.prod(y.shape[1:]) for y in outputs.values()])
        for y, part in zip(outputs.values(), np.split(joined, ends[:-1], 1), strict=True):
            y[...] = part.reshape(y.shape)


@dataclass(frozen=True)
class Signature:
    """A classifier's input and output as its file has them: names, layout, shape and output activation."""

    input: str
    output: str
    activation: str = ""  # the output activation that was removed: Softmax, LogSoftmax or Sigmoid, if any
    sizes: Shape = (0, -1)  # of the result: 0 is the batch, and -1 the rest
    channels_last: bool = False
    answers_calls: bool = False  # whether `model(x)`, for x in the file's layout, gives the result and not logits
    all_outputs: AllOutputs | None = None  # if the file outputs more than the activation of the logits
    takes_integers: bool = False  # the input may be integers, or the same numbers as floats
    sides: tuple[int | None, ...] = (None, None)  # the input's height and width, where the file fixes them
    normalisation: Preprocessing | None = None  # what a standalone export does to its RGB pixels, before the graph

    def branches_of(self, graph: Graph) -> AllOutputs | None:
        """The file's outputs, if `graph` is still its classifier. None after quantizing, or with a new head."""
        return self.all_outputs if self.all_outputs and self.all_outputs.classifier == graph else None

    def channels_first(self, x: Array, channels: int) -> Array:
        channels = 3 if self.normalisation else channels
        if self.channels_last and x.shape[3] != channels:
            raise ShapeError(f"the input must be (N, H, W, {channels}), not {x.shape}")
        if self.normalisation:
            return self.normalisation.normalize(x)  # type: ignore[arg-type]
        return x.transpose(0, 3, 1, 2) if self.channels_last else x

    def result(self, y: Array) -> Array:
        """The file's output from the logits `y`, which are overwritten: apply the activation, then reshape."""
        if self.normalisation and self.activation == "Softmax" and y.shape[1] == 1:
            y = np.pad(y, ((0, 0), (1, 0)))  # a binary model's standalone export scores both classes
        if self.activation == "Sigmoid":
            y = np.exp(-np.logaddexp(0, -y))
        elif self.activation:
            y -= y.max(1, keepdims=True)
            y -= np.log(np.exp(y).sum(1, keepdims=True))
            y = np.exp(y) if self.activation == "Softmax" else y
        if 0 not in self.sizes:
            return y.reshape(self.sizes if y.size == 1 else -1)
        return y.reshape([{0: len(y), -1: y.shape[1]}.get(size, size) for size in self.sizes])
