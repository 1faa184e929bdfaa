"""Metrics and decision thresholds for multi-label classification."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.models.results import Evaluation, Result
from resrun.models.tasks.confidence import Confidence
from resrun.models.tasks.single_label import class_score
from resrun.models.tasks.task import Task

USUAL_THRESHOLD = 0.5
DOUBT = 10  # with this many positives, a class's threshold moves half way from 0.5 to its best F1


def sigmoid(logits: Any) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits, dtype=np.float64)))


def chosen_by(thresholds: Sequence[float], probabilities: NDArray[Any]) -> NDArray[np.bool_]:
    """A mask of the classes whose probabilities reach their thresholds, or 0.5 if the model has none."""
    return probabilities >= np.asarray(thresholds or USUAL_THRESHOLD)


class LabelSets:
    """Accumulates multi-label metrics. Top-1 counts an image whose likeliest class is among its labels."""

    def __init__(self, classes: Sequence[str], thresholds: Sequence[float], task: Task) -> None:
        self._classes, self._thresholds, self._task = classes, thresholds, task
        self._logits, self._multi_hot = bytearray(), bytearray()
        self._sums, self._counts = np.zeros(3), np.zeros((3, len(classes)), np.int64)
        self._all, self._likeliest = Confidence(), Confidence()

    def add(self, label: NDArray[np.bool_], logits: Array) -> None:
        probabilities, best = sigmoid(logits), np.argsort(-logits, kind="stable")[:5]
        chosen = chosen_by(self._thresholds, probabilities)
        self._logits += logits.tobytes()
        self._multi_hot += label.tobytes()
        self._sums += label[best[0]], label[best].any(), self._task.losses(logits, label)
        self._counts += chosen & label, label, chosen
        self._all.add(probabilities, label)
        self._likeliest.add(probabilities[best[0]], label[best[0]])

    def _cuts(self) -> Iterator[tuple[Array, NDArray[np.int64], NDArray[np.intp]]]:
        """Each class's precision-recall curve: descending distinct logits, true positives, predicted positives."""
        logits = np.frombuffer(self._logits, np.float32).reshape(-1, len(self._classes))
        labels = np.frombuffer(self._multi_hot, bool).reshape(logits.shape)
        for scores, positives in zip(logits.T, labels.T, strict=True):
            order = np.argsort(-scores)
            ends = np.flatnonzero(np.append(np.diff(scores[order]), 1))
            yield scores[order][ends], positives[order].cumsum()[ends], ends + 1

    def thresholds(self, scale: float, is_unseen: bool) -> tuple[float, ...]:
        """For each class, the threshold with the best F1, drawn towards 0.5 where it has few images."""
        found = []
        for logits, right, taken in self._cuts():
            best = int(np.argmax(right / (taken + right[-1])))
            found.append(float(logits[best : best + 2].mean() * right[-1] / (right[-1] + DOUBT)))
        return tuple(sigmoid(scale * np.array(found) * is_unseen).round(4).tolist())

    def evaluation(self, errors: tuple[Result, ...]) -> Evaluation:
        images = len(self._multi_hot) // len(self._classes)
        precisions = [
            np.diff(right, prepend=0) @ (right / taken) / right[-1] for _, right, taken in self._cuts() if right[-1]
        ]
        counts = enumerate(self._counts.T.tolist())
        scores = tuple(class_score(index, self._classes[index], *row) for index, row in counts if any(row))
        top1, top5, loss = (self._sums / images).tolist()
        mean = float(np.mean(precisions)) if precisions else 0.0
        return Evaluation(images, top1, top5, loss, scores, {}, errors, self._all.ece, self._likeliest.coverage, mean)
