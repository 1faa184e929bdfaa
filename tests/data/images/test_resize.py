import numpy as np
import pytest
from PIL import Image

from resrun.data.images.preprocessing import FITS, INTERPOLATIONS, Preprocessing
from resrun.data.images.resize import make_square, working_bytes
from tests.data.images.pictures import distance, noise, resize_then_crop, scene


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (37, 37), (300, 300), (500, 375), (333, 501), (400, 100)])
def test_crop_has_torchvisions_bits(size, interpolation):
    image, preprocessing = Image.fromarray(noise(*size)), Preprocessing(32, 37, interpolation=interpolation)
    assert np.array_equal(make_square(image, preprocessing), resize_then_crop(image, preprocessing))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("resize", [32, 37])
@pytest.mark.parametrize("size", [(401, 100), (3000, 90), (90, 3000), (1, 500), (700, 3)])
def test_a_strip_is_cropped_alike_without_scaling_all_of_it(size, resize, interpolation):
    image = Image.fromarray(noise(*size) // 2 + 64)  # clear of clipping, which depends on the order of the passes
    preprocessing = Preprocessing(32, resize, interpolation=interpolation)
    assert np.abs(np.asarray(make_square(image, preprocessing)) - resize_then_crop(image, preprocessing)).max() <= 1


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("size", [(1, 30000), (30000, 1), (1, 1_000_000), (1, 1)])
def test_extreme_shapes_take_little_memory(size, fit):
    preprocessing = Preprocessing(fit=fit)
    square = make_square(Image.new("RGB", size, (10, 200, 90)), preprocessing)
    assert square.shape == (224, 224, 3)
    assert distance(square[111, 111], (10, 200, 90)) <= 1
    assert working_bytes(size, preprocessing) < 20e6


def test_shrinking_is_antialiased():
    checkers = Image.fromarray((np.indices((999, 999)).sum(0) % 2 * 255).astype(np.uint8)).convert("RGB")
    for fit in FITS:
        assert np.abs(np.asarray(make_square(checkers, Preprocessing(32, 37, fit))) - 127.5).max() < 2


def test_squash_keeps_everything():
    square = make_square(scene(90, 20), Preprocessing(32, 37, "squash"))
    assert np.array_equal(square, scene(90, 20).resize((32, 32), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(("resize", "start"), [(32, 0), (37, 2), (39, 4), (40, 4)])
def test_squash_crop_keeps_the_centre_of_the_stretched_picture(resize, start):
    image = Image.fromarray(noise(90, 20))
    stretched = np.asarray(image.resize((resize, resize), Image.Resampling.BILINEAR))
    square = make_square(image, Preprocessing(32, resize, "squash-crop"))
    assert np.array_equal(square, stretched[start : start + 32, start : start + 32])


# The scaled sizes and their places in the square are those that timm's eval transform gives.
@pytest.mark.parametrize(
    ("size", "scaled", "left", "top"),
    [((80, 40), (39, 20), -4, 6), ((41, 80), (20, 39), 6, -4), ((80, 76), (39, 37), -4, -2), ((9, 4), (39, 17), -4, 7)],
)
def test_border_pads_the_shorter_side_and_crops_the_longer(size, scaled, left, top):
    image, canvas = Image.fromarray(noise(*size)), np.full((64, 64, 3), (124, 116, 104))
    canvas[16 + top :, 16 + left :][: scaled[1], : scaled[0]] = image.resize(scaled, Image.Resampling.BILINEAR)
    assert np.array_equal(make_square(image, Preprocessing(32, 39, "border")), canvas[16:48, 16:48])


def test_pad_centres_the_picture_on_the_mean_colour():
    square = np.asarray(make_square(scene(80, 40), Preprocessing(32, 37, "pad")))
    assert np.array_equal(square[8:24], scene(80, 40).resize((32, 16), Image.Resampling.BILINEAR))
    assert (np.concatenate([square[:8], square[24:]]) == (124, 116, 104)).all()
