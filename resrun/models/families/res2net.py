"""Res2Net, of Gao et al., arXiv:1904.01169: a bottleneck's channels pass through a chain of narrow convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import AvgPool, Shape, Window
from resrun.graph.tensor_ops import Binary, Concat, Slice
from resrun.models.families.family import Family, NamedModel
from resrun.models.families.resnet import TORCHVISION, ResNetBuilder, ResNetSpec
from resrun.models.families.variant import STEM_POOLS


class Res2NetBuilder(ResNetBuilder):
    def branch(self, name: str, x: str, stride: int) -> str:
        convs = list(takewhile(self.has, (f"{name}.convs.{index}" for index in count())))
        width, starts_stage = self.filters(f"{name}.convs.0")[0], name.endswith(".0")
        x = self.act(f"{name}.relu1", self.unit(name, 1, x, 1))
        if self.channels[x] != width * (len(convs) + 1):
            raise ModelError(f"{name} has {self.channels[x]} channels, not {width} for each of {len(convs) + 1} scales")
        parts: list[str] = []
        for index, conv in enumerate(convs):
            y = self._split(name, x, index, width)
            if parts and not starts_stage:
                y = self.add(f"{conv}.add", Binary("add"), x=parts[-1], other=y)
            y = self.conv(conv, y, 3, stride, may_group=True, filters=width)
            parts.append(self.norm_act(f"{name}.bns.{index}", y))
        rest = self._split(name, x, len(convs), width)
        parts.append(self.add(f"{name}.pool", AvgPool(Window.square(3, stride, 1)), x=rest) if starts_stage else rest)
        y = self.add(f"{name}.joined", Concat(1), **dict(zip(Concat.roles(len(parts)), parts, strict=True)))
        self.channels[y] = self.channels[x]
        return self.unit(name, 3, y, 1)

    def _split(self, name: str, x: str, index: int, width: int) -> str:
        self.channels[part := f"{name}.split{index}"] = width
        return self.add(part, Slice(1, index * width, (index + 1) * width), x=x)


_NAMING = replace(TORCHVISION, builder=Res2NetBuilder, telltale="layer1.0.convs.0")


@dataclass(frozen=True)
class Res2NetSpec:
    depths: tuple[int, ...]
    width: int  # of each scale, in the first stage
    scales: int

    def graph(self, classes: int) -> Graph:
        return _NAMING.graph(self._layers(), "plain", classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        for name, shape in ResNetSpec("bottleneck", self.depths, 1, self.width * self.scales).layers():
            if name.endswith(".conv2"):
                narrow = (shape[0] // self.scales,) * 2 + (3, 3)
                yield from ((f"{name[:-1]}s.{index}", narrow) for index in range(self.scales - 1))
            else:
                yield name, shape


RES2NET = Family(
    "res2net",
    "Res2Net, Res2NeXt",
    (_NAMING,),
    (NamedModel("res2net50_26w_4s", Res2NetSpec((3, 4, 6, 3), 26, 4), "timm/res2net50_26w_4s.in1k", "unknown"),),
    {r"res2net\d+(_\d+w_\d+s|d)|res2next\d+": "plain"},
    STEM_POOLS,
)
