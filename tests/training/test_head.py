import io

import numpy as np

from resrun.evaluation.samples import Samples
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.training import head


def test_the_fit_is_the_minimum_of_its_loss_in_any_number_of_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 90)
    features = (5 + rng.standard_normal((3, 12))[labels] + rng.standard_normal((90, 12))).astype(np.float32)
    monkeypatch.setattr(head, "CHUNK_FLOATS", 100)
    problem = head._Regression(
        io.BytesIO(features.tobytes()), 12, 3, Samples([], labels), np.ones(90), 0.1, SINGLE_LABEL
    )
    weight, bias = problem.solve()

    def loss(weight, bias):
        logits = features.astype(np.float64) @ weight.T + bias
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        penalty = problem._penalty / 2 * np.square(weight).sum() * features.var(0).mean()
        return -((0.9 * np.eye(3)[labels] + 0.1 / 3) * logs).sum() / 90 + penalty

    for _ in range(30):
        assert loss(weight, bias) < loss(weight + rng.normal(0, 0.01, (3, 12)), bias + rng.normal(0, 0.01, 3))
