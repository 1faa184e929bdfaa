"""Which images are trained on, and which give the accuracy."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.copies import originals
from resrun.evaluation.samples import Rows, Samples, stratified, stratified_order
from resrun.evaluation.unseen import without_seen
from resrun.models.trained_images import TrainedImages
from resrun.system.text import counted
from resrun.training.recipe import Recipe, Stream, random_for

log = logging.getLogger("resrun")

MOST_HELD_OUT = 10_000
LEAST_HELD_OUT = 20  # fewer would say nothing, and are better spent on training
ENOUGH_HELD_OUT = 50
MOST_UNSEEN_SHARE = 0.3
FOLDS = 5
LEAST_CROSS_VALIDATED = 10
MOST_CLASS_SHIFT = 0.25  # in total variation distance
LEAST_FRAMES = 10
NEVER_SCORED = -1


@dataclass(frozen=True)
class Split:
    training: Samples
    validation: Samples | None = None
    scored_on: str = ""  # words for the validation images
    folds: NDArray[np.int64] | None = None  # with no validation images: the fold that scores each training image
    is_held_out: bool = False  # whether the validation images were taken from the training data, and not given


def split(given: list[Samples], recipe: Recipe, trained_before: TrainedImages) -> Split:
    """Split into training and validation images, or else cross-validation folds. `given` is [data] or [data, val]."""
    samples = given[0]
    seen = [
        np.zeros(len(each), bool)
        if recipe.include_trained or each.digests is None
        else trained_before.may_include(each.digests)
        for each in given
    ]
    if len(given) == 2:
        validation = without_seen(given[1], seen[1], "that the model was trained on before")
        if not recipe.include_trained and samples.hashes is not None:
            shared = _group_representatives([samples, validation], recipe)[len(samples) :] < len(samples)
            what = "picture" if samples.groups is None else "picture or group"
            validation = without_seen(validation, shared, f"whose {what} is among the training images")
        return Split(samples, validation, f"the {len(validation):,} validation images")
    first = _group_representatives(given, recipe)
    sizes, is_new = np.bincount(first, minlength=len(samples)), np.bincount(first, seen[0], len(samples)) == 0
    if recipe.val_split and seen[0].any():
        log.warning("Not scored: %s that the model was trained on before.", counted(int(seen[0].sum()), "image"))
        if not _has_same_class_mix(samples, is_new[first]):
            log.warning("The other images are not a fair sample of the classes, so they give no accuracy.")
            return Split(samples)
    held = _held_out(samples, sizes, is_new, recipe)
    if held.sum() >= LEAST_HELD_OUT or (samples.groups is not None and _is_usable_validation_set(samples, held[first])):
        return _with_held_out(samples, held[first])
    return Split(samples, folds=_folds(samples, first, (sizes > 0) & is_new, recipe) if recipe.val_split else None)


def split_off_unseen(samples: Samples, recipe: Recipe, seen: NDArray[np.bool_]) -> Split | None:
    """Hold out images that a model has not `seen`: all of them, or `val_split` of the data if they are many more.

    None if they are too few, or no fair sample of the classes.
    """
    first = _group_representatives([samples], recipe)
    sizes, is_new = np.bincount(first, minlength=len(samples)), np.bincount(first, seen, len(samples)) == 0
    held = is_new[first]
    if not _has_same_class_mix(samples, held):
        return None
    if held.mean() > MOST_UNSEEN_SHARE:
        share = min(0.9, recipe.val_split / held.mean())
        held = _held_out(samples, sizes, is_new, replace(recipe, val_split=share))[first]
    held &= np.isin(samples.labels, samples.labels[~held])  # a class's only images must train
    return _with_held_out(samples, held) if held.sum() >= LEAST_HELD_OUT else None


def _with_held_out(samples: Samples, held: NDArray[np.bool_]) -> Split:
    training, validation = (samples.take(np.flatnonzero(rows)) for rows in (~held, held))
    return Split(training, validation, f"{len(validation):,} held-out images", is_held_out=True)


def _has_same_class_mix(samples: Samples, rows: NDArray[np.bool_]) -> bool:
    """Whether these rows have about the same mix of classes as all the images."""
    whole = np.bincount(samples.labels) / len(samples)
    part = np.bincount(samples.labels, rows, len(whole)) / max(1, rows.sum())
    return bool(np.maximum(whole - part, 0).sum() <= MOST_CLASS_SHIFT)


def _is_usable_validation_set(samples: Samples, held: NDArray[np.bool_]) -> bool:
    """Whether `held` is a large enough validation set, with every class in it."""
    return bool(held.sum() >= LEAST_HELD_OUT and len(np.unique(samples.labels[held])) == len(np.unique(samples.labels)))


def _group_representatives(given: list[Samples], recipe: Recipe) -> Rows:
    """For each image, the first image that must stay on its side of the split, as a copy or in the same group."""
    first = np.arange(sum(map(len, given)))
    hashes, keys = [each.hashes for each in given if each.hashes is not None], []
    if recipe.holds_out_copies and hashes:
        copies = originals(np.concatenate(hashes))
        keys.append(copies if recipe.include_trained else _without_scenes(copies, given))
    if given[0].groups is not None:
        groups = np.concatenate(
            [np.zeros(len(each), np.int64) if each.groups is None else each.groups for each in given]
        )
        keys.append(np.unique(np.where(groups == 0, -1 - first, groups), return_inverse=True)[1])
    while True:  # a copy may join two groups
        before = first
        for key in keys:
            np.minimum.at(least := np.full(len(first), len(first)), key, first)
            first = least[key]
        if len(keys) < 2 or (first == before).all():
            return first


def _without_scenes(copies: Rows, given: list[Samples]) -> Rows:
    """`copies` without a fixed camera's frames: many similar files with mixed labels. Only equal ones stay copies."""
    labels = np.concatenate([each.labels for each in given])
    digests = np.concatenate([each.digests for each in given if each.digests is not None])
    _, firsts, files = np.unique(digests, return_index=True, return_inverse=True)
    is_mixed = np.bincount(copies, labels != labels[copies], len(copies)) > 0
    is_scene = is_mixed & (np.bincount(copies[firsts], minlength=len(copies)) >= LEAST_FRAMES)
    return np.where(is_scene[copies], firsts[files], copies)


def _held_out(samples: Samples, sizes: Rows, is_new: NDArray[np.bool_], recipe: Recipe) -> NDArray[np.bool_]:
    """A stratified choice of groups to hold out, as a mask of each group's first image."""
    share = min(recipe.val_split, MOST_HELD_OUT / len(samples))
    # A picture with many copies would take too much of its class along.
    quotas = share * np.bincount(samples.labels)[samples.labels]
    rows = np.flatnonzero((sizes > 0) & (sizes <= np.maximum(1, 2 * quotas)) & is_new)
    if len(rows) and not is_new.all():  # the few that the model has not seen must give more
        share = max(share, min(0.5, min(share * len(samples), ENOUGH_HELD_OUT) / len(rows)))
    held = np.zeros(len(samples), bool)
    held[rows] = stratified(samples.labels[rows], share, random_for(recipe.seed, Stream.SPLIT))
    return held


def _folds(samples: Samples, first: Rows, is_scorable: NDArray[np.bool_], recipe: Recipe) -> NDArray[np.int64] | None:
    """Each image's cross-validation fold, or None if too few can be scored. A class's only group is never scored."""
    groups_of_class = np.bincount(np.unique(np.stack([samples.labels, first]), axis=1)[0])
    rows = np.flatnonzero(is_scorable & (groups_of_class[samples.labels] > 1))
    rows = rows[stratified_order(samples.labels[rows], random_for(recipe.seed, Stream.SPLIT))]
    folds = np.full(len(samples), NEVER_SCORED)
    folds[rows[np.argsort(samples.labels[rows], kind="stable")]] = np.arange(len(rows)) % FOLDS
    are_most_classes_scored = 2 * (groups_of_class > 1).sum() > (groups_of_class > 0).sum()
    is_enough = (folds[first] != NEVER_SCORED).sum() >= LEAST_CROSS_VALIDATED and are_most_classes_scored
    return folds[first] if is_enough else None
