"""How much accuracy a candidate loses, with its uncertainty, from both models' answers on the same images.

Accuracy is each image's F1 between the predicted and the true classes. With one label for each image, that is top-1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Z = 1.96  # for a 95% interval
TEACHER_BIAS = 0.015  # how far a teacher's verdict is expected to be from the labels', as a standard deviation

Decisions = Sequence[tuple[int, ...]]  # the classes that a model gives each image


class Loss(NamedTuple):
    """As fractions. A negative loss is a gain."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Evidence:
    """What is known of the compared images. The labelled ones come first."""

    labels: NDArray[np.bool_]  # (labelled images, classes)
    teacher: NDArray[np.float16] | None = None  # (all images, classes)
    is_known: NDArray[np.bool_] | None = None  # for all images: False if unlabelled and unlike any class

    def accuracy(self, decisions: Decisions) -> float | None:
        """On the labelled images."""
        return float(_f1(decisions, self.labels).mean()) if len(self.labels) else None

    def agreement(self, decisions: Decisions) -> float | None:
        """The accuracy on the unlabelled images, if the teacher's probabilities are right."""
        own = self._with_teacher(decisions)[len(self.labels) :]
        return float(own.mean()) if len(own) else None

    def _with_teacher(self, decisions: Decisions) -> NDArray[np.float64]:
        return np.empty(0) if self.teacher is None else _f1(decisions, self.teacher)[self.is_known]

    def loss(self, original: Decisions, candidate: Decisions) -> Loss:
        differs = np.array([a != b for a, b in zip(original, candidate, strict=True)], float)
        differs = differs if self.is_known is None else differs[self.is_known]
        count, by_labels = len(self.labels), _f1(original, self.labels) - _f1(candidate, self.labels)
        by_teacher = self._with_teacher(original) - self._with_teacher(candidate)
        if count and not (_are_alike(differs, count) and _are_alike(by_teacher, count)):
            differs, by_teacher = differs[:count], by_teacher[:0]  # such as a camera's dump that is mostly one class
        most = min(1, _wilson_upper(differs))  # a model can lose or gain only where its answer differs
        if not count:  # without labels, nothing else is shown
            return Loss(float((by_teacher if len(by_teacher) else differs).mean()), -most, most)
        centre, variance = _mean_and_variance(by_labels)
        estimate = centre
        if len(by_teacher) > 2 * count:
            # Prediction-powered inference (Angelopoulos et al., arXiv:2301.09633): labels measure the teacher's bias.
            verdict, verdict_variance = _mean_and_variance(by_teacher[count:])
            bias, bias_variance = _mean_and_variance(by_labels - by_teacher[:count])
            centre, variance = verdict + bias, verdict_variance + bias_variance
            # A few labels measure it poorly, so the estimate takes a part of it. The interval takes it all.
            estimate = verdict + bias * TEACHER_BIAS**2 / (TEACHER_BIAS**2 + bias_variance)
        low, high = np.clip(centre + Z * math.sqrt(variance) * np.array([-1, 1]), -most, most).tolist()
        return Loss(min(max(estimate, low), high), low, high)


def _f1(decisions: Decisions, labels: NDArray[Any]) -> NDArray[np.float64]:
    """The score of each of the first images, against its row of labels or probabilities. No class for none scores 1."""
    right = np.array([row[list(own)].sum(dtype=float) for own, row in zip(decisions, labels, strict=False)])
    total = np.array([len(own) for own in decisions[: len(labels)]]) + labels.sum(1, dtype=float)
    return np.asarray(1 - (total - 2 * right) / np.maximum(total, 1))


def _mean_and_variance(differences: NDArray[np.float64]) -> tuple[float, float]:
    """The mean of paired differences, and that mean's variance.

    Half a win and half a loss are added (Agresti and Min, 2005), so that a few equal answers do not look certain.
    """
    mean, count = float(differences.mean()), len(differences)
    return mean, (float(np.square(differences - mean).sum()) + 1) / count**2


def _are_alike(values: NDArray[np.float64], labelled: int) -> bool:
    """Whether the labelled images' values and the others' could have one mean."""
    if len(values) <= labelled:
        return True
    (first, first_variance), (second, second_variance) = map(_mean_and_variance, np.split(values, [labelled]))
    return abs(first - second) <= Z * math.sqrt(first_variance + second_variance)


def _wilson_upper(hits: NDArray[np.float64]) -> float:
    share, prior = float(hits.mean()), Z**2 / len(hits)
    return (share + prior / 2 + math.sqrt(prior * share * (1 - share) + prior**2 / 4)) / (1 + prior)
