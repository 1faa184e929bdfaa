"""The epochs of a run: train, score, keep the best, and be ready to stop at any moment."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError, TrainingError
from resrun.evaluation.samples import Rows, Samples
from resrun.evaluation.scoring import score
from resrun.graph.head import Head
from resrun.graph.passes.backward import velocity_of
from resrun.models.familiar import Familiar
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.results import Evaluation
from resrun.models.sources import open_network
from resrun.models.tasks.label_sets import LabelSets, sigmoid
from resrun.models.tasks.task import Metrics
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import NotFiniteError, with_helpers
from resrun.runtime.session import Session
from resrun.system.counting import ceil_div
from resrun.system.ranks import Ranks
from resrun.system.signals import uninterrupted
from resrun.training.checkpoint import Checkpoint, Progress, save_checkpoint
from resrun.training.feed import Feed
from resrun.training.head import Fitter
from resrun.training.history import Epoch, epochs_since_best, is_worth_keeping, write_history
from resrun.training.outputs import Outputs
from resrun.training.recipe import Recipe, Stream, random_for
from resrun.training.stepper import Stepper, dropout_keys
from resrun.training.temperature import Temperature, scaled

log = logging.getLogger("resrun")

COLLAPSE = 0.1  # accuracy on training images cannot choose an epoch, but a fall this large is a run gone wrong
CHECKPOINT_SECONDS = 300  # within a long epoch


@dataclass
class Loop:
    """Every rank runs it. The leader's clock decides, and the leader alone writes."""

    stepper: Stepper
    recipe: Recipe
    feed: Feed
    validation: Samples
    unseen: bool  # whether `validation` is kept out of training, so that its score can choose an epoch
    fitter: Fitter
    outputs: Outputs
    observer: Observer
    fingerprint: str
    parts: list[int | None]  # of a batch that each rank runs at once
    deadline: float  # on the monotonic clock
    progress: Progress = field(default_factory=Progress)
    familiar: Familiar | None = None  # of the weights as they are now, on the leader
    _saved_at: float = 0.0

    @property
    def session(self) -> Session:
        return self.stepper.session

    @property
    def ranks(self) -> Ranks:
        return self.session.runtime.ranks

    def run(self) -> bool:
        """Returns whether the run finished. Its checkpoint remains either way."""
        try:
            with self.ranks.together():
                return self._epochs()
        except KeyboardInterrupt:
            self._save()
            self.outputs.advise_resuming()
            raise
        except (TrainingError, NotFiniteError):
            raise TrainingError(
                f"the loss is no longer finite. The learning rate, {self.recipe.lr:g}, is probably too high: "
                f"try a third of it, with {self.recipe.rate_flag}. "
                "That is a new run, so give --overwrite and no --resume, or another --output"
            ) from None
        except ImageError as error:
            self._save()
            raise DataError(f"{error}. It could be read when training began: put it back, and add --resume") from None

    def _epochs(self) -> bool:
        if self.recipe.blend and not self.progress.blended and self.ranks.leads:
            if self.progress.epoch or self.progress.step:
                self._check_start()  # now, while there is time to bring the file
            else:
                save_network(self.session.network, self.outputs.start)
                self.progress.start_digest = self.outputs.start_digest()
        self._save()
        while True:
            progress = self.progress
            if progress.epoch == self.recipe.epochs > 0:
                refits = self.recipe.refits_head and not progress.refitted
                if refits and self._clock()[0]:
                    return self._stop()
                if self.recipe.blend and not progress.blended:
                    self._blend()
                if refits:
                    self._save()
                    self.fit_head(math.inf, 0.5)  # the mean of the tuned head and a new one beats either
            if not progress.scored and not progress.step:
                self._score()
            if self._is_finished():
                if self.recipe.epochs and not any(epoch.kept for epoch in self.progress.history[1:]):
                    log.warning(
                        "Every epoch made the model worse, so none was kept. A lower %s may help.",
                        self.recipe.rate_flag,
                    )
                return True
            if not self._train_epoch():
                return self._stop()

    def _stop(self) -> bool:
        if not self.progress.scored:
            self._score()
        log.warning("Stopped at the time limit. The same command with --resume carries on.")
        return False

    def fit_head(self, deadline: float, share: float = 1) -> None:
        """Move the head that `share` of the way to a logistic regression."""
        fitted = with_helpers(self.session, lambda: self.fitter.fitted_head(self.session, deadline))
        with uninterrupted():
            weights, self.familiar = self.session.mutable_weights(), fitted.familiar
            for name, tensor in fitted.tensors.items():
                weights[name] += share * (tensor - weights[name])
            self.progress.refitted, self.progress.scored = self.progress.epoch > 0, False

    def _check_start(self) -> bool:
        """Whether the first weights are at hand. It warns if not."""
        is_own = self.outputs.start.exists() and self.outputs.start_digest() == self.progress.start_digest
        if not is_own:
            log.warning("%s is gone or changed. Without it, the first weights are not blended in.", self.outputs.start)
        return is_own

    def _blend(self) -> None:
        """Move every weight part of the way back to where it began (Wortsman et al., arXiv:2109.01903)."""
        with uninterrupted():
            weights = self.session.mutable_weights()
            if self.ranks.leads and self._check_start():
                first = open_network(self.outputs.start).weights
                for name in self.session.network.graph.parameters:
                    step = np.require(first[name], requirements="W")  # one tensor's room is all that there is
                    step -= weights[name]
                    step *= self.recipe.blend
                    weights[name] += step
            self.ranks.align(weights)
            self.progress.blended, self.progress.scored = True, False

    def align(self) -> int:
        """Give every rank the leader's weights and momentum. Returns how many tensors differed."""
        return self.ranks.align(self.session.mutable_weights() | self._velocities())

    def _velocities(self) -> dict[str, Array]:
        names = set(map(velocity_of, self.session.network.graph.parameters))
        return {name: tensor for name, tensor in self.stepper.state.items() if name in names}

    def _clock(self) -> tuple[bool, bool]:
        """Whether the time is up, and whether a checkpoint is due."""
        now = time.monotonic()  # the bits must not depend on it
        may_save = self.stepper.saves_exactly or not self.progress.step % self.recipe.accumulate
        return self.ranks.lead(lambda: (now > self.deadline, may_save and now > self._saved_at + CHECKPOINT_SECONDS))

    def _is_finished(self) -> bool:
        progress, patience = self.progress, self.recipe.patience
        if progress.epoch >= self.recipe.epochs:
            return True
        if self.unseen and patience and not progress.step and epochs_since_best(progress.history) >= patience:
            log.info("Stopping early: the accuracy has not risen for %d epochs.", patience)
            return True
        return False

    def _train_epoch(self) -> bool:
        """Returns False if the time ran out first."""
        progress, feed = self.progress, self.feed
        if self._clock()[0]:
            return False
        self.observer.announce(f"Training - epoch #{progress.epoch} from total {self.recipe.epochs}")  # as in Glow
        per_epoch = feed.steps * feed.batch_size
        done = progress.epoch * per_epoch + progress.step * feed.batch_size
        task = f"epoch {progress.epoch + 1}/{self.recipe.epochs}"
        with (
            closing(
                feed.batches(
                    progress.epoch, progress.step, self.recipe.size_in(progress.epoch, feed.preprocessing.size)
                )
            ) as batches,
            self.observer.working(task, self.recipe.epochs * per_epoch, done) as advance,
        ):
            clock = time.monotonic()
            for pixels, rows in batches:
                with uninterrupted():
                    self._step(pixels, rows)
                    progress.seconds += time.monotonic() - clock
                clock = time.monotonic()
                advance(feed.batch_size, progress.loss_sum / progress.images)
                is_late, should_save = self._clock()
                if progress.step and is_late:
                    return False
                if progress.step and should_save:
                    self._save()
        return True

    def _step(self, pixels: list[NDArray[np.uint8]], rows: Rows) -> None:
        progress, recipe, steps, images = self.progress, self.recipe, self.feed.steps, self.feed.batch_size
        if not progress.step:
            progress.images, progress.right, progress.loss_sum, progress.seconds = 0, 0, 0.0, 0.0
        # Batches that share an update: an epoch's last update may have fewer.
        update, place = divmod(progress.step, recipe.accumulate)
        sharing, updates = (
            min(recipe.accumulate, steps - update * recipe.accumulate),
            ceil_div(steps, recipe.accumulate),
        )
        sgd = recipe.sgd(progress.epoch * updates + update, recipe.epochs * updates)
        labels, self.familiar = self.feed.samples.truth[rows], None
        weights = self.fitter.class_weights[self.feed.samples.labels[rows]] / (sharing * images)
        network = self.session.network
        targets = network.task.targets(labels, len(network.classes), recipe.label_smoothing, weights)
        x = self.feed.preprocessing.normalize(pixels, self.feed.threads)
        keys = dropout_keys(random_for(recipe.seed, Stream.DROPOUT, progress.epoch, progress.step), images)
        loss, logits = self.stepper.step(x, targets, keys[self.ranks.share(images)], sgd, apply=place == sharing - 1)
        progress.lr, progress.scored = sgd.lr, False
        progress.images += images
        progress.loss_sum += loss * sharing * images
        progress.right += sum(self.ranks.gather(network.task.hits(logits, labels)))
        progress.epoch, progress.step = divmod(progress.epoch * steps + progress.step + 1, steps)

    def _judge(self, metrics: Metrics) -> tuple[Evaluation, float, float]:
        """The validation images' scores, the logits' scale that calibrates them, and their loss at that scale."""
        scale = self.recipe.expected_scale if self._calibrates else 1
        temperature = Temperature(self.session.network.task, scale, self._calibrates and self.unseen)
        result = score(self.session, self.validation, None, self.observer, temperature, metrics=metrics)
        return result, *temperature.best()

    @property
    def _calibrates(self) -> bool:
        return self.recipe.calibrate and bool(Head(self.session.network.graph).linear)

    def _calibrated(self, metrics: Metrics, scale: float) -> Network:
        """The model to save: with its logits scaled, and with any thresholds for those."""
        network = self.session.network
        is_unchanged = network.thresholds and not (self.recipe.epochs or self._calibrates)
        if isinstance(metrics, LabelSets) and not is_unchanged:
            cuts = metrics.best_logits() if self.unseen else [0] * len(network.classes)
            network = replace(network, thresholds=tuple(sigmoid(scale * np.array(cuts)).round(4).tolist()))
        return scaled(network, scale)

    def _score(self) -> None:
        progress = self.progress
        if differing := self.align():
            log.info("The ranks round differently, so all take rank 0's values of %d tensors.", differing)
        metrics = self.session.network.task.metrics(self.session.network.classes)
        result, scale, val_loss = with_helpers(self.session, lambda: self._judge(metrics))
        if result.errors:
            raise ImageError(str(result.errors[0].path), str(result.errors[0].error))
        accuracy = result.top1 if result.map is None else result.map
        errors = 2 if progress.refitted else 1  # the best of several noisy scores flatters its unfinished model
        kept = is_worth_keeping(accuracy, result.images, progress.history, 0 if self.unseen else COLLAPSE, errors)
        loss = progress.loss_sum / progress.images if progress.images else None
        top1 = progress.right / progress.images if progress.images else None
        number = progress.epoch + progress.step / self.feed.steps if progress.step else progress.epoch
        epoch = Epoch(
            number, progress.lr, loss, top1, val_loss, result.top1, result.top5, progress.seconds, kept, result.map
        )
        # The model goes first: after a kill between the two, the resumed run makes and writes it again.
        with uninterrupted():
            if self.ranks.leads:
                if kept:
                    save_network(self._calibrated(metrics, scale), self.outputs.model)
                write_history(self.outputs.history, [*progress.history, epoch])
            self.progress = replace(progress, scored=True, history=[*progress.history, epoch])
            self._save()
        log.info("%s", _described(epoch, progress.images, "validation" if self.unseen else "training images"))

    def _save(self) -> None:
        with uninterrupted():
            # Between updates nothing is pending, and so nothing of that needs saving.
            if mid_update := self.progress.step % self.recipe.accumulate:
                self.stepper.collect_pending()
            if self.ranks.leads:
                state = self.stepper.state if mid_update else self._velocities()
                run = self.recipe, self.progress, self.fingerprint, self.session.runtime.threads
                how = self.parts[0], tuple(self.parts[1:]), self.session.runtime.bfloat16
                checkpoint = Checkpoint(self.session.network, state, *run, *how)
                save_checkpoint(checkpoint, self.outputs.checkpoint)
            self._saved_at = time.monotonic()


def _described(epoch: Epoch, images: int, scored_on: str) -> str:
    measure = "top-1" if epoch.val_map is None else "mean average precision"
    line = f"{scored_on}: loss {epoch.val_loss:.3f}, {measure} {epoch.accuracy:.1%}{' (kept)' * epoch.kept}"
    if epoch.train_loss is None:
        return f"With no epochs done, {line}"
    return f"Epochs done: {epoch.epoch:.4g}; loss {epoch.train_loss:.3f}, {images / epoch.seconds:.1f} images/s; {line}"
