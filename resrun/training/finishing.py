"""Running a run to its end: the phases on every rank, and then the model file on the leader."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resrun.engine.budget import WEIGHTS
from resrun.evaluation.samples import Samples
from resrun.models.sources import open_network
from resrun.runtime.session import Session
from resrun.training.history import Epoch
from resrun.training.phases import publish, run_phases, with_held_out, with_statistics
from resrun.training.recipe import Recipe
from resrun.training.run import Run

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


class BestEpoch(NamedTuple):
    """What a report needs. Unlike the saved model, `session` has not seen the held-out images."""

    session: Session
    recipe: Recipe
    scored: Samples
    is_unseen: bool  # whether the `scored` images were kept out of training
    estimate: float | None  # the first head's cross-validated accuracy


def run_to_end(prepare: Callable[[], Run], saved: Callable[[Trained, BestEpoch], None] = lambda *_: None) -> Trained:
    """Run what `prepare` gives, and save its best epoch. Rank 0 calls `saved` while the run can still be resumed.

    Only this function holds the run, so that its memory is free for the last steps.
    """
    run = prepare()
    finished, outputs = run_phases(run), run.outputs
    history, recipe, fitter, unseen = tuple(run.progress.history), run.recipe, run.fitter, run.split.validation
    result = Trained(run.session, history, outputs.model, *run.accuracy(), 0, finished)
    if not run.ranks.leads:
        return result
    scored, progress, saves_progress = run.scored, run.progress, run.saves_progress
    held_out, deadline = run.to_refit_with if finished else None, math.inf if recipe.epochs else run.deadline
    if not history[-1].kept:
        fitter.forget()
    # The rest runs on the best epoch, in the memory that training took.
    runtime, budget = run.session.runtime, run.session.budget.reserve(WEIGHTS, 0)
    best = Session(run.best or open_network(outputs.best), runtime, run.session.budget if run.best else budget)
    result = result._replace(session=best)
    del run
    try:
        if progress.replaces and not finished:
            log.warning("%s keeps the old model until the run finishes.", outputs.model)
            result = result._replace(path=outputs.best)
        else:
            typical = None if recipe.replayed_classes else unseen  # a few classes cannot set every class's threshold
            best.network = with_statistics(best, fitter, typical) if finished else best.network
            final = with_held_out(best, fitter, held_out, progress, deadline) if held_out else best.network
            publish(final, history, outputs)
            del final
        scored_on = result.scored_on + ", before the head was refitted with them" * bool(held_out)
        if recipe.replayed_classes and (present := np.count_nonzero(scored.counts(len(best.network.classes)))) < len(
            best.network.classes
        ):
            scored_on += f", in {present:,} of the {len(best.network.classes):,} classes"
        result = result._replace(session=Session(open_network(result.path), runtime, budget), scored_on=scored_on)
        saved(result, BestEpoch(best, recipe, scored, unseen is not None, progress.estimate))
    except KeyboardInterrupt:
        if saves_progress:
            outputs.advise_resuming()
        raise
    best.release()
    best.network = result.session.network  # which closes the best epoch's file, as Windows needs to remove it
    if finished:
        outputs.remove_progress()
    return result
