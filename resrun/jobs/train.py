"""`resrun train`, and `resrun.train`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from resrun.evaluation.samples import Unreadable
from resrun.evaluation.scoring import score
from resrun.jobs.opening import model_name, runtime_of
from resrun.jobs.prepare_run import prepare
from resrun.jobs.requests import Train
from resrun.models.families.table import DEFAULT_MODEL
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session
from resrun.system.atomic import remove_drafts
from resrun.system.signals import terminate_as_interrupt
from resrun.training.finishing import BestEpoch, Trained, run_to_end
from resrun.training.history import saved_epoch, why_saved
from resrun.training.outputs import claim

__all__ = ["Trained", "train"]

log = logging.getLogger("resrun")


def train(request: Train, observer: Observer, saved: Callable[[Trained], None] = lambda _: None) -> Trained:
    """Train, save the best epoch's model, and write any report. Rank 0 calls `saved` before the report."""
    to, ranks, left_out = request.destination, request.resources.ranks, Unreadable()
    if page := to.report:
        from resrun.jobs.sinks.report import check_report

        inputs = request.inputs.data, request.val, request.model.class_names
        ranks.lead(lambda: check_report(page, to, inputs))

    def show(result: Trained, best: BestEpoch) -> None:
        if why := why_saved(result.history, len(best.scored), best.is_unseen):
            log.info("%s", why)
        saved(result._replace(unreadable=left_out.count))
        if to.report:
            _write_report(to.report, request.inputs.data, result, best, left_out, observer)
        if result.finished and best.recipe.model == DEFAULT_MODEL and best.recipe.fits_head and not best.recipe.teacher:
            log.info("If accuracy matters more than the speed of classifying, train with --model convnext_tiny.")

    runtime = runtime_of(request.resources)
    with terminate_as_interrupt(), ExitStack() as held:
        outputs = ranks.lead(lambda: held.enter_context(claim(to.output, to.overwrite, to.resume)))
        if not to.resume:
            outputs.refuse_as_input(request.model.model, request.teaching.teacher)
        result = run_to_end(lambda: prepare(request, runtime, observer, outputs, left_out, held), show)
    session = Session(result.session.network, runtime, result.session.budget)  # not in training's default precision
    return result._replace(session=session, unreadable=left_out.count)


def _write_report(
    page: Path, subject: str, result: Trained, best: BestEpoch, left_out: Unreadable, observer: Observer
) -> None:
    from resrun.jobs.sinks.report import Report

    report = Report(page, best.session, ImageOptions(best.session.network.preprocessing), observer)
    report.unreadable = left_out
    remove_drafts(page)  # of a run that was killed here
    # Scored once more, since the best epoch need not be the last, nor even of this process.
    evaluation = score(best.session, best.scored, None, observer, report.scored)
    facts = {
        "Model": model_name(result.path, best.session.network),
        "Started from": f"{best.recipe.model}{', with random weights' * best.recipe.from_scratch}",
        "Saved": f"after epoch {saved_epoch(result.history).epoch:.4g} of {best.recipe.epochs:,}",
        "Learning rate": f"{best.recipe.lr:.3g}",
        "Scored on": result.scored_on,
    } | ({"Teacher": best.recipe.teacher} if best.recipe.teacher else {})
    headline, notes = None, []
    if best.recipe.val_split and not best.is_unseen:  # the page shows the training images, but not their accuracy
        headline = {} if best.estimate is None else {"Cross-validated": best.estimate}
        notes += ["Too few images could be held out, so all that follows is of training images."]
    notes += [] if result.finished else ["The run stopped at its time limit. --resume carries it on."]
    run = {"history": result.history, "why_saved": why_saved(result.history, len(best.scored), best.is_unseen)}
    report.write("Trained on", subject, evaluation, headline=headline, facts=facts, notes=notes, **run)
