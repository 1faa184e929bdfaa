"""Networks whose outputs each have a sigmoid."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.graph.ops import Op
from resrun.graph.tensor_ops import Pad, Unary
from resrun.models.tasks.single_label import SingleLabel
from resrun.models.tasks.task import Task


class _TwoClasses(SingleLabel):
    """One logit z for two classes. Its sigmoid is the softmax of (0, z), so all else is as for any two classes."""

    name = "binary"
    widening: ClassVar[Op | None] = Pad((0, 1), (0, 0))


class _MultiLabel(SingleLabel):
    """It is scored on one label for each image. Training makes a single-label model of it."""

    name = "multi-label"
    activation: ClassVar[Op] = Unary("sigmoid")

    def probabilities(self, logits: Array) -> NDArray[np.float64]:
        return np.asarray(np.exp(-np.logaddexp(0, -logits, dtype=np.float64)))

    def _loss_of(self, logits: Array, label: int) -> float:
        """Binary cross-entropy, as a mean over the classes."""
        return float(np.logaddexp(0, logits, dtype=np.float64).sum() - logits[label]) / len(logits)


BINARY: Task = _TwoClasses()
MULTI_LABEL: Task = _MultiLabel()
