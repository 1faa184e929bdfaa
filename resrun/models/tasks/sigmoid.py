"""Networks whose outputs each have a sigmoid."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.errors import ShapeError, UsageError
from resrun.graph.ops import Op
from resrun.graph.tensor_ops import Pad, Unary
from resrun.graph.training_ops import CrossEntropy
from resrun.models.tasks.label_sets import LabelSets, chosen_by, sigmoid
from resrun.models.tasks.single_label import LEAST_EXPONENT, SingleLabel
from resrun.models.tasks.task import Labels, Task, label_rows


class _TwoClasses(SingleLabel):
    """A binary task with one logit z. sigmoid(z) is softmax(0, z), so the logit is padded to two classes."""

    name = "binary"
    widening: ClassVar[Op | None] = Pad((0, 1), (0, 0))


class _MultiLabel(SingleLabel):
    """Binary cross-entropy, averaged over the classes. An integer label stands for a one-hot row."""

    name = "multi-label"
    multi_label = True
    bytes_per_score = 6  # each is kept, with its label, to rank the images
    activation: ClassVar[Op] = Unary("sigmoid")
    loss: ClassVar[CrossEntropy] = CrossEntropy(sigmoids=True)

    def classes_in(self, label: Any) -> list[int]:
        return np.flatnonzero(label).tolist()

    def decision(self, probabilities: NDArray[Any], thresholds: Sequence[float]) -> list[int]:
        return self.classes_in(chosen_by(thresholds, probabilities))

    def check_labels(self, labels: NDArray[Any], x: tuple[int, ...], classes: int) -> None:
        if labels.ndim < 2:
            super().check_labels(labels, x, classes)
        elif labels.shape != (x[0], classes) or not x[0]:
            raise ShapeError(
                f"a step needs images, and a row of {classes} labels for each; it got {x} and {labels.shape}"
            )
        elif labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels <= 1)).all():
            raise UsageError("each of an image's labels must be a number from 0 to 1")

    def targets(self, labels: Labels, classes: int, smoothing: float, weights: float | NDArray[np.float64]) -> Array:
        present = (1 - smoothing) * label_rows(labels, classes).astype(np.float32) + smoothing / 2
        return np.asarray(np.hstack([present, 1 - present]) * (np.reshape(weights, (-1, 1)) / classes), np.float32)

    def probabilities(self, logits: Array) -> NDArray[np.float64]:
        return sigmoid(logits)

    def loss_and_gradient(self, logits: Array, targets: Array) -> tuple[float, Array]:
        present, absent = np.split(targets, 2, axis=1)
        minus_log = np.maximum(-logits, 0) + np.log1p(np.exp(np.maximum(-np.abs(logits), LEAST_EXPONENT)))
        loss = ((present + absent) * minus_log + absent * logits).sum(dtype=np.float64)
        return float(loss), (present + absent) * np.exp(-np.minimum(minus_log, -LEAST_EXPONENT)) - present

    def losses(self, logits: NDArray[Any], label: Any) -> NDArray[np.float64]:
        return np.asarray((np.logaddexp(0, logits, dtype=np.float64) - label * logits).mean(-1))

    def hits(self, logits: Array, labels: Labels) -> int:
        return int(label_rows(labels, logits.shape[1])[np.arange(len(logits)), logits.argmax(1)].sum())

    def metrics(self, classes: Sequence[str], thresholds: Sequence[float] = ()) -> LabelSets:
        return LabelSets(classes, thresholds, self)


BINARY: Task = _TwoClasses()
MULTI_LABEL: Task = _MultiLabel()
