"""Checks before scoring: leave out images that the model was trained on, and refuse if many cannot be read."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.problems import quoted
from resrun.errors import DataError
from resrun.evaluation.samples import Samples
from resrun.models.network import Network
from resrun.models.trained_images import Digests, digest_of
from resrun.runtime.observer import Observer
from resrun.system.pool import ordered_map
from resrun.system.text import counted

log = logging.getLogger("resrun")

MOST_UNREADABLE_SHARE = 0.1


def digests_of(paths: Sequence[str], threads: int, observer: Observer) -> Digests:
    digests = ordered_map(digest_of, paths, threads, 4 * threads)
    return np.fromiter(observer.over("reading images", digests, len(paths)), np.uint64)


def without_trained(
    samples: Samples, network: Network, threads: int, observer: Observer, name: str = "the model"
) -> Samples:
    if not network.trained_images:
        if network.ood:  # as an ONNX export, or a model of 0.1.0
            log.warning("The file of %s does not record its training images. Scoring any inflates the accuracy.", name)
        return samples
    digests = digests_of(samples.paths, threads, observer)
    return without_seen(samples, network.trained_images.may_include(digests), f"that {name} was trained on")


def without_seen(samples: Samples, seen: NDArray[np.bool_], cause: str) -> Samples:
    """The samples without the `seen` ones, with a warning. Raises DataError if none is left."""
    if seen.all():
        raise DataError(
            f"every image to score on is one {cause}, so the accuracy would be inflated. "
            "Give other images, or score these anyway with --include-trained"
        )
    if count := int(seen.sum()):
        first = quoted(samples.paths[int(seen.argmax())])
        log.warning("Not scored: %s %s, such as %s.", counted(count, "image"), cause, first)
    return samples.take(np.flatnonzero(~seen)) if count else samples


def refuse_unreadable(samples: Samples, readable: NDArray[np.bool_], classes: Sequence[str], least: int) -> None:
    """Raise if over a tenth of the images are unreadable, or all of a class that has at least `least` images."""
    if readable.all():
        return
    first, count = quoted(samples.paths[int(readable.argmin())]), int((~readable).sum())
    remedy = "Repair those files, or remove them from the data set"
    if count > max(1, MOST_UNREADABLE_SHARE * len(samples)) or count == len(samples):
        raise DataError(f"{count:,} of {counted(len(samples), 'image')} cannot be read, such as {first}. {remedy}")
    before, after = (each.counts(len(classes)) for each in (samples, samples.take(np.flatnonzero(readable))))
    for index in np.flatnonzero((before >= least) & (after == 0)):
        raise DataError(f"no image of the class {quoted(classes[int(index)])} can be read. {remedy}")
