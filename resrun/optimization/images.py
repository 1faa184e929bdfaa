"""Which images train the candidates, and which compare them with the original. No model has seen the latter."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.packed import Chained
from resrun.errors import DataError
from resrun.evaluation.samples import Samples, at_most
from resrun.models import imagenet
from resrun.models.network import Network
from resrun.models.trained_images import TrainedImages
from resrun.system.text import counted
from resrun.training.recipe import Recipe, Stream, random_for
from resrun.training.splitting import LEAST_HELD_OUT, MOST_HELD_OUT, Split, split, split_off_unseen

log = logging.getLogger("resrun")

VAL_SPLIT = 0.2  # twice a training run's, as a difference between two models needs more images
COMPARED_SHARE, LEAST_COMPARED, MOST_COMPARED = 0.2, 100, 5000  # of the unlabelled images


@dataclass(frozen=True)
class Images:
    sides: Split  # of the labelled images, for the candidates' runs
    to_learn: Samples | None  # unlabelled
    labelled: Samples | None  # to compare on
    unlabelled: Samples | None  # to compare on
    has_every_class: bool  # whether the training images do

    @property
    def compared(self) -> Sequence[str]:
        return Chained(*(each.paths if each else () for each in (self.labelled, self.unlabelled)))


def require_known_history(original: Network, has_val: bool, val_split: float | None) -> None:
    """Refuse a model that may have been trained on DATA without saying on which images."""
    if not (
        original.trained_images or has_val or val_split is not None or len(original.classes) == imagenet.CLASS_COUNT
    ):
        raise DataError(
            f"{original.name} does not record which images it was trained on, and those cannot judge it. "
            f"Give --val with images that it has not seen, or --val-split {VAL_SPLIT} if it has seen none of DATA"
        )


def _is_seen(samples: Samples, original: Network) -> NDArray[np.bool_]:
    """The original is compared as it was before its head learned from its held-out images, so those do not count."""
    assert samples.digests is not None
    held_out = original.refit.images if original.refit else TrainedImages()
    return original.trained_images.may_include(samples.digests) & ~held_out.may_include(samples.digests)


def divide(given: list[Samples], unlabelled: Samples | None, original: Network, recipe: Recipe) -> Images:
    """`given` is [data] or [data, val]. Raises DataError if no images are left to compare on."""
    if len(given) == 2:
        validation = given[1].take(np.flatnonzero(~_is_seen(given[1], original)))
        if seen := len(given[1]) - len(validation):
            log.warning("Not compared on: %s that the model was trained on.", counted(seen, "validation image"))
        is_enough = len(validation) >= LEAST_HELD_OUT
        sides = split([given[0], validation], recipe, TrainedImages()) if is_enough else None
    else:
        sides = split_off_unseen(given[0], recipe, _is_seen(given[0], original))
    random = random_for(recipe.seed, Stream.UNLABELLED)
    labelled = at_most(sides.validation, MOST_HELD_OUT, random) if sides and sides.validation else None
    is_compared = np.zeros(len(unlabelled or ()), bool)
    if unlabelled:
        unseen = random.permutation(np.flatnonzero(~_is_seen(unlabelled, original)))
        count = min(MOST_COMPARED, max(LEAST_COMPARED, round(COMPARED_SHARE * len(unlabelled))))
        is_compared[unseen[:count]] = len(unseen) >= count
    if len(labelled or ()) < LEAST_HELD_OUT and not is_compared.any():
        raise DataError(
            f"too few of the images are new to {original.name}, so no other model can be compared with it. "
            f"Give --val with {LEAST_HELD_OUT} or more that it has not seen, or --unlabelled with {LEAST_COMPARED}"
        )
    if not (sides and labelled):
        log.warning("No labelled images are new to %s, so only a teacher can estimate the loss.", original.name)
        sides = split(given[:1], replace(recipe, val_split=VAL_SPLIT / 2), TrainedImages())
    to_learn, compared = (unlabelled and unlabelled.take(np.flatnonzero(rows)) for rows in (~is_compared, is_compared))
    missing = int((sides.training.counts(len(original.classes)) == 0).sum())
    if missing:
        log.warning("No training image is of %d of the model's classes, so their accuracy is not measured.", missing)
    return Images(sides, to_learn or None, labelled, compared or None, not missing)
