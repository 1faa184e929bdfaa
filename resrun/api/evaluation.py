"""`evaluate` and `audit`."""

import os
from dataclasses import replace
from typing import Any

from resrun.api.data import LabelledImages, as_data
from resrun.api.model import Model, load
from resrun.api.options import taking_options
from resrun.api.progress import Progress
from resrun.api.tables import Findings
from resrun.data.lists.layouts import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.evaluation.changes import Comparison
from resrun.evaluation.samples import for_model
from resrun.evaluation.scoring import samples_for, score
from resrun.jobs.audit import findings_in
from resrun.models.families.table import AUDIT_MODEL, DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.results import Evaluation
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for


@taking_options(ListOptions, without="group_column")
def evaluate(
    data: LabelledImages,
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    fit: str | None = None,
    image_size: int | None = None,
    include_trained: bool = False,
    against: Model | ModelSource | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Score a model on labelled images. `data` and `progress` are as in `train`.

    Images that the model was trained on are left out, unless `include_trained`.
    With an earlier model as `against`, the result's `changes` says which answers were fixed and which broke.
    """
    session = (model if isinstance(model, Model) else load(model))._session
    observer = Progress(progress)
    dataset = read_dataset(as_data(data, "data", observer), for_model(ListOptions(**options), session.network))
    session.network.require_scores()
    images = ImageOptions(preprocessing_for(session, dataset.paths).adjusted(image_size, fit))
    samples = samples_for(session, dataset, include_trained, observer)
    if against is None:
        return score(session, samples, images, observer)
    old = (against if isinstance(against, Model) else load(against))._session
    name = os.fspath(against) if isinstance(against, str | os.PathLike) else old.name
    comparison = Comparison(session.network, old.network, name)
    samples = comparison.run_old(old, samples, include_trained, False, observer)
    result = score(session, samples, images, observer, comparison)
    return replace(result, changes=comparison.changes())


@taking_options(ListOptions, without="group_column label_order")
def audit(
    data: LabelledImages,
    model: Model | ModelSource = AUDIT_MODEL,
    *,
    val: LabelledImages | None = None,
    precision: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Findings:
    """Likely wrong labels, duplicates, images that are in `val` too, strays and unreadable files.

    `precision` defaults to any that `model` was loaded with, or else to "auto". `data`, `val` and `progress` are as
    in `train`.
    """
    observer = Progress(progress)
    given = as_data(data, "data", observer), None if val is None else as_data(val, "val", observer)
    dataset, validation = read_for_training(*given, ListOptions(**options), holds_out=False)
    own = (model if isinstance(model, Model) else load(model))._session
    runtime = own.runtime.in_precision(precision or own.runtime.precision or "auto")
    with own.turn.get():
        own.release()
        found = findings_in(dataset, validation, Session(own.network, runtime, own.budget), observer)
    return Findings._of(found, dataset)
