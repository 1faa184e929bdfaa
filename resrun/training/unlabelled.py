"""Checking the images that have no labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from resrun.data.images.copies import originals
from resrun.evaluation.samples import Samples, Unreadable
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.system.text import counted
from resrun.training.feed import Checked, check_images

log = logging.getLogger("resrun")


def check_unlabelled(
    paths: Sequence[str], labelled: Sequence[Samples], session: Session, observer: Observer, left_out: Unreadable
) -> Checked:
    """The readable images, each picture once, without those that repeat a `labelled` image. Their labels are 0.

    A copy of a validation image would inflate the accuracy, and a training image has a better label already.
    """
    first = 1 + max(int(each.ids.max()) for each in labelled if each.ids is not None)
    samples = Samples(paths, np.zeros(len(paths), np.int64), ids=np.arange(first, first + len(paths)))
    checked = check_images(samples, session, observer, left_out, len(paths) + 1, None)
    hashes = np.concatenate([each.hashes for each in (*labelled, checked.samples) if each.hashes is not None])
    count = len(hashes) - len(checked.samples)
    repeated = originals(hashes)[count:] - count
    is_first = repeated == np.arange(len(repeated))
    if not is_first.all():
        of_labelled = int((repeated < 0).sum())
        log.info(
            "Left out of the unlabelled images: %s of labelled ones, and %s of each other.",
            counted(of_labelled, "duplicate"),
            f"{int((~is_first).sum()) - of_labelled:,}",
        )
    return replace(checked, samples=checked.samples.take(np.flatnonzero(is_first)))
