"""ResNet and ResNeXt, with the stems, gates and pools of timm's variants, under torchvision's and timm's names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, Literal

from resrun.errors import ModelError, UsageError
from resrun.graph.graph import Graph
from resrun.graph.layers import blur_pool, channel_attention
from resrun.graph.ops import Add, AvgPool, MaxPool, Relu, Shape, Window
from resrun.models.families.builder import SHORTCUT_POOL, STEM_POOL, BodyBuilder, Shapes, shape_of
from resrun.models.families.family import APACHE, BSD, CC_BY_NC, Family, NamedModel, Naming
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.variant import GROUP_NORM, STEM_POOLS
from resrun.system.text import some_of

SMALL_IMAGE = 32
EXPANSION = 4  # a bottleneck block has this many times the output channels of a basic one

_TRANSFORMERS_LAYER = re.compile(
    r"(.*?)(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
    r"\.(convolution|normalization)\.(\w+)"
)
# In nn.Sequential(*resnet.children()) the first stage is number 4, or 3 with no max pool.
_NUMBERED_BLOCK = re.compile(r"(.*\.|)(3|4)\.0\.conv1\.weight")


def has_small_stem(shapes: Shapes) -> bool:
    """Whether the stem is CIFAR's: one 3x3 convolution at stride 1, and no max pool."""
    return shapes.get("conv1.weight", ())[2:] == (3, 3)


class ResNetBuilder(BodyBuilder):
    """Builds a ResNet. Subclasses override the `stem`, or a block's residual `branch`."""

    def last_feature_map(self) -> str:
        x = self.stem()
        self.geometry = (SMALL_IMAGE, SMALL_IMAGE, "bilinear") if has_small_stem(self.shapes) else None
        for name, stage, is_first in self.blocks("layer{STAGE}.{block}", "conv1"):
            x = self._block(name, x, 2 if stage and is_first else 1)
        return x

    def stem(self) -> str:
        if self.has("conv1"):
            _, _, height, width = self.filters("conv1")
            if (height, width) not in ((3, 3), (7, 7)):
                raise ModelError(f"its stem has {height}x{width} filters, so its stride is unknown: {THROUGH_ONNX}")
            x = self.conv("conv1", "x", height, stride=1 if has_small_stem(self.shapes) else 2)
        else:
            x = self.act("conv1.2", self.norm("conv1.1", self.conv("conv1.0", "x", 3, stride=2)))
            x = self.act("conv1.5", self.norm("conv1.4", self.conv("conv1.3", x, 3)))
            x = self.conv("conv1.6", x, 3)
        x = self.act("relu", self.norm("bn1", x))
        if self.has("maxpool.0"):  # ResNet-RS
            return self.act("maxpool.2", self.norm("maxpool.1", self.conv("maxpool.0", x, 3, stride=2)))
        if "no-max-pool" in self.variant or (has_small_stem(self.shapes) and "max-pool" not in self.variant):
            return x
        if "blur-pool" in self.variant:
            x = self.add("maxpool.0", MaxPool(Window.square(3, padding=1)), x=x)
        return self._antialiased_downsample("maxpool", x) or self.add("maxpool", STEM_POOL, x=x)

    def _antialiased_downsample(self, name: str, x: str) -> str | None:
        if "blur-pool" in self.variant:
            self.channels[y := blur_pool(self, name, x)] = self.channels[x]
            return y
        return self.add(name, AvgPool(Window.square(2, 2)), x=x) if "avg-pool" in self.variant else None

    def is_basic(self, name: str) -> bool:
        return self.filters(f"{name}.conv1")[2:] == (3, 3) and not self.has(f"{name}.conv3")

    def unit(self, name: str, number: int, x: str, kernel: int, stride: int = 1, may_group: bool = False) -> str:
        return self.norm(f"{name}.bn{number}", self.conv(f"{name}.conv{number}", x, kernel, stride, may_group))

    def branch(self, name: str, x: str, stride: int) -> str:
        kernels = (3, 3) if self.is_basic(name) else (1, 3, 1)
        strided = 1 if self.is_basic(name) or "early-stride" in self.variant else 2
        pools = not self.variant.isdisjoint(("blur-pool", "avg-pool"))
        for number, kernel in enumerate(kernels[:-1], 1):
            step = stride if number == strided else 1
            x = self.act(f"{name}.relu{number}", self.unit(name, number, x, kernel, 1 if pools else step, number == 2))
            x = (step > 1 and self._antialiased_downsample(f"{name}.aa", x)) or x
        return self._gated(f"{name}.se", self.unit(name, len(kernels), x, kernels[-1]))

    def _gated(self, name: str, x: str) -> str:
        if self.has(f"{name}.conv"):
            return channel_attention(self, name, x, shape_of(self.shapes, f"{name}.conv.weight", 3)[2] | 1)
        return self.with_squeeze_excite(name, x, Relu())

    def _block(self, name: str, x: str, stride: int) -> str:
        y, is_basic = self.branch(name, x, stride), self.is_basic(name)
        place = int(self.has(f"{name}.downsample.2"))  # timm keeps index 0 for a pool, even if there is none
        conv, width = f"{name}.downsample.{place}", self.channels[y]
        if self.require_shortcut(conv, x, y, stride):
            # Pruning may leave the first bottleneck as wide as the stem.
            if stride == 1 and self.channels[x] == width and (is_basic or name != "layer1.0"):
                raise ModelError(
                    f"{conv} keeps the width, so it may have a stride that is not in the file: {THROUGH_ONNX}"
                )
            if place and stride != 1:
                x, stride = self.add(f"{name}.downsample.0", SHORTCUT_POOL, x=x), 1
            kernel = 3 if self.filters(conv)[2:] == (3, 3) else 1  # SENet-154
            x = self.norm(f"{name}.downsample.{place + 1}", self.conv(conv, x, kernel, stride, filters=width))
        return self.act(f"{name}.relu{2 if is_basic else 3}", self.add(f"{name}.add", Add(), x=y, other=x))


def torchvision_names(stored: Shapes) -> dict[str, str]:
    """torchvision's name, after any prefix -> the stored name: transformers', pytorch-cifar's or a Sequential's."""
    names = {re.sub(r"(\.\d+)\.shortcut(\.\d\.\w+)$", r"\1.downsample\2", _from_transformers(n)): n for n in stored}
    for prefix, first in sorted(found.groups() for found in map(_NUMBERED_BLOCK.fullmatch, names) if found):
        stem = names.get(f"{prefix}0.weight") or names.get(f"{prefix}0.0.weight")
        if stem and (first == "4" or stored[stem][2:] == (3, 3)):
            names = _by_module(names, prefix, int(first))
    if len(names) < len(stored):
        raise ModelError(f"it has a tensor under two names: {some_of(set(stored) - set(names.values()))}")
    return names


def _by_module(names: dict[str, str], prefix: str, first: int) -> dict[str, str]:
    stages = takewhile(lambda number: f"{prefix}{number}.0.conv1.weight" in names, count(first))
    modules = {"0": "conv1", "1": "bn1"} | {str(number): f"layer{stage}" for stage, number in enumerate(stages, 1)}
    numbered = re.compile(rf"(?<=^{re.escape(prefix)})({'|'.join(modules)})(?=\.)")
    return {numbered.sub(lambda found: modules[found[0]], name): source for name, source in names.items()}


def _from_transformers(name: str) -> str:
    if not (found := _TRANSFORMERS_LAYER.fullmatch(name)):
        return name
    prefix, stage, block, layer, kind, tensor = found.groups()
    module, position = ("conv", 0) if kind == "convolution" else ("bn", 1)
    if stage is None:
        return f"{prefix}{module}1.{tensor}"
    inside = f"downsample.{position}" if layer is None else f"{module}{int(layer) + 1}"
    return f"{prefix}layer{int(stage) + 1}.{block}.{inside}.{tensor}"


TORCHVISION = Naming(
    ResNetBuilder,
    stems=("conv1", "conv1.0"),
    telltale="layer1.0.conv1",
    modules=r"conv1|bn1|relu|act1|maxpool|layer\d+",
    stage=r"layer([1-4])",
    renamed=torchvision_names,
)


@dataclass(frozen=True)
class ResNetSpec:
    """A member with the usual widths. Each is that of the first stage, and doubles with each later one.

    A stage puts out `stem_width` channels, or four times that with bottleneck blocks. Inside a
    bottleneck, the 3x3 convolution has `groups` groups of `width_per_group` channels.

    ResNet-D makes two changes. `deep_stem` has the filters of three 3x3 convolutions that replace the 7x7 one.
    `pooled_shortcuts` halve the image with an average pool, where a strided 1x1 convolution would skip pixels.

    A block's `gate` is squeeze-and-excitation, with so many times fewer channels inside, or ECA.
    """

    block: Literal["basic", "bottleneck"]
    depths: tuple[int, ...]
    groups: int = 1
    width_per_group: int = 64
    stem_width: int = 64
    deep_stem: tuple[int, ...] = ()
    pooled_shortcuts: bool = False
    gate: int | Literal["eca"] = 0
    strided_stem: bool = False  # a convolution in the max pool's place
    variant: str = "plain"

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
        return TORCHVISION.graph(self.layers(), self.variant, classes)

    def layers(self) -> Iterator[tuple[str, Shape]]:
        channels = 3
        for index, filters in enumerate(self.deep_stem):
            yield f"conv1.{3 * index}", (filters, channels, 3, 3)
            channels = filters
        if not self.deep_stem:
            yield "conv1", (channels := self.stem_width, 3, 7, 7)
        if self.strided_stem:
            yield "maxpool.0", (channels, channels, 3, 3)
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
                if self.gate == "eca":  # the paper's rule: the odd number nearest to (log2(channels) + 1) / 2
                    yield f"{name}.se.conv", (1, 1, max(3, width.bit_length() // 2 | 1))
                elif self.gate:
                    yield f"{name}.se.fc1", (width // self.gate, width, 1, 1)
                if (stage and not index) or channels != width:
                    place = int(self.pooled_shortcuts)
                    yield f"{name}.downsample.{place}", (width, channels, 1, 1)
                    yield f"{name}.downsample.{place + 1}", (width,)
                channels = width


_18, _50, _101, _152 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3)
_10, _200 = (1, 1, 1, 1), (3, 24, 36, 3)
_TIERED = (24, 32, 64)


def _bottleneck(depths: tuple[int, ...], groups: int = 1, width_per_group: int = 64, **more: Any) -> ResNetSpec:
    return ResNetSpec("bottleneck", depths, groups, width_per_group, **more)


def _d(spec: ResNetSpec, stem: tuple[int, ...] = (32, 32, 64)) -> ResNetSpec:
    return replace(spec, deep_stem=stem, pooled_shortcuts=True)


# Repository names and licences are those of timm's models/resnet.py.
_MODELS = (
    NamedModel("resnet18", ResNetSpec("basic", _18), "timm/resnet18.a1_in1k", APACHE),
    NamedModel("resnet34", ResNetSpec("basic", _50), "timm/resnet34.a1_in1k", APACHE),
    NamedModel("resnet50", _bottleneck(_50), "timm/resnet50.a1_in1k", APACHE),
    NamedModel("resnet101", _bottleneck(_101), "timm/resnet101.a1h_in1k", APACHE),
    NamedModel("resnet152", _bottleneck(_152), "timm/resnet152.a1h_in1k", APACHE),
    NamedModel("wide_resnet50_2", _bottleneck(_50, 1, 128), "timm/wide_resnet50_2.racm_in1k", APACHE),
    NamedModel("wide_resnet101_2", _bottleneck(_101, 1, 128), "timm/wide_resnet101_2.tv_in1k", BSD),
    NamedModel("resnext50_32x4d", _bottleneck(_50, 32, 4), "timm/resnext50_32x4d.a1h_in1k", APACHE),
    NamedModel("resnext101_32x4d", _bottleneck(_101, 32, 4), "timm/resnext101_32x4d.gluon_in1k", APACHE),
    NamedModel("resnext101_32x8d", _bottleneck(_101, 32, 8), "timm/resnext101_32x8d.tv_in1k", BSD),
    NamedModel("resnext101_64x4d", _bottleneck(_101, 64, 4), "timm/resnext101_64x4d.c1_in1k", APACHE),
    NamedModel("resnext101_32x8d_wsl", _bottleneck(_101, 32, 8), "timm/resnext101_32x8d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x16d", _bottleneck(_101, 32, 16), "timm/resnext101_32x16d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x32d", _bottleneck(_101, 32, 32), "timm/resnext101_32x32d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x48d", _bottleneck(_101, 32, 48), "timm/resnext101_32x48d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnet18d", _d(ResNetSpec("basic", _18)), "timm/resnet18d.ra2_in1k", APACHE),
    NamedModel("resnet26d", _d(_bottleneck(_18)), "timm/resnet26d.bt_in1k", APACHE),
    NamedModel("resnet34d", _d(ResNetSpec("basic", _50)), "timm/resnet34d.ra2_in1k", APACHE),
    NamedModel("resnet50d", _d(_bottleneck(_50)), "timm/resnet50d.ra2_in1k", APACHE),
    NamedModel("resnet101d", _d(_bottleneck(_101)), "timm/resnet101d.ra2_in1k", APACHE),
    NamedModel("resnet152d", _d(_bottleneck(_152)), "timm/resnet152d.ra2_in1k", APACHE),
    NamedModel("resnet200d", _d(_bottleneck(_200)), "timm/resnet200d.ra2_in1k", APACHE),
    NamedModel("resnext50d_32x4d", _d(_bottleneck(_50, 32, 4)), "timm/resnext50d_32x4d.bt_in1k", APACHE),
    NamedModel("resnet10t", _d(ResNetSpec("basic", _10), _TIERED), "timm/resnet10t.c3_in1k", APACHE),
    NamedModel("resnet14t", _d(_bottleneck(_10), _TIERED), "timm/resnet14t.c3_in1k", APACHE),
    NamedModel("resnet26t", _d(_bottleneck(_18), _TIERED), "timm/resnet26t.ra2_in1k", APACHE),
    NamedModel("seresnet50", _bottleneck(_50, gate=16), "timm/seresnet50.a1_in1k", APACHE),
    NamedModel("seresnext26d_32x4d", _d(_bottleneck(_18, 32, 4, gate=16)), "timm/seresnext26d_32x4d.bt_in1k", APACHE),
    NamedModel("seresnext50_32x4d", _bottleneck(_50, 32, 4, gate=16), "timm/seresnext50_32x4d.racm_in1k", APACHE),
    NamedModel("seresnext101_32x4d", _bottleneck(_101, 32, 4, gate=16), "timm/seresnext101_32x4d.gluon_in1k", APACHE),
    NamedModel("ecaresnet50d", _d(_bottleneck(_50, gate="eca")), "timm/ecaresnet50d.miil_in1k", APACHE),
    NamedModel("resnetrs50", _d(_bottleneck(_50, gate=4, strided_stem=True)), "timm/resnetrs50.tf_in1k", APACHE),
    NamedModel("resnetaa50", _bottleneck(_50, variant="avg-pool"), "timm/resnetaa50.a1h_in1k", APACHE),
    NamedModel("resnetblur50", _bottleneck(_50, variant="blur-pool"), "timm/resnetblur50.bt_in1k", APACHE),
    NamedModel("resnet50_gn", _bottleneck(_50, variant="groups=32"), "timm/resnet50_gn.a1h_in1k", APACHE),
)

RESNET = Family(
    "resnet",
    "ResNet, Wide, ResNeXt, C, D, S, T, RS, SE, ECA, anti-aliased, GroupNorm",
    (TORCHVISION,),
    _MODELS,
    architectures={
        r"(se|eca)?resnet\d+[cdst]?(_pruned)?|(se|eca)?resnext\d+[dt]?_\d+x\d+d|wide_resnet\d+_2": "plain",
        r"resnetrs\d+|ecaresnetlight|senet154|test_resnet": "plain",
        r"(se)?resne(t|xt)aa\d+d?(_\d+x\d+d)?": "avg-pool",
        r"resnetblur\d+d?": "blur-pool",
        r"resnet\d+_gn": "groups=32",
        r"wideresnet18": "no-max-pool",  # Places365's
    },
    words=("silu", "blur-pool", "avg-pool", "early-stride", *STEM_POOLS, *GROUP_NORM),
    real_weights=("resnet18", "resnet50", "microsoft/resnet-50", "facebook/detr-resnet-50"),
)
