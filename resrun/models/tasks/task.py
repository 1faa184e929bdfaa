"""What a task decides: the activation, the loss, the targets and the metrics."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.graph.ops import Op
from resrun.graph.training_ops import CrossEntropy
from resrun.models.results import Evaluation, Result

Labels = NDArray[Any]  # a class index for each image, or a multi-hot row for a multi-label task


def label_rows(labels: Labels, classes: int) -> Labels:
    """The labels with a column for each class: class indices become one-hot rows."""
    return labels if labels.ndim == 2 else labels[:, None] == np.arange(classes)


class Metrics(Protocol):
    def add(self, label: Any, logits: Array) -> None: ...

    def evaluation(self, errors: tuple[Result, ...]) -> Evaluation: ...

    def thresholds(self, scale: float, is_unseen: bool) -> tuple[float, ...]:
        """Each class's decision threshold for logits times `scale`. Empty for a single-label task."""


class Task(Protocol):
    """Single-label, binary or multi-label classification. In the methods, `logits` have a column for each class."""

    name: ClassVar[str]  # in model files
    multi_label: ClassVar[bool]  # whether an image has any number of classes, or exactly one
    bytes_per_score: ClassVar[int]  # that its metrics keep, for each image and class
    widening: ClassVar[Op | None]  # pads a binary model's one logit to a column for each class
    activation: ClassVar[Op]  # logits -> probabilities
    loss: ClassVar[CrossEntropy]  # logits and targets -> the loss, and its gradient

    def classes_in(self, label: Any) -> list[int]:
        """The class indices in one image's label."""

    def decision(self, probabilities: NDArray[Any], thresholds: Sequence[float]) -> list[int]:
        """The class indices that the model predicts for one image."""

    def check_labels(self, labels: NDArray[Any], x: tuple[int, ...], classes: int) -> None:
        """Raises UsageError for a caller's labels that do not suit a batch of shape `x`."""

    def targets(self, labels: Labels, classes: int, smoothing: float, weights: float | NDArray[np.float64]) -> Array:
        """The loss's target for each image: a label-smoothed row, times that image's weight.

        `labels` may also be a row of probabilities for each image.
        """

    def probabilities(self, logits: Array) -> NDArray[np.float64]:
        """`activation` in NumPy, for one image."""

    def loss_and_gradient(self, logits: Array, targets: Array) -> tuple[float, Array]:
        """`loss` in NumPy, for fitting a head. It may write over the logits."""

    def losses(self, logits: NDArray[Any], label: Any) -> NDArray[np.float64]:
        """One image's loss for each row of `logits`."""

    def hits(self, logits: Array, labels: Labels) -> int:
        """How many images of a batch are right."""

    def metrics(self, classes: Sequence[str], thresholds: Sequence[float] = ()) -> Metrics: ...
