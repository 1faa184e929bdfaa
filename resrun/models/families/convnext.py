"""ConvNeXt (Liu et al., arXiv:2201.03545) and ConvNeXt V2 (Woo et al., arXiv:2301.00808)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.layer_ops import GlobalResponseNorm, LayerNorm, LayerScale
from resrun.graph.ops import Add, Conv, Shape, Window
from resrun.graph.tensor_ops import Unary
from resrun.models.families.builder import BodyBuilder, Shapes, shape_of
from resrun.models.families.family import APACHE, CC_BY_NC, Family, NamedModel, Naming
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.sequential import sequential_names
from resrun.models.families.variant import LARGER_EPS, PLAIN, Variant

EPS = 1e-6
_XXLARGE_WIDTH = 384


class _Parts(NamedTuple):
    """One library's names for ConvNeXt's modules."""

    stem: tuple[str, str]  # a convolution, and its norm
    stage: str  # {stage} counts from 0. In torchvision, the stages are the odd numbers
    downsample: str  # a norm, and then a convolution
    layers: tuple[str, str, str, str, str]  # depthwise, norm, expansion, GRN, projection
    scale: str
    last_norm: str
    last_eps: float | None = None


_TIMM = _Parts(
    ("stem.0", "stem.1"),
    "stages.{stage}.blocks",
    "stages.{stage}.downsample",
    ("conv_dw", "norm", "mlp.fc1", "mlp.grn", "mlp.fc2"),
    "gamma",
    "head.norm",
)
_TORCHVISION = _Parts(
    ("features.0.0", "features.0.1"),
    "features.{odd}",
    "features.{even}",
    ("block.0", "block.2", "block.3", "grn", "block.5"),
    "layer_scale",
    "classifier.0",
)


def _transformers(model: str) -> _Parts:
    return _Parts(
        (f"{model}.embeddings.patch_embeddings", f"{model}.embeddings.layernorm"),
        f"{model}.encoder.stages.{{stage}}.layers",
        f"{model}.encoder.stages.{{stage}}.downsampling_layer",
        ("dwconv", "layernorm", "pwconv1", "grn", "pwconv2"),
        "layer_scale_parameter",
        f"{model}.layernorm",
        1e-12,
    )


def _numbered(pattern: str, stage: int) -> str:
    return pattern.format(stage=stage, even=2 * stage, odd=2 * stage + 1)


class ConvNeXtBuilder(BodyBuilder):
    def __init__(self, parts: _Parts, shapes: Shapes, variant: Variant) -> None:
        super().__init__(shapes, variant)
        self._parts, self._eps = parts, 1e-5 if LARGER_EPS in variant else EPS
        self.activation = Unary("silu" if "silu" in variant else "gelu")
        # Every block has these or none does, so a tensor that is lost gets a refusal.
        self._has_grn = any(name.endswith(f".{parts.layers[3]}.weight") for name in shapes)
        self._has_scales = any(name.endswith(f".{parts.scale}") for name in shapes)

    def last_feature_map(self) -> str:
        parts, x = self._parts, self._stem()
        for stage in takewhile(lambda stage: self._has_block(stage, 0), count()):
            if stage:
                name = _numbered(parts.downsample, stage)
                x = self._patches(f"{name}.1", self._layer_norm(f"{name}.0", x), 2)
            for block in takewhile(partial(self._has_block, stage), count()):
                x = self._block(f"{_numbered(parts.stage, stage)}.{block}", x)
        return self._layer_norm("norm_pre", x) if self.has("norm_pre") else x

    def after_pool(self, x: str) -> str:
        if self.has(self._parts.last_norm):
            x = self._layer_norm(self._parts.last_norm, x, self._parts.last_eps)
        if self.has("head.pre_logits.fc"):  # its GELU stays in every variant
            x = self.add("head.pre_logits.act", Unary("gelu"), x=self.dense("head.pre_logits.fc", x))
        return x

    def _has_block(self, stage: int, block: int) -> bool:
        return self.has(f"{_numbered(self._parts.stage, stage)}.{block}.{self._parts.layers[0]}")

    def _stem(self) -> str:
        conv, norm = self._parts.stem
        second = next((n for n in (1, 2) if len(self.shapes.get(f"stem.{n}.weight", ())) == 4), 0)
        if not second:
            if (side := self.filters(conv)[2]) not in (2, 4):
                raise ModelError(f"its stem has {side}x{side} filters, so its stride is unknown: {THROUGH_ONNX}")
            return self._layer_norm(norm, self._patches(conv, "x", side))
        x = self.conv(conv, "x", 3, stride=2)  # timm's overlapping stem
        x = self.act("stem.1", x) if second == 2 else x
        return self._layer_norm(f"stem.{second + 1}", self.conv(f"stem.{second}", x, 3, stride=2))

    def _patches(self, name: str, x: str, side: int) -> str:
        return self.conv_over(name, x, Window.square(side, side))

    def _block(self, name: str, x: str) -> str:
        depthwise, norm, expansion, grn, projection = (f"{name}.{layer}" for layer in self._parts.layers)
        y = self.conv(depthwise, x, self.filters(depthwise)[2] | 1, may_group=True)
        y = self.act(f"{expansion}.act", self._pointwise(expansion, self._layer_norm(norm, y)))
        if self._has_grn:
            inputs = {role: self._per_channel(f"{grn}.{role}", y) for role in ("weight", "bias")}
            y = self.add(grn, GlobalResponseNorm(EPS), x=y, **inputs)
        y = self._pointwise(projection, y, self.channels[x])
        if self._has_scales:
            scale = f"{name}.{self._parts.scale}"
            y = self.add(f"{name}.scale", LayerScale(), x=y, weight=self._per_channel(scale, y))
        return self.add(f"{name}.add", Add(), x=y, other=x)

    def _pointwise(self, name: str, x: str, filters: int = 0) -> str:
        """A 1x1 convolution, which most libraries store as a linear layer over channels-last pixels."""
        if len(self.shapes.get(f"{name}.weight", ())) == 4:
            return self.conv(name, x, 1, filters=filters)
        self.channels[name] = filters = filters or shape_of(self.shapes, f"{name}.weight", 2)[0]
        weight = self.parameter(f"{name}.weight", filters, self.channels[x])
        return self.add(name, Conv(Window((1, 1))), x=x, weight=weight, **self.bias(name, filters))

    def _per_channel(self, name: str, x: str) -> str:
        channels = self.channels[x]
        stored = self.shapes.get(name, ())
        return self.parameter(name, *(stored if stored in ((channels, 1, 1), (1, 1, 1, channels)) else (channels,)))

    def _layer_norm(self, name: str, x: str, eps: float | None = None) -> str:
        if self.has(name) and f"{name}.bias" not in self.shapes:
            raise ModelError(f"{name} has no bias, so it may be RMSNorm and no LayerNorm. To run it, {THROUGH_ONNX}")
        inputs = {role: self.parameter(f"{name}.{role}", self.channels[x]) for role in ("weight", "bias")}
        return self.add(name, LayerNorm(eps or self._eps), x=x, **inputs)


def _transformers_names(model: str, stored: Shapes) -> dict[str, str]:
    """A model without a head is saved without the model's name before its tensors'."""
    own = re.compile(r"(?<![^.])(convnext(v2)?\.)?(?=embeddings\.|encoder\.stages\.|layernorm\.)")
    return {own.sub(f"{model}.", name, 1): name for name in stored}


def _naming(parts: _Parts, telltale: int, modules: str, stage: str, classifier: str, **more: Any) -> Naming:
    layer = f"{_numbered(parts.stage, 0)}.0.{parts.layers[telltale]}"
    return Naming(partial(ConvNeXtBuilder, parts), parts.stem[:1], layer, modules, stage, 0, classifier, **more)


def _starts_with_norm(stored: Shapes, head: str) -> bool:
    return len(stored[f"{head}.0.weight"]) == 1


_torchvision_names = partial(sequential_names, "features.1.0.block.0", _starts_with_norm)
_NAMINGS = (
    _naming(_TIMM, 0, r"stem|stages|norm_pre|head\.norm|head\.pre_logits", r"stages\.([0-3])\.downsample", "head.fc"),
    _naming(_TORCHVISION, 0, r"features|classifier\.0", "", "classifier.2", renamed=_torchvision_names),
    *(
        _naming(
            _transformers(model),
            telltale,
            model,
            rf"{model}\.encoder\.stages\.([0-3])",
            "classifier",
            renamed=partial(_transformers_names, model),
        )
        for model, telltale in (("convnext", 0), ("convnextv2", 3))
    ),
)


@dataclass(frozen=True)
class ConvNeXtSpec:
    depths: tuple[int, ...]
    width: int  # of the first stage. It doubles with each later one
    v2: bool = False  # GRN in place of the layer scale

    def graph(self, classes: int) -> Graph:
        return _NAMINGS[0].graph(self._layers(), "plain", classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        def biased(name: str, *shape: int) -> Iterator[tuple[str, Shape]]:
            yield from ((name, shape), (f"{name}.bias", shape[:1]))

        pixel = (1, 1) if self.width < 96 else ()  # timm stores the small members' linear layers as convolutions
        yield from biased("stem.0", width := self.width, 3, 4, 4)
        for stage, depth in enumerate(self.depths):
            if stage:
                yield from biased(f"stages.{stage}.downsample.1", 2 * width, width, 2, 2)
                width *= 2
            for name in (f"stages.{stage}.blocks.{block}" for block in range(depth)):
                yield from biased(f"{name}.conv_dw", width, 1, 7, 7)
                yield from biased(f"{name}.mlp.fc1", 4 * width, width, *pixel)
                yield from biased(f"{name}.mlp.fc2", width, 4 * width, *pixel)
                yield (f"{name}.mlp.grn", (4 * width,)) if self.v2 else (f"{name}.gamma", (width,))
        yield from biased("head.norm", width)


def _row(hub_name: str, depths: tuple[int, ...], width: int) -> NamedModel:
    name, v2 = hub_name.partition(".")[0], "v2" in hub_name
    return NamedModel(name, ConvNeXtSpec(depths, width, v2), f"timm/{hub_name}", CC_BY_NC if v2 else APACHE)


def _guess(shapes: Shapes) -> Variant:
    return frozenset([LARGER_EPS]) if shapes.get("stem.1.weight") == (_XXLARGE_WIDTH,) else PLAIN


CONVNEXT = Family(
    "convnext",
    "ConvNeXt, ConvNeXt V2",
    _NAMINGS,
    (
        _row("convnext_atto.d2_in1k", (2, 2, 6, 2), 40),
        _row("convnext_pico.d1_in1k", (2, 2, 6, 2), 64),
        _row("convnext_nano.in12k_ft_in1k", (2, 2, 8, 2), 80),
        _row("convnext_tiny.in12k_ft_in1k", (3, 3, 9, 3), 96),
        _row("convnext_small.in12k_ft_in1k", (3, 3, 27, 3), 96),
        _row("convnext_base.fb_in22k_ft_in1k", (3, 3, 27, 3), 128),
        _row("convnextv2_nano.fcmae_ft_in22k_in1k", (2, 2, 8, 2), 80),
        _row("convnextv2_tiny.fcmae_ft_in22k_in1k", (3, 3, 9, 3), 96),
    ),
    {
        r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|x?large|huge)(_ols|_hnf|_mlp)?": "plain",
        "convnext_xxlarge": LARGER_EPS,
        "test_convnext3": f"silu,{LARGER_EPS}",
    },
    ("silu", LARGER_EPS),
    _guess,
    real_weights=("convnext_tiny",),
    has_layer_norm=True,
    activation="gelu",
)
