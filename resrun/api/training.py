"""`train`: from a list of images to a saved model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resrun.api.model import Model, refuse_layers
from resrun.api.options import taking_options
from resrun.jobs import train as job
from resrun.jobs.options import from_names
from resrun.jobs.requests import Train
from resrun.models.formats.table import ModelSource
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


@taking_options(Train, without="report cpu_memory")
def train(
    data: PathLike, model: Model | ModelSource | None = None, *, backend: str = "CPU", **options: Any
) -> TrainingResult:
    """What `resrun train` does, with its options as arguments. None takes the default, and `time_limit` is seconds.
    `class_weights` may be a dict, `mean` and `std` numbers, and `class_names` a list.

    A `model` that is passed in is copied, not changed. Ctrl-C and SIGTERM save, then raise KeyboardInterrupt.
    """
    request = from_names(Train, with_sessions(options | {"data": data, "model": model, "backend": backend}))
    session, *facts = job.train(request, Observer())
    return TrainingResult(Model(session), *facts)  # type: ignore[arg-type]


def with_sessions(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with each loaded model as the session that a job takes."""
    for name in "model", "teacher":
        refuse_layers(options.get(name))
    return {name: value._session if isinstance(value, Model) else value for name, value in options.items()}
