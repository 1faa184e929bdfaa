import numpy as np
import pytest

import resrun
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.training.temperature import Temperature


def scale_for(logits, labels, trust=True):
    temperature = Temperature(SINGLE_LABEL, 2, trust)
    for row, label in zip(logits, labels, strict=True):
        temperature("", label, row)
    return temperature.best()[0]


def test_many_images_give_the_true_scale():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((10_000, 4))
    labels = (0.7 * logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert scale_for(logits, labels) == pytest.approx(0.7, rel=0.1)
    assert scale_for(logits, labels, trust=False) == 2


def test_a_small_perfect_set_moves_it_little():
    assert 2 <= scale_for(np.tile([3.0, 0, 0], (20, 1)), [0] * 20) < 2.5


def test_the_scale_is_folded_into_the_saved_head(stripes, other_stripes, start_file):
    plain, calibrated = (
        resrun.train(stripes, start_file, val=other_stripes, epochs=1, calibrate=on, precision="float32")
        for on in (False, True)
    )
    ratios = calibrated.model.state_dict()["fc.weight"] / plain.model.state_dict()["fc.weight"]
    assert ratios.min() == pytest.approx(ratios.max(), rel=1e-5)
    before, after = (resrun.evaluate(other_stripes, result.model) for result in (plain, calibrated))
    assert after.loss == pytest.approx(calibrated.history[-1].val_loss, rel=1e-4)
    assert (after.loss < before.loss, after.ece < before.ece, after.top1) == (True, True, before.top1)
