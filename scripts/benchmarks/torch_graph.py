"""Any float model that resrun loads, as a PyTorch module with the same weights. The benchmark's peers run this."""

from collections.abc import Callable

import torch
from torch.nn import functional

from resrun.graph import layer_ops, ops, tensor_ops
from resrun.graph.graph import Node
from resrun.graph.layers import ONE_PIXEL
from resrun.graph.passes.backward import learnable
from resrun.models.network import Network

Tensor = torch.Tensor
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
_FRESH = ops.Conv, ops.BatchNorm, ops.Add, layer_ops.GroupNorm, layer_ops.Gate  # no gradient needs their result


class TorchGraph(torch.nn.Module):
    """It works in place where PyTorch's own models do, and frees each map after its last use."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.layers, learners = network.graph, set(learnable(network.graph))
        self.attributes = {name: f"tensor{index}" for index, name in enumerate(self.layers.parameters)}
        for name, attribute in self.attributes.items():
            tensor = torch.tensor(network.weights[name])
            if name in learners:
                self.register_parameter(attribute, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(attribute, tensor)
        fresh = (node.output for node in self.layers.nodes if isinstance(node.op, _FRESH))
        self.spare = set(filter(self.layers.sole_consumer, fresh))
        self.last_reader = {value: readers[-1] for value, readers in self.layers.consumers.items()}
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        values = {name: getattr(self, attribute) for name, attribute in self.attributes.items()} | {
            self.layers.inputs[0]: x
        }
        pixels = {}  # values of (N, C) as (N, C, 1, 1), so that a gate exports with no reshapes, as timm's does
        for node in self.layers.nodes:
            op, inputs, source = (
                node.op,
                {role: values[value] for role, value in node.inputs.items()},
                node.inputs.get("x"),
            )
            if isinstance(op, layer_ops.Gate):
                scale = node.inputs["scale"]
                y = inputs["x"] * (pixels[scale] if scale in pixels else inputs["scale"][:, :, None, None])
            elif op == ONE_PIXEL and source in pixels:
                y = pixels[source]
            elif isinstance(op, ops.GlobalAvgPool):
                y = pixels.setdefault(node.output, functional.adaptive_avg_pool2d(inputs["x"], 1)).flatten(1)
            elif isinstance(op, tensor_ops.Unary) and source in pixels:
                y = pixels.setdefault(node.output, _unary(op, pixels[source])).flatten(1)
            else:
                if op == tensor_ops.FLATTEN and inputs["x"].shape[2:] == (1, 1):
                    pixels[node.output] = inputs["x"]
                y = self._layer(node, **inputs)
            values[node.output] = y
            for value in {*node.inputs.values()} - {*self.layers.outputs}:
                if self.last_reader[value] is node:
                    del values[value]
        return values[self.layers.outputs[0]]

    def _layer(self, node: Node, x: Tensor | None = None, **more: Tensor) -> Tensor:
        weight, bias, in_place = more.get("weight"), more.get("bias"), node.inputs.get("x") in self.spare
        match op := node.op:
            case ops.Conv() if weight.ndim == 2:
                return _on_pixels(functional.linear, x, weight, bias)
            case layer_ops.LayerNorm():
                return _on_pixels(functional.layer_norm, x, weight.shape, weight, bias, op.eps)
            case layer_ops.LayerScale():
                return x * weight.reshape(-1, *[1] * (x.ndim - 2))
            case layer_ops.GlobalResponseNorm():
                norms = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
                relative = norms / (norms.mean(1, keepdim=True) + op.eps)
                return x + bias.reshape(-1, 1, 1) + weight.reshape(-1, 1, 1) * (x * relative)
            case ops.Conv(window):
                x, padding = _padded(x, window, 0)
                return functional.conv2d(x, weight, bias, window.stride, padding, window.dilation, op.groups)
            case ops.Dense():
                return functional.linear(x, weight.flatten(1) if op.as_filters else weight, bias)
            case ops.BatchNorm():
                return functional.batch_norm(
                    x, more["mean"], more["variance"], weight, bias, self.training, op.momentum, op.eps
                )
            case ops.Relu():
                return functional.relu(x, in_place)
            case ops.Add():
                return x.add_(more["other"]) if in_place else x + more["other"]
            case ops.MaxPool(window):
                x, padding = _padded(x, window, -torch.inf)
                return functional.max_pool2d(x, window.kernel, window.stride, padding, window.dilation, window.ceil)
            case ops.AvgPool(window):
                x, padding = _padded(x, window, 0)
                return functional.avg_pool2d(x, window.kernel, window.stride, padding, window.ceil, op.count_padding)
            case layer_ops.GroupNorm():
                return functional.group_norm(x, op.groups, weight, bias, op.eps)
            case layer_ops.ChannelConv():
                return functional.conv1d(x[:, None], weight, padding=weight.shape[-1] // 2)[:, 0]
            case layer_ops.Standardise():
                variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
                return (weight - mean) / torch.sqrt(variance + op.eps)
            case layer_ops.Dropout():
                return functional.dropout(x, op.share, self.training)
            case tensor_ops.Unary():
                return _unary(op, x)
            case tensor_ops.Binary():
                return getattr(torch, op.function)(x, more["other"])
            case tensor_ops.Reduce():
                return _REDUCTIONS[op.function](x, op.axes, keepdim=True)
            case tensor_ops.Reshape():
                return x.reshape([size or x.shape[axis] for axis, size in enumerate(op.sizes)])
            case tensor_ops.Transpose():
                return x.permute(op.order)
            case tensor_ops.Slice() if op.step > 0:
                return x[(slice(None),) * op.axis + (slice(op.start, op.stop, op.step),)]
            case tensor_ops.Concat():
                return torch.cat([more[role] for role in op.roles(len(more))], op.axis)
            case tensor_ops.Pad():
                sides = [side for pair in zip(op.before[::-1], op.after[::-1], strict=True) for side in pair]
                return functional.pad(x, sides, value=op.value)
        raise SystemExit(f"layer {node.name} is a {op}, which the benchmark cannot give to PyTorch")


def _on_pixels(function: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
    """Apply a function of the last axis to the channels."""
    if x.ndim == 2:
        return function(x, *arguments)
    return function(x.permute(0, 2, 3, 1), *arguments).permute(0, 3, 1, 2)


def _padded(x: Tensor, window: ops.Window, value: float) -> tuple[Tensor, tuple[int, int]]:
    """PyTorch's layers pad both sides alike."""
    top, left, bottom, right = window.sides(tuple(map(int, x.shape)))
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=value), (0, 0)


def _unary(op: tensor_ops.Unary, x: Tensor) -> Tensor:
    match op.function:
        case "linear":
            return op.alpha * x + op.beta
        case "power":
            return x**op.alpha
        case "clip":
            return x.clamp(op.alpha, op.beta)
        case "leaky_relu":
            return functional.leaky_relu(x, op.alpha)
    return (getattr(torch, op.function, None) or getattr(functional, op.function))(x)
