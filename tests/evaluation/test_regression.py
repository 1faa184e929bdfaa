from collections import deque

import numpy as np
import pytest

from resrun.evaluation import features as cache
from resrun.evaluation.regression import PENALTY, Regression
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL


def fitted(features, labels, task, threads):
    with cache.feature_file(None, 12, threads) as file:
        file.append(features)
        problem = Regression(file, labels, np.ones(len(labels)), 3, 0.1, task)
        deque(problem.passes(), 0)
        return problem.weight_and_bias


@pytest.mark.parametrize("task", [SINGLE_LABEL, MULTI_LABEL], ids=lambda task: task.name)
def test_the_fit_is_the_minimum_of_its_loss_in_any_number_of_chunks(monkeypatch, task):
    rng = np.random.default_rng(0)
    multi_hot = (
        np.eye(3, dtype=bool)[labels := rng.integers(0, 3, 90)] if task == SINGLE_LABEL else rng.random((90, 3)) < 0.4
    )
    labels = labels if task == SINGLE_LABEL else multi_hot
    features = (5 + multi_hot @ rng.standard_normal((3, 12)) + rng.standard_normal((90, 12))).astype(np.float32)
    monkeypatch.setattr(cache, "CHUNK_FLOATS", 100)
    weight, bias = fitted(features, labels, task, threads=1)
    np.testing.assert_array_equal(fitted(features, labels, task, threads=3)[0], weight)

    def loss(weight, bias):
        logits = features.astype(np.float64) @ weight.T + bias
        penalty = PENALTY * 12 / 90 / 2 * np.square(weight).sum() * features.var(0).mean()
        if task == MULTI_LABEL:
            return (np.logaddexp(0, logits) - (0.9 * multi_hot + 0.05) * logits).sum() / 90 + penalty
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return -((0.9 * multi_hot + 0.1 / 3) * logs).sum() / 90 + penalty

    for _ in range(30):
        assert loss(weight, bias) < loss(weight + rng.normal(0, 0.01, (3, 12)), bias + rng.normal(0, 0.01, 3))
