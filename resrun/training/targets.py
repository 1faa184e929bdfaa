"""From class indices to the soft targets that the loss takes."""

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array

Labels = NDArray[np.int64]


def soft_targets(labels: Labels, classes: int, smoothing: float, weights: float | NDArray[np.float64]) -> Array:
    """A row for each image, which sums to its weight in the loss."""
    targets = np.full((len(labels), classes), smoothing / classes, np.float32)
    targets[np.arange(len(labels)), labels] += 1 - smoothing
    targets *= np.reshape(weights, (-1, 1))
    return targets
