"""Fusing squeeze-and-excitation into the 1x1 convolution before it, which saves two passes over a block's output.

The convolution is linear, so pooling its output equals convolving its pooled input. The gate can then be computed
first, and applied in the convolution's epilogue with the residual.
"""

import math
from dataclasses import replace

from resrun.graph.graph import Graph, Node
from resrun.graph.layer_ops import Gate, GatedConv
from resrun.graph.layers import ONE_PIXEL
from resrun.graph.ops import Conv, GlobalAvgPool, Window
from resrun.graph.tensor_ops import FLATTEN

MOST_WEIGHTS = 1 << 20  # larger layers have small feature maps, so reading the weights twice would not pay


def with_gates_fused(graph: Graph) -> Graph:
    """Fuse the gates of a fused graph. New nodes keep the old names, so both uses of a weight share one packing."""
    replaced: dict[str, list[Node]] = {}
    for conv in graph.nodes:
        is_linear = conv.op == Conv(Window((1, 1))) and "residual" not in conv.inputs
        if not is_linear or conv.output in graph.outputs or len(graph.consumers.get(conv.output, ())) != 2:
            continue
        pool, gate = graph.consumers[conv.output]
        is_gated = pool.op == GlobalAvgPool() and isinstance(gate.op, Gate) and gate.inputs["x"] == conv.output
        weights = math.prod(graph.parameters.get(conv.inputs["weight"], (math.inf,)))
        if is_gated and "scale" in gate.inputs and "bias" not in gate.inputs and weights <= MOST_WEIGHTS:
            replaced |= {
                conv.output: [],
                pool.output: _pooled_first(conv, pool),
                gate.output: [_gated_conv(conv, gate)],
            }
    return graph.rewritten(lambda node: replaced.get(node.output, [node]))


def _pooled_first(conv: Node, pool: Node) -> list[Node]:
    """Nodes that compute global_avg_pool(conv(x)) as conv(global_avg_pool(x)), for a 1x1 convolution."""
    mean, pixel, result = (f"{pool.output}:{part}" for part in ("of input", "pixel", "result"))
    return [
        replace(pool, inputs={"x": conv.inputs["x"]}, outputs=(mean,)),
        Node(pool.name, ONE_PIXEL, {"x": mean}, (pixel,)),
        replace(conv, inputs={**conv.inputs, "x": pixel}, outputs=(result,)),
        replace(pool, op=FLATTEN, inputs={"x": result}),
    ]


def _gated_conv(conv: Node, gate: Node) -> Node:
    assert isinstance(gate.op, Gate)
    epilogue = {role: value for role, value in gate.inputs.items() if role == "residual"}
    inputs = {**conv.inputs, **epilogue, "gate": gate.inputs["scale"]}
    return Node(conv.name, GatedConv(Window((1, 1)), activation=gate.op.activation), inputs, gate.outputs)
