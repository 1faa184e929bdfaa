"""Calibration metrics: the expected calibration error, and coverage at confidence thresholds."""

import numpy as np
from numpy.typing import ArrayLike

from resrun.models.results import Coverage

BINS = 15
THRESHOLDS = 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99


class Confidence:
    def __init__(self) -> None:
        self._count, self._excess = 0, np.zeros(BINS)
        self._reached, self._right = np.zeros((2, len(THRESHOLDS)), np.int64)

    def add(self, probabilities: ArrayLike, right: ArrayLike) -> None:
        """Record one prediction's probability and whether it was right, or arrays of them."""
        given, are_right = np.atleast_1d(probabilities, right)
        bins = np.clip(np.ceil(given * BINS).astype(np.intp) - 1, 0, BINS - 1)
        reach = given[:, None] >= THRESHOLDS
        self._count += len(given)
        self._excess += np.bincount(bins, given - are_right, BINS)
        self._reached += reach.sum(0)
        self._right += reach[are_right].sum(0)

    @property
    def ece(self) -> float:
        return float(np.abs(self._excess).sum() / self._count)

    @property
    def coverage(self) -> tuple[Coverage, ...]:
        rows = zip(THRESHOLDS, self._reached.tolist(), self._right.tolist(), strict=True)
        return tuple(Coverage(least, some / self._count, right / some if some else None) for least, some, right in rows)
