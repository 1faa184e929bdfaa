"""A run's settings, and the defaults that make up the recipe. docs/architecture.md gives their reasons."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np

from resrun.data.images.augment import Augmentation
from resrun.data.images.preprocessing import MAX_SIZE
from resrun.errors import UsageError, checked_count, checked_number
from resrun.graph.graph import Graph
from resrun.graph.head import Head
from resrun.graph.layer_ops import NormInGroups, inside_gates, stored_filters
from resrun.graph.ops import BatchNorm, Conv
from resrun.models.network import Network
from resrun.training.stepper import Sgd

AUGMENTS = "full", "crop", "none"
WARM_UP_SHARE = 0.2
VAL_SPLIT = 0.1
MOST_HELD_OUT = 10_000
LEAST_HELD_OUT = 20  # fewer would say nothing, and are better spent on training
PASSES = 4500  # images that a default run trains on, within the limits on epochs
LEAST_CROP = 0.5
BATCH = 16
# Rates at that batch size. Before a BatchNorm only a filter's direction matters, and a step turns it in
# inverse proportion to its squared length. So the rate for pretrained weights follows their mean square.
SCRATCH_RATE = 0.01
RATE_PER_MEAN_SQUARE = 3.0
LONG_FILTER = 512  # weights. That rate is for filters this long; a depthwise one of 9 is turned much further by it
# The loss curves in proportion to the squared length of the head's rows, so past this one the rate falls.
# They are long where the images look alike, and in a pretrained head.
SHARPEST_HEAD = 10.0
FULL_RATE_CONVOLUTIONS = 20  # ResNet-18's. Each layer adds curvature, so a deeper network needs a lower rate
FULL_RATE_UPDATES = 150  # a shorter run has too little warm-up, and no time to recover from an overshoot


class Stream(IntEnum):
    SPLIT = 0
    SUBSET = 1
    ORDER = 2
    VIEW = 3
    DROPOUT = 4


def random_for(seed: int, stream: Stream, epoch: int = 0, place: int = 0) -> np.random.Generator:
    return np.random.default_rng([stream, epoch, place, seed])


def _mean_squares(network: Network, names: Iterable[str]) -> dict[str, float]:
    """Of these convolutions' weights. Bare ones with short filters count for less."""
    bare, squares = _bare_weights(network.graph), {}
    for name in names:
        weight = network.weights[name]
        share = min(1, weight[0].size / LONG_FILTER) if name in bare else 1
        squares[name] = share * float(np.square(weight).mean(dtype=np.float64))
    return squares


def _usual_mean_square(network: Network) -> float:
    return float(np.median(list(_mean_squares(network, _convolution_weights(network.graph)[-6:]).values())))


def _convolution_weights(graph: Graph) -> list[str]:
    """Without those of gates, which only weigh what the others find."""
    filters, gating = stored_filters(graph), inside_gates(graph)
    return [weight for name, weight in filters.items() if name not in gating] or list(filters.values())


def _bare_weights(graph: Graph) -> list[str]:
    """Those of convolutions whose scale no norm takes away, as when their BatchNorm is folded in."""
    normalised = {node.inputs["x"] for node in graph.nodes if isinstance(node.op, BatchNorm | NormInGroups)}
    bare = (node for node in graph.nodes if isinstance(node.op, Conv) and node.output not in normalised)
    return [node.inputs["weight"] for node in bare if node.inputs["weight"] in graph.parameters]


@dataclass(frozen=True)
class Recipe:
    """All that decides which weights a run ends with, apart from its images. A checkpoint stores it."""

    model: str
    epochs: int
    batch_size: int
    accumulate: int
    lr: float
    layer_decay: float
    momentum: float
    weight_decay: float
    nesterov: bool
    label_smoothing: float
    class_weights: str | Mapping[str, float] | None = field(hash=False)
    augment: str
    freeze: str | None
    freeze_bn: bool
    from_scratch: bool
    keep_head: bool
    image_size: int | None
    fit: str | None
    val_split: float
    patience: int | None
    seed: int
    # Multiples of the rate for single weights. They follow from the weights that the run began with.
    weight_rates: Mapping[str, float] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        counts = {"epochs": (0, 10**6), "batch_size": (1, 10**5), "accumulate": (1, 10**5), "seed": (0, None)}
        counts |= {"patience": (1, None), "image_size": (1, MAX_SIZE)}
        for name, (least, most) in counts.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked_count(name, getattr(self, name), least, most))
        numbers = {
            "lr": math.inf,
            "layer_decay": 1,
            "momentum": 1,
            "weight_decay": math.inf,
            "label_smoothing": 1,
            "val_split": 0.9,
        }
        for name, limit in numbers.items():
            object.__setattr__(self, name, checked_number(name, getattr(self, name), limit))
        if self.augment not in AUGMENTS:
            raise UsageError(f"augment must be one of {', '.join(AUGMENTS)}, not {self.augment!r}")
        if isinstance(self.class_weights, Mapping):
            weights = {str(k): checked_number(f"the weight of {k}", v) for k, v in self.class_weights.items()}
            object.__setattr__(self, "class_weights", weights)
        elif self.class_weights not in (None, "balanced"):
            raise UsageError(f"class weights are 'balanced', or a weight for each name; not {self.class_weights!r}")
        if self.from_scratch and (self.freeze or self.freeze_bn or not self.epochs):
            raise UsageError("from scratch, every layer has to learn: it needs some epochs, and nothing frozen")

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any], images: int) -> "Recipe":
        """The user's choices, with defaults for `images` training images in place of the rest."""
        scratch = bool(choices.get("from_scratch"))
        batch_size = checked_count("batch_size", choices.get("batch_size", BATCH))
        update_size = batch_size * checked_count("accumulate", choices.get("accumulate", 1))
        defaults: dict[str, Any] = dict.fromkeys(setting.name for setting in fields(cls))
        defaults |= {
            "epochs": 30 if scratch else min(20, max(5, round(PASSES / images))),
            "batch_size": batch_size,
            "accumulate": 1,
            "lr": SCRATCH_RATE * math.sqrt(update_size / BATCH),
            "layer_decay": 1 if scratch else 0.35,
            "momentum": 0.9,
            "weight_decay": 5e-4 if scratch else 0,
            "nesterov": True,
            "label_smoothing": 0.1 if scratch else 0 if choices.get("keep_head") else 0.15,
            "augment": "full",
            "freeze_bn": not scratch,
            "from_scratch": False,
            "keep_head": False,
            "val_split": VAL_SPLIT,
            "seed": 0,
            "weight_rates": {},
        }
        return cls(**(defaults | dict(choices)))

    def with_weight_rates_for(self, network: Network) -> "Recipe":
        """Bare convolutions differ widely in scale, so each learns at a rate for its own."""
        if not (bare := _bare_weights(network.graph)) or not (usual := _usual_mean_square(network)):
            return self
        rates = {name: square / usual for name, square in _mean_squares(network, bare).items()}
        return replace(self, weight_rates=rates)

    def with_rate_for(self, network: Network, steps_per_epoch: int) -> "Recipe":
        """The default learning rate for fine-tuning these weights, once their head is fitted."""
        if not (names := _convolution_weights(network.graph)):
            return self
        lr = RATE_PER_MEAN_SQUARE * _usual_mean_square(network) * min(1, FULL_RATE_CONVOLUTIONS / len(names))
        # Curvature limits this rate, not noise, so a larger batch does not raise it.
        lr *= math.sqrt(min(1, self.batch_size * self.accumulate / BATCH))
        lr *= math.sqrt(min(1, self.epochs * steps_per_epoch / self.accumulate / FULL_RATE_UPDATES))
        if last := Head(network.graph).linear:
            sharpness = float(network.weights[last.inputs["weight"]].var(0).sum())
            lr *= SHARPEST_HEAD / max(SHARPEST_HEAD, sharpness)
        return replace(self, lr=float(f"{lr:.2g}"))

    def require_same(self, choices: Mapping[str, Any]) -> None:
        own = asdict(self)
        if changed := [
            f"{name} was {own[name]!r}, not {value!r}" for name, value in choices.items() if own[name] != value
        ]:
            raise UsageError(f"a resumed run keeps its settings, but {'; '.join(changed)}")

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(None if self.augment == "none" else LEAST_CROP, flip=self.augment == "full")

    def sgd(self, update: int, updates: int) -> Sgd:
        """The rate rises in a line, then falls to zero along a cosine."""
        warm_up = int(WARM_UP_SHARE * updates)
        if update < warm_up:
            share = (update + 1) / (warm_up + 1)
        else:
            share = (1 + math.cos(math.pi * (update - warm_up) / (updates - warm_up))) / 2
        return Sgd(self.lr * share, self.momentum, self.weight_decay, self.nesterov)
