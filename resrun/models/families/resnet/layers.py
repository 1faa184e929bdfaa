"""ResNet, Wide ResNet, ResNeXt and ResNet-D as graphs, with torchvision's and timm's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

from resrun.errors import ModelError, UsageError
from resrun.graph.graph import Builder, Graph
from resrun.graph.ops import Add, AvgPool, BatchNorm, Conv, Dense, GlobalAvgPool, MaxPool, Relu, Shape, Window
from resrun.models.families.heads import THROUGH_ONNX

EXPANSION = 4  # a bottleneck block has this many times the output channels of a basic one
_SHORTCUT_POOL = AvgPool(Window((2, 2), (2, 2), ceil=True), count_padding=False)


@dataclass(frozen=True)
class ResNetSpec:
    """A member with the usual widths. Each is that of the first stage, and doubles with each later one.

    A stage puts out `stem_width` channels, or four times that with bottleneck blocks. Inside a
    bottleneck, the 3x3 convolution has `groups` groups of `width_per_group` channels.

    ResNet-D makes two changes. `deep_stem` has the filters of three 3x3 convolutions that replace the 7x7 one.
    `pooled_shortcuts` halve the image with an average pool, where a strided 1x1 convolution would skip pixels.
    """

    block: Literal["basic", "bottleneck"]
    depths: tuple[int, ...]
    groups: int = 1
    width_per_group: int = 64
    stem_width: int = 64
    deep_stem: tuple[int, ...] = ()
    pooled_shortcuts: bool = False

    def __post_init__(self) -> None:
        if self.block not in ("basic", "bottleneck"):
            raise UsageError(f"the block must be 'basic' or 'bottleneck', not {self.block!r}")
        if not self.depths or min(*self.depths, self.groups, self.width_per_group, self.stem_width) < 1:
            raise UsageError(f"every depth and width must be at least 1: {self}")
        if len(self.deep_stem) not in (0, 3) or min(self.deep_stem, default=1) < 1:
            raise UsageError(f"a deep stem has three widths of at least 1, not {self.deep_stem}")
        if self.block == "basic" and self.groups != 1:
            raise UsageError("only bottleneck blocks have groups")

    def graph(self, classes: int) -> Graph:
        """The network from the images "x" to the logits "fc"; with no classes, to the pooled features."""
        body = body_of({f"{name}.weight": shape for name, shape in self._weights()})
        return with_classifier(body, classes) if classes else body

    def _weights(self) -> Iterator[tuple[str, Shape]]:
        channels = 3
        for index, filters in enumerate(self.deep_stem):
            yield f"conv1.{3 * index}", (filters, channels, 3, 3)
            channels = filters
        if not self.deep_stem:
            yield "conv1", (channels := self.stem_width, 3, 7, 7)
        for stage, depth in enumerate(self.depths):
            width, inner = self.stem_width << stage, self.groups * self.width_per_group << stage
            width *= 1 if self.block == "basic" else EXPANSION
            for index in range(depth):
                name = f"layer{stage + 1}.{index}"
                if self.block == "basic":
                    yield f"{name}.conv1", (width, channels, 3, 3)
                    yield f"{name}.conv2", (width, width, 3, 3)
                else:
                    yield f"{name}.conv1", (inner, channels, 1, 1)
                    yield f"{name}.conv2", (inner, inner // self.groups, 3, 3)
                    yield f"{name}.conv3", (width, inner, 1, 1)
                if (stage and not index) or channels != width:
                    place = int(self.pooled_shortcuts)
                    yield f"{name}.downsample.{place}", (width, channels, 1, 1)
                    yield f"{name}.downsample.{place + 1}", (width,)
                channels = width


def body_of(shapes: Mapping[str, Shape]) -> Graph:
    """The network up to its pooled features, with the widths and depths of these tensors."""
    net = _ResNetBuilder(shapes)
    x = net.stem()
    for stage in takewhile(lambda stage: f"layer{stage}.0.conv1.weight" in shapes, count(1)):
        for name in takewhile(lambda name: f"{name}.conv1.weight" in shapes, map(f"layer{stage}.{{}}".format, count())):
            x = net.block(name, x, stride=2 if stage > 1 and name.endswith(".0") else 1)
    return net.finish(net.add("avgpool", GlobalAvgPool(), x=x))


def with_classifier(body: Graph, classes: int, bias: bool = True) -> Graph:
    net = Builder(body.inputs, dict(body.parameters), list(body.nodes))
    inputs = {"weight": net.parameter("fc.weight", classes, features_of(body))}
    inputs |= {"bias": net.parameter("fc.bias", classes)} if bias else {}
    return net.finish(net.add("fc", Dense(), x=body.outputs[0], **inputs))


def features_of(body: Graph) -> int:
    last = next(node for node in reversed(body.nodes) if isinstance(node.op, BatchNorm))
    return body.parameters[last.inputs["weight"]][0]


def has_small_stem(shapes: Mapping[str, Shape]) -> bool:
    """CIFAR's: one 3x3 convolution at stride 1, and no max pool."""
    return shapes.get("conv1.weight", ())[2:] == (3, 3)


def shape_of(shapes: Mapping[str, Shape], name: str, axes: int) -> Shape:
    if name not in shapes:
        raise ModelError(f"it lacks {name}")
    if len(shapes[name]) != axes or 0 in shapes[name]:
        raise ModelError(f"{name} has shape {shapes[name]}, where the network needs {axes} sizes above 0")
    return shapes[name]


class _ResNetBuilder(Builder):
    """It reads each convolution's filters from `shapes`, and derives all else, so `Weights` finds any misfit."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        super().__init__()
        self._shapes, self._channels = shapes, dict[str, int]()

    def stem(self) -> str:
        if "conv1.weight" in self._shapes:
            _, self._channels["x"], height, width = shape_of(self._shapes, "conv1.weight", 4)
            if (height, width) not in ((3, 3), (7, 7)):
                raise ModelError(f"its stem has {height}x{width} filters, so its stride is unknown: {THROUGH_ONNX}")
            x = self._conv("conv1", "x", height, stride=1 if has_small_stem(self._shapes) else 2)
        else:
            self._channels["x"] = shape_of(self._shapes, "conv1.0.weight", 4)[1]
            x = self._relu("conv1.2", self._batch_norm("conv1.1", self._conv("conv1.0", "x", 3, stride=2)))
            x = self._relu("conv1.5", self._batch_norm("conv1.4", self._conv("conv1.3", x, 3)))
            x = self._conv("conv1.6", x, 3)
        x = self._relu("relu", self._batch_norm("bn1", x))
        if has_small_stem(self._shapes):
            return x
        return self._like(x, self.add("maxpool", MaxPool(Window.square(3, stride=2, padding=1)), x=x))

    def block(self, name: str, x: str, stride: int) -> str:
        is_basic = "layer1.0.conv3.weight" not in self._shapes
        y, convs = x, [(3, stride), (3, 1)] if is_basic else [(1, 1), (3, stride), (1, 1)]
        for number, (kernel, step) in enumerate(convs, 1):
            y = self._conv(f"{name}.conv{number}", y, kernel, step, may_group=not is_basic and kernel == 3)
            y = self._batch_norm(f"{name}.bn{number}", y)
            y = self._relu(f"{name}.relu{number}", y) if number < len(convs) else y
        place = int(f"{name}.downsample.2.weight" in self._shapes)  # timm keeps a pool's place even with no pool
        conv, width = f"{name}.downsample.{place}", self._channels[y]
        is_needed, is_there = stride != 1 or self._channels[x] != width, f"{conv}.weight" in self._shapes
        if is_needed and not is_there:
            raise ModelError(f"it lacks {conv}.weight. If that shortcut has no weights, {THROUGH_ONNX}")
        if is_there and not is_needed and (is_basic or name != "layer1.0"):  # which pruning may leave as wide
            raise ModelError(f"{conv} keeps the width, so it may have a stride that is not in the file: {THROUGH_ONNX}")
        if is_there:
            if place and stride != 1:
                x, stride = self._like(x, self.add(f"{name}.downsample.0", _SHORTCUT_POOL, x=x)), 1
            x = self._batch_norm(f"{name}.downsample.{place + 1}", self._conv(conv, x, 1, stride, filters=width))
        return self._relu(f"{name}.relu{len(convs)}", self._like(y, self.add(f"{name}.add", Add(), x=y, other=x)))

    def _like(self, source: str, value: str) -> str:
        self._channels[value] = self._channels[source]
        return value

    def _relu(self, name: str, x: str) -> str:
        return self._like(x, self.add(name, Relu(), x=x))

    def _conv(self, name: str, x: str, kernel: int, stride: int = 1, may_group: bool = False, filters: int = 0) -> str:
        stored, per_group, _, _ = shape_of(self._shapes, f"{name}.weight", 4)
        filters, channels = filters or stored, self._channels[x]
        groups = channels // per_group if may_group and not channels % per_group else 1
        groups = 1 if filters % groups else groups
        inputs = {"weight": self.parameter(f"{name}.weight", filters, channels // groups, kernel, kernel)}
        inputs |= {"bias": self.parameter(f"{name}.bias", filters)} if f"{name}.bias" in self._shapes else {}
        self._channels[name] = filters
        return self.add(name, Conv(Window.square(kernel, stride, padding=kernel // 2), groups), x=x, **inputs)

    def _batch_norm(self, name: str, x: str) -> str:
        tensors = {"weight": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
        inputs = {role: self.parameter(f"{name}.{tensor}", self._channels[x]) for role, tensor in tensors.items()}
        return self._like(x, self.add(name, BatchNorm(), x=x, **inputs))
