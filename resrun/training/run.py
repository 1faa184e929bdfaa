"""What the phases of a run share: its state, its checkpoint, and scoring the weights to keep the best."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from resrun.engine.backend import Array
from resrun.errors import ImageError
from resrun.evaluation.samples import Samples, at_most
from resrun.evaluation.scoring import score
from resrun.graph.head import Head
from resrun.graph.passes.backward import velocity_of
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.ood import OodStatistics
from resrun.models.results import Evaluation
from resrun.models.tasks.task import Metrics
from resrun.runtime.observer import Observer, ScoredEpoch
from resrun.runtime.predictor import with_helpers
from resrun.runtime.session import Session
from resrun.system.ranks import Ranks
from resrun.system.signals import uninterrupted
from resrun.training.checkpoint import Checkpoint, Progress, save_checkpoint
from resrun.training.feed import Feed
from resrun.training.head import FittedHead, Fitter
from resrun.training.history import Epoch, is_worth_keeping, saved_epoch, write_history
from resrun.training.outputs import Outputs
from resrun.training.recipe import Recipe, Stream, random_for
from resrun.training.splitting import NEVER_SCORED, Split
from resrun.training.stepper import Stepper
from resrun.training.temperature import Temperature, scaled

log = logging.getLogger("resrun")

MOST_SCORED_TRAINING_IMAGES = 2000
COLLAPSE = 0.1  # accuracy on training images cannot choose an epoch, but a fall this large is a run gone wrong
CHECKPOINT_SECONDS = 300  # within a long epoch


class TimeIsUp(Exception):
    """The time limit has passed, on the leader's clock."""


@dataclass
class Run:
    """A training run's state. Every rank has one, but only rank 0 keeps time and writes files."""

    stepper: Stepper
    recipe: Recipe
    feed: Feed
    split: Split
    fitter: Fitter
    outputs: Outputs
    observer: Observer
    fingerprint: str
    micro_batches: list[int | None]  # each rank's micro-batch size
    deadline: float  # on the monotonic clock
    progress: Progress = field(default_factory=Progress)
    ood: OodStatistics | None = None  # of the weights as they are now
    best: Network | None = None  # in place of `outputs.best`, in a run that does not save its progress
    _saved_at: float = 0.0

    @property
    def session(self) -> Session:
        return self.stepper.session

    @property
    def ranks(self) -> Ranks:
        return self.session.runtime.ranks

    @property
    def unseen(self) -> bool:
        """Whether the `scored` images are kept out of training, so that their score can choose an epoch."""
        return self.split.validation is not None

    @property
    def saves_progress(self) -> bool:
        """With no epochs, nearly all the work is the features, which a resumed run would have to compute again."""
        return self.recipe.epochs > 0

    @property
    def to_refit_with(self) -> Samples | None:
        """The held-out images, if the head is to learn from them once they have chosen the epoch and temperature."""
        return self.split.validation if self.split.is_held_out and self.recipe.refit_held_out else None

    @cached_property
    def scored(self) -> Samples:
        """The images that each epoch is evaluated on: the validation set, or else a sample of the training set."""
        random = random_for(self.recipe.seed, Stream.SUBSET)
        return self.split.validation or at_most(self.split.training, MOST_SCORED_TRAINING_IMAGES, random)

    def accuracy(self) -> tuple[float, str]:
        """The best available estimate of the saved epoch's accuracy, and a description of the images behind it."""
        measured, training = saved_epoch(self.progress.history).accuracy, f"{len(self.scored):,} training images"
        if self.unseen:
            return measured, self.split.scored_on
        if self.progress.estimate is not None and self.split.folds is not None:
            images, when = (self.split.folds != NEVER_SCORED).sum(), " before fine-tuning" * bool(self.recipe.epochs)
            return self.progress.estimate, f"{images:,} images, by cross-validation of the head{when}"
        return measured, training + (", which is no estimate for other images" if self.recipe.val_split else "")

    def move_head(self, fitted: FittedHead, share: float) -> None:
        """Interpolate the head's weights towards `fitted`, by the fraction `share`."""
        weights, self.ood = self.session.mutable_weights(), fitted.ood
        for name, tensor in fitted.tensors.items():
            weights[name] += share * (tensor - weights[name])
        self.progress.scored = False

    def forget_features(self) -> None:
        """Call this when the layers below the head change."""
        self.ood = None
        self.fitter.forget()

    def has_start_weights(self) -> bool:
        """Whether the file of starting weights, for WiSE-FT, is present and unchanged. Warns if not."""
        is_own = self.outputs.start.exists() and self.outputs.start_digest() == self.progress.start_digest
        if not is_own:
            log.warning(
                "%s is gone or changed. Without it, the starting weights are not blended in.", self.outputs.start
            )
        return is_own

    def align(self) -> int:
        """Give every rank the leader's weights and momentum. Returns how many tensors differed."""
        return self.ranks.align(self.session.mutable_weights() | self._momentum_buffers())

    def _momentum_buffers(self) -> dict[str, Array]:
        names = set(map(velocity_of, self.session.network.graph.parameters))
        return {name: tensor for name, tensor in self.stepper.state.items() if name in names}

    def check_time(self, may_save: bool = False) -> None:
        """Raise TimeIsUp past the deadline. With `may_save`, also write a checkpoint if one is due."""
        now = time.monotonic()  # no result may depend on this
        may_save &= self.stepper.saves_exactly or not self.progress.step % self.recipe.accumulate
        is_due = may_save and now > self._saved_at + CHECKPOINT_SECONDS
        is_late, is_due = self.ranks.lead(lambda: (now > self.deadline, is_due))
        if is_late:
            raise TimeIsUp
        if is_due:
            self.save()

    def _evaluate(self, metrics: Metrics) -> tuple[Evaluation, float, float]:
        """The validation images' scores, the logits' scale that calibrates them, and their loss at that scale."""
        scale = self.recipe.expected_scale if self._calibrates else 1
        temperature = Temperature(self.session.network.task, scale, self._calibrates and self.unseen)
        with closing(self.fitter.logits(self.session, self.scored)) as cached:
            logits = cached if self.recipe.fits_head else None
            result = score(
                self.session, self.scored, None, self.observer, temperature, metrics=metrics, all_logits=logits
            )
        return result, *temperature.best()

    @property
    def _calibrates(self) -> bool:
        return self.recipe.calibrate and bool(Head(self.session.network.graph).linear)

    def _network_to_save(self, metrics: Metrics, scale: float) -> Network:
        """The network with its logits times `scale`, plus OOD statistics, class thresholds and training digests."""
        network, recipe = replace(self.session.network, ood=self.ood), self.recipe
        if not network.thresholds or recipe.epochs or self._calibrates:
            network = replace(network, thresholds=metrics.thresholds(scale, self.unseen))
        if (digests := self.feed.samples.digests) is not None and (self.progress.images or not recipe.keep_head):
            network = replace(network, trained_images=network.trained_images.with_more(digests))
        return scaled(network, scale)

    def score(self, is_refitted: bool = False) -> None:
        """Evaluate the current weights, if not yet done, and save them to `outputs.best` if they are the best."""
        if (progress := self.progress).scored:
            return
        if differing := self.align():
            log.info("The ranks round differently, so all take rank 0's values of %d tensors.", differing)
        metrics = self.session.network.task.metrics(self.session.network.classes)
        result, scale, val_loss = with_helpers(self.session, lambda: self._evaluate(metrics))
        if result.errors:
            raise ImageError(str(result.errors[0].path), str(result.errors[0].error))
        errors = 2 if is_refitted else 1  # the best of several noisy scores is optimistic
        kept = is_worth_keeping(
            result.accuracy, result.images, progress.history, 0 if self.unseen else COLLAPSE, errors
        )
        loss = progress.loss_sum / progress.images if progress.images else None
        top1 = progress.right / progress.images if progress.images else None
        number = progress.epoch + progress.step / self.feed.steps if progress.step else progress.epoch
        epoch = Epoch(
            number, progress.lr, loss, top1, val_loss, result.top1, result.top5, progress.seconds, kept, result.map
        )
        # The model goes first: after a kill between the two, the resumed run makes and writes it again.
        with uninterrupted():
            if not self.saves_progress:
                self.best = self._network_to_save(metrics, scale)
            elif self.ranks.leads:
                if kept:
                    save_network(self._network_to_save(metrics, scale), self.outputs.best)
                if not progress.replaces:  # or else the history is that model's
                    write_history(self.outputs.history, [*progress.history, epoch])
            progress.scored, progress.history = True, [*progress.history, epoch]
            progress.scale = scale if kept else progress.scale
            self.save()
        full = self.feed.preprocessing.size
        size = self.recipe.size_in(math.ceil(number) - 1, full) if number else full
        rate = progress.images / progress.seconds if progress.images else None
        shown = (val_loss, epoch.accuracy) if self.unseen or not self.recipe.val_split else None
        self.observer.epoch_scored(
            ScoredEpoch(number, self.recipe.epochs, size, loss, rate, epoch.measure, shown, kept, epoch)
        )

    def save(self) -> None:
        if not self.saves_progress:
            return
        with uninterrupted():
            # Between updates no gradient is accumulated, so only the momentum needs saving.
            if mid_update := self.progress.step % self.recipe.accumulate:
                self.stepper.gather_accumulated_grads()
            if self.ranks.leads:
                state = self.stepper.state if mid_update else self._momentum_buffers()
                run = self.recipe, self.progress, self.fingerprint, self.session.runtime.threads
                how = self.micro_batches[0], tuple(self.micro_batches[1:]), self.session.runtime.bfloat16
                checkpoint = Checkpoint(replace(self.session.network, ood=self.ood), state, *run, *how)
                save_checkpoint(checkpoint, self.outputs.checkpoint)
            self._saved_at = time.monotonic()
