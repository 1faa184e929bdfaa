"""Hu et al.'s own SE networks (arXiv:1709.01507), as ported from Caffe. timm calls them legacy."""

from dataclasses import replace

from resrun.graph.ops import MaxPool, Relu, Window
from resrun.models.families.family import Family
from resrun.models.families.resnet import TORCHVISION, ResNetBuilder
from resrun.models.families.variant import STEM_POOLS

_CAFFE_POOL = MaxPool(Window((3, 3), (2, 2), ceil=True))


class SENetBuilder(ResNetBuilder):
    def stem(self) -> str:
        x, kernels = "x", (3, 3, 3) if self.has("layer0.conv2") else (7,)
        for number, kernel in enumerate(kernels, 1):
            x = self.act(f"layer0.relu{number}", self.unit("layer0", number, x, kernel, 2 if number == 1 else 1))
        return x if "no-max-pool" in self.variant else self.add("pool0", _CAFFE_POOL, x=x)

    def branch(self, name: str, x: str, stride: int) -> str:
        if self.is_basic(name):  # with a ReLU before the gate, too
            x = self.act(f"{name}.relu1", self.unit(name, 1, x, 3, stride))
            x = self.act(f"{name}.bn2.act", self.unit(name, 2, x, 3))
        else:
            is_grouped = self.filters(f"{name}.conv2")[1] < self.filters(f"{name}.conv1")[0]
            first, second = (1, stride) if is_grouped else (stride, 1)
            x = self.act(f"{name}.relu1", self.unit(name, 1, x, 1, first))
            x = self.act(f"{name}.relu2", self.unit(name, 2, x, 3, second, may_group=True))
            x = self.unit(name, 3, x, 1)
        return self.with_squeeze_excite(f"{name}.se_module", x, Relu())


_NAMING = replace(
    TORCHVISION,
    builder=SENetBuilder,
    stems=("layer0.conv1",),
    telltale="layer1.0.se_module.fc1",
    modules=r"layer\d+",
    classifier="last_linear",
)

SENET = Family(
    "senet",
    "SE-ResNet, SE-ResNeXt and SENet-154 under timm's legacy names",
    (_NAMING,),
    (),
    {r"legacy_se(resnet\d+|resnext\d+_32x4d|net154)": "plain"},
    STEM_POOLS,
)
