"""What a report keeps of the results as they stream by: counts of them all, and a bounded choice of images."""

import hashlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.report.sample import TopItems, round_robin

MOST_PICTURES = 1000
MOST_NOTABLE = 100
MOST_PREDICTIONS, MOST_LABELS = 5, 10
BANDS = 20  # of confidence
# More than are shown, since only at the end is it known which groups are the largest.
CANDIDATES = 3000
# Enough for candidates whose paths are all as long as the system allows, and for the page's tables.
WORKING_BYTES = 24_000_000

Cell = tuple[int | None, int, bool]


class TalliedImage(NamedTuple):
    number: int  # its place among the job's readable images
    path_hash: bytes  # a hash of the path, which gives the same random order in every run
    raw_path: bytes  # as text, one emoji would make every character take four bytes
    predictions: tuple[tuple[int, float], ...]  # (class, probability), the likeliest first
    flagged: bool  # a mistake, or unsure
    label: int | None = None
    label_probability: float = 0.0
    labels: tuple[int, ...] | None = None  # multi-label only. `label` is then the least likely of them

    @property
    def path(self) -> str:
        return self.raw_path.decode("utf-8", "surrogatepass")

    @property
    def predicted(self) -> int:
        return self.predictions[0][0]

    @property
    def confidence(self) -> float:
        return self.predictions[0][1]

    @property
    def band(self) -> int:
        return min(int(self.confidence * BANDS), BANDS - 1)

    @property
    def cell(self) -> Cell:
        return self.label, self.predicted, self.flagged


class Tally:
    """Counts a report's results, and samples images to show. Notable ones are confident mistakes, or least sure."""

    def __init__(self, classes: int) -> None:
        self.images = 0
        # Both have a row for the plain images and one for the flagged.
        self.predicted = np.zeros((2, classes), np.int64)
        self.bands = np.zeros((2, BANDS), np.int64)
        # A large cell is likely to have an image early in the random order, so it is the small cells that drop out.
        self._candidates = TopItems[TalliedImage](
            CANDIDATES, lambda all: round_robin(all, attrgetter("cell"), _random_order)
        )
        self._notable = TopItems[TalliedImage](MOST_NOTABLE, lambda all: sorted(all, key=_notability))

    @property
    def most_bytes(self) -> int:
        return WORKING_BYTES + 3 * self.predicted.nbytes

    @property
    def flagged(self) -> int:
        return int(self.bands[1].sum())

    def add_classified(self, path: str, predictions: Sequence[tuple[int, float]], unsure: bool) -> None:
        self._notable.add(self._add(path, predictions, unsure))

    def add_scored(self, path: str, label: int, probabilities: NDArray[np.float64]) -> None:
        best = np.argsort(-probabilities, kind="stable")[:MOST_PREDICTIONS].tolist()
        predictions = [(index, float(probabilities[index])) for index in best]
        entry = self._add(path, predictions, best[0] != label, label, float(probabilities[label]))
        if entry.flagged:
            self._notable.add(entry)

    def add_tagged(
        self, path: str, multi_hot: NDArray[np.bool_], probabilities: NDArray[np.float64], chosen: NDArray[np.bool_]
    ) -> None:
        """Add a multi-label image. It counts as a mistake unless `chosen` equals its labels exactly."""
        order = np.argsort(-probabilities, kind="stable")
        predictions = [(index, float(probabilities[index])) for index in order[:MOST_PREDICTIONS].tolist()]
        labels = tuple(order[multi_hot[order]].tolist())
        least = labels[-1] if labels else predictions[0][0]
        is_mistake = bool((multi_hot != chosen).any())
        entry = self._add(path, predictions, is_mistake, least, float(probabilities[least]), labels[:MOST_LABELS])
        self.predicted[int(entry.flagged), entry.predicted] -= 1  # each chosen class counts instead
        self.predicted += chosen & multi_hot, chosen & ~multi_hot
        if entry.flagged:
            self._notable.add(entry)

    def _add(
        self,
        path: str,
        predictions: Sequence[tuple[int, float]],
        flagged: bool,
        label: int | None = None,
        label_probability: float = 0.0,
        labels: tuple[int, ...] | None = None,
    ) -> TalliedImage:
        raw = path.encode("utf-8", "surrogatepass")
        path_hash = hashlib.blake2b(raw, digest_size=8).digest()
        entry = TalliedImage(
            self.images,
            path_hash,
            raw,
            tuple(predictions[:MOST_PREDICTIONS]),
            flagged,
            label,
            label_probability,
            labels,
        )
        self.images += 1
        self.predicted[int(flagged), entry.predicted] += 1
        self.bands[int(flagged), entry.band] += 1
        self._candidates.add(entry)
        return entry

    def notable(self) -> list[TalliedImage]:
        return self._notable.items()

    def chosen(self, size_of: Callable[[TalliedImage], int]) -> list[TalliedImage]:
        """The images to show: the notable ones, then equally from each confusion cell, largest `size_of` first.

        Flagged images and plain ones take turns, until one kind runs out.
        """
        notable = {entry.number: entry for entry in self.notable()}
        spread = round_robin(self._candidates.items(), attrgetter("cell"), lambda e: (-size_of(e), _random_order(e)))
        queue = {**notable, **{entry.number: entry for entry in spread}}
        place = {number: place for place, number in enumerate(queue)}
        shared = round_robin(queue.values(), attrgetter("flagged"), lambda entry: place[entry.number])
        return sorted(shared[:MOST_PICTURES])


def _random_order(entry: TalliedImage) -> tuple[bytes, int]:
    return entry.path_hash, entry.number


def _notability(entry: TalliedImage) -> tuple[float, float, int]:
    return entry.confidence if entry.label is None else -entry.confidence, entry.label_probability, entry.number
