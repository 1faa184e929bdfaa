"""Fitting out-of-distribution (OOD) statistics to cached features."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.evaluation.features import FeatureFile
from resrun.models.ood import OodStatistics, unit_rows

AXES = 64
ROUNDS = 3  # of subspace iteration
LEAST_IMAGES = 10
MOST_MEAN_FLOATS = 1 << 23  # past this the classes share one mean, so that the model's description stays small
KEPT = 0.95  # the fraction of in-distribution images that the threshold accepts
DEVIATIONS = 2.0  # standard deviations above the mean distance, which accept about as many


def fit_ood_statistics(
    features: FeatureFile, labels: NDArray[np.int64], used: NDArray[np.bool_]
) -> OodStatistics | None:
    """Class means and a low-rank covariance, with no threshold yet. None if the `used` rows are too few."""
    present, width, images = np.unique(labels[used]), features.width, int(used.sum())
    present = present[:1] if len(present) * width > MOST_MEAN_FLOATS else present
    if images < max(LEAST_IMAGES, 1.5 * len(present)):
        return None
    classes = np.searchsorted(present, labels).clip(max=len(present) - 1)
    means = np.zeros((len(present), width), np.float32)
    for rows, x in features.map(lambda rows, x: (rows, unit_rows(x)), used):
        np.add.at(means, classes[rows], x)
    means /= np.bincount(classes[used])[:, None]

    def scatter(rows: NDArray[np.intp], x: Array) -> tuple[Array, float]:
        residuals = unit_rows(x) - means[classes[rows]]
        return residuals.T @ (residuals @ axes), float(np.square(residuals).sum())

    count = min(AXES, width // 2, (images - len(present)) // 4)
    product, total = np.random.default_rng(0).standard_normal((width, count), np.float32), 0.0
    for _ in range(ROUNDS):
        axes, product, total = np.linalg.qr(product)[0], np.zeros_like(product), 0.0
        for own_product, own_total in features.map(scatter, used):
            product, total = product + own_product, total + own_total
    variances, turn = np.linalg.eigh(axes.T @ product)
    rest = max(1e-12, (total - variances.sum()) / (width - count))
    shortened = (axes @ turn * np.sqrt(1 - np.sqrt(rest / np.maximum(variances, rest)))).T
    # As they are loaded from a file, in C order too, since BLAS rounds differently in another.
    means, shortened = (rows.astype(np.float16).astype(np.float32, "C") for rows in (means, shortened))
    return OodStatistics(means, shortened, 0.0)


def distances_of(ood: OodStatistics, features: FeatureFile, wanted: NDArray[np.bool_]) -> Array:
    return np.concatenate(list(features.map(lambda _, x: ood.distances(x), wanted, len(ood.means))))


def with_threshold(ood: OodStatistics, distances: Array) -> OodStatistics:
    """Set the threshold from held-out images' distances: a quantile, blended with mean + 2 std if they are few."""
    assumed, share = distances.mean() + DEVIATIONS * distances.std(), len(distances) / (len(distances) + 200)
    return replace(ood, limit=float(share * np.quantile(distances, KEPT) + (1 - share) * assumed))
