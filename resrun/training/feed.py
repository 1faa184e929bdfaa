"""Checking training images, and turning them into batches."""

import logging
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.augment import Augmentation, augmented_pixels
from resrun.data.images.copies import HASH, Hashes, picture_hash
from resrun.data.images.decode import ImageTooLargeError
from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.backend import Array
from resrun.engine.ledger import Ledger
from resrun.errors import BudgetError, DataError, ImageError
from resrun.evaluation.samples import Rows, Samples, Unreadable
from resrun.evaluation.unseen import digests_of, refuse_unreadable
from resrun.runtime.answers import embedder
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, NotFiniteError, load_pixel_kernels
from resrun.runtime.session import Session
from resrun.system.counting import ceil_div
from resrun.system.pool import ordered_map
from resrun.system.text import printable
from resrun.training.feature_cache import FeatureCache
from resrun.training.recipe import Stream, random_for

log = logging.getLogger("resrun")

MOST_NAMED = 50
# Each value is held as a byte in up to three batches (prefetched, current and previous), and once as a float.
BYTES_PER_VALUE = 3 + 4

_Outcome = tuple[int, bytes, Array | None] | ImageError  # the bytes that decoding takes, a hash, and any features


@dataclass(frozen=True)
class Checked:
    samples: Samples
    decode_bytes: int  # the most that one image takes
    largest: str  # that image


def check_images(
    samples: Samples, session: Session, observer: Observer, left_out: Unreadable, least: int, cache: FeatureCache | None
) -> Checked:
    """Decode every image once, so that a bad one is named now and not hours into training.

    Raises if an image does not fit in the budget, since memory must never change the data set. Also raises if a class
    of at least `least` images has none that can be read.

    With a `cache`, it also runs the decoded images and keeps their features. They need no room to be decoded again.
    """
    budget, threads, ranks = session.budget, session.runtime.threads, session.runtime.ranks
    ledger, plain = Ledger(budget.room, 1), Augmentation(None, False)
    load_pixel_kernels(session)

    def check(path: str) -> _Outcome:
        sizes = []

        def reserve(size: int) -> AbstractContextManager[object]:
            sizes.append(size)
            budget.require(size, "that", "Give more memory, or make the image smaller.")
            return ledger.borrow(size)

        try:
            pixels = augmented_pixels(path, session.network.preprocessing, plain, np.random.default_rng(0), reserve)
        except ImageError as error:
            return type(error)(error.name, error.cause)
        return max(sizes), picture_hash(pixels), None

    def work(_: object, paths: Iterable[str]) -> Iterable[_Outcome]:
        if not cache:
            return ordered_map(check, paths, threads, 4 * threads)
        predictor = embedder(session, ImageOptions(session.network.preprocessing))[0]
        return (each for _, each in predictor.map_here(paths, lambda pixels, row: (0, picture_hash(pixels), row)))

    readable, hashes, largest = ranks.lead(
        lambda: _summarise_checks(samples, ranks.map(work, None, samples.paths, threads), observer, left_out, cache),
        work,
    )
    refuse_unreadable(samples, readable, session.network.classes, least)
    digests = ranks.lead(lambda: digests_of(samples.paths, threads, observer))
    samples = replace(samples, hashes=hashes, digests=digests)
    return Checked(samples if readable.all() else samples.take(np.flatnonzero(readable)), *largest)


def _summarise_checks(
    samples: Samples, outcomes: Iterable[_Outcome], observer: Observer, left_out: Unreadable, cache: FeatureCache | None
) -> tuple[NDArray[np.bool_], Hashes, tuple[int, str]]:
    """Which images can be read, their hashes, and the one that takes the most bytes."""
    readable, unreadable, largest = np.ones(len(samples), bool), 0, (0, "")
    hashes = np.zeros(len(samples), HASH)
    task = "computing features" if cache else "checking images"
    for row, outcome in enumerate(observer.over(task, outcomes, len(samples))):
        if isinstance(outcome, ImageTooLargeError):
            raise BudgetError(str(outcome))
        if isinstance(outcome, ImageError):
            readable[row], unreadable = False, unreadable + 1
            left_out.add(outcome.name, outcome.cause)
            if unreadable <= MOST_NAMED:
                log.warning("leaving out %s", outcome)
        else:
            size, hashes[row] = outcome[0], np.frombuffer(outcome[1], HASH)[0]
            if size > largest[0]:
                largest = size, samples.paths[row]
            if cache and samples.ids is not None and (features := outcome[2]) is not None:
                if not np.isfinite(features).all():
                    raise NotFiniteError("the model gives features that are not finite: its weights are damaged")
                cache.add(samples.ids[row], features)
    if unreadable == len(samples):
        raise DataError(f"none of the {unreadable:,} images can be read. The last is {printable(str(outcome))}")
    if unreadable:
        log.warning("%s of %s images cannot be read, and are left out.", f"{unreadable:,}", f"{len(samples):,}")
    return readable, hashes, largest


@dataclass(frozen=True)
class Feed:
    """The training data loader. A batch depends only on the seed and its position, so a resumed run repeats it.

    `share` is the range of each batch that this rank loads, which may be empty.
    """

    samples: Samples
    preprocessing: Preprocessing
    augmentation: Augmentation
    batch_size: int
    seed: int
    threads: int
    decode_bytes: int
    share: range

    @property
    def steps(self) -> int:
        return ceil_div(len(self.samples), self.batch_size)

    def batches(
        self, epoch: int, first_step: int, size: int
    ) -> Generator[tuple[list[NDArray[np.uint8]], Rows], None, None]:
        """Yield each batch's augmented images, as uint8 squares of `size`, and their rows in `samples`."""
        # The last batch is filled from the start of the shuffle, since BatchNorm is unstable on very few images.
        order = np.resize(
            random_for(self.seed, Stream.ORDER, epoch).permutation(len(self.samples)), (self.steps, self.batch_size)
        )
        ledger, preprocessing = Ledger(self.decode_bytes, 1), self.preprocessing.adjusted(size)

        def load(place: int) -> NDArray[np.uint8]:
            path, random = self.samples.paths[int(order.flat[place])], random_for(self.seed, Stream.VIEW, epoch, place)
            return augmented_pixels(path, preprocessing, self.augmentation, random, ledger.borrow)

        places = (step * self.batch_size + place for step in range(first_step, self.steps) for place in self.share)
        count = len(self.share)
        with closing(ordered_map(load, places, self.threads, count)) as images:
            for rows in order[first_step:, self.share.start : self.share.stop]:
                yield list(islice(images, count)), rows


def even_batch_size(images: int, most: int) -> int:
    """The batch size that gives as many steps as `most` does, with the fewest images repeated to fill the last."""
    return ceil_div(images, ceil_div(images, most))
