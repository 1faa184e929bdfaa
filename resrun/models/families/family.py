"""What resrun needs to know of a family of networks."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from resrun.graph.graph import Graph
from resrun.graph.ops import Dense, GlobalAvgPool, Shape
from resrun.models.families.builder import BodyBuilder, Geometry, Shapes
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.variant import PLAIN, Variant, variant_of

SUPPORTED = (
    "resrun builds ResNet and its relatives, RegNet, ConvNeXt, MobileNet and EfficientNet, which `resrun info` lists. "
    f"To run another network, {THROUGH_ONNX}"
)
APACHE, BSD, MIT, CC_BY_NC = "Apache-2.0", "BSD-3-Clause", "MIT", "CC-BY-NC-4.0"

Bodies = dict[str, dict[str, str]]  # for each prefix, the body's tensors: the graph's name -> the checkpoint's


class Spec(Protocol):
    """One member of a family. With no classes, its graph ends in the pooled features."""

    def graph(self, classes: int) -> Graph: ...


@dataclass(frozen=True)
class NamedModel:
    """One name: its network, and its pretrained weights on the Hugging Face hub."""

    name: str
    spec: Spec
    hub_id: str
    licence: str

    @property
    def non_commercial(self) -> bool:
        return is_non_commercial(self.licence)


def is_non_commercial(licence: str) -> bool:
    return bool(re.search(r"\b(nc|non-?commercial)\b", licence.lower()))


class Recognised(NamedTuple):
    graph: Graph
    classes: int  # 0 for a graph that ends in the pooled features
    stored_names: Mapping[str, str]  # the graph's name for each tensor -> the checkpoint's. Others are left out
    channels: int = 3
    geometry: Geometry | None = None  # where it is not ImageNet's
    refusal: str = ""  # why there are no classes
    choices: tuple[str, ...] = ()  # log lines on what was assumed, since the tensors do not show it
    family: str = ""
    architectures: str = ".*"  # a pattern for those of timm's that it can be
    readings: tuple[str, ...] = ()  # the variants that fit its tensors, if several do and none was given
    named: Variant | None = None  # the variant, if a name of its architecture gave it


@dataclass(frozen=True)
class Naming:
    """How one library names a family's tensors. The graph, and so a saved model, keeps those names."""

    builder: Callable[[Shapes, Variant], BodyBuilder]
    stems: tuple[str, ...]  # what the first convolution may be called
    telltale: str  # a layer of the first block, which tells this family from those that are tried later
    modules: str  # a pattern for the first words of the body's names
    stage: str = ""  # a pattern for the start of a stage's names, with its number as a group, if names show it
    first_stage: int = 1
    classifier: str = "fc"
    dense: Dense = field(default_factory=Dense)
    # For a checkpoint with other names: each tensor's name in this naming, after any prefix -> the stored one.
    renamed: Callable[[Shapes], Mapping[str, str]] = lambda stored: {name: name for name in stored}

    def bodies(self, stored: Shapes) -> Bodies:
        names, telltale, inside = self.renamed(stored), f"{self.telltale}.weight", re.compile(rf"({self.modules})\.")
        prefixes = (name.removesuffix(telltale) for name in names if f".{name}".endswith(f".{telltale}"))
        return {
            prefix: {n[len(prefix) :]: names[n] for n in names if n.startswith(prefix) and inside.match(n, len(prefix))}
            for prefix in prefixes
            if any(f"{prefix}{stem}.weight" in names for stem in self.stems)
        }

    def body(self, shapes: Shapes, variant: Variant) -> BodyBuilder:
        """The network without its classifier. The last node gives the pooled features."""
        net = self.builder(shapes, variant)
        net.after_pool(net.add("avgpool", GlobalAvgPool(), x=net.last_feature_map()))
        return net

    def finished(self, net: BodyBuilder, classes: int, bias: bool = True) -> Graph:
        name, features = self.classifier, net.nodes[-1].output
        if not classes:
            return net.finish(features)
        inputs = {"weight": net.parameter(f"{name}.weight", *self.dense.weight_shape(classes, net.channels[features]))}
        inputs |= {"bias": net.parameter(f"{name}.bias", classes)} if bias else {}
        return net.finish(net.add(name, self.dense, x=features, **inputs))

    def graph(self, layers: Iterable[tuple[str, Shape]], variant: str, classes: int) -> Graph:
        """The whole network, from each convolution's name and weight shape."""
        shapes = {name if name.endswith((".bias", ".gamma")) else f"{name}.weight": shape for name, shape in layers}
        return self.finished(self.body(shapes, variant_of(variant)), classes)


@dataclass(frozen=True)
class Family:
    name: str  # the name of a member that is not among `models`
    members: str  # the members' names, as `resrun info` shows them
    namings: tuple[Naming, ...]
    models: tuple[NamedModel, ...]
    architectures: Mapping[str, str]  # patterns for timm's names, each with its variant
    words: tuple[str, ...] = ()  # the words that --variant may have for this family
    guess: Callable[[Shapes], Variant] = lambda _: PLAIN  # the variant, from the shapes alone
    real_weights: tuple[str, ...] = ()  # checked against PyTorch with pretrained weights; others with random
    has_layer_norm: bool = False  # in place of BatchNorm
    activation: str = "relu"  # of its plain variant. Empty if that differs among its layers

    @property
    def activations(self) -> tuple[str, ...]:
        """What a setting such as timm's act_layer may be."""
        return tuple(filter(None, (self.activation, *(("silu", "swish") if "silu" in self.words else ()))))

    def variant_named(self, architecture: str) -> Variant | None:
        found = (words for pattern, words in self.architectures.items() if re.fullmatch(pattern, architecture))
        return next(map(variant_of, found), None)

    def variant_within(self, file_name: str) -> Variant | None:
        """The variant of the architecture named in `file_name`: the earliest match, and then the longest."""
        patterns = ((rf"(?<![a-z])({pattern})(?![a-z0-9])", words) for pattern, words in self.architectures.items())
        found = [
            (at.start(), -at.end(), words) for each, words in patterns if (at := re.search(each, file_name.lower()))
        ]
        return variant_of(min(found)[2]) if found else None
