"""`train`: from a list of images to a saved model."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from resrun.api.model import Model, ModelSource, Runtime
from resrun.errors import checked_number
from resrun.models.overrides import ClassNames, Numbers
from resrun.runtime.observer import Observer
from resrun.system.ranks import ALONE, Ranks
from resrun.system.signals import terminate_as_interrupt
from resrun.training.history import Epoch
from resrun.training.outputs import claim
from resrun.training.prepare import prepare
from resrun.training.request import PathLike, Request


@dataclass(frozen=True)
class TrainingResult:
    model: Model  # the best epoch's, as saved
    history: tuple[Epoch, ...] = field(repr=False)
    path: Path
    accuracy: float  # the saved model's top-1 ...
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
    label_column: str | None = None,
) -> TrainingResult:
    """What `resrun train` does, with its options as arguments. None takes the default, and `time_limit` is seconds.

    A `model` that is passed in is copied, not changed. Ctrl-C and SIGTERM save, then raise KeyboardInterrupt.
    """
    request = Request.of(locals())
    return run(request, Runtime(threads, memory, backend), Observer())


def run(request: Request, runtime: Runtime, observer: Observer, ranks: Ranks = ALONE) -> TrainingResult:
    """With several ranks, only the leader's result has the saved model."""
    limit = math.inf if request.time_limit is None else checked_number("time_limit", request.time_limit)
    deadline = time.monotonic() + limit
    with terminate_as_interrupt(), ExitStack() as held:
        outputs = ranks.lead(lambda: held.enter_context(claim(request.output, request.overwrite, request.resume)))
        loop, scored_on, unreadable = prepare(request, runtime, observer, outputs, deadline, ranks)
        observer.prepared(loop.recipe, loop.validation)
        finished = loop.run()
    model, history = loop.model, tuple(loop.progress.history)
    del loop
    if ranks.leads:
        model._reopen(outputs.model)
    accuracy = next(epoch.val_top1 for epoch in reversed(history) if epoch.kept)
    return TrainingResult(model, history, outputs.model, accuracy, scored_on, unreadable, finished)
