"""Each image has one class: softmax, cross-entropy, top-1 and top-5."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.errors import ShapeError, UsageError
from resrun.graph.ops import Op, Softmax
from resrun.graph.training_ops import CrossEntropy
from resrun.models.results import ClassScore, Evaluation, Result
from resrun.models.tasks.confidence import Confidence
from resrun.models.tasks.task import Labels, Metrics, Task

LEAST_EXPONENT = -60  # below it come denormals, on which arithmetic is slow


@dataclass(frozen=True)  # so that a pickled copy is equal
class SingleLabel:
    name: ClassVar[str] = "single-label"
    multi_label: ClassVar[bool] = False
    bytes_per_score: ClassVar[int] = 0
    widening: ClassVar[Op | None] = None
    activation: ClassVar[Op] = Softmax()
    loss: ClassVar[CrossEntropy] = CrossEntropy()

    def classes_in(self, label: Any) -> list[int]:
        return [int(label)]

    def decision(self, probabilities: NDArray[Any], thresholds: Sequence[float]) -> list[int]:
        return [int(probabilities.argmax())]

    def check_labels(self, labels: NDArray[Any], x: tuple[int, ...], classes: int) -> None:
        if labels.shape != x[:1] or not x[0]:
            raise ShapeError(f"a step needs images, and a label for each; it got {x} and {labels.shape}")
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= classes:
            raise UsageError(f"labels must be integers from 0 to {classes - 1}")

    def targets(self, labels: Labels, classes: int, smoothing: float, weights: float | NDArray[np.float64]) -> Array:
        targets = np.full((len(labels), classes), smoothing / classes, np.float32)
        if labels.ndim == 2:
            targets += np.float32(1 - smoothing) * labels
        else:
            targets[np.arange(len(labels)), labels] += 1 - smoothing
        targets *= np.reshape(weights, (-1, 1))
        return targets

    def probabilities(self, logits: Array) -> NDArray[np.float64]:
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, dtype=np.float64)))

    def loss_and_gradient(self, logits: Array, targets: Array) -> tuple[float, Array]:
        logits -= logits.max(1, keepdims=True)
        weights, linear = targets.sum(1), np.einsum("ij,ij->i", logits, targets)
        powers = np.exp(np.maximum(logits, LEAST_EXPONENT, out=logits), out=logits)
        totals = powers.sum(1)
        powers *= (weights / totals)[:, None]
        return float((weights * np.log(totals) - linear).sum(dtype=np.float64)), powers - targets

    def losses(self, logits: NDArray[Any], label: Any) -> NDArray[np.float64]:
        shifted = logits - logits.max(-1, keepdims=True).astype(np.float64)
        return np.asarray(np.log(np.exp(shifted).sum(-1)) - shifted[..., label])

    def hits(self, logits: Array, labels: Labels) -> int:
        return int((logits.argmax(1) == labels).sum())

    def metrics(self, classes: Sequence[str], thresholds: Sequence[float] = ()) -> Metrics:
        return _Confusions(classes, self)


SINGLE_LABEL: Task = SingleLabel()


class _Confusions:
    def __init__(self, classes: Sequence[str], task: Task) -> None:
        self._task, self._confidence = task, Confidence()
        self._classes, self._counts, self._in_top5, self._loss = classes, Counter[tuple[int, int]](), 0, 0.0

    def add(self, label: int, logits: Array) -> None:
        best = np.argsort(-logits, kind="stable")[:5].tolist()
        self._counts[int(label), best[0]] += 1
        self._confidence.add(self._task.probabilities(logits)[best[0]], label == best[0])
        self._in_top5 += label in best
        self._loss += float(self._task.losses(logits, label))

    def thresholds(self, scale: float, is_unseen: bool) -> tuple[float, ...]:
        return ()

    def evaluation(self, errors: tuple[Result, ...]) -> Evaluation:
        counts, images = self._counts, self._counts.total()
        right = sum(count for (true, predicted), count in counts.items() if true == predicted)
        means = right / images, self._in_top5 / images, self._loss / images
        scores, confidence = class_scores(counts, self._classes), self._confidence
        return Evaluation(images, *means, scores, dict(counts), errors, confidence.ece, confidence.coverage)


def class_scores(confusions: Counter[tuple[int, int]], names: Sequence[str]) -> tuple[ClassScore, ...]:
    labelled, predicted = Counter[int](), Counter[int]()
    for (true, guess), count in confusions.items():
        labelled[true] += count
        predicted[guess] += count
    scores = []
    for index in sorted(labelled.keys() | predicted.keys()):
        scores.append(class_score(index, names[index], confusions[index, index], labelled[index], predicted[index]))
    return tuple(scores)


def class_score(index: int, name: str, right: int, images: int, guesses: int) -> ClassScore:
    shares = right / (guesses or math.inf), right / (images or math.inf), 2 * right / (images + guesses)
    return ClassScore(index, name, images, *shares)
