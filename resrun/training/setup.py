"""From a network, a recipe and checked images to a run that is ready for its phases."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.dataset import plain_label
from resrun.errors import BudgetError, DataError, ShapeError, UsageError
from resrun.evaluation.samples import Samples
from resrun.models.initialize import looks_untrained
from resrun.models.network import Network
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.system.atomic import replacing
from resrun.system.machine import format_bytes
from resrun.system.text import counted
from resrun.training.checkpoint import REMEDY, Checkpoint, Phase
from resrun.training.feature_cache import FeatureCache
from resrun.training.feed import Feed, even_batch_size
from resrun.training.head import Fitter
from resrun.training.memory import plan_run, with_largest_image
from resrun.training.outputs import Outputs
from resrun.training.recipe import UNTRAINED_RATE, Recipe
from resrun.training.replay import ReplayFitter
from resrun.training.run import Run
from resrun.training.splitting import Split
from resrun.training.stepper import Stepper

log = logging.getLogger("resrun")

LEAST_FOR_STATISTICS = 4  # images on a rank


@dataclass(frozen=True)
class Setup:
    """What a run has before it has its images. `saved` is a checkpoint to resume from."""

    recipe: Recipe
    outputs: Outputs
    observer: Observer
    deadline: float
    saved: Checkpoint | None
    cache: FeatureCache

    def first_plan(self, session: Session, images: int) -> int | None:
        """Refuse a hopeless budget before any image is decoded. Returns the checkpoint's micro-batch size, if any."""
        ranks, saved, batch = session.runtime.ranks, self.saved, even_batch_size(images, self.recipe.batch_size)
        micro_batches = [saved.micro_batch, *saved.other_micro_batches] if saved else []
        micro_batch = micro_batches[ranks.rank] if len(micro_batches) == ranks.size else None
        try:
            plan_run(session, self.recipe, batch, images, micro_batch=micro_batch)
        except BudgetError:
            if micro_batch is None:
                raise
            micro_batch = plan_run(session, self.recipe, batch, images).micro_batch
            log.warning("This budget changes the micro-batch size, so the result may differ by rounding.")
        return micro_batch

    def run(
        self, session: Session, sides: Split, training: Samples, largest: tuple[int, str], micro_batch: int | None
    ) -> Run:
        """`training` is the split's own side, with any unlabelled images after it.

        `largest` is the most bytes that decoding an image takes, and that image.
        """
        network, runtime, ranks, recipe = session.network, session.runtime, session.runtime.ranks, self.recipe
        fingerprint = training.fingerprint() + (sides.validation.fingerprint() if sides.validation else "")
        if self.saved and self.saved.data != fingerprint:
            raise DataError(f"the images or labels are not those that the run began with. {REMEDY}")
        batch = even_batch_size(len(training), recipe.batch_size)
        try:
            plan = plan_run(session, recipe, batch, len(training), largest[0], micro_batch)
        except BudgetError as error:
            raise with_largest_image(error, *largest) from None
        if not self.outputs.is_nested:
            _log_training_summary(network, recipe, sides, len(training), batch, runtime.bfloat16)
        if plan.memory:
            self.observer.planned(plan.memory)
        if recipe.epochs:
            _log_work_per_rank(batch, ranks.size, plan.stepper)
            plan.stepper.prepare((len(ranks.share(batch)), *network.preprocessing.shape))
        session.backend.prepare()

        how = recipe.augmentation, batch, recipe.seed, runtime.threads, plan.decode_bytes, ranks.share(batch)
        run = Run(
            stepper=plan.stepper,
            recipe=recipe,
            feed=Feed(training, network.preprocessing, *how),
            split=sides,
            fitter=self._fitter(network, training),
            outputs=self.outputs,
            observer=self.observer,
            fingerprint=fingerprint,
            micro_batches=ranks.gather(plan.micro_batch),
            deadline=self.deadline,
        )
        if self.saved:
            _resume(run, self.saved)
        return run

    def _fitter(self, network: Network, training: Samples) -> Fitter:
        recipe, weights = self.recipe, _class_weights(self.recipe, network.classes, training)
        fitter = Fitter(training, weights, recipe.label_smoothing, recipe.seed, self.cache, self.observer)
        return ReplayFitter.of(fitter, network, recipe) if recipe.replayed_classes else fitter


def with_network_defaults(recipe: Recipe, network: Network, choices: Mapping[str, Any], images: int) -> Recipe:
    """The recipe with the defaults that depend on the network: rates, frozen stages, averaging and image sizes."""
    is_untrained = not (recipe.from_scratch or "lr" in choices) and looks_untrained(network)
    if is_untrained and "relative_lr" not in choices:
        log.warning("The model looks untrained, but the defaults are for fine-tuning. Try --from-scratch.")
        recipe = replace(recipe, relative_lr=UNTRAINED_RATE, freeze=recipe.freeze or "none")
    if (recipe := recipe.for_graph(network.graph, choices)).relative_lr is not None and recipe.epochs:
        recipe = recipe.with_relative_rates(network)
    if not (is_untrained or "epochs" in choices):
        recipe = recipe.with_epochs(network.graph, images)
    if not (is_untrained or "blend" in choices):
        recipe = recipe.with_blend(images, len(network.classes))
    try:
        for size in {recipe.size_in(epoch, network.preprocessing.size) for epoch in range(recipe.epochs)}:
            network.graph.shapes_for(network.preprocessing.adjusted(size).shape)
    except ShapeError:
        if choices.get("progressive"):
            raise UsageError("this network takes images of one size only, so leave out --progressive") from None
        return replace(recipe, progressive=False)
    return recipe


def _log_training_summary(
    network: Network, recipe: Recipe, sides: Split, images: int, batch: int, bfloat16: bool
) -> None:
    task = f"{recipe.model} on {images:,} images in {len(network.classes)} classes"
    if sides.validation:
        log.info("Training %s. Scoring on %s.", task, sides.scored_on)
    elif recipe.val_split:
        log.info("Training %s. None can be held out; to score the model on other images, give --val.", task)
    else:
        log.info("Training %s, with none held out.", task)
    if recipe.epochs:
        log.info("Epochs: %d, at batch %d and %s %g.", recipe.epochs, batch, recipe.rate_flag, recipe.lr)
    if bfloat16:
        log.info("Convolutions multiply in bfloat16. The saved model is float32.")
    log.debug("%s", recipe)


def _log_work_per_rank(batch: int, ranks: int, stepper: Stepper) -> None:
    if ranks == 1:
        return
    least, sent = batch // ranks, format_bytes(2 * stepper.learned_bytes * (ranks - 1) / ranks)
    share = f"{least} or {counted(least + 1, 'image')}" if batch % ranks else counted(least, "image")
    log.info("Each of %d ranks takes %s of a batch, and sends about %s for each update.", ranks, share, sent)
    if not least:
        log.warning("A batch of %d leaves %s with no image. Raise --batch-size.", batch, counted(ranks - batch, "rank"))
    elif least < LEAST_FOR_STATISTICS and stepper.uses_batch_statistics:
        log.warning("BatchNorm's statistics are those of a rank's %s, which is few. Raise --batch-size.", share)


def weights_by_name(recipe: Recipe, classes: tuple[str, ...]) -> NDArray[np.float64]:
    given = recipe.class_weights if isinstance(recipe.class_weights, Mapping) else {}
    named, names = {plain_label(name): weight for name, weight in given.items()}, list(map(plain_label, classes))
    if unknown := named.keys() - set(names):
        raise UsageError(f"there is a class weight for {min(unknown)!r}, which is not one of the classes")
    return np.array([named.get(name, 1.0) for name in names])


def _class_weights(recipe: Recipe, classes: tuple[str, ...], training: Samples) -> NDArray[np.float64]:
    """Each class's weight in the loss, scaled to average 1 over the images, so that the learning rate is unaffected."""
    counts = np.bincount(training.labels, minlength=len(classes))
    weights = 1 / np.maximum(counts, 1) if recipe.class_weights == "balanced" else weights_by_name(recipe, classes)
    if not weights @ counts:
        raise UsageError("the class weights are zero for every training image")
    return np.asarray(weights * len(training) / (weights @ counts))


def _resume(run: Run, saved: Checkpoint) -> None:
    progress, outputs, runtime = saved.progress, run.outputs, run.session.runtime
    log.info("Resuming after %d epochs and %d steps.", progress.epoch, progress.step)
    if (ranks := 1 + len(saved.other_micro_batches)) != run.ranks.size:
        effect = (
            "BatchNorm's statistics differ"
            if run.stepper.uses_batch_statistics
            else "the result may differ by rounding"
        )
        log.warning("The run had %s. With %d, %s.", counted(ranks, "rank"), run.ranks.size, effect)
    elif saved.threads != runtime.threads:
        log.warning(
            "The run began with --threads %d. With another count, the result may differ by rounding.", saved.threads
        )
    if saved.bfloat16 != runtime.bfloat16:
        began = "bfloat16" if saved.bfloat16 else "float32"
        log.warning("The run began with --precision %s. In the other precision, the result will differ.", began)
    if run.ranks.leads and saved.version < 3 and outputs.model.exists():  # those versions kept the best epoch there
        with replacing(outputs.best) as draft:
            shutil.copyfile(outputs.model, draft)
    if progress.history and not run.ranks.lead(outputs.best.exists):
        log.warning("%s is gone, so the best model is chosen from here on.", outputs.best)
        progress.history, progress.scored = [replace(epoch, kept=False) for epoch in progress.history], False
        progress.phase = Phase.CALIBRATE if progress.phase == Phase.STATISTICS else progress.phase
    run.progress, run.ood = progress, saved.network.ood
    if saved.recipe.blend and progress.phase == Phase.FINE_TUNE and run.ranks.leads:
        run.has_start_weights()  # warn now, while the user can still restore the file
    run.stepper.restore(saved.state)
    run.session.mutable_weights()
    run.align()
