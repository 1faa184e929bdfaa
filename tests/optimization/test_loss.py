"""The loss and its interval, on simulated models whose true loss is known."""

import numpy as np
import pytest

from resrun.optimization.loss import Evidence

CLASSES = 5


def decisions(classes):
    return [(int(each),) for each in classes]


def simulated(rng, labelled, unlabelled):
    """The original errs on 10%. The candidate errs on 13%, and makes all the teacher's mistakes, which are 5%."""
    count = labelled + unlabelled
    truth, hardness = rng.integers(CLASSES, size=count), rng.random(count)
    teacher, candidate = ((truth + (hardness < share)) % CLASSES for share in (0.05, 0.13))
    original = (truth + 2 * ((hardness > 0.03) & (hardness < 0.07) | (hardness > 0.94))) % CLASSES
    rows = np.eye(CLASSES, dtype=np.float16)
    evidence = Evidence(rows[truth[:labelled]] > 0, *((rows[teacher], np.ones(count, bool)) if unlabelled else ()))
    return evidence.loss(decisions(original), decisions(candidate))


@pytest.mark.parametrize(("labelled", "unlabelled"), [(60, 0), (60, 300), (0, 300), (400, 0)])
def test_the_interval_holds_the_true_loss(labelled, unlabelled):
    rng = np.random.default_rng(0)
    losses = [simulated(rng, labelled, unlabelled) for _ in range(200)]
    assert all(low <= estimate <= high for estimate, low, high in losses)
    assert np.mean([low <= 0.03 <= high for _, low, high in losses]) >= 0.92


def test_more_labels_remove_the_teachers_bias():
    rng = np.random.default_rng(0)
    flattered, corrected = (simulated(rng, labelled, 10_000).estimate for labelled in (0, 4000))
    assert flattered < -0.02
    assert corrected == pytest.approx(0.03, abs=0.015)


def test_equal_answers_on_a_few_images_show_little():
    def high(labelled, count):
        answers = decisions(np.zeros(count))
        return Evidence(np.ones((labelled, 1), bool)).loss(answers, answers).high

    assert high(60, 60) > 0.03 > 0.01 > high(60, 1000) > 0


def test_with_several_labels_accuracy_is_each_images_f1():
    labels = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0]], bool)
    assert Evidence(labels).accuracy([(0,), (), (2,), (0, 1, 2)]) == pytest.approx((2 / 3 + 1 + 0 + 2 / 4) / 4)


def test_easy_unlabelled_images_do_not_hide_a_loss_that_the_labels_show():
    truth = np.r_[np.arange(400) % CLASSES, np.zeros(1000, int)]
    candidate, rows = (truth + (np.arange(1400) < 24)) % CLASSES, np.eye(CLASSES, dtype=np.float16)[truth]
    for teacher in (rows, np.ones(1400, bool)), ():
        loss = Evidence(rows[:400] > 0, *teacher).loss(decisions(truth), decisions(candidate))
        assert 0.03 < loss.low < loss.estimate == pytest.approx(0.06)
