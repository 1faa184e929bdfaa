"""`train`: from a list of images to a saved model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resrun.api.data import LabelledImages, with_data
from resrun.api.model import Model, refuse_layers
from resrun.api.options import taking_options
from resrun.api.progress import Progress
from resrun.api.tables import History
from resrun.jobs import train as job
from resrun.jobs.options import from_names
from resrun.jobs.requests import Train
from resrun.models.formats.table import ModelSource
from resrun.training.history import Epoch

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    model: Model  # the best epoch's, as saved
    history: History = field(repr=False)
    path: Path
    accuracy: float  # the saved model's top-1, or with several labels its mean average precision, ...
    scored_on: str  # ... on these images
    unreadable: int  # images that were left out
    finished: bool  # False if the time limit came first

    def to_pandas(self) -> Any:
        """The history, as a DataFrame."""
        return self.history.to_pandas()

    def _repr_html_(self) -> str:
        measure = "Top-1" if self.history[0].val_map is None else "Mean average precision"
        caption = f"{measure}: {self.accuracy:.1%} on {self.scored_on}. Saved {self.path}."
        caption += f" Unreadable images left out: {self.unreadable:,}." * bool(self.unreadable)
        return self.history._html(caption + " The run stopped at its time limit." * (not self.finished))


@taking_options(Train, without="report cpu_memory")
def train(
    data: LabelledImages,
    model: Model | ModelSource | None = None,
    *,
    backend: str = "CPU",
    progress: bool | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    **options: Any,
) -> TrainingResult:
    """What `resrun train` does, with its options as arguments. None takes the default, and `time_limit` is seconds.
    `class_weights` may be a dict, `mean` and `std` numbers, and `class_names` a list.

    `data` and `val` are paths, (image, label) pairs, a tuple (images, labels), a pandas DataFrame, or a Hugging Face
    Dataset or DatasetDict. `unlabelled` takes the same, or bare images.

    `progress` shows bars and a table of epochs; by default, in a terminal or a notebook. `on_epoch` is called with
    each row of the history, as soon as it is scored.

    A `model` that is passed in is copied, not changed. Ctrl-C and SIGTERM save, then raise KeyboardInterrupt.
    """
    observer, options = Progress(progress, on_epoch), options | {"data": data, "model": model, "backend": backend}
    session, history, *facts = job.train(from_names(Train, with_sessions(with_data(options, observer))), observer)
    return TrainingResult(Model(session), History(history), *facts)  # type: ignore[arg-type]


def with_sessions(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with each loaded model as the session that a job takes."""
    for name in "model", "teacher":
        refuse_layers(options.get(name))
    return {name: value._session if isinstance(value, Model) else value for name, value in options.items()}
