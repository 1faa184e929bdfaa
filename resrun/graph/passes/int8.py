"""The pass that turns a network's convolutions into int8 ones. It changes the wiring; calibration gives the values."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.int8_ops import Int8Conv, Quantize, fits_int8
from resrun.graph.ops import Conv, Shape
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.rectified import rectified


def candidates(graph: Graph, shapes: Mapping[str, Shape]) -> list[Node]:
    """The fused convolutions that read what a ReLU left, with weights that fit. A classifier stays in float32."""
    fused = for_inference(graph)
    unsigned = rectified(fused) - {Head(graph).features(shapes)}
    return [
        node
        for node in fused.nodes
        if isinstance(node.op, Conv)
        and node.inputs["x"] in unsigned
        and {node.inputs["weight"], node.inputs.get("bias")}.isdisjoint(n.output for n in graph.nodes)
        and fits_int8(shapes[node.inputs["weight"]], node.op.groups)
    ]


def coded_results(graph: Graph, layers: Collection[Node]) -> set[str]:
    """The results of `layers` that need never be floats, since only those layers read them."""
    names = {node.name for node in layers}
    as_floats = {
        value for node in for_inference(graph).nodes if node.name not in names for value in node.inputs.values()
    }
    made = {node.output for node in layers if isinstance(node.op, Conv) and node.op.relu}
    return made.intersection(node.inputs["x"] for node in layers) - as_floats - set(graph.outputs)


def parameter(layer: str, role: str) -> str:
    return f"{layer}.int8_{role}"


def with_int8(graph: Graph, layers: Collection[Node], shapes: Mapping[str, Shape]) -> Graph:
    """`graph`, with one Int8Conv in place of the nodes that each of `layers` fused. The rest stay as they were."""
    by_output, coded = {node.output: node for node in layers}, coded_results(graph, layers)
    renamed = {node.output: node.name for node in layers}  # a saved node has its output's name
    codes = {value: renamed[value] for value in coded}
    replaced, nodes, parameters = set(renamed.values()), [], dict(graph.parameters)

    def declared(layer: str, role: str, shape: Shape) -> dict[str, str]:
        parameters[parameter(layer, role)] = shape
        return {role: parameter(layer, role)}

    for node in graph.nodes:
        if (layer := by_output.get(node.output)) is None:
            if node.name not in replaced:
                nodes.append(replace(node, inputs={role: renamed.get(v, v) for role, v in node.inputs.items()}))
            continue
        assert isinstance(layer.op, Conv)
        x, weight = layer.inputs["x"], shapes[layer.inputs["weight"]]
        if x not in codes:
            codes[x] = f"{layer.name}:codes"
            operands = {"x": renamed.get(x, x)} | declared(x, "code_scale", shapes[x][1:2])
            nodes.append(Node(codes[x], Quantize(), {"x": operands["x"], "scale": operands["code_scale"]}, (codes[x],)))
        inputs = {"x": codes[x]} | declared(layer.name, "weight", weight)
        inputs |= declared(layer.name, "scale", weight[:1]) | declared(layer.name, "bias", weight[:1])
        if residual := layer.inputs.get("residual"):
            inputs["residual"] = renamed.get(residual, residual)
            inputs |= declared(layer.name, "residual_scale", weight[:1])
        result = "codes" if layer.output in coded else "rectified" if layer.op.relu else "floats"
        nodes.append(Node(layer.name, Int8Conv(layer.op.window, layer.op.groups, result), inputs, (layer.name,)))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return Graph(graph.inputs, parameters, tuple(nodes), ()).with_outputs(outputs)
