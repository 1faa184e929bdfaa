"""One epoch of fine-tuning, a step at a time."""

import time
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from resrun.evaluation.samples import Rows
from resrun.system.counting import ceil_div
from resrun.system.signals import uninterrupted
from resrun.training.recipe import Stream, random_for
from resrun.training.run import Run
from resrun.training.stepper import dropout_keys


def train_epoch(run: Run) -> None:
    """Train to the end of the current epoch. Raises TimeIsUp."""
    progress, feed = run.progress, run.feed
    run.check_time()
    run.observer.epoch_began(progress.epoch, run.recipe.epochs)
    per_epoch = feed.steps * feed.batch_size
    done = progress.epoch * per_epoch + progress.step * feed.batch_size
    task = f"epoch {progress.epoch + 1}/{run.recipe.epochs}"
    size = run.recipe.size_in(progress.epoch, feed.preprocessing.size)
    with (
        closing(feed.batches(progress.epoch, progress.step, size)) as batches,
        run.observer.working(task, run.recipe.epochs * per_epoch, done) as advance,
    ):
        clock = time.monotonic()
        for pixels, rows in batches:
            with uninterrupted():
                _step(run, pixels, rows)
                progress.seconds += time.monotonic() - clock
            clock = time.monotonic()
            advance(feed.batch_size, progress.loss_sum / progress.images)
            if progress.step:
                run.check_time(may_save=True)


def _step(run: Run, pixels: list[NDArray[np.uint8]], rows: Rows) -> None:
    progress, recipe, steps, images = run.progress, run.recipe, run.feed.steps, run.feed.batch_size
    if not progress.step:
        progress.images, progress.right, progress.loss_sum, progress.seconds = 0, 0, 0.0, 0.0
    # Gradient accumulation: `sharing` batches make one update, and an epoch's last update may have fewer.
    update, place = divmod(progress.step, recipe.accumulate)
    sharing = min(recipe.accumulate, steps - update * recipe.accumulate)
    updates = ceil_div(steps, recipe.accumulate)
    sgd = recipe.sgd(progress.epoch * updates + update, recipe.epochs * updates)
    run.forget_features()
    labels = run.feed.samples.truth[rows]
    weights = run.fitter.class_weights[run.feed.samples.labels[rows]] / (sharing * images)
    network = run.session.network
    targets = network.task.targets(
        run.feed.samples.to_learn[rows], len(network.classes), recipe.label_smoothing, weights
    )
    x = run.feed.preprocessing.normalize(pixels, run.feed.threads)
    keys = dropout_keys(random_for(recipe.seed, Stream.DROPOUT, progress.epoch, progress.step), images)
    loss, logits = run.stepper.step(x, targets, keys[run.ranks.share(images)], sgd, apply=place == sharing - 1)
    progress.lr, progress.scored = sgd.lr, False
    progress.images += images
    progress.loss_sum += loss * sharing * images
    progress.right += sum(run.ranks.gather(network.task.hits(logits, labels)))
    progress.epoch, progress.step = divmod(progress.epoch * steps + progress.step + 1, steps)
