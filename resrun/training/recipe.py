"""A run's settings, and the defaults that make up the recipe. docs/architecture.md gives their reasons."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np

from resrun.data.images.augment import Augmentation
from resrun.data.images.preprocessing import MAX_SIZE
from resrun.errors import UsageError, checked_count, checked_number
from resrun.graph.graph import Graph
from resrun.graph.layer_ops import LayerNorm, inside_gates, stored_filters
from resrun.graph.ops import Conv
from resrun.graph.passes.backward import Learning
from resrun.models.network import Network
from resrun.models.stages import stages_of
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.task import Task
from resrun.system.counting import ceil_div
from resrun.training.freezing import Gain, what_learns
from resrun.training.stepper import Sgd

AUGMENTS = "full", "crop", "none"
WARM_UP_SHARE = 0.2
VAL_SPLIT = 0.1
PASSES = 5000  # the most images that a default run trains on, within the limits on epochs
LEAST_EPOCHS, MOST_EPOCHS = 5, 20
LEAST_CROP = 0.25
BATCH = 16
SCRATCH_RATE = 0.01  # at that batch size
RELATIVE_RATE, UNTRAINED_RATE = 8e-4, 5e-3
FULL_RATE_CONVOLUTIONS = 20  # ResNet-18's depth. A deeper network gets a proportionally lower rate
LEAST_WEIGHT_SIZE = 1e-4  # so that a layer of zeros can learn
UNTRAINED_GAIN_SIZE = 0.1  # for a gain below that. It starts at 0 or 1e-6, which is no guide to how far it must move
SIZES = 5 / 7, 5 / 7, 5 / 7, 6 / 7, 1  # progressive resizing: the image size in each fifth of the epochs
LEAST_REFITTED = 200  # images. With fewer, fine-tuning memorises them, and their features mislead a new head
BLEND, BLEND_CLASSES, BLEND_IMAGES = 0.25, 10, 1000  # WiSE-FT's weight, lower for more classes or images
# A pretrained ConvNeXt's features are good already, so a short run on its last two stages is enough.
LAYER_NORM_PASSES, LAYER_NORM_LEAST_EPOCHS, LAYER_NORM_FROZEN = 2000, 3, "layer2"
FROZEN = "layer1"  # learning in the first layers takes a quarter of the time, and gains nothing
SIZE_STEP, LEAST_SIZE = 32, 96
SCALE_PER_SMOOTHING = 6  # smoothed labels shrink the logits, and about this undoes it


class Stream(IntEnum):
    SPLIT = 0
    SUBSET = 1
    ORDER = 2
    VIEW = 3
    DROPOUT = 4
    UNLABELLED = 5
    REPLAY = 6


def random_for(seed: int, stream: Stream, epoch: int = 0, place: int = 0) -> np.random.Generator:
    return np.random.default_rng([stream, epoch, place, seed])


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
    # Each weight's multiple of the learning rate: the root mean square of its layer's weights when the run began.
    weight_rates: Mapping[str, float] = field(default_factory=dict, hash=False, repr=False)
    # The defaults of the rest are what a checkpoint of version 1 means.
    relative_lr: float | None = None  # with it, `lr` is the same number, and gradients are normalised
    progressive: bool = False
    calibrate: bool = False
    least_crop: float = 0.5
    refits_head: bool = False
    holds_out_copies: bool = False  # near-duplicates stay on one side of the split
    include_trained: bool = True  # whether images that the model has seen may be scored
    blend: float = 0  # how much of the pretrained weights to average into the fine-tuned ones (WiSE-FT)
    refit_held_out: bool = False  # whether the head learns from the held-out images at the end
    teacher: str | None = None
    unlabelled: list[str] | None = field(default=None, hash=False)  # the paths that were given
    replayed_classes: int = 0  # the model's first classes, which feature replay keeps without their images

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
            "blend": 1,
        }
        for name, limit in numbers.items():
            object.__setattr__(self, name, checked_number(name, getattr(self, name), limit))
        if self.relative_lr is not None:
            object.__setattr__(self, "relative_lr", checked_number("relative_lr", self.relative_lr, 1))
        if self.augment not in AUGMENTS:
            raise UsageError(f"augment must be one of {', '.join(AUGMENTS)}, not {self.augment!r}")
        if isinstance(self.class_weights, Mapping):
            weights = {str(k): checked_number(f"the weight of {k}", v) for k, v in self.class_weights.items()}
            object.__setattr__(self, "class_weights", weights)
        elif self.class_weights not in (None, "balanced"):
            raise UsageError(f"class weights are 'balanced', or a weight for each name; not {self.class_weights!r}")
        if self.from_scratch and (self.frozen or self.freeze_bn or not self.epochs):
            raise UsageError("from scratch, every layer has to learn: it needs some epochs, and nothing frozen")
        if self.refit_held_out and not self.fits_head:
            raise UsageError("--keep-head and --from-scratch fit no new head, so leave out --refit-held-out")
        if self.from_scratch and self.blend:
            raise UsageError("from scratch, the first weights are random, so leave out --blend")

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any], images: int, task: Task = SINGLE_LABEL) -> "Recipe":
        """The user's choices, with defaults for `images` training images in place of the rest."""
        scratch, keeps_head = bool(choices.get("from_scratch")), bool(choices.get("keep_head"))
        if "lr" in choices and "relative_lr" in choices:
            raise UsageError(
                "--lr is for plain SGD, and --relative-lr for steps that are scaled to each layer: give one"
            )
        batch_size = checked_count("batch_size", choices.get("batch_size", BATCH))
        update_size = batch_size * checked_count("accumulate", choices.get("accumulate", 1))
        defaults: dict[str, Any] = dict.fromkeys(setting.name for setting in fields(cls))
        defaults |= {
            "epochs": 30 if scratch else min(MOST_EPOCHS, max(LEAST_EPOCHS, PASSES // images)),
            "batch_size": batch_size,
            "accumulate": 1,
            "lr": checked_number(
                "relative_lr", choices.get("relative_lr", SCRATCH_RATE * math.sqrt(update_size / BATCH))
            ),
            "layer_decay": 1 if scratch else 0.35 if "lr" in choices else 0.5,
            "momentum": 0.9,
            "weight_decay": 5e-4 if scratch else 0,
            "nesterov": True,
            "label_smoothing": 0 if task.multi_label else 0.1 if scratch else 0 if keeps_head else 0.15,
            "augment": "full",
            "freeze_bn": not scratch,
            "from_scratch": False,
            "keep_head": False,
            "val_split": VAL_SPLIT,
            "seed": 0,
            "weight_rates": {},
            "progressive": not (scratch or "patience" in choices),  # small images lower the early scores
            "calibrate": not (keeps_head and choices.get("epochs") == 0),
            "least_crop": 0.5 if scratch or task.multi_label else LEAST_CROP,  # a small one may lose an object
            "refits_head": not (scratch or keeps_head)
            and (images >= LEAST_REFITTED or choices.get("freeze_bn") is False),
            "holds_out_copies": True,
            "include_trained": False,
            "blend": 0,
            "refit_held_out": not (scratch or keeps_head),
        }
        return cls(**(defaults | dict(choices)))

    def for_replay(self, classes: int, choices: Mapping[str, Any]) -> "Recipe":
        """Only the head learns. It keeps its calibration, since images of a few classes would give a biased one."""
        if given := [
            name for name in ("epochs", "lr", "freeze", "unlabelled", "teacher", "calibrate") if choices.get(name)
        ]:
            raise UsageError(
                f"--{given[0]} needs the images that the model was trained on, or it would forget its classes. "
                f"Add those images, or leave out --{given[0]}"
            )
        return replace(self, replayed_classes=classes, epochs=0, calibrate=False, refits_head=False)

    @property
    def frozen(self) -> str | None:
        """The name of the last frozen stage, or None if every stage is trained."""
        return None if self.freeze == "none" else self.freeze

    @property
    def fits_head(self) -> bool:
        """Whether the run begins by fitting a new head to the pretrained features."""
        return not (self.keep_head or self.from_scratch)

    def learning(self, network: Network) -> Learning:
        """What this recipe's steps update, and at which multiples of the learning rate."""
        learning = what_learns(network, self.frozen, self.freeze_bn, self.layer_decay, self.accumulate > 1)
        rates = {name: rate * self.weight_rates.get(name, 1) for name, rate in learning.rates.items()}
        return replace(learning, rates=rates, normalised=self.relative_lr is not None)

    def for_graph(self, graph: Graph, choices: Mapping[str, Any]) -> "Recipe":
        """The default relative learning rate and frozen stages for this graph, unless the user chose plain SGD."""
        if self.from_scratch or "lr" in choices:
            return self
        lr = RELATIVE_RATE * FULL_RATE_CONVOLUTIONS / max(FULL_RATE_CONVOLUTIONS, _depth(graph))
        lr *= math.sqrt(min(4, self.batch_size * self.accumulate / BATCH))
        lr = float(f"{lr:.2g}") if self.relative_lr is None else self.relative_lr
        has_stages = {1, 2, 3, 4} <= set(stages_of(graph).values())
        frozen = LAYER_NORM_FROZEN if _has_layer_norm(graph) else FROZEN
        return replace(self, lr=lr, relative_lr=lr, freeze=self.freeze or (frozen if has_stages else None))

    def with_epochs(self, graph: Graph, images: int) -> "Recipe":
        """Set the default `epochs` for fine-tuning this pretrained graph."""
        if self.relative_lr is None or not _has_layer_norm(graph):
            return self
        return replace(self, epochs=min(MOST_EPOCHS, max(LAYER_NORM_LEAST_EPOCHS, LAYER_NORM_PASSES // images)))

    def with_blend(self, images: int, classes: int) -> "Recipe":
        """Set `blend`. Fine-tuning on few classes forgets general features, and WiSE-FT averaging restores them."""
        if not (self.refits_head and self.freeze_bn and self.relative_lr is not None and self.epochs):
            return self
        return replace(self, blend=round(BLEND * min(1, BLEND_CLASSES / classes) * min(1, BLEND_IMAGES / images), 2))

    def with_relative_rates(self, network: Network) -> "Recipe":
        """Scale each layer's learning rate by the RMS of its weights, so that the weights' scale does not matter."""
        graph, rates = network.graph, dict[str, float]()
        filters = stored_filters(graph)
        for node in graph.nodes:
            if (weight := filters.get(node.name, node.inputs.get("weight", ""))) in graph.parameters:
                size = math.sqrt(np.square(network.weights[weight]).mean(dtype=np.float64))
                if size < LEAST_WEIGHT_SIZE:
                    size = UNTRAINED_GAIN_SIZE if isinstance(node.op, Gain) else LEAST_WEIGHT_SIZE
                rates |= dict.fromkeys({weight, node.inputs.get("bias", weight)}, size)
        return replace(self, weight_rates=rates)

    @property
    def rate_flag(self) -> str:
        return "--lr" if self.relative_lr is None else "--relative-lr"

    @property
    def expected_scale(self) -> float:
        """The factor by which calibration is expected to multiply the logits, given the label smoothing."""
        return 1 + SCALE_PER_SMOOTHING * min(self.label_smoothing, 0.3) * (not self.from_scratch)

    def size_in(self, epoch: int, full: int) -> int:
        """The side of the training images in `epoch`: `full`, or less early on with progressive resizing."""
        share = SIZES[ceil_div(len(SIZES) * (epoch + 1), self.epochs) - 1] if self.progressive else 1
        return full if share == 1 else min(full, max(LEAST_SIZE, SIZE_STEP * round(share * full / SIZE_STEP)))

    def require_same(self, choices: Mapping[str, Any]) -> None:
        own = asdict(self) | ({"lr": None} if self.relative_lr is not None else {})
        if changed := [
            f"{name} was {own[name]!r}, not {value!r}" for name, value in choices.items() if own[name] != value
        ]:
            raise UsageError(f"a resumed run keeps its settings, but {'; '.join(changed)}")

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(None if self.augment == "none" else self.least_crop, flip=self.augment == "full")

    def sgd(self, update: int, updates: int) -> Sgd:
        """The optimiser's settings at `update` of `updates`: linear warm-up, then cosine decay to zero."""
        warm_up = int(WARM_UP_SHARE * updates)
        if update < warm_up:
            share = (update + 1) / (warm_up + 1)
        else:
            share = (1 + math.cos(math.pi * (update - warm_up) / (updates - warm_up))) / 2
        return Sgd(self.lr * share, self.momentum, self.weight_decay, self.nesterov)


def _has_layer_norm(graph: Graph) -> bool:
    """Whether the body is normalised by LayerNorm, as ConvNeXt's is. One in the head does not count."""
    stages = stages_of(graph)
    return any(isinstance(node.op, LayerNorm) and 0 < stages[node.name] < 4 for node in graph.nodes)


def _depth(graph: Graph) -> int:
    """The convolutions outside gates. A depthwise one is only half of a separable convolution, so it does not count."""
    filters, gated = stored_filters(graph), inside_gates(graph)
    return sum(
        node.op.groups == 1 or graph.parameters.get(filters[node.name], ())[1:2] != (1,)
        for node in graph.nodes
        if isinstance(node.op, Conv) and node.name not in gated
    )
