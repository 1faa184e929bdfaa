import numpy as np
import pytest

from resrun.evaluation.features import feature_file
from resrun.evaluation.ood import fit_ood_statistics, with_threshold
from resrun.models.ood import OodStatistics


def test_distances_are_mahalanobis_and_the_limit_keeps_most():
    rng = np.random.default_rng(0)
    labels, spread = rng.integers(0, 3, 6000), np.r_[5, 3, 2, np.ones(17)]
    x = (40 * rng.standard_normal((3, 20)))[labels] / 10 + 100 + spread * rng.standard_normal((6000, 20))
    with feature_file(None, 20, 2) as file:
        file.append(x[:4000].astype(np.float32))
        ood = fit_ood_statistics(file, labels[:4000], np.ones(4000, bool))
    rows = x / np.linalg.norm(x, axis=1, keepdims=True)
    means = np.array([rows[labels == label].mean(0) for label in range(3)])
    inverse = np.linalg.pinv(np.cov((rows - means[labels]).T), 1e-3)
    wanted = np.min([np.einsum("ij,jk,ik->i", rows - mean, inverse, rows - mean) for mean in means], 0)
    got = OodStatistics.from_json(ood.to_json()).distances(x.astype(np.float32))
    assert np.corrcoef(got, wanted)[0, 1] > 0.98
    assert np.mean(got[5000:] <= with_threshold(ood, got[4000:5000]).limit) == pytest.approx(0.95, abs=0.02)
