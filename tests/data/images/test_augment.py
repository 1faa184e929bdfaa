from contextlib import nullcontext

import numpy as np
import pytest

from resrun.data.images.augment import Augmentation, _random_box, augmented_pixels
from resrun.data.images.loader import load_pixels
from resrun.data.images.preprocessing import FITS, Preprocessing

RAMP = np.broadcast_to(np.arange(0, 240, 2, dtype=np.uint8)[:, None], (90, 120, 3))


def view(seed, augmentation, fit="crop", reserve=None):
    return augmented_pixels(RAMP, Preprocessing(32, 36, fit), augmentation, np.random.default_rng(seed), reserve)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (500, 375), (1, 30000), (9000, 40)])
def test_a_box_is_inside_the_picture_and_nearly_square(size):
    for seed in range(50):
        left, top, right, bottom = _random_box(size, 0.35, np.random.default_rng(seed))
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]
        assert max(right - left, bottom - top) <= 4 / 3 * min(right - left, bottom - top) + 1


@pytest.mark.parametrize("flip", [False, True])
def test_views_follow_the_seed_and_flip_only_if_asked(flip):
    views = [view(seed, Augmentation(0.35, flip)) for seed in range(20)]
    np.testing.assert_array_equal(views[3], view(3, Augmentation(0.35, flip)))
    assert len({pixels.tobytes() for pixels in views}) > 15
    assert {bool(pixels[0, 0, 0] > pixels[0, -1, 0]) for pixels in views} == {False, flip}


@pytest.mark.parametrize("fit", FITS)
def test_with_none_it_is_the_picture_that_classifying_sees(fit):
    sizes = []

    def reserve(size):
        return nullcontext(sizes.append(size))

    plain = load_pixels(RAMP, Preprocessing(32, 36, fit), reserve=reserve)
    np.testing.assert_array_equal(view(0, Augmentation(None, False), fit, reserve), plain)
    assert sizes[1] >= sizes[0]
