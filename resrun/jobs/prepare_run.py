"""From a request to a run that is ready for its phases. All that can fail early does so here."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from resrun.data import files
from resrun.data.lists.labels import describe_classes
from resrun.data.lists.layouts import read_for_training
from resrun.data.lists.tags import shows_several
from resrun.errors import ModelError, TrainingError, UsageError
from resrun.evaluation.samples import Samples, Unreadable, for_model, numbered
from resrun.evaluation.scoring import reserve_scores, with_checked_order
from resrun.evaluation.unseen import digests_of
from resrun.graph.int8_ops import parameter_bytes
from resrun.jobs import options
from resrun.jobs.opening import auto_precision, deadline_of, open_model, overrides_of
from resrun.jobs.requests import Train
from resrun.jobs.teaching import (
    find_unlabelled,
    fingerprint_of,
    name_of,
    open_teacher,
    teaching_choices,
    with_default_teacher,
)
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import unless_built_in, unread_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.trained_images import TrainedImages
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.runtime.white_level import preprocessing_for
from resrun.system.checksums import checksums
from resrun.system.ranks import OTHER_MODEL
from resrun.training import head
from resrun.training.added_classes import has_old_images, ready_for_replay, refuse_reused_numbers, with_added_classes
from resrun.training.checkpoint import Checkpoint, read_on_the_leader
from resrun.training.distillation import LEFT_BY_TEACHER_BYTES, SOFT_LABEL_BYTES, Teacher, stored_answers
from resrun.training.feature_cache import FeatureCache
from resrun.training.feed import check_images
from resrun.training.freezing import has_batch_norm
from resrun.training.memory import plan_run, refusing_whole_run
from resrun.training.nested import NestedRuns
from resrun.training.outputs import Outputs
from resrun.training.recipe import VAL_SPLIT, Recipe
from resrun.training.run import Run, TimeIsUp
from resrun.training.setup import Setup, weights_by_name, with_network_defaults
from resrun.training.splitting import Split, split
from resrun.training.start import needs_old_head, starting_network
from resrun.training.unlabelled import check_unlabelled

log = logging.getLogger("resrun")

SHARED_WITH_TEACHER = "seed", "augment", "class_weights", "val_split"


def prepare(
    request: Train, runtime: Runtime, observer: Observer, outputs: Outputs, left_out: Unreadable, held: ExitStack
) -> Run:
    """Set up a training run: load the model, check and split the images, ask any teacher, and plan memory.

    The run's temporary files last as long as `held`.
    """
    deadline, overrides = deadline_of(request.time_limit), overrides_of(request.model)
    saved = _checkpoint_to_resume(request, overrides, runtime, outputs) if request.destination.resume else None
    runtime = runtime.in_precision(_precision(request.resources, saved))
    network, recipe, given, unlabelled = _start(request, overrides, runtime, saved, observer)
    session, ranks = Session(network, runtime), runtime.ranks
    if request.destination.resume and not recipe.teacher:
        ranks.lead(lambda: outputs.refuse_other_job(outputs.work, "of optimize, or of train with a teacher"))

    def all_paths() -> Iterator[str]:
        return chain(*(each.paths for each in given), unlabelled)

    if overrides.white_level is None:
        preprocessing = ranks.lead(lambda: preprocessing_for(session, all_paths(), for_new_model=not saved))
        network = session.network = replace(network, preprocessing=preprocessing)
    images, labelled = len(given[0]) + len(unlabelled), sum(map(len, given))
    _reserve_labels(session, recipe, labelled, len(unlabelled))
    if ranks.leads:
        features = head.cache_bytes(network.graph, images, labelled - len(given[0])) if recipe.fits_head else 0
        outputs.require_space(parameter_bytes(network.graph), features)
    cached = held.enter_context(closing(FeatureCache(outputs.model.parent)))
    setup = Setup(recipe, outputs, observer, deadline, saved, cached)
    shared = {name: getattr(recipe, name) for name in SHARED_WITH_TEACHER}
    runs, teacher = NestedRuns(network, shared, runtime, observer, outputs.work, deadline), None
    if recipe.teacher and not (request.destination.resume and stored_answers(runs)):
        teacher = Teacher.of(open_teacher(request.teaching.teacher or recipe.teacher, runtime), runs, len(given[0]))

    def plan_all(each: Session, largest_decode: int) -> None:
        # For a full batch, since leaving out a few images can make the evened batch that large.
        plan_run(each, recipe, min(images, recipe.batch_size), images, largest_decode)
        if teacher:
            teacher.plan(each, len(given[0]), largest_decode)

    # With no epochs, decoding the images twice would be much of the run. So the check computes their features too,
    # unless only some of those may be wanted.
    wants_all = images <= head.MOST_IMAGES and deadline == math.inf
    filled = cached if recipe.fits_head and wants_all and not (recipe.epochs or saved) else None
    with refusing_whole_run(session, plan_all, all_paths()):
        micro_batch = setup.first_plan(session, len(split(given, recipe, TrainedImages()).training) + len(unlabelled))
        if teacher:
            plan_all(session, 0)
        checked = [
            check_images(each, session, observer, left_out, least, filled) for least, each in enumerate(given, 1)
        ]
        samples = [each.samples for each in checked]
        checked += [check_unlabelled(unlabelled, samples, session, observer, left_out)] if unlabelled else []
    if not (saved or recipe.from_scratch):  # with the old head kept, scoring detects a wrong label order
        samples = [with_checked_order(session, each, observer) for each in samples]
    sides = split([replace(each, orders=None) for each in samples], recipe, network.trained_images)
    training, largest = sides.training, max((each.decode_bytes, each.largest) for each in checked)
    if recipe.teacher:
        session.release()
        extra = checked[-1].samples if unlabelled else None
        fingerprint = fingerprint_of((recipe.teacher, shared), training, sides.validation, extra)
        ranks.lead(lambda: outputs.open_work(fingerprint, request.destination.resume))
        training = _taught(teacher, runs, sides, extra, outputs)
        session = Session(network, runtime)  # measured again, after the teacher
        _reserve_labels(session, replace(recipe, teacher=None), labelled, 0)
    return setup.run(session, sides, training, largest, micro_batch)


def _reserve_labels(session: Session, recipe: Recipe, labelled: int, unlabelled: int) -> None:
    reserve_scores(session, labelled)
    if recipe.teacher:
        soft = SOFT_LABEL_BYTES * (labelled + unlabelled) * len(session.network.classes)
        session.reserve("teacher", soft + LEFT_BY_TEACHER_BYTES)


def _taught(
    teacher: Teacher | None, runs: NestedRuns, sides: Split, unlabelled: Samples | None, outputs: Outputs
) -> Samples:
    """The training images with soft labels. With no `teacher`, its answers are stored already."""
    try:
        answers = teacher.trained(sides).answers(sides.training, unlabelled) if teacher else stored_answers(runs)
    except KeyboardInterrupt:
        outputs.advise_resuming()
        raise
    except TimeIsUp:
        raise TrainingError("the time limit came before the teacher was trained, so there is no model yet") from None
    assert answers
    return answers.taught(sides.training, unlabelled and answers.known(unlabelled, runs.like.task.multi_label))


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
    model = request.model
    of_model = {"model": name_of(model.model), "image_size": model.image_size, "fit": model.fit}
    of_model = {option: value for option, value in of_model.items() if value is not None}
    return options.given(request.recipe) | of_model | teaching_choices(request.teaching)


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
    request: Train, overrides: Overrides, runtime: Runtime, saved: Checkpoint | None, observer: Observer
) -> tuple[Network, Recipe, list[Samples], Sequence[str]]:
    """The network, the recipe, the data set with any validation images, and the unlabelled images."""
    ranks, inputs, choices = runtime.ranks, request.inputs, _choices(request)
    keeps_head, source = (
        bool(choices.get("keep_head")),
        DEFAULT_MODEL if request.model.model is None else request.model.model,
    )
    holds_out = "val_split" in choices or bool(saved and saved.recipe.val_split != VAL_SPLIT)
    # For a new head, the class names are those of the labels.
    of_model = overrides if keeps_head else replace(overrides, classes=None)
    if request.add_classes:
        _check_adding(request, choices)
        of_model = replace(of_model, multi_label=False)
    opened = cache(partial(_open_starting_network, source, of_model, bool(choices.get("from_scratch")), runtime))
    lists = for_model(inputs.lists, saved.network if saved else unless_built_in(source, opened))
    dataset, val = ranks.lead(lambda: read_for_training(inputs.data, request.val, lists, holds_out))
    if lists.multi_label and not (
        saved or inputs.lists.multi_label or keeps_head or request.add_classes or shows_several(dataset)
    ):
        lists = replace(lists, multi_label=False)  # a new head need not be of the old one's kind
        dataset, val = ranks.lead(lambda: read_for_training(inputs.data, request.val, lists, holds_out))
    folders = (saved.recipe.unlabelled if saved else choices.get("unlabelled")) or []
    unlabelled = ranks.lead(lambda: find_unlabelled(folders, request.teaching, lists))
    files.read_indexes([*(each.paths[0] for each in (dataset, val) if each), *folders])  # on every rank
    images = len(dataset) + len(unlabelled)
    if saved:
        network, recipe = replace(saved.network, ood=None), saved.recipe
    else:
        if not (keeps_head or request.add_classes) and needs_old_head(dataset, opened):
            choices = {**choices, "keep_head": True}
        choices = with_default_teacher(_applicable(choices, opened()))
        task = MULTI_LABEL if lists.multi_label else SINGLE_LABEL
        recipe = Recipe.from_choices({"model": DEFAULT_MODEL, **choices}, images, task)
        if request.add_classes:
            network = with_added_classes(old := opened(), dataset, overrides)
            digests = partial(digests_of, dataset.paths, runtime.threads, observer)
            if ranks.lead(lambda: has_old_images(old, network, dataset, digests)):
                log.info("The model's training images are here, so the whole network will learn.")
            else:
                refuse_reused_numbers(old, dataset, overrides)
                recipe, network = recipe.for_replay(len(old.classes), choices), ready_for_replay(old, network)
                choices = {**choices, "epochs": 0}
                log.info("Most of the model's training images are not here, so only its head will learn.")
        else:
            network = starting_network(opened(), recipe, dataset, overrides, request.replace_classes)
        if not recipe.from_scratch and (other := ranks.unlike_the_leader(lambda: checksums(network.weights))):
            raise ModelError(f"{OTHER_MODEL} ({other})")
    opened.cache_clear()
    given = numbered(network, dataset, val)
    log.info(
        "Classes, with their images: %s.", describe_classes(network.classes, given[0].counts(len(network.classes)))
    )
    weights_by_name(recipe, network.classes)
    if not saved:
        recipe = ranks.lead(lambda: with_network_defaults(recipe, network, choices, images))
    return network, recipe, given, unlabelled


def _check_adding(request: Train, choices: Mapping[str, Any]) -> None:
    if request.model.model is None and not request.destination.resume:
        raise UsageError("--add-classes needs the model to add them to: give --model")
    others = {**choices, "replace_classes": request.replace_classes}
    for name in filter(others.get, ("replace_classes", "keep_head", "from_scratch")):
        raise UsageError(f"--add-classes and --{name.replace('_', '-')} each say what becomes of the head: give one")


def _open_starting_network(
    source: Session | ModelSource, overrides: Overrides, from_scratch: bool, runtime: Runtime
) -> Network:
    if from_scratch and not isinstance(source, Session):
        progress = log.isEnabledFor(logging.INFO)
        return unread_network(source, progress=progress, overrides=overrides, budget=runtime.budget)
    return open_model(source, overrides, runtime)
