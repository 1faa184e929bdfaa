"""`evaluate`."""

import os

from resrun.api.model import Model, load
from resrun.data.lists.downloads import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.evaluation.samples import Samples
from resrun.evaluation.scoring import score
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.results import Evaluation
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions


def evaluate(
    data: str | os.PathLike[str],
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    fit: str | None = None,
    image_size: int | None = None,
    root: str | os.PathLike[str] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Evaluation:
    """Score a model on an image list, a folder with a subfolder for each class, or a downloaded data set."""
    dataset = read_dataset(data, ListOptions(root and os.fspath(root), path_column, label_column))  # type: ignore[arg-type]
    session = (model if isinstance(model, Model) else load(model))._session
    session.network.require_scores()
    options = ImageOptions(session.network.preprocessing.adjusted(image_size, fit))
    return score(session, Samples.of(dataset, session.network.classes), options, Observer())
