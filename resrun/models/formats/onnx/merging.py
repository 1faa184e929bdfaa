"""Joining what exporters write as several nodes into the ops that fusion and training know."""

from dataclasses import replace

import numpy as np

from resrun.graph.graph import Graph, Node
from resrun.graph.layer_ops import GroupNorm, LayerScale
from resrun.graph.ops import MAX_WINDOW, Add, BatchNorm, Conv, Shape, Weighted
from resrun.graph.tensor_ops import Binary, Pad
from resrun.models.formats.onnx.names import Names
from resrun.models.formats.onnx.values import Constant


def merged(graph: Graph, shapes: dict[str, Shape], parameters: dict[str, Constant], names: Names) -> Graph:
    """Fold zero padding into the convolution after it, and a per-channel add or multiply into the layer before it.

    A per-channel multiply that ends a residual branch is a LayerScale. Any other stays a constant, and is not trained.
    `parameters` is changed to match. The outputs keep their order, but may get other names.
    """
    kept: dict[str, Node] = {}
    moved: dict[str, str] = {}
    for original in graph.nodes:
        node = original.rewired(moved)
        before = kept.get(node.inputs.get("x", ""))
        vector = before and graph.sole_consumer(original.inputs["x"]) and _per_channel_operand(node, shapes, parameters)
        if before and vector and (joined := _absorbing(before, node, vector, parameters, names)):
            kept[before.name], moved[node.name] = joined, before.name
        elif vector and node.op == Binary("multiply") and _ends_a_branch(graph, original):
            weight = names.new(vector.stored.name if vector.stored else f"{node.name}.weight")
            parameters[weight] = vector.as_stored()
            kept[node.name] = replace(node, op=LayerScale(), inputs={"x": node.inputs["x"], "weight": weight})
        else:
            kept[node.name] = _with_pad_folded(node, before) if before else node
    sizes = {name: constant.shape for name, constant in parameters.items()}
    outputs = [moved.get(name, name) for name in graph.outputs]
    return replace(graph, parameters=sizes, nodes=tuple(kept.values())).with_outputs(outputs)


def _ends_a_branch(graph: Graph, node: Node) -> bool:
    before, after = graph.producers[node.inputs["x"]], graph.sole_consumer(node.output)
    if before.op == Binary("add"):  # a bias
        before = graph.producers.get(before.inputs["x"], before)
    return isinstance(before.op, Weighted) and after is not None and after.op == Add()


def _per_channel_operand(node: Node, shapes: dict[str, Shape], parameters: dict[str, Constant]) -> Constant | None:
    if not isinstance(node.op, Binary) or (other := parameters.get(node.inputs["other"])) is None:
        return None
    x = shapes[node.inputs["x"]]
    channels = x[1:2] + (1,) * (len(x) - 2)
    return other.reshaped(x[1:2]) if len(x) > 1 and other.shape in (channels, (1, *channels)) else None


def _absorbing(layer: Node, node: Node, vector: Constant, parameters: dict[str, Constant], names: Names) -> Node | None:
    """`layer` with `node`, an add or a multiply by `vector`, folded into its parameters. None if it cannot be."""
    if node.op == Binary("add") and isinstance(layer.op, Weighted) and "bias" not in layer.inputs:
        parameters[bias := names.new(f"{layer.name}.bias")] = vector
        return replace(layer, inputs={**layer.inputs, "bias": bias})
    if isinstance(layer.op, BatchNorm | GroupNorm) and node.op in (Binary("add"), Binary("multiply")):
        apply, roles = (np.add, ["bias"]) if node.op == Binary("add") else (np.multiply, ["weight", "bias"])
        for name in map(layer.inputs.__getitem__, roles):
            parameters[name] = Constant.of(apply(parameters[name].read(), vector.read()))
        return layer
    return None


def _with_pad_folded(node: Node, before: Node) -> Node:
    conv, pad = node.op, before.op
    if not (isinstance(conv, Conv) and isinstance(pad, Pad)) or conv.window.same:
        return node
    top, left, bottom, right = map(sum, zip(conv.window.padding, pad.before[2:] + pad.after[2:], strict=True))
    if pad.value or any(pad.before[:2] + pad.after[:2]) or max(top, left, bottom, right) > MAX_WINDOW:
        return node
    op = replace(conv, window=replace(conv.window, padding=(top, left, bottom, right)))
    return replace(node, op=op, inputs={**node.inputs, "x": before.inputs["x"]})
