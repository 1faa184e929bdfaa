"""Each image has one class: softmax, cross-entropy, top-1 and top-5."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.errors import ShapeError, UsageError
from resrun.graph.ops import Op, Softmax
from resrun.graph.training_ops import CrossEntropy
from resrun.models.results import ClassScore, Evaluation, Result
from resrun.models.tasks.task import Labels, Task


@dataclass(frozen=True)  # so that a pickled copy is equal
class SingleLabel:
    name: ClassVar[str] = "single-label"
    widening: ClassVar[Op | None] = None
    activation: ClassVar[Op] = Softmax()
    loss: ClassVar[Op] = CrossEntropy()

    def check_labels(self, labels: NDArray[Any], x: tuple[int, ...], classes: int) -> None:
        if labels.shape != x[:1] or not x[0]:
            raise ShapeError(f"a step needs images, and a label for each; it got {x} and {labels.shape}")
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= classes:
            raise UsageError(f"labels must be integers from 0 to {classes - 1}")

    def targets(self, labels: Labels, classes: int, smoothing: float, weights: float | NDArray[np.float64]) -> Array:
        targets = np.full((len(labels), classes), smoothing / classes, np.float32)
        targets[np.arange(len(labels)), labels] += 1 - smoothing
        targets *= np.reshape(weights, (-1, 1))
        return targets

    def probabilities(self, logits: Array) -> NDArray[np.float64]:
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, dtype=np.float64)))

    def loss_gradient(self, logits: Array, targets: Array) -> Array:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(powers * (targets.sum(1) / powers.sum(1))[:, None] - targets)

    def hits(self, logits: Array, labels: Labels) -> int:
        return int((logits.argmax(1) == labels).sum())

    def metrics(self, classes: Sequence[str]) -> "_Confusions":
        return _Confusions(classes, self._loss_of)

    def _loss_of(self, logits: Array, label: int) -> float:
        return float(np.logaddexp.reduce(logits, dtype=np.float64) - logits[label])


SINGLE_LABEL: Task = SingleLabel()


class _Confusions:
    def __init__(self, classes: Sequence[str], loss_of: Callable[[Array, int], float]) -> None:
        self._loss_of = loss_of
        self._classes, self._counts, self._in_top5, self._loss = classes, Counter[tuple[int, int]](), 0, 0.0

    def add(self, label: int, logits: Array) -> None:
        best = np.argsort(-logits, kind="stable")[:5].tolist()
        self._counts[label, best[0]] += 1
        self._in_top5 += label in best
        self._loss += self._loss_of(logits, label)

    def evaluation(self, errors: tuple[Result, ...]) -> Evaluation:
        counts, images = self._counts, self._counts.total()
        right = sum(count for (true, predicted), count in counts.items() if true == predicted)
        means = right / images, self._in_top5 / images, self._loss / images
        return Evaluation(images, *means, class_scores(counts, self._classes), dict(counts), errors)


def class_scores(confusions: Counter[tuple[int, int]], names: Sequence[str]) -> tuple[ClassScore, ...]:
    labelled, predicted = Counter[int](), Counter[int]()
    for (true, guess), count in confusions.items():
        labelled[true] += count
        predicted[guess] += count
    scores = []
    for index in sorted(labelled.keys() | predicted.keys()):
        right, images, guesses = confusions[index, index], labelled[index], predicted[index]
        shares = right / (guesses or math.inf), right / (images or math.inf), 2 * right / (images + guesses)
        scores.append(ClassScore(index, names[index], images, *shares))
    return tuple(scores)
