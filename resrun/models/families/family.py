"""What resrun needs to know of a family of networks."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from resrun.graph.graph import Graph
from resrun.graph.ops import Shape

SUPPORTED = "resrun runs plain ResNet, Wide ResNet, ResNeXt and ResNet-D classifiers"
CC_BY_NC = "CC-BY-NC-4.0"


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
    return "nc" in licence.lower().split("-")


class Recognised(NamedTuple):
    graph: Graph
    classes: int  # 0 for a graph that ends in the pooled features
    stored_names: Mapping[str, str]  # the graph's name for each tensor -> the checkpoint's. Others are left out
    channels: int = 3
    image_size: int | None = None  # where it is not ImageNet's
    refusal: str = ""  # why there are no classes
    assumed: tuple[str, ...] = ()  # what the tensors cannot show, for the log


@dataclass(frozen=True)
class Family:
    name: str  # transformers' model type, and the name of a member that is not among `models`
    models: tuple[NamedModel, ...]
    # From a checkpoint's names and shapes. None for another family's, and ModelError for a member that cannot run.
    recognise: Callable[[Mapping[str, Shape]], Recognised | None]
    timm_architectures: re.Pattern[str]  # those that `recognise` can tell from their tensors alone
    stages: tuple[str, str, str, str]  # the first words of their layers' names
