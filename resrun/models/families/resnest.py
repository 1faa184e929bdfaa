"""ResNeSt (Zhang et al., arXiv:2004.08955): the 3x3 convolution gives `radix` splits, which attention mixes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.layer_ops import Gate
from resrun.graph.ops import AvgPool, GlobalAvgPool, Shape, Window
from resrun.graph.tensor_ops import FLATTEN, Binary, Reduce, Reshape, Slice, Transpose, Unary
from resrun.models.families.builder import Shapes, shape_of
from resrun.models.families.family import APACHE, Family, NamedModel
from resrun.models.families.resnet import TORCHVISION, ResNetBuilder, ResNetSpec
from resrun.models.families.variant import PLAIN, STEM_POOLS, Variant


class ResNeStBuilder(ResNetBuilder):
    def branch(self, name: str, x: str, stride: int) -> str:
        x, pool = self.act(f"{name}.relu1", self.unit(name, 1, x, 1)), AvgPool(Window.square(3, stride, 1))
        if stride > 1 and "early-pool" in self.variant:
            x, stride = self.add(f"{name}.avd_first", pool, x=x), 1
        x = self._split_attention(f"{name}.conv2", x)
        return self.unit(name, 3, self.add(f"{name}.avd_last", pool, x=x) if stride > 1 else x, 1)

    def _split_attention(self, name: str, x: str) -> str:
        width, filters, group_width = self.channels[x], self.filters(f"{name}.conv")[0], self.filters(f"{name}.fc1")[1]
        if filters % width or width % group_width:
            raise ModelError(
                f"{name} has {filters} filters and groups of {group_width}, which do not fit {width} channels"
            )
        radix = filters // width
        x = self.norm_act(f"{name}.bn0", self.conv(f"{name}.conv", x, 3, may_group=True))
        y = self.add(f"{name}.maps", Reshape((0, radix, width)), x=self.add(f"{name}.pool", GlobalAvgPool(), x=x))
        y = self.add(f"{name}.pixel", Reshape((0, width, 1, 1)), x=self.add(f"{name}.sum", Reduce("sum", (1,)), x=y))
        self.channels[y] = width
        y = self.norm_act(f"{name}.bn1", self.conv(f"{name}.fc1", y, 1, may_group=True))
        y = self.conv(f"{name}.fc2", y, 1, may_group=True, filters=filters)
        y = (
            self._softmax(f"{name}.rsoftmax", y, radix, group_width)
            if radix > 1
            else self.add(f"{name}.sigmoid", Unary("sigmoid"), x=y)
        )
        x = self.add(f"{name}.gate", Gate(), x=x, scale=self.add(f"{name}.flat", FLATTEN, x=y))
        total = x if radix == 1 else self.add(f"{name}.split0", Slice(1, 0, width), x=x)
        for index in range(1, radix):
            part = self.add(f"{name}.split{index}", Slice(1, index * width, (index + 1) * width), x=x)
            total = self.add(f"{name}.add{index}", Binary("add"), x=total, other=part)
        self.channels[total] = width
        return total

    def _softmax(self, name: str, x: str, radix: int, group_width: int) -> str:
        """Softmax over the radix splits. The logits come ordered by group, and leave ordered by split."""
        x = self.add(f"{name}.groups", Reshape((0, -1, radix, group_width)), x=x)
        x = self.add(f"{name}.maps", Transpose((0, 2, 1, 3)), x=x)
        x = self.add(f"{name}.less", Binary("subtract"), x=x, other=self.add(f"{name}.max", Reduce("max", (1,)), x=x))
        x = self.add(f"{name}.exp", Unary("exp"), x=x)
        return self.add(name, Binary("divide"), x=x, other=self.add(f"{name}.sum", Reduce("sum", (1,)), x=x))


_NAMING = replace(TORCHVISION, builder=ResNeStBuilder, telltale="layer1.0.conv2.fc1")


@dataclass(frozen=True)
class ResNeStSpec:
    """A ResNeSt with radix 2 and cardinality 1."""

    depths: tuple[int, ...]

    def graph(self, classes: int) -> Graph:
        return _NAMING.graph(self._layers(), "plain", classes)

    def _layers(self) -> Iterator[tuple[str, Shape]]:
        for name, shape in ResNetSpec(
            "bottleneck", self.depths, deep_stem=(32, 32, 64), pooled_shortcuts=True
        ).layers():
            if name.endswith(".conv2"):
                both, half = 2 * shape[0], shape[0] // 2
                yield f"{name}.conv", (both, half, 3, 3)
                yield from ((f"{name}.fc1", (half, shape[0], 1, 1)), (f"{name}.fc1.bias", (half,)))
                yield from ((f"{name}.fc2", (both, half, 1, 1)), (f"{name}.fc2.bias", (both,)))
            else:
                yield name, shape


def _guess(shapes: Shapes) -> Variant:
    """Guess the variant: every published ResNeSt with several groups pools before its 3x3 convolution."""
    width, gate = (shape_of(shapes, f"layer1.0.{layer}.weight", 4) for layer in ("conv1", "conv2.fc1"))
    return frozenset(["early-pool"]) if gate[1] < width[0] else PLAIN


RESNEST = Family(
    "resnest",
    "ResNeSt",
    (_NAMING,),
    (
        NamedModel("resnest14d", ResNeStSpec((1, 1, 1, 1)), "timm/resnest14d.gluon_in1k", APACHE),
        NamedModel("resnest50d", ResNeStSpec((3, 4, 6, 3)), "timm/resnest50d.in1k", APACHE),
    ),
    {r"resnest\d+[de]": "plain", r"resnest\d+(d|_fast)_\d+s\d+x\d+d": "early-pool"},
    ("early-pool", *STEM_POOLS),
    _guess,
    real_weights=("resnest14d",),
)
