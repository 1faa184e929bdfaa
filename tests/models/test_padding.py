"""A bare EfficientNet has the same tensors with PyTorch's padding and with TensorFlow's."""

from functools import cache

import numpy as np
import pytest

import resrun
from tests.models.families.recorded import IMAGES, cases, state_of

STATE = state_of(cases()["tf_efficientnet_lite"])


@cache
def with_statistics(variant, size):
    """The model, once its running statistics are those of noise of this size."""
    model = resrun.load(STATE, variant=variant, image_size=size)
    trainer, random = resrun.Trainer(model, lr=0), np.random.default_rng(0)
    for _ in range(60):
        trainer.step(random.standard_normal((4, 3, size, size), np.float32), np.arange(4) % 3)
    return model


@pytest.mark.parametrize("variant", ["plain", "tensorflow"])
def test_the_statistics_show_it(variant):
    model = with_statistics(variant, 64)
    np.testing.assert_array_equal(resrun.load(model.state_dict())(IMAGES), model(IMAGES))


@pytest.mark.parametrize("variant", ["plain", "tensorflow"])
def test_odd_sizes_show_nothing_so_the_option_must_say(variant):
    model = with_statistics(variant, 65)
    with pytest.raises(resrun.Error, match=r"--variant plain for .* or --variant tensorflow for"):
        resrun.load(model.state_dict())
    np.testing.assert_array_equal(resrun.load(model.state_dict(), variant=variant)(IMAGES), model(IMAGES))


@pytest.mark.parametrize(
    ("variant", "name"), [("plain", "tf_efficientnet_lite0"), ("tensorflow", "efficientnet_lite0")]
)
def test_a_name_that_they_contradict_is_refused(variant, name):
    model = with_statistics(variant, 64)
    checkpoint = {"state_dict": model.state_dict(), "arch": name}
    with pytest.raises(resrun.Error, match=f"statistics are those of {variant}"):
        resrun.load(checkpoint)
    np.testing.assert_array_equal(resrun.load(checkpoint, variant=variant)(IMAGES), model(IMAGES))
