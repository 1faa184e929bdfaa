"""`evaluate` and `audit`."""

import os
from collections.abc import Sequence

from resrun.api.model import Model, load
from resrun.data.lists.layouts import DataPath, read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.evaluation.samples import Samples, for_model
from resrun.evaluation.scoring import score
from resrun.evaluation.unseen import without_trained
from resrun.jobs.audit import findings_in
from resrun.jobs.requests import from_names
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.results import Evaluation, Finding
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for


def evaluate(
    data: str | os.PathLike[str],
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    fit: str | None = None,
    image_size: int | None = None,
    root: str | os.PathLike[str] | None = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    class_level: int | None = None,
    ignore: DataPath | Sequence[DataPath] | None = None,
    tag_separator: str | None = None,
    label_order: str | None = None,
    include_trained: bool = False,
) -> Evaluation:
    """Score a model on an image list, a folder with a subfolder for each class, or a downloaded data set.

    Images that the model was trained on are left out, unless `include_trained`.
    """
    session = (model if isinstance(model, Model) else load(model))._session
    dataset = read_dataset(data, for_model(from_names(ListOptions, locals()), session.network))
    session.network.require_scores()
    options = ImageOptions(preprocessing_for(session, dataset.paths).adjusted(image_size, fit))
    samples = Samples.of(dataset, session.network)
    if not include_trained:
        samples = without_trained(samples, session.network, session.runtime.threads, Observer())
    return score(session, samples, options, Observer())


def audit(
    data: str | os.PathLike[str],
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    val: str | os.PathLike[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    class_level: int | None = None,
    ignore: DataPath | Sequence[DataPath] | None = None,
    tag_separator: str | None = None,
) -> list[Finding]:
    """Likely wrong labels, duplicates, images that are in `val` too, strays and unreadable files."""
    dataset, validation = read_for_training(data, val, from_names(ListOptions, locals()), holds_out=False)
    own = (model if isinstance(model, Model) else load(model))._session
    with own.turn.get():
        own.release()
        return findings_in(dataset, validation, Session(own.network, own.runtime, own.budget), Observer())
