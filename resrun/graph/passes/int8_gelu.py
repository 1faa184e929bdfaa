"""Fusing a GELU, and the quantization after it, into the int8 convolution before it.

A model file holds the three as separate nodes. Fused, the wide tensor between ConvNeXt's two layers is only ever uint8.
"""

from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import Int8Conv, Int8GeluConv, Requantize
from resrun.graph.tensor_ops import ACTIVATIONS


def with_int8_gelu_fused(graph: Graph) -> Graph:
    replaced: dict[str, list[Node]] = {}
    for conv in graph.nodes:
        if type(op := conv.op) is not Int8Conv or op.result != "floats" or "residual" in conv.inputs:
            continue
        if not (last := graph.sole_consumer(conv.output)) or last.op != ACTIVATIONS["gelu"]:
            continue
        inputs, result, replaced[conv.output] = dict(conv.inputs), "floats", []
        after = graph.sole_consumer(last.output)
        if after and after.op == Requantize("codes") and "residual" not in after.inputs:
            inputs |= {"output_scale": after.inputs["scale"], "output_bias": after.inputs["bias"]}
            replaced[last.output], last, result = [], after, "codes"
        replaced[last.output] = [
            Node(conv.name, Int8GeluConv(op.window, op.groups, result, op.wide), inputs, last.outputs)
        ]
    return graph.rewritten(lambda node: replaced.get(node.output, [node]))
