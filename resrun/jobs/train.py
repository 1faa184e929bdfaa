"""`resrun train`, and `resrun.train`."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from resrun.engine.budget import WEIGHTS
from resrun.evaluation.samples import Unreadable
from resrun.evaluation.scoring import score
from resrun.jobs.opening import runtime_of
from resrun.jobs.prepare_run import prepare
from resrun.jobs.requests import Train
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.sources import open_network
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session
from resrun.system.atomic import remove_drafts
from resrun.system.signals import terminate_as_interrupt
from resrun.training.history import Epoch, saved_epoch
from resrun.training.outputs import claim
from resrun.training.phases import publish, run_phases, with_held_out, with_statistics
from resrun.training.recipe import Recipe

log = logging.getLogger("resrun")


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
    """Train, save the best epoch's model, and write any report. Rank 0 calls `saved` before the report."""
    to, ranks, left_out = request.destination, request.resources.ranks, Unreadable()
    if page := to.report:
        from resrun.jobs.sinks.report import Report, check_report

        inputs = request.inputs.data, request.val, request.model.class_names
        ranks.lead(lambda: check_report(page, to, inputs))
    runtime = runtime_of(request.resources)
    with terminate_as_interrupt(), ExitStack() as held:
        outputs = ranks.lead(lambda: held.enter_context(claim(to.output, to.overwrite, to.resume)))
        if isinstance(request.model.model, str | os.PathLike) and not to.resume:
            outputs.refuse_as_input(request.model.model)
        run = prepare(request, runtime, observer, outputs, left_out, held)
        finished = run_phases(run)
        history, recipe, fitter, unseen = tuple(run.progress.history), run.recipe, run.fitter, run.split.validation
        result = Trained(run.session, history, outputs.model, *run.accuracy(), left_out.count, finished)
        if not ranks.leads:
            return result
        scored, progress, estimate = run.scored, run.progress, run.progress.estimate
        # With none held out, the page shows the training images, but not their accuracy.
        headline = None if unseen or not recipe.val_split else {} if estimate is None else {"Cross-validated": estimate}
        held_out, saves_progress = run.to_refit_with if finished else None, run.saves_progress
        deadline = math.inf if recipe.epochs else run.deadline
        if not history[-1].kept:
            fitter.forget()
        # The rest runs on the best epoch, in the memory that training took.
        budget = run.session.budget.reserve(WEIGHTS, 0)
        best_budget = run.session.budget if run.best else budget
        best = Session(run.best or open_network(outputs.best), run.session.runtime, best_budget)
        result = result._replace(session=best)
        del run
        try:
            if progress.replaces and not finished:
                log.warning("%s keeps the old model until the run finishes.", outputs.model)
                result = result._replace(path=outputs.best)
            else:
                best.network = with_statistics(best, fitter, unseen) if finished else best.network
                final = with_held_out(best, fitter, held_out, progress, deadline) if held_out else best.network
                publish(final, history, outputs)
                del final
            scored_on = result.scored_on + ", before the head was refitted with them" * bool(held_out)
            result = result._replace(session=Session(open_network(result.path), runtime, budget), scored_on=scored_on)
            saved(result)
            if page:
                report = Report(page, best, ImageOptions(best.network.preprocessing), observer)
                report.unreadable = left_out
                remove_drafts(page)  # of a run that was killed here
                # Scored once more, since the best epoch need not be the last, nor even of this process. Unlike the
                # saved model, it has not seen the held-out images.
                evaluation = score(best, scored, None, observer, report.scored)
                words = _words_for_the_report(result, recipe, headline is not None)
                report.write("Trained on", request.inputs.data, evaluation, history=history, headline=headline, **words)
        except KeyboardInterrupt:
            if saves_progress:
                outputs.advise_resuming()
            raise
        best.release()
        best.network = result.session.network  # which closes the best epoch's file, as Windows needs to remove it
        if finished:
            outputs.remove_progress()
            if recipe.model == DEFAULT_MODEL and recipe.fits_head:
                log.info("If accuracy matters more than the speed of classifying, train with --model convnext_tiny.")
    return result


def _words_for_the_report(result: Trained, recipe: Recipe, shows_training_images: bool) -> dict[str, object]:
    facts = {
        "Saved": f"{result.path}, after epoch {saved_epoch(result.history).epoch:g} of {recipe.epochs:,}",
        "Learning rate": f"{recipe.lr:.3g}",
        "Scored on": result.scored_on,
    }
    notes = ["Too few images could be held out, so all that follows is of training images."] * shows_training_images
    notes += [] if result.finished else ["The run stopped at its time limit. --resume carries it on."]
    return {"facts": facts, "notes": notes}
