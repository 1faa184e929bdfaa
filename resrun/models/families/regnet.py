"""RegNet X and Y (Radosavovic et al., arXiv:2003.13678), Z (Dollar et al., arXiv:2103.06877) and timm's V."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from resrun.graph.graph import Graph
from resrun.graph.ops import Add, Shape
from resrun.models.families.builder import SHORTCUT_POOL, BodyBuilder, Shapes
from resrun.models.families.family import APACHE, BSD, MIT, Family, NamedModel, Naming
from resrun.models.families.variant import GROUP_NORM, PLAIN, Variant

STEM_WIDTH = 32


class _Parts(NamedTuple):
    """One library's names for RegNet's modules. A unit is a convolution and its norm."""

    stem: str
    block: str
    units: tuple[str, ...]  # of the branch. The last has another name after a gate, in transformers
    shortcut: str
    gate: str
    gate_layers: tuple[str, str]
    conv: str
    norm: str


_TIMM = _Parts(
    "stem", "s{STAGE}.b{BLOCK}", ("conv1", "conv2", "conv3"), "downsample", "se", ("fc1", "fc2"), "conv", "bn"
)
_TORCHVISION = _Parts(
    "stem",
    "trunk_output.block{STAGE}.block{STAGE}-{block}",
    ("f.a", "f.b", "f.c"),
    "proj",
    "f.se",
    ("fc1", "fc2"),
    "0",
    "1",
)
_TRANSFORMERS = _Parts(
    "regnet.embedder.embedder",
    "regnet.encoder.stages.{stage}.layers.{block}",
    ("layer.0", "layer.1", "layer.2", "layer.3"),
    "shortcut",
    "layer.2.attention",
    ("0", "2"),
    "convolution",
    "normalization",
)


def _is_z(shapes: Shapes) -> bool:
    """Whether this is RegNetZ, whose blocks have no projection shortcuts and no final activation."""
    return "s1.b1.conv1.conv.weight" in shapes and not any(".downsample." in name for name in shapes)


class RegNetBuilder(BodyBuilder):
    def __init__(self, parts: _Parts, shapes: Shapes, variant: Variant) -> None:
        super().__init__(shapes, variant)
        self._parts, self._is_z = parts, _is_z(shapes)

    def last_feature_map(self) -> str:
        parts = self._parts
        x = self._active_unit(parts.stem, "x", 3, stride=2)
        for name, _, is_first in self.blocks(parts.block, f"{parts.units[0]}.{parts.conv}"):
            x = self._block(name, x, 2 if is_first else 1)
        if self.has("final_conv.conv"):
            return self._active_unit("final_conv", x, 1)
        return self.act("final_conv", x) if self._is_z else x

    def _unit(self, name: str, x: str, kernel: int, stride: int = 1, filters: int = 0) -> str:
        x = self.conv(f"{name}.{self._parts.conv}", x, kernel, stride, kernel == 3, filters)
        return self.norm(f"{name}.{self._parts.norm}", x)

    def _active_unit(self, name: str, x: str, kernel: int, stride: int = 1) -> str:
        return self.act(f"{name}.act", self._unit(name, x, kernel, stride))

    def _block(self, name: str, x: str, stride: int) -> str:
        parts, (first, second, *last) = self._parts, (f"{name}.{unit}" for unit in self._parts.units)
        y = self._active_unit(second, self._active_unit(first, x, 1), 3, stride)
        gated = self.with_squeeze_excite(f"{name}.{parts.gate}", y, self.activation, parts.gate_layers)
        y = self._unit(last[0] if gated == y else last[-1], gated, 1)
        if self._is_z:
            keeps_shape = stride == 1 and self.channels[x] == self.channels[y]
            return self.add(f"{name}.add", Add(), x=y, other=x) if keeps_shape else y
        shortcut = f"{name}.{parts.shortcut}"
        if self.has(f"{shortcut}.1.conv"):
            x = self.add(f"{shortcut}.0", SHORTCUT_POOL, x=x) if stride > 1 else x
            x = self._unit(f"{shortcut}.1", x, 1, filters=self.channels[y])
        elif self.require_shortcut(f"{shortcut}.{parts.conv}", x, y, stride):
            x = self._unit(shortcut, x, 1, stride, self.channels[y])
        return self.act(f"{name}.act3", self.add(f"{name}.add", Add(), x=y, other=x))


class RegNetVBuilder(BodyBuilder):
    """RegNetY with pre-activation: each norm and activation comes before its convolution."""

    def last_feature_map(self) -> str:
        x = self.conv("stem", "x", 3, stride=2)
        for name, _, is_first in self.blocks(_TIMM.block, "conv1"):
            x = self._block(name, self.norm_act(f"{name}.norm1", x), 2 if is_first else 1)
        return self.act("final_conv", x)

    def _block(self, name: str, x: str, stride: int) -> str:
        y = self.norm_act(f"{name}.norm2", self.conv(f"{name}.conv1", x, 1))
        y = self.with_squeeze_excite(
            f"{name}.se", self.conv(f"{name}.conv2", y, 3, stride, may_group=True), self.activation
        )
        y, shortcut = self.conv(f"{name}.conv3", self.norm_act(f"{name}.norm3", y), 1), f"{name}.downsample"
        if self.has(f"{shortcut}.1"):
            x = self.add(f"{shortcut}.0", SHORTCUT_POOL, x=x) if stride > 1 else x
            x = self.conv(f"{shortcut}.1", x, 1, filters=self.channels[y])
        elif self.require_shortcut(shortcut, x, y, stride):
            x = self.conv(shortcut, x, 1, stride, filters=self.channels[y])
        return self.add(f"{name}.add", Add(), x=y, other=x)


def _transformers_names(stored: Shapes) -> dict[str, str]:
    """Canonical name -> stored name. It drops a 7x7 stem, as transformers' ResNet has the same names otherwise."""
    own = re.compile(r"(?<![^.])(regnet\.)?(?=embedder\.embedder\.|encoder\.stages\.)")
    names = {own.sub("regnet.", name, 1): name for name in stored}
    stem = f"{_TRANSFORMERS.stem}.convolution.weight"
    return {name: source for name, source in names.items() if not name.endswith(stem) or stored[source][2:] == (3, 3)}


def _naming(parts: _Parts, modules: str, stage: str, **more: object) -> Naming:
    telltale = f"{parts.block.format(stage=0, STAGE=1, block=0, BLOCK=1)}.{parts.units[0]}.{parts.conv}"
    return Naming(partial(RegNetBuilder, parts), (f"{parts.stem}.{parts.conv}",), telltale, modules, stage, **more)  # type: ignore[arg-type]


_TIMM_BODY = r"stem|s\d+|final_conv", r"s([1-4])\.b\d+"
_NAMINGS = (
    _naming(_TIMM, *_TIMM_BODY, classifier="head.fc"),
    Naming(RegNetVBuilder, ("stem",), "s1.b1.norm1", *_TIMM_BODY, classifier="head.fc"),
    _naming(_TORCHVISION, "stem|trunk_output", r"trunk_output\.block([1-4])"),
    _naming(
        _TRANSFORMERS,
        "regnet",
        r"regnet\.encoder\.stages\.([0-3])",
        first_stage=0,
        classifier="classifier.1",
        renamed=_transformers_names,
    ),
)


@dataclass(frozen=True)
class RegNetSpec:
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    group_width: int
    gated: bool = False  # Y is X with squeeze-and-excitation, to a quarter of the block's input

    def graph(self, classes: int) -> Graph:
        return _NAMINGS[0].graph(self._layers(), "plain", classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        yield "stem.conv", (channels := STEM_WIDTH, 3, 3, 3)
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True), 1):
            yield f"s{stage}.b1.downsample.conv", (width, channels, 1, 1)
            for name in (f"s{stage}.b{block + 1}" for block in range(depth)):
                yield f"{name}.conv1.conv", (width, channels, 1, 1)
                yield f"{name}.conv2.conv", (width, self.group_width, 3, 3)
                yield f"{name}.conv3.conv", (width, width, 1, 1)
                if self.gated:
                    yield f"{name}.se.fc1", (round(channels / 4), width, 1, 1)
                channels = width


def _row(hub_name: str, licence: str, depths: tuple[int, ...], widths: tuple[int, ...], group_width: int) -> NamedModel:
    name = hub_name.partition(".")[0]
    return NamedModel(name, RegNetSpec(depths, widths, group_width, "y" in name), f"timm/{hub_name}", licence)


_MODELS = (
    _row("regnetx_002.pycls_in1k", MIT, (1, 1, 4, 7), (24, 56, 152, 368), 8),
    _row("regnetx_008.tv2_in1k", BSD, (1, 3, 7, 5), (64, 128, 288, 672), 16),
    _row("regnetx_032.tv2_in1k", BSD, (2, 6, 15, 2), (96, 192, 432, 1008), 48),
    _row("regnety_002.pycls_in1k", MIT, (1, 1, 4, 7), (24, 56, 152, 368), 8),
    _row("regnety_008.pycls_in1k", MIT, (1, 3, 8, 2), (64, 128, 320, 768), 16),
    _row("regnety_016.tv2_in1k", BSD, (2, 6, 17, 2), (48, 120, 336, 888), 24),
    _row("regnety_032.ra_in1k", APACHE, (2, 5, 13, 1), (72, 216, 576, 1512), 24),
    _row("regnety_040.ra3_in1k", APACHE, (2, 6, 12, 2), (128, 192, 512, 1088), 64),
    _row("regnety_080.ra3_in1k", APACHE, (2, 4, 10, 1), (168, 448, 896, 2016), 56),
)

REGNET = Family(
    "regnet",
    "RegNet X, Y, V, Z",
    _NAMINGS,
    _MODELS,
    {r"regnet[xy]_\d+(_tv)?": "plain", r"regnet[vz]_\d+(_h)?": "silu", r"regnety_\d+_sgn": "silu,group-width=16"},
    ("silu", *GROUP_NORM),
    lambda shapes: frozenset(["silu"]) if "stem.weight" in shapes or _is_z(shapes) else PLAIN,
    real_weights=("regnety_002", "regnety_032"),
)
