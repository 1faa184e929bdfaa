"""MobileNet V1 to V4 and EfficientNet with its relatives, under timm's and torchvision's names.

The papers are arXiv:1704.04861, 1801.04381, 1905.02244 and 2404.10518, and arXiv:1905.11946 and 2104.00298.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, takewhile
from typing import NamedTuple

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import BatchNorm, Shape
from resrun.models.families.builder import Shapes, shape_of
from resrun.models.families.designs import DESIGNS
from resrun.models.families.family import APACHE, SUPPORTED, Family, NamedModel, Naming
from resrun.models.families.inverted_residual import TENSORFLOW_EPS, Block, InvertedResidualBuilder, Layout, Unit
from resrun.models.families.sequential import sequential_names
from resrun.models.families.variant import GROUP_NORM, TENSORFLOW

_TIMM_CONVS = (
    ("conv_exp", "conv_pwl"),
    ("conv_pw", "conv_dw", "conv_pwl"),
    ("conv_dw", "conv_pw"),
    ("conv",),
)
_UNIVERSAL_UNITS = "dw_start", "pw_exp", "dw_mid", "pw_proj"
_TORCHVISION_STEM, _TORCHVISION_GATE = Unit("features.0.0", "features.0.1"), ("fc1", "fc2")
_SLOW_NORM = BatchNorm(TENSORFLOW_EPS, momentum=0.01)
# torchvision numbers a MobileNet's blocks straight through. These are V2's stages, and V3's large and small.
_DEPTHS = {sum(depths): depths for depths in ((1, 2, 3, 4, 3, 3, 1), (1, 2, 3, 4, 2, 3), (1, 2, 3, 2, 3))}
# The crop, resize and interpolation of torchvision's EfficientNets, by their numbers of blocks and features.
_GEOMETRIES = {
    (16, 1280): (224, 256, "bicubic"),
    (23, 1280): (240, 256, "bicubic"),
    (23, 1408): (288, 288, "bicubic"),
    (26, 1536): (300, 320, "bicubic"),
    (32, 1792): (380, 384, "bicubic"),
    (39, 2048): (456, 456, "bicubic"),
    (45, 2304): (528, 528, "bicubic"),
    (55, 2560): (600, 600, "bicubic"),
    (40, 1280): (384, 384, "bilinear"),
    (57, 1280): (480, 480, "bilinear"),
    (79, 1280): (480, 480, "bicubic"),
}


def _modules(shapes: Shapes) -> set[str]:
    return {name[:at] for name in shapes for at, letter in enumerate(name) if letter == "."}


def _numbered(modules: set[str], parent: str, first: int = 0) -> list[str]:
    return list(takewhile(modules.__contains__, (f"{parent}.{number}" for number in count(first))))


def _unknown(name: str) -> ModelError:
    return ModelError(f"{name} is no block of a known MobileNet or EfficientNet. {SUPPORTED}")


def _timm_block(modules: set[str], name: str) -> Block:
    units = [
        Unit(f"{name}.{unit}.conv", f"{name}.{unit}.bn") for unit in _UNIVERSAL_UNITS if f"{name}.{unit}" in modules
    ]
    convs = next((convs for convs in _TIMM_CONVS if all(f"{name}.{conv}" in modules for conv in convs)), ())
    units += [Unit(f"{name}.{conv}", f"{name}.bn{number}") for number, conv in enumerate(convs, 1)]
    if not units:
        raise _unknown(name)
    return Block(name, tuple(units), f"{name}.se" * (f"{name}.se" in modules))


def _timm_layout(shapes: Shapes) -> Layout:
    modules = _modules(shapes)
    stages = [[_timm_block(modules, name) for name in _numbered(modules, at)] for at in _numbered(modules, "blocks")]
    layout = Layout(Unit("conv_stem", "bn1"), list(filter(None, stages)), ("conv_reduce", "conv_expand"))
    if "bn2" in modules:
        return layout._replace(head=Unit("conv_head", "bn2"))
    return layout._replace(neck=Unit("conv_head", "norm_head")) if "conv_head.weight" in shapes else layout


def _torchvision_block(modules: set[str], name: str) -> Block:
    if not (layers := _numbered(modules, f"{name}.block") or _numbered(modules, f"{name}.conv")):
        raise _unknown(name)
    units = [Unit(f"{layer}.0", f"{layer}.1") for layer in layers if f"{layer}.0" in modules]
    if f"{name}.conv" in modules and len(layers) > 2:  # MobileNetV2 does not nest its projection
        units.append(Unit(*layers[-2:]))
    if not units:
        raise _unknown(name)
    return Block(name, tuple(units), next((layer for layer in layers if f"{layer}.fc1" in modules), ""))


def _torchvision_children(shapes: Shapes) -> tuple[list[str], Unit | None]:
    """The children of `features` after the stem, and apart from them the last convolution, if it is there."""
    *children, last = _numbered(_modules(shapes), "features", 1)
    return (children, Unit(f"{last}.0", f"{last}.1")) if f"{last}.0.weight" in shapes else ([*children, last], None)


def _torchvision_efficientnet(shapes: Shapes) -> Layout:
    modules, (children, head) = _modules(shapes), _torchvision_children(shapes)
    stages = [[_torchvision_block(modules, name) for name in _numbered(modules, child)] for child in children]
    if not (stages and all(stages)):
        raise _unknown("features")
    is_v2, is_from_b5 = len(stages[0][0].units) == 1, len(stages[0]) > 2
    norm = BatchNorm(TENSORFLOW_EPS) if is_v2 else _SLOW_NORM if is_from_b5 else BatchNorm()
    size = sum(map(len, stages)), shape_of(shapes, f"{head.conv}.weight", 4)[0] if head else 0
    return Layout(_TORCHVISION_STEM, stages, _TORCHVISION_GATE, head, None, norm, _GEOMETRIES.get(size))


def _torchvision_mobilenet(shapes: Shapes) -> Layout:
    modules, (children, head) = _modules(shapes), _torchvision_children(shapes)
    if len(children) not in _DEPTHS:
        raise ModelError(
            f"it has {len(children)} blocks, as no known MobileNet has, so its strides are unknown. {SUPPORTED}"
        )
    blocks = (_torchvision_block(modules, name) for name in children)
    stages = [list(islice(blocks, depth)) for depth in _DEPTHS[len(children)]]
    if "features.1.conv" in modules:
        return Layout(_TORCHVISION_STEM, stages, _TORCHVISION_GATE, head, None, BatchNorm())
    stages += [[Block(head.conv, (head,))]] if head else []
    neck = Unit("classifier.0", "") if "classifier.0.weight" in shapes else None
    return Layout(_TORCHVISION_STEM, stages, _TORCHVISION_GATE, None, neck, _SLOW_NORM)


def _starts_with_hidden_layer(stored: Shapes, head: str) -> bool:
    """Whether the head has MobileNetV3's proportions and numbering. A user's own may have any activation."""
    shape, is_large = stored[f"{head}.0.weight"], any(".15.block." in f".{name}" for name in stored)
    inputs, outputs = (3, 4) if is_large else (9, 16)
    numbers = {name.removeprefix(f"{head}.").partition(".")[0] for name in stored if name.startswith(f"{head}.")}
    return len(shape) == 2 and inputs * shape[0] == outputs * shape[1] and numbers <= {"0", "3"}


def _torchvision(read: Callable[[Shapes], Layout], telltale: str, has_hidden_layer: bool = False) -> Naming:
    return Naming(
        partial(InvertedResidualBuilder, read),
        (_TORCHVISION_STEM.conv,),
        telltale,
        r"features|classifier\.0" if has_hidden_layer else "features",
        classifier="classifier.3" if has_hidden_layer else "classifier.1",
        renamed=partial(sequential_names, telltale, _starts_with_hidden_layer),
    )


_TIMM = Naming(
    partial(InvertedResidualBuilder, _timm_layout),
    ("conv_stem",),
    "blocks.0.0.bn1",
    "conv_stem|bn1|blocks|conv_head|bn2|norm_head",
    classifier="classifier",
)
_NAMINGS = (
    _TIMM,
    _torchvision(_torchvision_efficientnet, "features.1.0.block.0.0"),
    _torchvision(_torchvision_mobilenet, "features.1.conv.0.0"),
    _torchvision(_torchvision_mobilenet, "features.1.block.0.0", has_hidden_layer=True),
)


class _Stage(NamedTuple):
    kernel: int
    width: int
    hidden: tuple[int, ...]  # each block's width around its depthwise layer
    gates: tuple[int, ...] = ()  # each block's width inside its gate


@dataclass(frozen=True)
class InvertedResidualSpec:
    stem: int
    stages: tuple[_Stage, ...]
    features: int
    last: int = 0  # MobileNetV3's width before the pool. Its features come from a layer after it

    def graph(self, classes: int) -> Graph:
        return _TIMM.graph(self._layers(), "plain", classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        yield "conv_stem", (channels := self.stem, 3, 3, 3)
        for number, (kernel, width, hidden, gates) in enumerate(self.stages):
            for block, inner in enumerate(hidden):
                name = f"blocks.{number}.{block}"
                if number:
                    yield f"{name}.conv_pw", (inner, channels, 1, 1)
                yield f"{name}.conv_dw", (inner, 1, kernel, kernel)
                if gates:
                    yield f"{name}.se.conv_reduce", (gates[block], inner, 1, 1)
                yield f"{name}.{'conv_pwl' if number else 'conv_pw'}", (channels := width, inner, 1, 1)
        if self.last:
            yield f"blocks.{len(self.stages)}.0.conv", (self.last, channels, 1, 1)
        yield "conv_head", (self.features, self.last or channels, 1, 1)
        yield "conv_head.bias" if self.last else "bn2", (self.features,)


def _sixfold(kernels: str, widths: tuple[int, ...], depths: tuple[int, ...], gated: bool) -> InvertedResidualSpec:
    """Blocks after the first expand their input sixfold. A gate has a quarter of that input's width."""
    stages: list[_Stage] = []
    for kernel, before, width, depth in zip(kernels, (32, *widths), widths, depths, strict=False):
        inputs = before, *(width,) * (depth - 1)
        hidden = tuple(6 * each if stages else each for each in inputs)
        stages.append(_Stage(int(kernel), width, hidden, tuple(each // 4 for each in inputs) * gated))
    return InvertedResidualSpec(32, tuple(stages), 1280)


_B0 = "3353553", (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
_V2 = "3333333", (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
_V3_SMALL = (
    _Stage(3, 16, (16,), (8,)),
    _Stage(3, 24, (72, 88)),
    _Stage(5, 40, (96, 240, 240), (24, 64, 64)),
    _Stage(5, 48, (120, 144), (32, 40)),
    _Stage(5, 96, (288, 576, 576), (72, 144, 144)),
)
_V3_LARGE = (
    _Stage(3, 16, (16,)),
    _Stage(3, 24, (64, 72)),
    _Stage(5, 40, (72, 120, 120), (24, 32, 32)),
    _Stage(3, 80, (240, 200, 184, 184)),
    _Stage(3, 112, (480, 672), (120, 168)),
    _Stage(5, 160, (672, 960, 960), (168, 240, 240)),
)
_SPECS = {
    "efficientnet_b0.ra_in1k": _sixfold(*_B0, gated=True),
    "efficientnet_lite0.ra_in1k": _sixfold(*_B0, gated=False),
    "mobilenetv2_100.ra_in1k": _sixfold(*_V2, gated=False),
    "mobilenetv3_small_100.lamb_in1k": InvertedResidualSpec(16, _V3_SMALL, 1024, last=576),
    "mobilenetv3_large_100.ra_in1k": InvertedResidualSpec(16, _V3_LARGE, 1280, last=960),
}
_KNOWN = "|".join(design.architectures for design in DESIGNS)

EFFICIENTNET = Family(
    "efficientnet",
    "EfficientNet, Lite, Edge, V2; MobileNet V1 to V4; MixNet, MnasNet, FBNet, LCNet, TinyNet",
    _NAMINGS,
    tuple(NamedModel(name.partition(".")[0], spec, f"timm/{name}", APACHE) for name, spec in _SPECS.items()),
    {
        rf"tf_({_KNOWN})|efficientnet_b\d_pruned": TENSORFLOW,
        r"(efficientnet_b\d(_g8)?|test_efficientnet)_gn": "group-width=8",
        "mobilenetv4_conv_aa_(medium|large)": "avg-pool",
        "mobilenetv4_conv_blur_medium|efficientnet_blur_b0": "blur-pool",
        _KNOWN: "plain",
    },
    (TENSORFLOW, "avg-pool", "blur-pool", *GROUP_NORM),
    real_weights=("efficientnet_b0", "mobilenetv3_small_100"),
    activation="",
)
