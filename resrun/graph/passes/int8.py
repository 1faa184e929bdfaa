"""The pass that turns a network's convolutions into int8 ones. It changes the wiring; calibration gives the values."""

import math
from collections.abc import Collection, Iterator, Mapping

from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.int8_ops import MOST_UNFOLDED, QUAD, Int8Conv, Quantize, Requantize, Unfold, fits_int8
from resrun.graph.layer_ops import LayerNorm, Standardise, inside_gates
from resrun.graph.ops import Conv, MaxPool, Shape, Window
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.rectified import rectified
from resrun.graph.tensor_ops import ACTIVATIONS
from resrun.system.counting import ceil_div

LEAST_UINT8_SHORTCUT = 1 << 18  # values. Fewer stay in cache as floats, so rounding them would only cost accuracy


def _fused(graph: Graph) -> Graph:
    return for_inference(graph, apart=graph.producers)


def candidates(graph: Graph, shapes: Mapping[str, Shape]) -> list[Node]:
    """The fused convolutions that can run in int8. The classifier stays in float32.

    The kernels pad with 0, so a layer's input must be non-negative, or else the layer must have no padding.
    """
    unsigned, signed, features = rectified(_fused(graph)), signed_values(graph), Head(graph).features(shapes)
    return [
        node
        for node, op in _convolutions(graph)
        if (x := node.inputs["x"]) != features
        and (x in unsigned or (x in signed and not _may_pad(op.window)))
        and fits_int8(weight_shape(node, shapes), op.groups)
    ]


def signed_values(graph: Graph) -> set[str]:
    """The values that may be quantized with a zero point for each channel: those of a LayerNorm or a GELU."""
    return {node.output for node in graph.nodes if isinstance(node.op, LayerNorm) or node.op == ACTIVATIONS["gelu"]}


def _may_pad(window: Window) -> bool:
    return window.kernel != (1, 1) if window.same else any(window.padding)


def weight_shape(layer: Node, shapes: Mapping[str, Shape]) -> Shape:
    """A convolution's weight as (out, in / groups, height, width), even if it is stored as a matrix."""
    assert isinstance(layer.op, Conv)
    return *shapes[layer.inputs["weight"]][:2], *layer.op.window.kernel


def stem(graph: Graph, shapes: Mapping[str, Shape]) -> Node | None:
    """The fused convolution that reads the image, if `unfolding` can make it an int8 one.

    Before a LayerNorm it stays in float32: the norm would magnify its rounding errors in the image's flat areas.
    """
    normalised = {node.inputs["x"] for node in graph.nodes if isinstance(node.op, LayerNorm)}
    for node, op in _convolutions(graph):
        outputs, channels, _, width = weight_shape(node, shapes)
        is_plain = op.groups == op.window.dilation[1] == 1 and not op.window.same
        if node.inputs["x"] in graph.inputs and is_plain and outputs % QUAD == 0 and channels <= QUAD:
            return node if channels * width + QUAD < MOST_UNFOLDED and node.output not in normalised else None
    return None


def _convolutions(graph: Graph) -> Iterator[tuple[Node, Conv]]:
    """The fused convolutions with constant weights, except those inside gates, which are too small to quantize."""
    computed = {node.output for node in graph.nodes if not isinstance(node.op, Standardise)}
    names = {node.name for node in graph.nodes} - inside_gates(graph)
    for node in (node for node in _fused(graph).nodes if node.name in names):
        if isinstance(node.op, Conv) and computed.isdisjoint([node.inputs["weight"], node.inputs.get("bias")]):
            yield node, node.op


def unfolding(window: Window, channels: int) -> tuple[Unfold, Window]:
    """Split a stem's window into an Unfold of its row, widened to whole quads, and a convolution down its column."""
    (height, width), (top, left, bottom, right) = window.kernel, window.padding
    wider = ceil_div(ceil_div(width * channels, QUAD) * QUAD, channels)
    row = Window((1, wider), (1, window.stride[1]), (top, left, bottom, right + wider - width))
    return Unfold(row), Window((height, 1), (window.stride[0], 1), dilation=(window.dilation[0], 1))


def uint8_results(graph: Graph, layers: Collection[Node], shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The outputs of `layers` that can stay uint8, since only those layers read them, perhaps through a max pool.

    Each maps to the value whose quantization scale it takes: itself, or the max pool's output.
    """
    names, fused = {node.name for node in layers}, _fused(graph)
    as_floats = {value for node in fused.nodes if node.name not in names for value in node.inputs.values()}
    made = {node.output for node in layers if isinstance(node.op, Conv) and node.op.activation == "relu"}
    wanted = {node.inputs["x"] for node in layers} - as_floats - set(graph.outputs)
    stored = {value: value for value in made & wanted}
    for pool in (node for node in fused.nodes if isinstance(node.op, MaxPool) and node.output in wanted):
        if (x := pool.inputs["x"]) in made and fused.sole_consumer(x):
            stored |= {x: pool.output, pool.output: pool.output}
    return stored | {value: value for value in uint8_shortcuts(graph, layers, shapes)}


def uint8_shortcuts(graph: Graph, layers: Collection[Node], shapes: Mapping[str, Shape]) -> set[str]:
    """The signed outputs of `layers` that are only another's residual. They are uint8 with SIGNED_ZERO_POINT."""
    fused = _fused(graph)
    signed = {node.output for node in layers if isinstance(node.op, Conv) and not node.op.activation}
    added = signed.intersection(node.inputs.get("residual") for node in layers)
    return {x for x in added if fused.sole_consumer(x) and math.prod(shapes[x]) >= LEAST_UINT8_SHORTCUT}


def parameter(layer: str, role: str) -> str:
    return f"{layer}.int8_{role}"


def with_int8(graph: Graph, layers: Collection[Node], shapes: Mapping[str, Shape]) -> Graph:
    """`graph`, with one Int8Conv in place of the nodes that each of `layers` fused. The rest stay as they were."""
    by_output, stored = {node.output: node for node in layers}, uint8_results(graph, layers, shapes)
    renamed = {node.output: node.name for node in layers}  # a saved node has its output's name
    quantized = {value: renamed.get(value, value) for value in stored}
    replaced, nodes, parameters, signed = set(renamed.values()), [], dict(graph.parameters), signed_values(graph)

    def declared(layer: str, role: str, shape: Shape) -> dict[str, str]:
        parameters[parameter(layer, role)] = shape
        return {role: parameter(layer, role)}

    for node in graph.nodes:
        if (layer := by_output.get(node.output)) is None:
            if node.name not in replaced:
                nodes.append(node.rewired(renamed))
            continue
        assert isinstance(layer.op, Conv)
        x, weight = layer.inputs["x"], weight_shape(layer, shapes)
        quantize: Quantize | Requantize | Unfold = Requantize("codes") if x in signed else Quantize()
        window = layer.op.window
        if x in graph.inputs:
            quantize, window = unfolding(window, weight[1])
            weight = weight[0], quantize.shapes(shapes[x], weight[1:2])[0][1], *window.kernel
        if x not in quantized:
            quantized[x] = f"{layer.name}:codes"
            operands = {"x": renamed.get(x, x), "scale": declared(x, "code_scale", shapes[x][1:2])["code_scale"]}
            if x in signed:
                operands["bias"] = declared(x, "zero_point", shapes[x][1:2])["zero_point"]
            nodes.append(Node(quantized[x], quantize, operands, (quantized[x],)))
        inputs = {"x": quantized[x]} | declared(layer.name, "weight", weight)
        inputs |= declared(layer.name, "scale", weight[:1]) | declared(layer.name, "bias", weight[:1])
        if residual := layer.inputs.get("residual"):
            inputs["residual"] = renamed.get(residual, residual)
            inputs |= declared(layer.name, "residual_scale", weight[:1])
        result = "codes" if layer.output in stored else "rectified" if layer.op.activation else "floats"
        op = Int8Conv(window, layer.op.groups, result, wide=x in graph.inputs)  # a stem's few weights need all 8 bits
        nodes.append(Node(layer.name, op, inputs, (layer.name,)))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return Graph(graph.inputs, parameters, tuple(nodes), ()).with_outputs(outputs)
