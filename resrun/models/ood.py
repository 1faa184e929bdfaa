"""Out-of-distribution (OOD) statistics, with which a model rejects images unlike its training images.

The score is the Mahalanobis distance of normalised features from the nearest class's mean (Lee et al.,
arXiv:1807.03888). The classes share a covariance, which is kept as its principal axes and one variance for the rest.
"""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from resrun.engine.backend import Array
from resrun.errors import ModelError
from resrun.graph.serialize import number, record, typed


def unit_rows(features: Array) -> Array:
    return np.asarray(features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), np.float32(1e-20)))


@dataclass(frozen=True, eq=False)
class OodStatistics:
    means: Array  # (classes, features)
    axes: Array  # (axes, features), scaled so that x - x @ axes.T @ axes whitens x
    limit: float  # an image whose distance is above this is out of distribution

    @cached_property
    def _whitened_means(self) -> tuple[Array, Array]:
        means = self._whitened(self.means)
        return means, np.square(means).sum(1)

    def _whitened(self, rows: Array) -> Array:
        rows = rows - self.means[0]  # small numbers, whose squares do not cancel
        return np.asarray(rows - rows @ self.axes.T @ self.axes)

    def distances(self, features: Array) -> Array:
        """Squared Mahalanobis distances, times the feature norms, which fine-tuning shrinks for known images."""
        rows, (means, squares) = self._whitened(unit_rows(features)), self._whitened_means
        nearest = (squares - 2 * rows @ means.T).min(-1) + np.square(rows).sum(-1)
        return np.asarray(np.maximum(nearest * np.linalg.norm(features, axis=-1), 1e-12))

    def to_json(self) -> dict[str, Any]:
        matrices = {"means": self.means, "axes": self.axes}
        texts = {name: base64.b64encode(rows.astype("<f2").tobytes()).decode() for name, rows in matrices.items()}
        return {"features": self.means.shape[1], "limit": self.limit, **texts}

    @classmethod
    def from_json(cls, value: object) -> "OodStatistics":
        fields = record(value, "familiar", ("features", "limit", "means", "axes"))
        try:
            texts = (typed(fields[name], str, name) for name in ("means", "axes"))
            width = typed(fields["features"], int, "features")
            means, axes = (np.frombuffer(base64.b64decode(text), "<f2").reshape(-1, width) for text in texts)
        except (ValueError, OverflowError):
            means = axes = np.empty((0, 0))
        if not (means.size and np.isfinite(means).all() and np.isfinite(axes).all()):
            raise ModelError("its record of the training images' features is damaged")
        return cls(means.astype(np.float32), axes.astype(np.float32), number(fields["limit"], "the limit", 0))
