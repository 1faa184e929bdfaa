"""What a report keeps of the results as they stream by: counts of them all, and a bounded choice of images."""

import hashlib
from array import array
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from resrun.evaluation.changes import Difference
from resrun.models.results import Reason
from resrun.report.sample import TopItems, round_robin
from resrun.report.text import shown_text

MOST_PICTURES = 1000
MOST_NOTABLE, MOST_CHANGED = 100, 400  # these fit in half of the pictures, which is what mistakes are sure to get
MOST_PREDICTIONS, MOST_TAGS_SHOWN = 5, 10
MOST_TAGS = 100  # of one image, by which the filters find its picture
BANDS = 20  # of confidence
# More than are shown, since only at the end is it known which groups are the largest.
CANDIDATES = 3000
# Enough for candidates whose paths are all as long as the system allows, and for the page's tables.
WORKING_BYTES, WORKING_BYTES_OF_TAGS = 24_000_000, 6_000_000

PLAIN, MISTAKE = "plain", "mistake"
OUTCOMES: tuple[str, ...] = PLAIN, MISTAKE, *get_args(Reason)


class TalliedImage(NamedTuple):
    number: int  # its place among the job's readable images
    path_hash: bytes  # a hash of the path, which gives the same random order in every run
    raw_path: bytes  # as text, one emoji would make every character take four bytes
    predictions: tuple[tuple[int, float], ...]  # (class, probability), the likeliest first
    outcome: str
    answers: Sequence[int]  # the classes that it counts under: the likeliest, or all of its tags
    labels: Sequence[int] = ()
    label: int | None = None  # its only label; or, with several, the class that the model is most wrong about
    label_probability: float = 0.0
    difference: Difference | None = None  # from the model of --against

    @property
    def path(self) -> str:
        return self.raw_path.decode("utf-8", "surrogatepass")

    @property
    def flagged(self) -> bool:
        """Whether it is a mistake, or unsure."""
        return self.outcome != PLAIN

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
    def cell(self) -> Hashable:
        return self.label, self.outcome, *self.answers[:3]

    @property
    def mapped_classes(self) -> tuple[int, ...]:
        """The classes whose activation maps it shows."""
        if self.flagged and self.label is not None and self.label != self.predicted:
            return self.predicted, self.label
        return (self.predicted,)


class Tally:
    """Counts a report's results, and samples images to show. Notable ones are confident mistakes, or least sure.

    Only a multi-label model has `thresholds`, one for each class.
    """

    def __init__(self, classes: int, thresholds: NDArray[np.float64] | None = None) -> None:
        self.images, self.thresholds = 0, thresholds
        # These have a row for each of the OUTCOMES.
        self.predicted, self.labelled = np.zeros((2, len(OUTCOMES), classes), np.int64)
        self.bands = np.zeros((len(OUTCOMES), BANDS), np.int64)
        self.right = np.zeros(classes, np.int64)  # both labelled and predicted
        # A large cell is likely to have an image early in the random order, so it is the small cells that drop out.
        self._candidates = TopItems[TalliedImage](
            CANDIDATES, lambda all: round_robin(all, attrgetter("cell"), _random_order)
        )
        self._notable = TopItems[TalliedImage](MOST_NOTABLE, lambda all: sorted(all, key=self._notability))
        self._changed = TopItems[TalliedImage](
            MOST_CHANGED, lambda all: round_robin(all, _kind_of_change, _random_order)
        )

    @property
    def multi_label(self) -> bool:
        return self.thresholds is not None

    @property
    def most_bytes(self) -> int:
        return WORKING_BYTES + WORKING_BYTES_OF_TAGS * self.multi_label + 3 * self.predicted.nbytes

    @property
    def outcomes(self) -> dict[str, int]:
        return dict(zip(OUTCOMES, self.bands.sum(1).tolist(), strict=True))

    @property
    def flagged(self) -> int:
        return self.images - self.outcomes[PLAIN]

    def add_classified(self, path: str, predictions: Sequence[tuple[int, float]], reason: Reason | None) -> None:
        """An image counts under its likeliest class, or under each tag, as in the job's other outputs."""
        tags = [] if self.thresholds is None else [k for k, p in predictions if p >= self.thresholds[k]]
        shown = predictions[: MOST_TAGS_SHOWN if self.multi_label else MOST_PREDICTIONS]
        self._add(path, shown, reason or PLAIN, tags or [predictions[0][0]])

    def add_scored(
        self, path: str, label: Any, probabilities: NDArray[np.float64], difference: Difference | None = None
    ) -> None:
        """`label` is a class, or a multi-hot row. Then the image is a mistake unless its tags equal it exactly."""
        order = np.argsort(-probabilities, kind="stable")
        if self.thresholds is None:
            shown, answers, labels = order[:MOST_PREDICTIONS], [int(order[0])], [label]
        else:
            shown, answers, labels, label = _tags(order, label, probabilities >= self.thresholds, probabilities)
        predictions = [(index, float(probabilities[index])) for index in shown.tolist()]
        outcome = PLAIN if answers == labels else MISTAKE
        self._add(
            path,
            predictions,
            outcome,
            answers,
            labels,
            label,
            float(probabilities[label]),
            difference and _bounded(difference),
        )

    def _add(
        self,
        path: str,
        predictions: Sequence[tuple[int, float]],
        outcome: str,
        answers: Sequence[int],
        labels: Sequence[int] = (),
        label: int | None = None,
        label_probability: float = 0.0,
        difference: Difference | None = None,
    ) -> None:
        raw, row = path.encode("utf-8", "surrogatepass"), OUTCOMES.index(outcome)
        entry = TalliedImage(
            self.images,
            hashlib.blake2b(raw, digest_size=8).digest(),
            raw,
            tuple(predictions),
            outcome,
            array("I", answers[:MOST_TAGS]),
            array("I", labels[:MOST_TAGS]),
            label,
            label_probability,
            difference,
        )
        self.images += 1
        self.bands[row, entry.band] += 1
        for counts, indices in (self.predicted[row], answers), (self.labelled[row], labels):
            for index in indices:
                counts[index] += 1
        for index in set(answers).intersection(labels):
            self.right[index] += 1
        self._candidates.add(entry)
        if entry.flagged or label is None:
            self._notable.add(entry)
        if difference:
            self._changed.add(entry)

    def _notability(self, entry: TalliedImage) -> tuple[float, float, int]:
        if entry.label is None:
            return entry.confidence, 0, entry.number
        if self.multi_label:
            return -abs(entry.label_probability - (entry.label in entry.labels)), 0, entry.number
        return -entry.confidence, entry.label_probability, entry.number

    def notable(self) -> list[TalliedImage]:
        return self._notable.items()

    def chosen(self, size_of: Callable[[TalliedImage], int]) -> list[TalliedImage]:
        """The images to show: the notable and the changed, then equally from each cell, largest `size_of` first.

        Flagged images and plain ones take turns, until one kind runs out.
        """
        spread = round_robin(self._candidates.items(), attrgetter("cell"), lambda e: (-size_of(e), _random_order(e)))
        queue = {entry.number: entry for entry in (*self.notable(), *self._changed.items(), *spread)}
        place = {number: place for place, number in enumerate(queue)}
        shared = round_robin(queue.values(), attrgetter("flagged"), lambda entry: place[entry.number])
        return sorted(shared[:MOST_PICTURES])


def _tags(
    order: NDArray[np.intp], true: NDArray[np.bool_], chosen: NDArray[np.bool_], probabilities: NDArray[np.float64]
) -> tuple[NDArray[np.intp], list[int], list[int], int]:
    """A multi-label image's classes to show, its tags, its labels, and the class that it is most wrong about."""
    # The likeliest class, then the errors from the worst, then the right tags: a card has room for only so many.
    urgency = np.where(true != chosen, 1 + np.abs(true - probabilities), true)
    worst = int(order[urgency[order].argmax()])
    urgency[order[0]] = np.inf
    ranked = order[np.argsort(-urgency[order], kind="stable")]
    shown = ranked[: np.clip(np.count_nonzero(urgency), MOST_PREDICTIONS, MOST_TAGS_SHOWN)]
    return order[np.isin(order, shown)], ranked[chosen[ranked]].tolist(), ranked[true[ranked]].tolist(), worst


def _bounded(difference: Difference) -> Difference:
    before, change, fixed, broken = difference
    return Difference(shown_text(before), change, fixed[:MOST_TAGS], broken[:MOST_TAGS])


def _kind_of_change(entry: TalliedImage) -> Hashable:
    assert entry.difference
    return entry.difference.change, entry.difference.fixed[:1], entry.difference.broken[:1]


def _random_order(entry: TalliedImage) -> tuple[bytes, int]:
    return entry.path_hash, entry.number
