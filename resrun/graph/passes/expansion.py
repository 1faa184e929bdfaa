"""Decomposing the ops that have no kernel into ops that have kernels and gradients."""

import math
from dataclasses import replace

from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.layer_ops import ChannelConv, Gate, GlobalResponseNorm, GroupNorm, PooledSpread, PooledSquares
from resrun.graph.ops import Conv, GlobalAvgPool, Op, Window
from resrun.graph.tensor_ops import FLATTEN, Binary, Expand, Reduce, Reshape, Unary

LEAST_SQUARES = 1e-30  # a channel of zeros then gets no gradient through its norm, as in PyTorch


def expanded(graph: Graph) -> Graph:
    def expand(node: Node) -> list[Node]:
        if isinstance(node.op, GroupNorm):
            return _group_norm(node, node.op, *graph.parameters[node.inputs["weight"]])
        if isinstance(node.op, ChannelConv):
            return _channel_conv(node, graph.parameters[node.inputs["weight"]][-1])
        if isinstance(node.op, GlobalResponseNorm):
            return _global_response_norm(node, node.op)
        return [node]

    return graph.rewritten(expand)


class _Expansion(Builder):
    """Collects the nodes that replace one node."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    def emit(self, op: Op, x: str, **others: str) -> str:
        return self.add(f"{self._node.name}:part{len(self.nodes)}", op, x=x, **others)

    def closed_with(self, op: Op, **inputs: str) -> list[Node]:
        """The collected nodes, then a last one for `op` that takes the replaced node's name and outputs."""
        return [*self.nodes, replace(self._node, op=op, inputs=inputs)]


def _group_norm(node: Node, op: GroupNorm, channels: int) -> list[Node]:
    """GroupNorm as a mean pass, a variance pass, arithmetic on (N, groups, width), and a Gate that applies it."""
    net, x, groups = _Expansion(node), node.inputs["x"], (op.groups, channels // op.groups)

    def group_means(values: str) -> str:
        return net.emit(Reduce("mean", (2,)), net.emit(Reshape((0, *groups)), values))

    weight, bias = (net.emit(Reshape(groups), node.inputs[role]) for role in ("weight", "bias"))
    mean = group_means(net.emit(GlobalAvgPool(), x))
    centre = net.emit(FLATTEN, net.emit(Expand(groups), mean))
    variance = net.emit(Unary("linear", 1, op.eps), group_means(net.emit(PooledSpread(), x, centre=centre)))
    scale = net.emit(Binary("divide"), weight, other=net.emit(Unary("power", 0.5), variance))
    shift = net.emit(Binary("subtract"), bias, other=net.emit(Binary("multiply"), mean, other=scale))
    return net.closed_with(Gate(), x=x, scale=net.emit(FLATTEN, scale), bias=net.emit(FLATTEN, shift))


def _global_response_norm(node: Node, op: GlobalResponseNorm) -> list[Node]:
    """Global response normalisation as a pass for the norms, arithmetic on (N, C), and a Gate that applies it."""
    net, x = _Expansion(node), node.inputs["x"]
    weight, bias = (net.emit(Reshape((-1,)), node.inputs[role]) for role in ("weight", "bias"))
    squares = net.emit(Unary("clip", LEAST_SQUARES, math.inf), net.emit(PooledSquares(), x))
    norms = net.emit(Unary("power", 0.5), squares)
    mean = net.emit(Unary("linear", 1, op.eps), net.emit(Reduce("mean", (1,)), norms))
    weighted = net.emit(Binary("multiply"), net.emit(Binary("divide"), norms, other=mean), other=weight)
    shift = net.emit(Binary("add"), net.emit(Unary("linear", 0), norms), other=bias)  # the bias, for each image
    return net.closed_with(Gate(), x=x, scale=net.emit(Unary("linear", 1, 1), weighted), bias=shift)


def _channel_conv(node: Node, taps: int) -> list[Node]:
    """ECA's 1-D convolution as a 2-D one, over the channels laid out as one row of pixels."""
    net, window = _Expansion(node), Window((1, taps), padding=(0, taps // 2, 0, taps // 2))
    row = net.emit(Reshape((0, 1, 1, -1)), node.inputs["x"])
    weight = net.emit(Reshape((1, 1, 1, taps)), node.inputs["weight"])
    return net.closed_with(FLATTEN, x=net.emit(Conv(window), row, weight=weight))
