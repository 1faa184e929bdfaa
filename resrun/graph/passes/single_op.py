"""One op as a graph of its own, forward or backward. Its inputs are parameters that are named for their roles."""

import math
from collections.abc import Mapping
from dataclasses import replace

from resrun.errors import ShapeError
from resrun.graph.graph import Builder, Graph
from resrun.graph.layer_ops import GroupNorm
from resrun.graph.ops import BatchNorm, Dense, Op, Relu, Shape, Weighted
from resrun.graph.passes.backward import gradient_nodes, training_forward
from resrun.graph.tensor_ops import Reshape, Unary

GRADIENT = "grad_output"


def _layer(name: str, op: Op, training: bool, shapes: Mapping[str, Shape]) -> Graph:
    """A fused graph of the one op, reshaping around it so that it takes any rank that PyTorch does."""
    net, x = Builder((), dict(shapes)), shapes["x"]
    inputs = {role: role for role in shapes if role != GRADIENT}
    if forms := _reshapes(op, x):
        inputs["x"] = net.add(f"{name}:in", Reshape(forms[0]), x="x")
    y = net.add(name, op, **inputs)
    graph = net.finish(net.add(f"{name}:out", Reshape(forms[1]), x=y) if forms else y)
    graph.shapes({})  # so that errors name the caller's op, not the fused ones
    return training_forward(graph, frozenset([name] * training), shapes)


def _reshapes(op: Op, x: Shape) -> tuple[Shape, Shape] | None:
    """The shape to give the op in place of `x`, and the shape to give its result."""
    if isinstance(op, Dense) and len(x) not in (0, 2):
        return (-1, x[-1]), (*x[:-1], -1)
    if isinstance(op, BatchNorm | GroupNorm) and len(x) != 4 and (len(x) != 2 or isinstance(op, GroupNorm)):
        return (*x[:2], -1, 1), x
    return ((-1, math.gcd(math.prod(x), 1024)), x) if isinstance(op, Relu | Unary) else None


def _in_plain_layout(graph: Graph, values: list[str]) -> Graph:
    """`graph` with `values` as outputs, in NCHW memory order. A reshape to 1-D and back has the kernels transpose."""
    net, shapes = Builder((), dict(graph.parameters), list(graph.nodes)), graph.shapes({})
    flat = [net.add(f"{value}:flat", Reshape((-1,)), x=value) for value in values]
    outputs = [net.add(f"{v}:plain", Reshape(shapes[v]), x=each) for v, each in zip(values, flat, strict=True)]
    return net.finish().with_outputs(outputs)


def forward_graph(name: str, op: Op, training: bool, shapes: Mapping[str, Shape]) -> Graph:
    """The op as a graph. It outputs the result and, for a BatchNorm in training, the batch's mean and variance."""
    graph = _layer(name, op, training, shapes)
    return _in_plain_layout(graph, [*graph.outputs, *[f"{name}:mean", f"{name}:variance"] * training])


def backward_graph(name: str, op: Op, training: bool, shapes: Mapping[str, Shape]) -> Graph:
    """The op's backward graph. It outputs the gradients of x and, if the layer has them, of the weight and bias."""
    graph = _layer(name, op, training, shapes)
    values = graph.shapes({})
    if shapes[GRADIENT] != (y := values[graph.outputs[0]]):
        raise ShapeError(f"{name}_backward got {GRADIENT} {shapes[GRADIENT]}: it must have the result's shape, {y}")
    if isinstance(op, Weighted) and "bias" not in shapes:  # no gradient reads the bias, so it needs no values
        graph = _layer(name, op, training, {**shapes, "bias": values[name][1:2]})
    wanted = [role for role in ("x", "weight", "bias") if role in graph.parameters]
    nodes, gradients = gradient_nodes(graph, GRADIENT, wanted)
    return _in_plain_layout(replace(graph, nodes=(*graph.nodes, *nodes)), gradients)
