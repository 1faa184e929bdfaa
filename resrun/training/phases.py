"""A run's phases, in order. The checkpoint names the one to resume, and repeating a phase from its start is harmless.

Every rank runs `PHASES`. The leader then finishes from the best epoch's file, with `with_statistics`, `with_held_out`
and `publish`.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from resrun.errors import DataError, ImageError, TrainingError
from resrun.evaluation.ood import with_threshold
from resrun.evaluation.samples import Samples, at_most
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.refit import Refit
from resrun.models.sources import open_network
from resrun.runtime.predictor import NotFiniteError, with_helpers
from resrun.runtime.session import Session
from resrun.system.signals import uninterrupted
from resrun.training.checkpoint import Phase, Progress
from resrun.training.epochs import train_epoch
from resrun.training.head import MOST_OOD_IMAGES, Fitter, with_head_change
from resrun.training.history import Epoch, epochs_since_best, saved_epoch, write_history
from resrun.training.outputs import Outputs
from resrun.training.run import Run, TimeIsUp

log = logging.getLogger("resrun")

REFIT_SHARE = 0.5  # averaging the fine-tuned head with a refitted one beats either


def run_phases(run: Run) -> bool:
    """Run the remaining phases. Returns False if the time limit stopped them. The checkpoint remains either way."""
    outputs = run.outputs
    try:
        with run.ranks.together():
            try:
                while phase := PHASES.get(run.progress.phase):
                    phase(run)
            except TimeIsUp:
                run.score()
                log.warning("Stopped at the time limit. The same command with --resume carries on.")
                return False
            return True
    except KeyboardInterrupt:
        if run.progress.phase != Phase.PROBE and run.saves_progress:
            run.save()
            outputs.advise_resuming()
        raise
    except (TrainingError, NotFiniteError):
        if run.progress.phase == Phase.PROBE or not run.recipe.epochs:
            raise
        raise TrainingError(
            f"the loss is no longer finite. The learning rate, {run.recipe.lr:g}, is probably too high: "
            f"try a third of it, with {run.recipe.rate_flag}. "
            "That is a new run, so give --overwrite and no --resume, or another --output. "
            f"The best model so far is {outputs.best}"
        ) from None
    except ImageError as error:
        if run.progress.phase != Phase.PROBE:
            run.save()
        raise DataError(f"{error}. It could be read when training began: put it back, and add --resume") from None


def probe(run: Run) -> None:
    """Fit a new head to the pretrained features."""
    if run.recipe.fits_head:
        fitted = with_helpers(run.session, lambda: run.fitter.fitted_head(run.session, run.deadline, run.split.folds))
        run.move_head(fitted, 1)
        run.progress.estimate = fitted.estimate
    run.session.mutable_weights()
    run.align()
    if run.recipe.blend and run.recipe.epochs and run.ranks.leads:
        save_network(run.session.network, run.outputs.start)
        run.progress.start_digest = run.outputs.start_digest()
    run.progress.phase, run.progress.replaces = Phase.FINE_TUNE, run.outputs.model.exists()
    run.save()


def fine_tune(run: Run) -> None:
    progress, recipe = run.progress, run.recipe
    while progress.epoch < recipe.epochs:
        if not progress.step:
            run.score()
            if run.unseen and recipe.patience and epochs_since_best(progress.history) >= recipe.patience:
                log.info("Stopping early: the accuracy has not risen for %d epochs.", recipe.patience)
                progress.phase = Phase.CALIBRATE
                return
        train_epoch(run)
    progress.phase = Phase.AVERAGE if recipe.epochs else Phase.CALIBRATE


def average(run: Run) -> None:
    """Move every weight part of the way back to the pretrained one (WiSE-FT, Wortsman et al., arXiv:2109.01903)."""
    if run.recipe.refits_head:
        run.check_time()
    with uninterrupted():
        if run.recipe.blend:
            weights = run.session.mutable_weights()
            if run.ranks.leads and run.has_start_weights():
                pretrained = open_network(run.outputs.start).weights
                for name in run.session.network.graph.parameters:
                    # In place: the budget has room for one tensor.
                    delta = np.require(pretrained[name], requirements="W")
                    delta -= weights[name]
                    delta *= run.recipe.blend
                    weights[name] += delta
            run.ranks.align(weights)
            run.forget_features()
            run.progress.scored = False
        run.progress.phase = Phase.REFIT


def refit(run: Run) -> None:
    """Fit the head again, to the features as they now are."""
    fitted = None
    if run.recipe.refits_head:
        run.save()
        fitted = with_helpers(run.session, lambda: run.fitter.fitted_head(run.session, math.inf))
    with uninterrupted():
        if fitted:
            run.move_head(fitted, REFIT_SHARE)
        run.progress.phase = Phase.CALIBRATE


def calibrate(run: Run) -> None:
    """Score the final weights, which also fits their temperature and thresholds, as it does for each epoch."""
    run.score(is_refitted=run.recipe.refits_head and run.progress.epoch > 0)
    if run.recipe.epochs and not any(epoch.kept for epoch in run.progress.history[1:]):
        log.warning("Every epoch made the model worse, so none was kept. A lower %s may help.", run.recipe.rate_flag)
    run.progress.phase = Phase.STATISTICS


PHASES: dict[Phase, Callable[[Run], None]] = {
    Phase.PROBE: probe,
    Phase.FINE_TUNE: fine_tune,
    Phase.AVERAGE: average,
    Phase.REFIT: refit,
    Phase.CALIBRATE: calibrate,
}


def with_statistics(best: Session, fitter: Fitter, unseen: Samples | None) -> Network:
    """The best network with OOD statistics for `--reject-unknown`, with a threshold from `unseen` images if any."""
    ood = best.network.ood or fitter.ood_statistics(best)
    if ood and unseen:
        rows = fitter.cache.features(best, at_most(unseen, MOST_OOD_IMAGES, np.random.default_rng(0)))
        ood = with_threshold(ood, np.array([ood.distances(row) for row in rows]))
    best.release()
    return replace(best.network, ood=ood)


def with_held_out(best: Session, fitter: Fitter, held_out: Samples, progress: Progress, deadline: float) -> Network:
    """The best network, with a head that has learned from the `held_out` images too, and a record of them.

    No other layer changes, so the OOD threshold that those images gave still holds.
    """
    share = REFIT_SHARE if saved_epoch(progress.history).epoch else 1  # how much of the head is a regression's
    change = np.float32(share * progress.scale) * fitter.change_with(held_out, best, deadline)
    network, trained = with_head_change(best.network, change), best.network.trained_images
    assert held_out.digests is not None
    refit = Refit.of(held_out.digests[~trained.may_include(held_out.digests)], change)
    return replace(network, trained_images=trained.with_more(held_out.digests), refit=refit)


def publish(network: Network, history: Sequence[Epoch], outputs: Outputs) -> None:
    """Write the model and its history. Nothing earlier in a run replaces a model at the output, or its history."""
    with uninterrupted():
        save_network(network, outputs.model)
        write_history(outputs.history, history)
