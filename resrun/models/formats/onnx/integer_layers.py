"""Moving a quantized file's convolutions, and the residual adds between them, from float32 to the int8 kernels.

The weights are the file's own integers, and each result is rounded where the file rounds it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.int8_ops import INT8, MOST_RUN_SUM, Int8Conv, Requantize, fits_int8, is_rounding, run_sums
from resrun.graph.ops import Add, Conv, MaxPool, Relu, Shape
from resrun.graph.passes.int8 import parameter
from resrun.graph.tensor_ops import Pad, Unary
from resrun.models.formats.onnx.names import Names
from resrun.models.formats.onnx.values import Constant


class _Grid(NamedTuple):
    """A uint8 activation q stands for (q + lowest) * scale."""

    scale: float
    lowest: float


def with_integer_layers(graph: Graph, shapes: dict[str, Shape], parameters: dict[str, Constant], names: Names) -> Graph:
    """`graph` with Int8Conv and Requantize wherever they are exact. Their tensors are added to `parameters`."""
    if not any(constant.levels for constant in parameters.values()) or not graph.outputs:
        return graph
    nodes = _Int8Rewriter(graph, shapes, parameters, names).nodes
    sizes = {name: constant.shape for name, constant in parameters.items()}
    return replace(graph, parameters=sizes, nodes=tuple(nodes)).with_outputs(graph.outputs)


def _grids(graph: Graph) -> dict[str, _Grid]:
    """The quantization of each value that uint8 holds exactly. A non-negative one gets zero point 0, for padding."""
    grids: dict[str, _Grid] = {}
    unsigned: set[str] = set()
    for node in graph.nodes:
        op, x = node.op, node.inputs.get("x", "")
        keeps = isinstance(op, MaxPool | Relu) or (isinstance(op, Pad) and not op.value)
        clips = isinstance(op, Relu) or (isinstance(op, Unary) and op.function == "clip" and op.alpha == 0)
        if clips or (x in unsigned and (keeps or is_rounding(op))):
            unsigned.add(node.output)
        if grid := _Grid(op.alpha, op.beta) if is_rounding(op) else keeps and grids.get(x):
            grids[node.output] = _Grid(grid.scale, 0) if node.output in unsigned else grid
    return grids


class _Int8Rewriter:
    """Rewrites float nodes as int8 ones. Every value stays available as floats too; the caller drops unused nodes."""

    def __init__(self, graph: Graph, shapes: dict[str, Shape], parameters: dict[str, Constant], names: Names) -> None:
        self._shapes, self._parameters, self._names, self._grids = shapes, parameters, names, _grids(graph)
        self._graph = graph
        self._features = Head(graph).features(shapes) if len(graph.inputs) == 1 else None
        self._uint8: dict[str, str] = {}
        self.nodes: list[Node] = []
        for node in graph.nodes:
            self.nodes.append(self._int8_conv(node) or self._int8_add(node) or self._dequantizing(node) or node)

    def _channel_params(self, layer: str, count: int, **values: ArrayLike) -> dict[str, str]:
        named = {role: self._names.new(parameter(layer, role)) for role in values}
        self._parameters.update({named[role]: Constant.of(np.float32(values[role]), (count,)) for role in values})  # type: ignore[arg-type]
        return named

    def _rounds_onto_its_grid(self, node: Node) -> bool:
        """Whether `node` is a fake-quantize whose zero point is the one that its output has when stored as uint8."""
        return is_rounding(node.op) and self._grids[node.output].lowest == node.op.beta

    def _rounded(self, value: str) -> str | None:
        """The quantized value that is `value`'s only use, or None. It skips a ReLU, which zero point 0 implies."""
        if not (reader := self._graph.sole_consumer(value)):
            return None
        if isinstance(reader.op, Relu):
            return self._rounded(reader.output)
        return reader.output if self._rounds_onto_its_grid(reader) else None

    def _as_uint8(self, value: str) -> str:
        if value not in self._uint8:
            (scale, lowest), producer = self._grids[value], self._graph.producers[value]
            name = self._uint8[value] = self._names.new(f"{value}.codes")
            x = producer.inputs["x"] if self._rounds_onto_its_grid(producer) else value
            vectors = self._channel_params(name, self._shapes[value][1], scale=1 / scale, bias=-lowest)
            self.nodes.append(Node(name, Requantize("codes"), {"x": x, **vectors}, (name,)))
        return self._uint8[value]

    def _dequantizing(self, node: Node) -> Node | None:
        """A dequantization in place of `node`, if the layer before it already outputs its result as uint8."""
        if node.output not in self._uint8:
            return None
        scale, lowest = self._grids[node.output]
        vectors = self._channel_params(node.name, self._shapes[node.output][1], scale=scale, bias=lowest * scale)
        return replace(node, op=Requantize(), inputs={"x": self._uint8[node.output], **vectors})

    def _int8_add(self, node: Node) -> Node | None:
        operands = list(node.inputs.values())
        is_quantized = all(x in self._grids for x in operands) and any(x in self._uint8 for x in operands)
        if not (isinstance(node.op, Add) and is_quantized and (result := self._rounded(node.output))):
            return None
        a, b, y = (self._grids[value] for value in (*operands, result))
        bias = (a.lowest * a.scale + b.lowest * b.scale) / y.scale - y.lowest
        inputs = dict(zip(("x", "residual"), map(self._as_uint8, operands), strict=True))
        inputs |= self._channel_params(
            node.name, self._shapes[result][1], scale=a.scale / y.scale, bias=bias, residual_scale=b.scale / y.scale
        )
        self._uint8[result] = node.output
        return replace(node, op=Requantize("codes"), inputs=inputs)

    def _int8_conv(self, node: Node) -> Node | None:
        op, x = node.op, node.inputs.get("x", "")
        if not isinstance(op, Conv) or x not in self._grids or x == self._features:
            return None
        weight, (x_scale, lowest) = self._parameters.get(node.inputs["weight"]), self._grids[x]
        bias = self._parameters.get(node.inputs["bias"]) if "bias" in node.inputs else Constant.of(0.0)
        pads_with_zero = not lowest or (not any(op.window.sides(self._shapes[x])) and not op.window.same)
        if not (weight and weight.levels and bias and pads_with_zero and len(weight.shape) == 4):
            return None
        if not fits_int8(weight.shape, op.groups, wide=True):
            return None
        levels, count = weight.levels, weight.shape[0]
        if levels.scale.shape not in ((), (count, 1, 1, 1)) or levels.integers.dtype.itemsize > 1:
            return None

        def centred() -> NDArray[Any]:
            return np.asarray(levels.integers.read().astype(np.int16) - levels.zero)

        if not -128 <= (integers := centred()).min() <= integers.max() <= 127:
            return None
        scale = x_scale * levels.scale.astype(np.float64).ravel()
        offset = bias.read() + lowest * scale * integers.sum((1, 2, 3), np.int64)
        inputs = {"x": self._as_uint8(x), "weight": self._names.new(parameter(node.name, "weight"))}
        self._parameters[inputs["weight"]] = Constant(
            weight.shape, INT8, lambda out: np.copyto(out, centred(), "unsafe")
        )
        if result := self._rounded(node.output):
            y, self._uint8[result] = self._grids[result], node.output
            scale, offset = scale / y.scale, offset / y.scale - y.lowest
        wide = bool(run_sums(integers).max() > MOST_RUN_SUM)
        inputs |= self._channel_params(node.name, count, scale=scale, bias=offset)
        return replace(node, op=Int8Conv(op.window, op.groups, "codes" if result else "floats", wide), inputs=inputs)
