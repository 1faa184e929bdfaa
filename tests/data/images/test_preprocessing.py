import numpy as np
import pytest

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import UsageError


def test_normalize_follows_the_formula():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    preprocessing = Preprocessing(mean=(0.1, 0.5, 0.7), std=(0.2, 0.3, 0.4))
    result = preprocessing.normalize(pixels)
    assert result.dtype == np.float32
    expected = (pixels / 255 - preprocessing.mean) / preprocessing.std
    np.testing.assert_allclose(result, expected.transpose(0, 3, 1, 2), atol=1e-6)


def test_a_new_size_keeps_the_share_that_is_cropped():
    assert Preprocessing().adjusted(size=448) == Preprocessing(448, 512)
    assert Preprocessing().adjusted(size=1, fit="pad") == Preprocessing(1, 1, "pad")
    assert Preprocessing(224, 235).adjusted() == Preprocessing(224, 235)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 0}, "image size"),
        ({"size": 224.0}, "image size"),
        ({"size": 5000, "resize": 5000}, "image size"),
        ({"resize": 223}, "resize"),
        ({"resize": 897}, "resize"),
        ({"fit": "stretch"}, "crop, squash, pad"),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"mean": (0.5,)}, "mean and std"),
        ({"mean": (0.5, float("nan"), 0.5)}, "mean and std"),
        ({"std": (1, 0, 1)}, "mean and std"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Preprocessing(**settings)
