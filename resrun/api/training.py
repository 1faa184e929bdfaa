"""`train`: from a list of images to a saved model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resrun.api.model import Model, refuse_layers
from resrun.jobs import train as job
from resrun.jobs.requests import Train, from_names
from resrun.models.formats.table import ModelSource
from resrun.models.overrides import ClassNames, Numbers
from resrun.runtime.observer import Observer
from resrun.training.history import Epoch

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    model: Model  # the best epoch's, as saved
    history: tuple[Epoch, ...] = field(repr=False)
    path: Path
    accuracy: float  # the saved model's top-1, or with several labels its mean average precision, ...
    scored_on: str  # ... on these images
    unreadable: int  # images that were left out
    finished: bool  # False if the time limit came first


def train(
    data: PathLike,
    model: Model | ModelSource | None = None,
    *,
    val: PathLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    layer_decay: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    nesterov: bool | None = None,
    label_smoothing: float | None = None,
    class_weights: str | Mapping[str, float] | None = None,
    augment: str | None = None,
    freeze: str | None = None,
    freeze_bn: bool | None = None,
    from_scratch: bool | None = None,
    keep_head: bool | None = None,
    image_size: int | None = None,
    resize: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    class_names: ClassNames | None = None,
    fit: str | None = None,
    val_split: float | None = None,
    patience: int | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: str = "CPU",
    root: PathLike | None = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    bgr: bool = False,
    precision: str | None = None,
    variant: str | None = None,
    multi_label: bool = False,
    relative_lr: float | None = None,
    progressive: bool | None = None,
    calibrate: bool | None = None,
    blend: float | None = None,
    interpolation: str | None = None,
    white_level: float | None = None,
    scores: str | None = None,
    class_level: int | None = None,
    ignore: PathLike | Sequence[PathLike] | None = None,
    tag_separator: str | None = None,
    label_order: str | None = None,
    group_column: str | None = None,
    include_trained: bool | None = None,
    replace_classes: bool = False,
) -> TrainingResult:
    """What `resrun train` does, with its options as arguments. None takes the default, and `time_limit` is seconds.

    A `model` that is passed in is copied, not changed. Ctrl-C and SIGTERM save, then raise KeyboardInterrupt.
    """
    refuse_layers(model)
    source = model._session if isinstance(model, Model) else model
    session, *facts = job.train(from_names(Train, locals() | {"model": source}), Observer())
    return TrainingResult(Model(session), *facts)  # type: ignore[arg-type]
