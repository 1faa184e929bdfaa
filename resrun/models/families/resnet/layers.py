"""ResNet, Wide ResNet, ResNeXt and ResNet-D as graphs, with torchvision's and timm's names."""

from dataclasses import dataclass
from typing import Literal

from resrun.errors import UsageError
from resrun.graph.graph import Builder, Graph
from resrun.graph.ops import Add, AvgPool, BatchNorm, Conv, Dense, GlobalAvgPool, MaxPool, Relu, Window

EXPANSION = 4  # a bottleneck block has this many times the output channels of a basic one
_SHORTCUT_POOL = AvgPool(Window((2, 2), (2, 2), ceil=True), count_padding=False)


@dataclass(frozen=True)
class ResNetSpec:
    """One member of the family. Every width is that of the first stage, and doubles with each later one.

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
        """The network from the images "x" to the logits "fc"."""
        net = Builder()
        x, channels = _stem(net, self)
        x = net.add("relu", Relu(), x=_batch_norm(net, "bn1", x, channels))
        x = net.add("maxpool", MaxPool(Window.square(3, stride=2, padding=1)), x=x)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x, channels = _block(net, f"layer{stage + 1}.{index}", x, channels, self, stage, stride)
        x = net.add("avgpool", GlobalAvgPool(), x=x)
        weight, bias = net.parameter("fc.weight", classes, channels), net.parameter("fc.bias", classes)
        return net.finish(net.add("fc", Dense(), x=x, weight=weight, bias=bias))


def _stem(net: Builder, spec: ResNetSpec) -> tuple[str, int]:
    """Add the layers before bn1. Returns their output and its channels."""
    if not spec.deep_stem:
        return _conv(net, "conv1", "x", 3, spec.stem_width, kernel=7, stride=2), spec.stem_width
    first, second, third = spec.deep_stem
    x = _conv(net, "conv1.0", "x", 3, first, kernel=3, stride=2)
    x = net.add("conv1.2", Relu(), x=_batch_norm(net, "conv1.1", x, first))
    x = _conv(net, "conv1.3", x, first, second, kernel=3, stride=1)
    x = net.add("conv1.5", Relu(), x=_batch_norm(net, "conv1.4", x, second))
    return _conv(net, "conv1.6", x, second, third, kernel=3, stride=1), third


def _block(
    net: Builder, name: str, x: str, channels: int, spec: ResNetSpec, stage: int, stride: int
) -> tuple[str, int]:
    """Add one residual block. Returns its output and that output's channels."""
    planes = spec.stem_width << stage
    inner = spec.groups * spec.width_per_group << stage
    convs = (  # filters, kernel, stride, groups
        [(planes, 3, stride, 1), (planes, 3, 1, 1)]
        if spec.block == "basic"
        else [(inner, 1, 1, 1), (inner, 3, stride, spec.groups), (planes * EXPANSION, 1, 1, 1)]
    )
    y, width = x, channels
    for number, (filters, kernel, step, groups) in enumerate(convs, 1):
        y = _conv(net, f"{name}.conv{number}", y, width, filters, kernel, step, groups)
        y, width = _batch_norm(net, f"{name}.bn{number}", y, filters), filters
        if number < len(convs):
            y = net.add(f"{name}.relu{number}", Relu(), x=y)
    if stride != 1 or channels != width:
        if spec.pooled_shortcuts and stride != 1:
            x, stride = net.add(f"{name}.downsample.0", _SHORTCUT_POOL, x=x), 1
        place = int(spec.pooled_shortcuts)  # timm keeps the pool's place even where there is no pool
        x = _conv(net, f"{name}.downsample.{place}", x, channels, width, kernel=1, stride=stride)
        x = _batch_norm(net, f"{name}.downsample.{place + 1}", x, width)
    y = net.add(f"{name}.add", Add(), x=y, other=x)
    return net.add(f"{name}.relu{len(convs)}", Relu(), x=y), width


def _conv(
    net: Builder, name: str, x: str, channels: int, filters: int, kernel: int, stride: int, groups: int = 1
) -> str:
    weight = net.parameter(f"{name}.weight", filters, channels // groups, kernel, kernel)
    return net.add(name, Conv(Window.square(kernel, stride, padding=kernel // 2), groups), x=x, weight=weight)


def _batch_norm(net: Builder, name: str, x: str, channels: int) -> str:
    return net.add(
        name,
        BatchNorm(),
        x=x,
        weight=net.parameter(f"{name}.weight", channels),
        bias=net.parameter(f"{name}.bias", channels),
        mean=net.parameter(f"{name}.running_mean", channels),
        variance=net.parameter(f"{name}.running_var", channels),
    )
