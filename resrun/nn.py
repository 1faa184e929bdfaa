"""Layers for a network of your own, with torch.nn's arguments and tensor names.

A layer only describes. `resrun.create(net)` makes a model of it, with weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from resrun.errors import ShapeError, UsageError, checked_count, checked_number
from resrun.graph import layer_ops, layers, ops, torch_arguments
from resrun.graph.flattened import is_flat
from resrun.graph.graph import Builder
from resrun.graph.layers import ONE_PIXEL, within
from resrun.graph.tensor_ops import FLATTEN, Unary
from resrun.graph.torch_arguments import Size

__all__ = [
    "ECA",
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BlurPool2d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Flatten",
    "GlobalResponseNorm",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Identity",
    "Layer",
    "LayerNorm",
    "LayerNorm2d",
    "LayerScale2d",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "ReLU",
    "ReLU6",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SqueezeExcite",
    "StdConv2d",
    "Tanh",
]


class Layer:
    """The base of all layers. It is not for subclassing: compose a `Sequential` instead."""

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        """Append the layer's nodes, named under `name`, and return its output."""
        raise UsageError(f"{type(self).__name__} is not a layer of resrun.nn; compose those that are")


def _checked_layer(layer: object) -> Layer:
    if not isinstance(layer, Layer):
        kind = layer if isinstance(layer, type) else type(layer)
        hint = "with its arguments, as in nn.ReLU()" if isinstance(layer, type) else "from resrun.nn"
        raise UsageError(f"expected a layer {hint}, not {kind.__module__}.{kind.__name__}")
    return layer


class _Checked(Layer):
    """Subclasses are dataclasses of PyTorch's arguments, which are checked when the layer is made."""

    def __post_init__(self) -> None:
        self._check(Builder(), "x")

    def _check(self, net: Builder, x: str) -> None:
        try:
            self._add_to(net, "", x)
        except UsageError as error:
            raise type(error)(f"{self!r}: {error}") from None


class _OneOp(_Checked):
    def _op(self) -> ops.Op:
        raise NotImplementedError

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        """For each role, the tensor's name and shape."""
        return {}

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        return net.add(name or type(self).__name__, self._op(), x=x, **self._operands(net, name))

    def _operands(self, net: Builder, name: str) -> dict[str, str]:
        return {role: net.parameter(within(name, part), *shape) for role, (part, shape) in self._parameters().items()}


def _weight_and_bias(weight: ops.Shape, outputs: int, bias: bool) -> dict[str, tuple[str, ops.Shape]]:
    return {"weight": ("weight", weight)} | ({"bias": ("bias", (outputs,))} if bias else {})


def _grouped_channels(inputs: int, outputs: int, groups: int) -> tuple[int, int]:
    channels = checked_count("in_channels", inputs), checked_count("out_channels", outputs)
    ops.require(inputs % groups == outputs % groups == 0, f"the channels must divide into {groups} groups")
    return channels


@dataclass(frozen=True)
class Conv2d(_OneOp):
    in_channels: int
    out_channels: int
    kernel_size: Size
    stride: Size = 1
    padding: Size | str = 0
    dilation: Size = 1
    groups: int = 1
    bias: bool = True

    def _op(self) -> ops.Conv:
        return torch_arguments.conv(self.kernel_size, self.stride, self.padding, self.dilation, self.groups)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        op, (inputs, outputs) = self._op(), _grouped_channels(self.in_channels, self.out_channels, self.groups)
        return _weight_and_bias((outputs, inputs // op.groups, *op.window.kernel), outputs, self.bias)


@dataclass(frozen=True)
class StdConv2d(Conv2d):
    """BiT's convolution, which gives each filter a mean of 0 and a variance of 1 before it is used."""

    eps: float = 1e-8

    def _operands(self, net: Builder, name: str) -> dict[str, str]:
        own, op = super()._operands(net, name), layer_ops.Standardise(torch_arguments.checked_eps(self.eps))
        return own | {"weight": net.add(within(name, "standardised"), op, weight=own["weight"])}


@dataclass(frozen=True)
class ConvTranspose2d(_OneOp):
    in_channels: int
    out_channels: int
    kernel_size: Size
    stride: Size = 1
    padding: Size = 0
    output_padding: Size = 0
    groups: int = 1
    bias: bool = True
    dilation: Size = 1

    def _op(self) -> ops.ConvTranspose:
        window = self.kernel_size, self.stride, self.padding, self.output_padding
        return torch_arguments.conv_transpose(*window, self.groups, self.dilation)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        op, (inputs, outputs) = self._op(), _grouped_channels(self.in_channels, self.out_channels, self.groups)
        return _weight_and_bias((inputs, outputs // op.groups, *op.window.kernel), outputs, self.bias)


@dataclass(frozen=True)
class Linear(_OneOp):
    in_features: int
    out_features: int
    bias: bool = True

    def _op(self) -> ops.Op:
        return ops.Dense()

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        shape = checked_count("out_features", self.out_features), checked_count("in_features", self.in_features)
        return _weight_and_bias(shape, shape[0], self.bias)


@dataclass(frozen=True)
class _BatchNorm(_OneOp):
    num_features: int
    eps: float = 1e-5
    momentum: float = 0.1

    def _op(self) -> ops.Op:
        return torch_arguments.batch_norm(self.eps, self.momentum)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        names = {"weight": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
        return {role: (name, (checked_count("num_features", self.num_features),)) for role, name in names.items()}


class BatchNorm1d(_BatchNorm):
    """For (N, features)."""


class BatchNorm2d(_BatchNorm):
    """For (N, C, H, W)."""


@dataclass(frozen=True)
class GroupNorm(_OneOp):
    """For (N, C, H, W)."""

    num_groups: int
    num_channels: int
    eps: float = 1e-5

    def _op(self) -> layer_ops.GroupNorm:
        return torch_arguments.group_norm(self.num_groups, self.eps)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        channels = checked_count("num_channels", self.num_channels)
        ops.require(channels % self._op().groups == 0, f"the channels must divide into {self.num_groups} groups")
        return _weight_and_bias((channels,), channels, True)


@dataclass(frozen=True)
class LayerNorm2d(_OneOp):
    """Normalises the channels of each pixel of (N, C, H, W), as ConvNeXt does."""

    num_channels: int
    eps: float = 1e-6

    def _op(self) -> ops.Op:
        return torch_arguments.layer_norm(self.eps)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        channels = checked_count("num_channels", self.num_channels)
        return _weight_and_bias((channels,), channels, True)


@dataclass(frozen=True)
class LayerNorm(_OneOp):
    """Normalises the last axis of (N, features). For the channels of (N, C, H, W), use LayerNorm2d."""

    normalized_shape: Size
    eps: float = 1e-5
    elementwise_affine: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        net = Builder()
        self._check(net, net.add("flat", FLATTEN, x="x"))

    def _op(self) -> ops.Op:
        if not (self.elementwise_affine and self.bias):
            raise UsageError("it always has a weight and a bias, so elementwise_affine and bias must be True")
        return torch_arguments.layer_norm(self.eps)

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        shape = torch_arguments.normalized_shape(self.normalized_shape)
        ops.require(len(shape) == 1, "it normalises one axis only. For all of (C, H, W), use nn.GroupNorm(1, C)")
        return _weight_and_bias(shape, shape[0], True)

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        if not is_flat(x, net.finish().producers):
            raise ShapeError(
                f"layer {name} is an nn.LayerNorm, which takes (N, features), but it gets (N, C, H, W). "
                "To normalise each pixel's channels, use nn.LayerNorm2d. Otherwise put nn.Flatten() before it"
            )
        return super()._add_to(net, name, x)


@dataclass(frozen=True)
class LayerScale2d(_OneOp):
    """Multiplies each channel by a learned `gamma`."""

    dim: int

    def _op(self) -> ops.Op:
        return layer_ops.LayerScale()

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        return {"weight": ("gamma", (checked_count("dim", self.dim),))}


@dataclass(frozen=True)
class GlobalResponseNorm(_OneOp):
    """ConvNeXt V2's GRN, for (N, C, H, W)."""

    dim: int
    eps: float = 1e-6

    def _op(self) -> ops.Op:
        return layer_ops.GlobalResponseNorm(torch_arguments.checked_eps(self.eps))

    def _parameters(self) -> dict[str, tuple[str, ops.Shape]]:
        channels = checked_count("dim", self.dim)
        return _weight_and_bias((channels,), channels, True)


class _Activation(_OneOp):
    _OP: ClassVar[ops.Op]

    def _op(self) -> ops.Op:
        return self._OP


@dataclass(frozen=True)
class _InPlace(_Activation):
    inplace: bool = False  # has no effect: the plan reuses memory wherever it can


@dataclass(frozen=True)
class ReLU(_InPlace):
    _OP = ops.Relu()


class ReLU6(_InPlace):
    _OP = torch_arguments.RELU6


class SiLU(_InPlace):
    _OP = Unary("silu")


class Hardsigmoid(_InPlace):
    _OP = Unary("hardsigmoid")


class Hardswish(_InPlace):
    _OP = Unary("hardswish")


@dataclass(frozen=True)
class GELU(_Activation):
    _OP = Unary("gelu")


@dataclass(frozen=True)
class Sigmoid(_Activation):
    _OP = Unary("sigmoid")


@dataclass(frozen=True)
class Tanh(_Activation):
    _OP = Unary("tanh")


@dataclass(frozen=True)
class LeakyReLU(_OneOp):
    negative_slope: float = 0.01
    inplace: bool = False

    def _op(self) -> ops.Op:
        return torch_arguments.leaky_relu(self.negative_slope)


@dataclass(frozen=True)
class Dropout(_OneOp):
    """It acts only in a training step."""

    p: float = 0.5
    inplace: bool = False

    def _op(self) -> ops.Op:
        return layer_ops.Dropout(checked_number("p", self.p, most=1))


@dataclass(frozen=True)
class SqueezeExcite(_Checked):
    """Scales each channel by sigmoid(fc2(activation(fc1(the channels' means)))). It has torchvision's tensors."""

    input_channels: int
    squeeze_channels: int
    activation: Layer = ReLU()

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        if not isinstance(self.activation, _Activation | LeakyReLU):
            raise UsageError("the activation must be one from resrun.nn, as in nn.SiLU()")
        channels = checked_count("input_channels", self.input_channels)
        widths = channels, checked_count("squeeze_channels", self.squeeze_channels)
        return layers.squeeze_excite(net, name, x, widths, self.activation._op())


@dataclass(frozen=True)
class ECA(_Checked):
    """Scales each channel by the sigmoid of a filter over its neighbours' means."""

    kernel_size: int = 3

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        ops.require(checked_count("kernel_size", self.kernel_size) % 2 == 1, "kernel_size must be odd")
        return layers.channel_attention(net, name, x, self.kernel_size)


@dataclass(frozen=True)
class BlurPool2d(_Checked):
    """Smooths with the filter (1, 2, 1) each way, reflecting the edges, and keeps one pixel in `stride`."""

    stride: int = 2

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        return layers.blur_pool(net, name, x, checked_count("stride", self.stride))


@dataclass(frozen=True)
class MaxPool2d(_OneOp):
    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    dilation: Size = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def _op(self) -> ops.Op:
        if self.return_indices:
            raise UsageError("a layer has one output, so return_indices must be False")
        return torch_arguments.max_pool(self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


@dataclass(frozen=True)
class AvgPool2d(_OneOp):
    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def _op(self) -> ops.Op:
        window = self.kernel_size, self.stride, self.padding
        return torch_arguments.avg_pool(*window, self.ceil_mode, self.count_include_pad)


@dataclass(frozen=True)
class AdaptiveAvgPool2d(_OneOp):
    """Global average pooling: `output_size` must be 1."""

    output_size: Size

    def _op(self) -> ops.Op:
        if torch_arguments.pair("output_size", self.output_size) != (1, 1):
            raise ShapeError("output_size must be 1. For another size, use AvgPool2d")
        return ops.GlobalAvgPool()

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        return net.add(within(name, "pixel"), ONE_PIXEL, x=super()._add_to(net, name, x))


@dataclass(frozen=True)
class Flatten(_OneOp):
    """(N, ...) -> (N, features)"""

    start_dim: int = 1
    end_dim: int = -1

    def _op(self) -> ops.Op:
        ops.require((self.start_dim, self.end_dim) == (1, -1), "only the axes from 1 to the last can be flattened")
        return FLATTEN


@dataclass(frozen=True)
class Identity(Layer):
    def _add_to(self, net: Builder, name: str, x: str) -> str:
        return x


class Sequential(Layer):
    """Layers in order. Their tensors are named by position, as in 0.weight, or by the keys of one mapping."""

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        entries: Mapping[str, object] = {str(i): layer for i, layer in enumerate(layers)} if named is None else named
        for name in entries:
            if not (isinstance(name, str) and name.isprintable() and name and not {".", ":"} & set(name)):
                raise UsageError(f"a layer's name must be text without '.' or ':', not {name!r}")
        self._layers = {name: _checked_layer(layer) for name, layer in entries.items()}

    def __repr__(self) -> str:
        lines = [f"({name}): {layer!r}".replace("\n", "\n  ") for name, layer in self._layers.items()]
        return "\n  ".join(["Sequential(", *lines]) + "\n)"

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        for part, layer in self._layers.items():
            x = layer._add_to(net, within(name, part), x)
        return x


@dataclass(frozen=True)
class Residual(Layer):
    """body(x) + shortcut(x), where no shortcut means x itself. No ReLU follows unless you add one."""

    body: Layer
    shortcut: Layer | None = None

    def __post_init__(self) -> None:
        _checked_layer(self.body)
        _checked_layer(Identity() if self.shortcut is None else self.shortcut)

    def _add_to(self, net: Builder, name: str, x: str) -> str:
        y = self.body._add_to(net, within(name, "body"), x)
        other = self.shortcut._add_to(net, within(name, "shortcut"), x) if self.shortcut else x
        return net.add(within(name, "add"), ops.Add(), x=y, other=other)
