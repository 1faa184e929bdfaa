"""`resrun train`, and `resrun.train`."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resrun.engine.budget import WEIGHTS
from resrun.errors import checked_number
from resrun.evaluation.familiarity import limited
from resrun.evaluation.samples import Samples, Unreadable, at_most
from resrun.evaluation.scoring import score
from resrun.jobs.opening import overrides_of, runtime_of
from resrun.jobs.requests import Train, given
from resrun.models.familiar import Familiar
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from resrun.runtime.answers import embedder
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session
from resrun.system.signals import terminate_as_interrupt
from resrun.training.head import MOST_FAMILIAR_IMAGES, Fitter
from resrun.training.history import Epoch, saved_epoch
from resrun.training.outputs import Outputs, claim
from resrun.training.prepare import Request, prepare


class Trained(NamedTuple):
    """`resrun.TrainingResult`, with a session in place of the model."""

    session: Session
    history: tuple[Epoch, ...]
    path: Path
    accuracy: float
    scored_on: str
    unreadable: int
    finished: bool


def train(request: Train, observer: Observer, saved: Callable[[Trained], None] = lambda _: None) -> Trained:
    """`saved` is called on the leader, before the report is made. Only the leader's result has the saved model."""
    to, ranks, left_out = request.destination, request.resources.ranks, Unreadable()
    if page := to.report:
        from resrun.jobs.sinks.report import Report, check_report

        inputs = request.inputs.data, request.val, request.model.class_names
        ranks.lead(lambda: check_report(page, to, inputs))
    run, runtime = _run_of(request), runtime_of(request.resources)
    with terminate_as_interrupt(), ExitStack() as held:
        outputs = ranks.lead(lambda: held.enter_context(claim(to.output, to.overwrite, to.resume)))
        loop, scored_on = prepare(run, runtime, observer, outputs, left_out)
        finished = loop.run()
        session, history, recipe, validation = loop.session, tuple(loop.progress.history), loop.recipe, loop.validation
        fitter, familiar, unseen = (
            loop.fitter,
            loop.familiar if history[-1].kept else None,
            validation if loop.unseen else None,
        )
        del loop
        if ranks.leads:  # the best epoch's weights, in the memory that training took
            network = open_network(outputs.model)
            session = Session(network, runtime, session.budget.reserve(WEIGHTS, 0))
        if finished:
            try:
                ranks.lead(partial(_finish, session, fitter, familiar, unseen, outputs))
            except KeyboardInterrupt:
                outputs.advise_resuming()
                raise
    best = saved_epoch(history)
    result = Trained(session, history, outputs.model, best.accuracy, scored_on, left_out.count, finished)
    if ranks.leads:
        saved(result)
    if ranks.leads and page:  # scored once more: the saved epoch need not be the last, nor even of this process
        report = Report(page, session, ImageOptions(session.network.preprocessing), observer)
        report.unreadable, evaluation = left_out, score(session, validation, None, observer, report.scored)
        facts = {
            "Saved": f"{result.path}, after epoch {best.epoch:g} of {recipe.epochs:,}",
            "Learning rate": f"{recipe.lr:.3g}",
            "Scored on": scored_on,
        }
        notes = [] if finished else ["The run stopped at its time limit. --resume carries it on."]
        report.write("Trained on", request.inputs.data, evaluation, history=history, facts=facts, notes=notes)
    return result


def _finish(
    session: Session, fitter: Fitter, familiar: Familiar | None, unseen: Samples | None, outputs: Outputs
) -> None:
    """Store what `--reject-unknown` needs. `familiar` is the saved weights', if that is at hand."""
    if familiar := familiar or fitter.familiar(session):
        if unseen:
            paths = at_most(unseen, MOST_FAMILIAR_IMAGES, np.random.default_rng(0)).paths
            rows = embedder(session, ImageOptions(session.network.preprocessing))[0].map_or_raise(paths)
            familiar = limited(familiar, np.array([familiar.distances(row.ravel()) for _, row in rows]))
        session.release()
        save_network(replace(session.network, familiar=familiar), outputs.model)
        session.network = open_network(outputs.model)
    outputs.checkpoint.unlink()
    outputs.start.unlink(missing_ok=True)


def _run_of(request: Train) -> Request:
    model, inputs = request.model.model, request.inputs
    name = model if model is None else os.fspath(model) if isinstance(model, str | os.PathLike) else "in memory"
    of_model = {"model": name, "image_size": request.model.image_size, "fit": request.model.fit}
    choices = given(request.recipe) | {option: value for option, value in of_model.items() if value is not None}
    limit = math.inf if request.time_limit is None else checked_number("time_limit", request.time_limit)
    start = DEFAULT_MODEL if model is None else model, overrides_of(request.model)
    return Request(
        inputs.data, request.val, inputs.lists, *start, choices, request.destination.resume, time.monotonic() + limit
    )
