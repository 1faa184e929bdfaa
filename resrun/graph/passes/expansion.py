"""Writing out the ops that have no kernel in terms of those that have, and whose gradients are known."""

from dataclasses import replace

from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.layer_ops import ChannelConv, Gate, NormInGroups, PooledSpread
from resrun.graph.ops import Conv, GlobalAvgPool, Op, Window
from resrun.graph.tensor_ops import FLATTEN, Binary, Expand, Reduce, Reshape, Unary


def expanded(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, NormInGroups):
            nodes += _group_norm(node, node.op, *graph.parameters[node.inputs["weight"]])
        elif isinstance(node.op, ChannelConv):
            nodes += _channel_conv(node, graph.parameters[node.inputs["weight"]][-1])
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


class _Expansion(Builder):
    """The nodes that stand for one."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    def part(self, op: Op, x: str, **others: str) -> str:
        return self.add(f"{self._node.name}:part{len(self.nodes)}", op, x=x, **others)

    def ending_in(self, op: Op, **inputs: str) -> list[Node]:
        return [*self.nodes, replace(self._node, op=op, inputs=inputs)]


def _group_norm(node: Node, op: NormInGroups, channels: int) -> list[Node]:
    """Two reads of the map give its statistics. All else is on (N, groups, width), until a gate applies the result."""
    net, x, groups = _Expansion(node), node.inputs["x"], (op.groups, channels // op.groups)

    def group_means(values: str) -> str:
        return net.part(Reduce("mean", (2,)), net.part(Reshape((0, *groups)), values))

    weight, bias = (net.part(Reshape(groups), node.inputs[role]) for role in ("weight", "bias"))
    mean = group_means(net.part(GlobalAvgPool(), x))
    centre = net.part(FLATTEN, net.part(Expand(groups), mean))
    variance = net.part(Unary("linear", 1, op.eps), group_means(net.part(PooledSpread(), x, centre=centre)))
    scale = net.part(Binary("divide"), weight, other=net.part(Unary("power", 0.5), variance))
    shift = net.part(Binary("subtract"), bias, other=net.part(Binary("multiply"), mean, other=scale))
    return net.ending_in(Gate(), x=x, scale=net.part(FLATTEN, scale), bias=net.part(FLATTEN, shift))


def _channel_conv(node: Node, taps: int) -> list[Node]:
    """The channels become one row of pixels."""
    net, window = _Expansion(node), Window((1, taps), padding=(0, taps // 2, 0, taps // 2))
    row = net.part(Reshape((0, 1, 1, -1)), node.inputs["x"])
    weight = net.part(Reshape((1, 1, 1, taps)), node.inputs["weight"])
    return net.ending_in(FLATTEN, x=net.part(Conv(window), row, weight=weight))
