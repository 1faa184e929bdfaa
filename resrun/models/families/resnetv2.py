"""Pre-activation ResNets (He et al., arXiv:1603.05027) and BiT (Kolesnikov et al., arXiv:1912.11370), from timm."""

from collections.abc import Iterator
from dataclasses import dataclass

from resrun.graph.graph import Graph
from resrun.graph.ops import Add, Dense, MaxPool, Shape, Window
from resrun.graph.tensor_ops import Pad
from resrun.models.families.builder import SHORTCUT_POOL, STEM_POOL, BodyBuilder, Shapes
from resrun.models.families.family import APACHE, Family, NamedModel, Naming
from resrun.models.families.resnet import ResNetSpec
from resrun.models.families.variant import GROUP_NORM, PLAIN, STEM_POOLS, Variant


class ResNetV2Builder(BodyBuilder):
    def last_feature_map(self) -> str:
        x = self._stem()
        for name, stage, is_first in self.blocks("stages.{stage}.blocks.{block}", "conv1"):
            x = self._block(name, x, 2 if stage and is_first else 1)
        return self.norm_act("norm", x)

    def _stem(self) -> str:
        if self.has("stem.conv"):
            x = self.conv("stem.conv", "x", 7, stride=2)
        else:
            x = self.norm_act("stem.norm1", self.conv("stem.conv1", "x", 3, stride=2))
            x = self.conv("stem.conv3", self.norm_act("stem.norm2", self.conv("stem.conv2", x, 3)), 3)
        if "no-max-pool" in self.variant:
            return x
        if "bit" in self.variant:  # BiT pads with zeros, which can win the max
            x = self.add("stem.pad", Pad((0, 0, 1, 1), (0, 0, 1, 1)), x=x)
        return self.add("stem.pool", MaxPool(Window.square(3, 2)) if "bit" in self.variant else STEM_POOL, x=x)

    def _block(self, name: str, x: str, stride: int) -> str:
        layers = [(1, 1), (3, stride), (1, 1)] if self.has(f"{name}.conv3") else [(3, stride), (3, 1)]
        y = active = self.norm_act(f"{name}.norm1", x)
        for number, (kernel, step) in enumerate(layers, 1):
            y = self.norm_act(f"{name}.norm{number}", y) if number > 1 else y
            y = self.conv(f"{name}.conv{number}", y, kernel, step, may_group=kernel == 3)
        if self.require_shortcut(conv := f"{name}.downsample.conv", x, y, stride):
            if stride > 1 and not self.has("stem.conv"):  # as in ResNet-D, pooled shortcuts go with the deep stem
                active, stride = self.add(f"{name}.downsample.pool", SHORTCUT_POOL, x=active), 1
            x = self.conv(conv, active, 1, stride, filters=self.channels[y])
        return self.add(f"{name}.add", Add(), x=y, other=x)


_NAMING = Naming(
    ResNetV2Builder,
    stems=("stem.conv", "stem.conv1"),
    telltale="stages.0.blocks.0.norm1",
    modules="stem|stages|norm",
    stage=r"stages\.([0-3])\.blocks",
    first_stage=0,
    classifier="head.fc",
    dense=Dense(as_filters=True),
)


@dataclass(frozen=True)
class ResNetV2Spec:
    depths: tuple[int, ...]
    variant: str = "plain"

    def graph(self, classes: int) -> Graph:
        return _NAMING.graph(self._layers(), self.variant, classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        (_, stem), *layers = ResNetSpec("bottleneck", self.depths).layers()
        yield "stem.conv", stem
        for name, shape in layers:
            stage, rest = name.removeprefix("layer").replace("downsample.0", "downsample.conv").split(".", 1)
            yield f"stages.{int(stage) - 1}.blocks.{rest}", shape


def _guess(shapes: Shapes) -> Variant:
    """Guess the variant: among timm's networks with GroupNorm, those with a plain stem are BiT."""
    if "norm.running_mean" in shapes:
        return PLAIN
    return frozenset(["bit" if "stem.conv.weight" in shapes else "groups=32"])


RESNETV2 = Family(
    "resnetv2",
    "ResNetV2, D, T, GroupNorm, BiT",
    (_NAMING,),
    (
        NamedModel("resnetv2_50", ResNetV2Spec((3, 4, 6, 3)), "timm/resnetv2_50.a1h_in1k", APACHE),
        NamedModel(
            "resnetv2_50x1_bit", ResNetV2Spec((3, 4, 6, 3), "bit"), "timm/resnetv2_50x1_bit.goog_distilled_in1k", APACHE
        ),
    ),
    {
        r"resnetv2_\d+[dt]?(_evos|_frn)?": "plain",  # the tensors of those two name the norm that is missing
        r"resnetv2_\d+[dt]?_gn": "groups=32",
        r"resnetv2_\d+x\d+_bitm?": "bit",
    },
    ("silu", "bit", *STEM_POOLS, *GROUP_NORM),
    _guess,
)
