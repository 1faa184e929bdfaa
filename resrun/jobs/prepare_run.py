"""From a request to a run that is ready for its phases. All that can fail early does so here."""

import logging
import math
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.data import files
from resrun.data.lists.dataset import plain_label
from resrun.data.lists.labels import describe_classes
from resrun.data.lists.layouts import read_for_training
from resrun.data.lists.tags import shows_several
from resrun.errors import BudgetError, DataError, ModelError, ShapeError, UsageError, checked_number
from resrun.evaluation.samples import Samples, Unreadable, at_most, for_model
from resrun.evaluation.scoring import reserve_scores, score
from resrun.graph.int8_ops import parameter_bytes
from resrun.jobs import options
from resrun.jobs.opening import auto_precision, overrides_of
from resrun.jobs.requests import Train
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.initialize import looks_untrained
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network, unless_built_in, unread_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.trained_images import TrainedImages
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.runtime.white_level import preprocessing_for
from resrun.system.atomic import replacing
from resrun.system.machine import format_bytes
from resrun.system.ranks import OTHER_MODEL, checksums
from resrun.system.text import counted
from resrun.training import head
from resrun.training.checkpoint import REMEDY, Checkpoint, Phase, read_on_the_leader
from resrun.training.feature_cache import FeatureCache
from resrun.training.feed import Feed, check_images, even_batch_size
from resrun.training.freezing import has_batch_norm
from resrun.training.memory import plan_run, refusing_whole_run, with_largest_image
from resrun.training.outputs import Outputs
from resrun.training.recipe import UNTRAINED_RATE, VAL_SPLIT, Recipe
from resrun.training.run import Run
from resrun.training.splitting import Split, split
from resrun.training.start import needs_old_head, starting_network
from resrun.training.stepper import Stepper

log = logging.getLogger("resrun")

IMAGES_TO_SHOW_AN_ORDER = 200
LEAST_FOR_STATISTICS = 4  # images on a rank


def prepare(
    request: Train, runtime: Runtime, observer: Observer, outputs: Outputs, left_out: Unreadable, held: ExitStack
) -> Run:
    """Set up a training run: load the model, check and split the images, plan memory, and restore any checkpoint.

    The run's temporary files last as long as `held`.
    """
    limit = math.inf if request.time_limit is None else checked_number("time_limit", request.time_limit)
    deadline, overrides = time.monotonic() + limit, overrides_of(request.model)
    saved = _checkpoint_to_resume(request, overrides, runtime, outputs) if request.destination.resume else None
    runtime = runtime.in_precision(_precision(request.resources, saved))
    network, recipe, given = _start(request, overrides, runtime, saved)
    session, ranks = Session(network, runtime), runtime.ranks
    if overrides.white_level is None:
        paths = chain.from_iterable(each.paths for each in given)
        preprocessing = ranks.lead(lambda: preprocessing_for(session, paths, for_new_model=not saved))
        network = session.network = replace(network, preprocessing=preprocessing)
    reserve_scores(session, sum(map(len, given)))
    if ranks.leads:
        features = head.cache_bytes(network.graph, len(given[0]), sum(map(len, given[1:]))) if recipe.fits_head else 0
        outputs.require_space(parameter_bytes(network.graph), features)
    cached = FeatureCache(outputs.model.parent, sum(map(len, given)))
    held.callback(cached.clear)
    # With no epochs, decoding the images twice would be much of the run. So the check computes their features too,
    # unless only some of those may be wanted.
    wants_all = len(given[0]) <= head.MOST_IMAGES and limit == math.inf
    filled = cached if recipe.fits_head and wants_all and not (recipe.epochs or saved) else None
    micro_batches = [saved.micro_batch, *saved.other_micro_batches] if saved else []
    micro_batch = micro_batches[ranks.rank] if len(micro_batches) == ranks.size else None
    with refusing_whole_run(session, recipe, len(given[0]), chain.from_iterable(each.paths for each in given)):
        micro_batch = _first_plan(session, recipe, len(split(given, recipe, TrainedImages()).training), micro_batch)
        checked = [
            check_images(each, session, observer, left_out, least, filled) for least, each in enumerate(given, 1)
        ]
    for each in checked if not (saved or recipe.from_scratch) else ():
        if each.samples.orders:  # with the old head kept, scoring detects a wrong label order
            score(session, at_most(each.samples, IMAGES_TO_SHOW_AN_ORDER, np.random.default_rng(0)), None, observer)
    sides = split([replace(each.samples, orders=None) for each in checked], recipe, network.trained_images)
    training, validation = sides.training, sides.validation
    fingerprint = training.fingerprint() + (validation.fingerprint() if validation else "")
    if saved and saved.data != fingerprint:
        raise DataError(f"the images or labels are not those that the run began with. {REMEDY}")

    batch, costliest = even_batch_size(len(training), recipe.batch_size), max(checked, key=lambda c: c.decode_bytes)
    try:
        plan = plan_run(session, recipe, batch, len(training), costliest.decode_bytes, micro_batch)
    except BudgetError as error:
        raise with_largest_image(error, costliest.decode_bytes, costliest.largest) from None
    _log_training_summary(network, recipe, sides, batch, runtime.bfloat16)
    if plan.memory:
        observer.planned(plan.memory)
    if recipe.epochs:
        _log_work_per_rank(batch, ranks.size, plan.stepper)
        plan.stepper.prepare((len(ranks.share(batch)), *network.preprocessing.shape))
    session.backend.prepare()

    weights = _class_weights(recipe, network.classes, training)
    how = recipe.augmentation, batch, recipe.seed, runtime.threads, plan.decode_bytes, ranks.share(batch)
    run = Run(
        stepper=plan.stepper,
        recipe=recipe,
        feed=Feed(training, network.preprocessing, *how),
        split=sides,
        fitter=head.Fitter(training, weights, recipe.label_smoothing, recipe.seed, cached, observer),
        outputs=outputs,
        observer=observer,
        fingerprint=fingerprint,
        micro_batches=ranks.gather(plan.micro_batch),
        deadline=deadline,
    )
    if saved:
        _resume(run, saved)
    return run


def _precision(resources: options.Resources, saved: Checkpoint | None) -> str:
    """The precision that was asked for by name, or else a resumed run's own, or else the faster."""
    if resources.precision and resources.precision != "auto":
        return resources.precision
    return ("bfloat16" if saved.bfloat16 else "float32") if saved else auto_precision(resources)


def _applicable(choices: Mapping[str, Any], network: Network) -> dict[str, Any]:
    """`choices` without `freeze_bn`, if the network has no BatchNorm. Other defaults would change with it."""
    if "freeze_bn" not in choices or has_batch_norm(network.graph):
        return dict(choices)
    log.info("%s has no BatchNorm, so --freeze-bn and --no-freeze-bn change nothing.", network.name)
    return {name: value for name, value in choices.items() if name != "freeze_bn"}


def _choices(request: Train) -> dict[str, Any]:
    """The recipe's settings that the user gave."""
    model = request.model.model
    name = model if model is None else os.fspath(model) if isinstance(model, str | os.PathLike) else "in memory"
    of_model = {"model": name, "image_size": request.model.image_size, "fit": request.model.fit}
    return options.given(request.recipe) | {option: value for option, value in of_model.items() if value is not None}


def _checkpoint_to_resume(
    request: Train, overrides: Overrides, runtime: Runtime, outputs: Outputs
) -> Checkpoint | None:
    """The checkpoint to resume from, or None. Raises if the request changes its recipe or preprocessing."""
    if not (saved := read_on_the_leader(outputs.checkpoint, runtime.ranks)):
        log.info("There is no checkpoint for %s, so the run starts from the beginning.", outputs.model)
        return None
    saved.recipe.require_same(_applicable(_choices(request), saved.network))
    own = saved.network.preprocessing
    own = replace(own, white_level=own.white_level or overrides.white_level)  # 0.1.0 stored none
    if replace(overrides, image_size=None).preprocessing(own) != own:
        raise UsageError(
            f"a resumed run keeps its preprocessing: resize {own.resize}, mean {own.mean}, std {own.std}"
            + (f", white level {own.white_level:g}" if own.white_level else "")
        )
    return replace(saved, network=replace(saved.network, preprocessing=own))


def _start(
    request: Train, overrides: Overrides, runtime: Runtime, saved: Checkpoint | None
) -> tuple[Network, Recipe, list[Samples]]:
    """The network, the recipe, and the data set with any validation images."""
    ranks, inputs, choices = runtime.ranks, request.inputs, _choices(request)
    keeps_head, source = (
        bool(choices.get("keep_head")),
        DEFAULT_MODEL if request.model.model is None else request.model.model,
    )
    holds_out = "val_split" in choices or bool(saved and saved.recipe.val_split != VAL_SPLIT)
    # For a new head, the class names are those of the labels.
    of_model = overrides if keeps_head else replace(overrides, classes=None)
    opened = cache(partial(_open_starting_network, source, of_model, bool(choices.get("from_scratch")), runtime))
    lists = for_model(inputs.lists, saved.network if saved else unless_built_in(source, opened))
    dataset, val = ranks.lead(lambda: read_for_training(inputs.data, request.val, lists, holds_out))
    if lists.multi_label and not (saved or inputs.lists.multi_label or keeps_head or shows_several(dataset)):
        lists = replace(lists, multi_label=False)  # a new head need not be of the old one's kind
        dataset, val = ranks.lead(lambda: read_for_training(inputs.data, request.val, lists, holds_out))
    files.read_indexes(each.paths[0] for each in (dataset, val) if each)  # on every rank
    if saved:
        network, recipe = replace(saved.network, ood=None), saved.recipe
    else:
        choices = {**choices, "keep_head": True} if not keeps_head and needs_old_head(dataset, opened) else choices
        choices = _applicable(choices, opened())
        task = MULTI_LABEL if lists.multi_label else SINGLE_LABEL
        recipe = Recipe.from_choices({"model": DEFAULT_MODEL, **choices}, len(dataset), task)
        network = starting_network(opened(), recipe, dataset, overrides, request.replace_classes)
        if not recipe.from_scratch and (other := ranks.unlike_the_leader(lambda: checksums(network.weights))):
            raise ModelError(f"{OTHER_MODEL} ({other})")
    opened.cache_clear()
    given = [
        replace(Samples.of(each, network), ids=np.arange(first, first + len(each)))
        for each, first in ((dataset, 0), (val, len(dataset)))
        if each is not None
    ]
    log.info(
        "Classes, with their images: %s.", describe_classes(network.classes, given[0].counts(len(network.classes)))
    )
    _weights_by_name(recipe, network.classes)
    if not saved:
        recipe = ranks.lead(lambda: _with_network_defaults(recipe, network, choices, len(dataset)))
    return network, recipe, given


def _first_plan(session: Session, recipe: Recipe, images: int, micro_batch: int | None) -> int | None:
    """Refuse a hopeless budget before any image is decoded. Returns `micro_batch`, if that size still fits."""
    batch = even_batch_size(images, recipe.batch_size)
    try:
        plan_run(session, recipe, batch, images, micro_batch=micro_batch)
    except BudgetError:
        if micro_batch is None:
            raise
        micro_batch = plan_run(session, recipe, batch, images).micro_batch
        log.warning("This budget changes the micro-batch size, so the result may differ by rounding.")
    return micro_batch


def _open_starting_network(
    source: Session | ModelSource, overrides: Overrides, from_scratch: bool, runtime: Runtime
) -> Network:
    if isinstance(source, Session):
        overrides.refuse_variant()
        return overrides.applied_to(replace(source.network, weights=source.copied_weights()))
    opener = unread_network if from_scratch else open_network
    return opener(source, progress=log.isEnabledFor(logging.INFO), overrides=overrides, budget=runtime.budget)


def _with_network_defaults(recipe: Recipe, network: Network, choices: Mapping[str, Any], images: int) -> Recipe:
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


def _log_training_summary(network: Network, recipe: Recipe, sides: Split, batch: int, bfloat16: bool) -> None:
    task = f"{recipe.model} on {len(sides.training):,} images in {len(network.classes)} classes"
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


def _weights_by_name(recipe: Recipe, classes: tuple[str, ...]) -> NDArray[np.float64]:
    given = recipe.class_weights if isinstance(recipe.class_weights, Mapping) else {}
    named, names = {plain_label(name): weight for name, weight in given.items()}, list(map(plain_label, classes))
    if unknown := named.keys() - set(names):
        raise UsageError(f"there is a class weight for {min(unknown)!r}, which is not one of the classes")
    return np.array([named.get(name, 1.0) for name in names])


def _class_weights(recipe: Recipe, classes: tuple[str, ...], training: Samples) -> NDArray[np.float64]:
    """Each class's weight in the loss, scaled to average 1 over the images, so that the learning rate is unaffected."""
    counts = np.bincount(training.labels, minlength=len(classes))
    weights = 1 / np.maximum(counts, 1) if recipe.class_weights == "balanced" else _weights_by_name(recipe, classes)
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
