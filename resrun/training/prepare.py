"""From a request to a loop that is ready to run. All that can fail early does so here."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.data import files
from resrun.data.images.copies import originals
from resrun.data.lists.dataset import plain_label
from resrun.data.lists.labels import describe_classes
from resrun.data.lists.layouts import read_for_training
from resrun.data.lists.options import ListOptions
from resrun.data.lists.tags import shows_several
from resrun.errors import BudgetError, DataError, ModelError, ShapeError, UsageError
from resrun.evaluation.samples import Samples, Unreadable, at_most, for_model, stratified
from resrun.evaluation.scoring import score
from resrun.graph.int8_ops import parameter_bytes
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.initialize import looks_untrained
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network, unless_built_in, unread_network
from resrun.models.tasks.label_sets import BYTES_PER_SCORE
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.runtime.white_level import preprocessing_for
from resrun.system.machine import format_bytes
from resrun.system.ranks import OTHER_MODEL, checksums
from resrun.system.text import counted, printable
from resrun.training import head
from resrun.training.checkpoint import REMEDY, Checkpoint, Progress, read_on_the_leader
from resrun.training.feed import Feed, check_images, even_batch_size
from resrun.training.loop import Loop
from resrun.training.memory import plan_run
from resrun.training.outputs import Outputs
from resrun.training.recipe import LEAST_HELD_OUT, MOST_HELD_OUT, UNTRAINED_RATE, VAL_SPLIT, Recipe, Stream, random_for
from resrun.training.start import needs_old_head, starting_network

log = logging.getLogger("resrun")

MOST_SCORED_TRAINING_IMAGES = 2000
IMAGES_TO_SHOW_AN_ORDER = 200
LEAST_FOR_STATISTICS = 4  # images on a rank


@dataclass(frozen=True)
class Request:
    """What the user asked for. `choices` holds the recipe's settings that they gave."""

    data: str | os.PathLike[str]
    val: str | os.PathLike[str] | None
    lists: ListOptions
    model: Session | ModelSource
    overrides: Overrides
    choices: Mapping[str, Any]
    resume: bool
    deadline: float  # on the monotonic clock


def prepare(
    request: Request, runtime: Runtime, observer: Observer, outputs: Outputs, left_out: Unreadable
) -> tuple[Loop, str]:
    """The loop with its head fitted, and words for the images that it scores."""
    ranks = runtime.ranks
    saved = read_on_the_leader(outputs.checkpoint, ranks) if request.resume else None
    if saved:
        saved.recipe.require_same(request.choices)
        own = saved.network.preprocessing
        own = replace(own, white_level=own.white_level or request.overrides.white_level)  # 0.1.0 stored none
        saved = replace(saved, network=replace(saved.network, preprocessing=own))
        if replace(request.overrides, image_size=None).preprocessing(own) != own:
            raise UsageError(
                f"a resumed run keeps its preprocessing: resize {own.resize}, mean {own.mean}, std {own.std}"
                + (f", white level {own.white_level:g}" if own.white_level else "")
            )
    elif request.resume:
        log.info("There is no checkpoint for %s, so the run starts from the beginning.", outputs.model)
    holds_out = "val_split" in request.choices or bool(saved and saved.recipe.val_split != VAL_SPLIT)
    keeps_head = bool(request.choices.get("keep_head"))
    # For a new head, the class names are those of the labels.
    overrides = request.overrides if keeps_head else replace(request.overrides, classes=None)
    opened = cache(partial(_opened, replace(request, overrides=overrides), runtime))
    lists = for_model(request.lists, saved.network if saved else unless_built_in(request.model, opened))
    dataset, val_dataset = ranks.lead(lambda: read_for_training(request.data, request.val, lists, holds_out))
    if lists.multi_label and not (saved or request.lists.multi_label or keeps_head or shows_several(dataset)):
        lists = replace(lists, multi_label=False)  # a new head need not be of the old one's kind
        dataset, val_dataset = ranks.lead(lambda: read_for_training(request.data, request.val, lists, holds_out))
    if not (saved or keeps_head) and needs_old_head(dataset, opened):
        request = replace(request, choices={**request.choices, "keep_head": True})
    several = lists.multi_label
    files.read_indexes(each.paths[0] for each in (dataset, val_dataset) if each)  # on every rank
    recipe = (
        saved.recipe
        if saved
        else Recipe.from_choices({"model": DEFAULT_MODEL, **request.choices}, len(dataset), several)
    )
    network = saved.network if saved else starting_network(opened(), recipe, dataset, request.overrides)
    opened.cache_clear()
    if not (saved or recipe.from_scratch) and (other := ranks.unlike_the_leader(lambda: checksums(network.weights))):
        raise ModelError(f"{OTHER_MODEL} ({other})")
    given = [Samples.of(each, network) for each in (dataset, val_dataset) if each is not None]
    log.info("Classes, with their images: %s.", describe_classes(network.classes, given[0].counts))
    _weights_by_name(recipe, network.classes)
    if not saved:
        recipe = ranks.lead(lambda: _suited(recipe, network, request.choices, len(dataset)))

    session = Session(network, runtime)
    if request.overrides.white_level is None:
        paths = chain.from_iterable(each.paths for each in given)
        preprocessing = ranks.lead(lambda: preprocessing_for(session, paths, for_new_model=not saved))
        network = session.network = replace(network, preprocessing=preprocessing)
    if several:  # the labels, their copies, and the scores that are ranked
        session.reserve("scores", sum(map(len, given)) * len(network.classes) * (3 + BYTES_PER_SCORE))
    parts = [saved.part, *saved.other_parts] if saved else []
    part = parts[ranks.rank] if len(parts) == ranks.size else None
    fits_head = not (saved or recipe.keep_head or recipe.from_scratch)
    weight_bytes = parameter_bytes(network.graph)
    if ranks.leads:
        outputs.require_space(weight_bytes, head.cache_bytes(network.graph, len(dataset)) if fits_head else 0)
    part = _first_plan(session, recipe, len(_split(given, recipe)[0]), part)

    checked = [check_images(each, session, observer, left_out) for each in given]
    for each in checked if not (saved or recipe.from_scratch) else ():
        if each.samples.orders:  # the head that is kept can show that they are in another order
            score(session, at_most(each.samples, IMAGES_TO_SHOW_AN_ORDER, np.random.default_rng(0)), None, observer)
    training, validation, scored_on = _split([replace(each.samples, orders=None) for each in checked], recipe)
    fingerprint = training.fingerprint() + (validation.fingerprint() if validation else "")
    if saved and saved.data != fingerprint:
        raise DataError(f"the images or labels are not those that the run began with. {REMEDY}")
    batch, costliest = even_batch_size(len(training), recipe.batch_size), max(checked, key=lambda c: c.decode_bytes)
    try:
        plan = plan_run(session, recipe, batch, len(training), costliest.decode_bytes, part)
    except BudgetError as error:
        raise BudgetError(f"{costliest.largest} is large, and with room to decode it, {error}") from None

    task = f"{network.name} on {len(training):,} images in {len(network.classes)} classes"
    log.info("Training %s. Scoring on %s.", task, scored_on)
    _warn_of_weak_scores(recipe, training, validation)
    if ranks.size > 1 and recipe.epochs:
        _describe_sharing(recipe, batch, ranks.size, plan.stepper.learned_bytes)
    if plan.memory:
        observer.planned(plan.memory)
    if recipe.epochs:
        plan.stepper.prepare((len(ranks.share(batch)), *network.preprocessing.shape))
    weights = _class_weights(recipe, network.classes, training)
    feed = Feed(
        training,
        network.preprocessing,
        recipe.augmentation,
        batch,
        recipe.seed,
        runtime.threads,
        plan.decode_bytes,
        ranks.share(batch),
    )
    scored = validation or at_most(training, MOST_SCORED_TRAINING_IMAGES, random_for(recipe.seed, Stream.SUBSET))
    loop = Loop(
        stepper=plan.stepper,
        recipe=recipe,
        feed=feed,
        validation=scored,
        unseen=validation is not None,
        fitter=head.Fitter(training, weights, recipe.label_smoothing, recipe.seed, outputs.model.parent, observer),
        outputs=outputs,
        observer=observer,
        fingerprint=fingerprint,
        parts=ranks.gather(plan.part),
        deadline=request.deadline,
    )
    session.backend.prepare()
    if saved:
        _resume(loop, saved)
    elif fits_head:
        loop.fit_head(request.deadline)
    session.mutable_weights()
    loop.align()
    if recipe.epochs:
        log.info("Epochs: %d, at batch %d and %s %g.", recipe.epochs, batch, recipe.rate_flag, recipe.lr)
    log.debug("%s", loop.recipe)
    return loop, scored_on


def _first_plan(session: Session, recipe: Recipe, images: int, part: int | None) -> int | None:
    """Refuse a hopeless budget before any image is decoded. Returns a resumed run's `part`, if that still fits."""
    batch = even_batch_size(images, recipe.batch_size)
    try:
        plan_run(session, recipe, batch, images, part=part)
    except BudgetError:
        if part is None:
            raise
        part = plan_run(session, recipe, batch, images).part
        log.warning("In this budget a batch is split otherwise than before, so the run ends the same only to rounding.")
    return part


def _opened(request: Request, runtime: Runtime) -> Network:
    source, overrides = request.model, request.overrides
    if isinstance(source, Session):
        overrides.refuse_variant()
        return overrides.applied_to(replace(source.network, weights=source.copied_weights()))
    opener = unread_network if request.choices.get("from_scratch") else open_network
    return opener(source, progress=log.isEnabledFor(logging.INFO), overrides=overrides, budget=runtime.budget)


def _suited(recipe: Recipe, network: Network, choices: Mapping[str, Any], images: int) -> Recipe:
    """With the defaults that depend on the network."""
    is_untrained = not (recipe.from_scratch or "lr" in choices) and looks_untrained(network)
    if is_untrained and "relative_lr" not in choices:
        log.warning("The model looks untrained, but the defaults are for fine-tuning. Try --from-scratch.")
        recipe = replace(recipe, relative_lr=UNTRAINED_RATE, freeze=recipe.freeze or "none")
    if (recipe := recipe.for_graph(network.graph, choices)).relative_lr is not None:
        recipe = recipe.with_relative_rates(network)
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


def _split(given: list[Samples], recipe: Recipe) -> tuple[Samples, Samples | None, str]:
    """The training images, the validation images if there can be any, and words for what is scored."""
    if len(given) == 2:
        return given[0], given[1], f"the {len(given[1]):,} validation images"
    (samples,) = given
    share = min(recipe.val_split, MOST_HELD_OUT / len(samples))
    first = (
        originals(samples.hashes) if recipe.holds_out_copies and samples.hashes is not None else np.arange(len(samples))
    )
    sizes, quotas = np.bincount(first, minlength=len(samples)), share * np.bincount(samples.labels)[samples.labels]
    # A picture with many copies would take too much of its class along.
    distinct, held = np.flatnonzero((sizes > 0) & (sizes <= np.maximum(1, 2 * quotas))), np.zeros(len(samples), bool)
    held[distinct] = stratified(samples.labels[distinct], share, random_for(recipe.seed, Stream.SPLIT))
    count, held = held.sum(), held[first]
    if count < LEAST_HELD_OUT:
        count = min(len(samples), MOST_SCORED_TRAINING_IMAGES)
        return samples, None, f"{count:,} training images, as none are held out"
    return samples.take(np.flatnonzero(~held)), samples.take(np.flatnonzero(held)), f"{held.sum():,} held-out images"


def _warn_of_weak_scores(recipe: Recipe, training: Samples, validation: Samples | None) -> None:
    if validation and validation.hashes is not None and training.hashes is not None:
        first = originals(np.concatenate([training.hashes, validation.hashes]))[len(training) :]
        if len(copies := np.flatnonzero(first < len(training))):
            original = training.paths[int(first[copies[0]])]
            log.warning(
                "%s of the validation images are training images too, or copies of them, so they flatter the score. "
                "%s is the same picture as %s.",
                f"{len(copies):,}",
                printable(validation.paths[int(copies[0])]),
                printable(original),
            )
    elif recipe.val_split * len(training) >= LEAST_HELD_OUT:
        log.info(
            "The classes are too small to hold out %g of each. To score on unseen images, give --val.",
            recipe.val_split,
        )
    elif recipe.val_split:
        log.info(
            "Holding out %g of them would give under %d images, too few to judge by.", recipe.val_split, LEAST_HELD_OUT
        )


def _describe_sharing(recipe: Recipe, batch: int, ranks: int, learned_bytes: int) -> None:
    least, sent = batch // ranks, format_bytes(2 * learned_bytes * (ranks - 1) / ranks)
    share = f"{least} or {counted(least + 1, 'image')}" if batch % ranks else counted(least, "image")
    log.info("Each of %d ranks takes %s of a batch, and sends about %s for each update.", ranks, share, sent)
    if not least:
        log.warning("A batch of %d leaves %s with no image. Raise --batch-size.", batch, counted(ranks - batch, "rank"))
    elif least < LEAST_FOR_STATISTICS and not recipe.freeze_bn:
        log.warning("BatchNorm's statistics are those of a rank's %s, which is few. Raise --batch-size.", share)


def _weights_by_name(recipe: Recipe, classes: tuple[str, ...]) -> NDArray[np.float64]:
    given = recipe.class_weights if isinstance(recipe.class_weights, Mapping) else {}
    named, names = {plain_label(name): weight for name, weight in given.items()}, list(map(plain_label, classes))
    if unknown := named.keys() - set(names):
        raise UsageError(f"there is a class weight for {min(unknown)!r}, which is not one of the classes")
    return np.array([named.get(name, 1.0) for name in names])


def _class_weights(recipe: Recipe, classes: tuple[str, ...], training: Samples) -> NDArray[np.float64]:
    """Scaled to average 1 over the images, so that they leave the learning rate's meaning alone."""
    counts = np.bincount(training.labels, minlength=len(classes))
    weights = 1 / np.maximum(counts, 1) if recipe.class_weights == "balanced" else _weights_by_name(recipe, classes)
    if not weights @ counts:
        raise UsageError("the class weights are zero for every training image")
    return np.asarray(weights * len(training) / (weights @ counts))


def _resume(loop: Loop, saved: Checkpoint) -> None:
    progress: Progress = saved.progress
    log.info("Resuming after %d epochs and %d steps.", progress.epoch, progress.step)
    if (ranks := 1 + len(saved.other_parts)) != loop.ranks.size:
        effect = "it ends the same only to rounding" if saved.recipe.freeze_bn else "BatchNorm's statistics differ"
        log.warning("The run had %s. With %d, %s.", counted(ranks, "rank"), loop.ranks.size, effect)
    elif saved.threads != loop.session.runtime.threads:
        log.warning("The run began with --threads %d. With others, it ends the same only to rounding.", saved.threads)
    if saved.bfloat16 != loop.session.runtime.bfloat16:
        began = "bfloat16" if saved.bfloat16 else "float32"
        log.warning("The run began with --precision %s. In the other, it ends the same only roughly.", began)
    if progress.history and not loop.ranks.lead(loop.outputs.model.exists):
        log.warning("%s is gone, so the best model is chosen from here on.", loop.outputs.model)
        progress.history, progress.scored = [replace(epoch, kept=False) for epoch in progress.history], False
    loop.progress = progress
    loop.stepper.restore(saved.state)
