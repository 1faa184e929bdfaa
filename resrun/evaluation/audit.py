"""Auditing a labelled data set: likely wrong labels, duplicates, validation leaks and outliers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.copies import BITS, HASH, Hashes, bits_apart, originals, picture_hash
from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError
from resrun.evaluation.features import FeatureFile, feature_file
from resrun.evaluation.ood import distances_of, fit_ood_statistics
from resrun.evaluation.regression import PENALTY, Regression, affordable_passes, regression_bytes
from resrun.evaluation.samples import Rows, Samples, stratified_order
from resrun.models.ood import unit_rows
from resrun.models.results import Finding
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.runtime.answers import embedder, features_of
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, NotFiniteError, Predictor
from resrun.runtime.session import Session
from resrun.system.text import printable, some_of

log = logging.getLogger("resrun")

FOLDS, FOLDS_OF_FEW, FEW = 5, 10, 2000  # cross-validation folds; a data set of at most FEW images gets more
MOST_FITTED = 20_000  # images. More would cost time, and hardly improve a linear head
FITTING_SHARE = 0.2  # the cost of fitting all the folds, as a fraction of computing the features
SMOOTHING = 0.15
# To be judged, a class needs half as many distinct images as a typical class, clipped to these bounds. With fewer, the
# linear probe disputes 40% to 90% of the class's correct labels, against about 20% in a large class.
LEAST_OF_CLASS = 5, 15
STRAY_DEVIATIONS = 2.3
ROW_BYTES = 500  # for each image: its hash, its scores, and perhaps a finding


@dataclass(frozen=True)
class _ReadImages:
    samples: Samples  # those that could be read
    hashes: Hashes
    unreadable: list[Finding]


@dataclass(frozen=True)
class Auditor:
    session: Session
    observer: Observer

    def findings(
        self, samples: Samples, classes: Sequence[str], val: Samples | None, val_classes: Sequence[str]
    ) -> list[Finding]:
        """All findings, grouped by kind, with the most confident first in each group."""
        session, options = self.session, ImageOptions(self.session.network.preprocessing)
        width, threads = features_of(session.network, options)[1], session.runtime.threads
        session.reserve("rows", ROW_BYTES * (len(samples) + len(val or ())))

        def require_room(each: Session) -> None:
            judging = regression_bytes(len(classes), width, threads)
            each.budget.require(judging, "judging the labels", "Fewer classes need less.")
            embedder(each, options)[0].schedule(len(samples))

        session.fit(require_room)
        predictor = embedder(session, options)[0]
        if plan := predictor.memory_plan(len(samples)):
            self.observer.planned(plan)
        with feature_file(None, width, threads) as features:
            seen = self._read_images(
                samples, classes, self._embed_and_hash(predictor, samples, features), "looking at images"
            )
            pictures = (
                each if isinstance(each, ImageError) else picture_hash(each)
                for each in predictor.pixels(val.paths if val else ())
            )
            held = self._read_images(val, val_classes, pictures, "looking at validation images") if val else None
            session.release()
            first = originals(seen.hashes)
            wrong, strays = self._wrong_labels_and_outliers(features, seen.samples, classes, first)
        kinds = wrong, _duplicates(seen, classes, first), _leaks(seen, classes, held, val_classes), strays
        unreadable = seen.unreadable + (held.unreadable if held else [])
        return [each for kind in (*kinds, unreadable) for each in sorted(kind, key=lambda each: -each.score)]

    def _embed_and_hash(
        self, predictor: Predictor, samples: Samples, features: FeatureFile
    ) -> Iterator[bytes | ImageError]:
        for _, outcome in predictor.map_here(samples.paths, lambda pixels, row: (picture_hash(pixels), row)):
            if not isinstance(outcome, ImageError):
                if not np.isfinite(outcome[1]).all():
                    raise NotFiniteError(f"{self.session.name} gives features that are not finite")
                features.append(_power_normalised(outcome[1]))
            yield outcome if isinstance(outcome, ImageError) else outcome[0]

    def _read_images(
        self, samples: Samples, classes: Sequence[str], outcomes: Iterator[bytes | ImageError], task: str
    ) -> _ReadImages:
        hashes, readable, unreadable = bytearray(), np.ones(len(samples), bool), []
        for row, outcome in enumerate(self.observer.over(task, outcomes, len(samples))):
            if isinstance(outcome, ImageError):
                readable[row] = False
                unreadable.append(Finding(samples.paths[row], classes[samples.labels[row]], "unreadable", 1.0))
                log.warning("%s", printable(f"{samples.paths[row]}: {outcome.cause}"))
            else:
                hashes += outcome
        if not hashes:
            raise DataError(f"none of the {len(samples):,} images can be read")
        return _ReadImages(samples.take(np.flatnonzero(readable)), np.frombuffer(hashes, HASH), unreadable)

    def _wrong_labels_and_outliers(
        self, features: FeatureFile, samples: Samples, classes: Sequence[str], first: Rows
    ) -> tuple[list[Finding], list[Finding]]:
        """Wrong labels and outliers, by cross-validation. Copies share a fold, so no probe can memorise a label."""
        labels, network = samples.labels, self.session.network
        distinct = np.flatnonzero(first == np.arange(len(first)))
        order = distinct[stratified_order(labels[distinct], np.random.default_rng(0))]
        folds, fitted = np.zeros(len(first), np.intp), np.zeros(len(first), bool)
        count = FOLDS_OF_FEW if len(order) <= FEW else FOLDS
        folds[order[np.argsort(labels[order], kind="stable")]] = np.arange(len(order)) % count
        folds, fitted[order[: max(MOST_FITTED, FOLDS * len(classes))]] = folds[first], True
        share = FITTING_SHARE / count * len(first) / fitted.sum()
        passes = affordable_passes(network.graph, network.preprocessing.shape, len(classes), features.width, share)
        # A strongly regularised probe fits few wrong labels, but needs many images of each class.
        penalty = PENALTY * float(np.clip(np.sqrt(len(order) / len(classes) / 6), 1, 4))
        margins, predicted, distances = np.zeros(len(first)), labels.copy(), np.zeros(len(first))
        with (
            feature_file(None, features.width, features.threads) as some,
            self.observer.working("judging labels", len(first)) as advance,
        ):
            for rows in features.map(lambda _, x: x, fitted):
                some.append(rows)
            for fold in np.unique(folds) if len(order) > 1 else ():
                judged, others = folds == fold, folds[fitted] != fold
                # Classes are weighted equally, or the probe would dispute every image of a small class.
                weights = others / np.bincount(labels[fitted], others).clip(1)[labels[fitted]]
                problem = Regression(some, labels[fitted], weights, len(classes), SMOOTHING, SINGLE_LABEL, penalty)
                for _ in islice(problem.passes(), passes):
                    pass
                margins[judged], predicted[judged] = _margins(features, judged, labels, *problem.weight_and_bias)
                if ood := fit_ood_statistics(some, labels[fitted], others):
                    distances[judged] = distances_of(ood, features, judged)
                advance(int(judged.sum()))

        def found(row: np.intp, kind: str, score: float, suggested: str = "") -> Finding:
            return Finding(samples.paths[int(row)], classes[labels[row]], kind, round(float(score), 4), suggested)

        can_judge = _can_be_judged(labels[distinct], classes)[labels]
        margins, z_scores = margins * can_judge, _robust_z_scores(distances) * can_judge
        wrong = [found(row, "label", margins[row], classes[predicted[row]]) for row in np.flatnonzero(margins > 0)]
        return wrong, [
            found(row, "stray", 1 - 1 / z_scores[row]) for row in np.flatnonzero(z_scores > STRAY_DEVIATIONS)
        ]


def _can_be_judged(labels: Rows, classes: Sequence[str]) -> NDArray[np.bool_]:
    """For each class, whether it has enough distinct images to be judged. Warns of the classes that do not."""
    sizes = np.bincount(labels, minlength=len(classes))
    least = int(np.clip(np.median(sizes[labels]) // 2, *LEAST_OF_CLASS))
    if small := [f"{name} ({size})" for name, size in zip(classes, sizes, strict=True) if size < least]:
        log.warning(
            "These classes are too small to judge, so no wrong label or stray is reported in them: %s. "
            "Each needs %d different images.",
            printable(some_of(small, 20)),
            least,
        )
    return np.asarray(sizes >= least)


def _power_normalised(row: Array) -> Array:
    """Signed square roots, then L2 normalisation, so that a few large features cannot dominate."""
    return unit_rows(np.copysign(np.sqrt(np.abs(row)), row).ravel())


def _margins(
    features: FeatureFile, judged: NDArray[np.bool_], labels: Rows, weight: Array, bias: Array
) -> tuple[Array, Rows]:
    """For each judged image: the top class's margin over its label, squashed to 0..1, and the top class."""

    def of_chunk(rows: Rows, x: Array) -> tuple[Array, Rows]:
        logits = x @ weight.T + bias
        return np.tanh((logits.max(1) - logits[np.arange(len(rows)), labels[rows]]) / 2), logits.argmax(1)

    margins, predicted = zip(*features.map(of_chunk, judged, len(bias)), strict=True)
    return np.concatenate(margins), np.concatenate(predicted)


def _robust_z_scores(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Robust z-scores of the log distances, from the median and the median absolute deviation."""
    if not distances.all():
        return np.zeros_like(distances)
    logs = np.log(distances) - np.median(np.log(distances))
    return np.asarray(logs / max(0.05, 1.4826 * np.median(np.abs(logs))))


def _copy_finding(
    kind: str,
    seen: _ReadImages,
    classes: Sequence[str],
    row: int,
    other: _ReadImages,
    other_classes: Sequence[str],
    other_row: int,
) -> Finding:
    """The finding that an image is a copy of another. If their labels differ, it suggests the other's label."""
    label, other_label = classes[seen.samples.labels[row]], other_classes[other.samples.labels[other_row]]
    score = 1 - 2 * int(bits_apart(seen.hashes[row], other.hashes[other_row])) / BITS
    return Finding(
        seen.samples.paths[row],
        label,
        kind,
        round(max(0, score), 4),
        other_label * (other_label != label),
        other.samples.paths[other_row],
    )


def _duplicates(seen: _ReadImages, classes: Sequence[str], first: Rows) -> list[Finding]:
    rows = np.flatnonzero(first != np.arange(len(first))).tolist()
    return [_copy_finding("duplicate", seen, classes, row, seen, classes, first[row]) for row in rows]


def _leaks(
    seen: _ReadImages, classes: Sequence[str], held: _ReadImages | None, held_classes: Sequence[str]
) -> list[Finding]:
    """A finding for each training image (`seen`) that is a near-duplicate of a validation image (`held`)."""
    if not held:
        return []
    first = originals(np.concatenate([held.hashes, seen.hashes]))[len(held.hashes) :]
    return [
        _copy_finding("leak", seen, classes, row, held, held_classes, first[row])
        for row in np.flatnonzero(first < len(held.hashes)).tolist()
    ]
