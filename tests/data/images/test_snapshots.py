import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

import resrun
from resrun.data.images.snapshots import snapshot
from resrun.errors import ImageError
from tests.data.images.pictures import encode, exif, scene, shown, write

FRAMES = list(np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8))


def refilled():
    array = np.empty_like(FRAMES[0])
    for frame in FRAMES:
        array[:] = frame
        yield array


def pages():
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    return ImageSequence.Iterator(Image.open(file))


def closed_after_use():
    for frame in FRAMES:
        with io.BytesIO(encode(Image.fromarray(frame), "PNG")) as file, Image.open(file) as image:
            yield image


@pytest.mark.parametrize("images", [refilled, pages, closed_after_use])
def test_an_image_may_be_reused_once_it_is_handed_over(tiny_file, images):
    model = resrun.load(tiny_file)
    assert model.classify(images()) == model.classify(FRAMES)
    assert np.array_equal(model.preprocess(images()), model.preprocess(FRAMES))
    got = [future.result().predictions[0].probability for future in list(map(model.submit, images()))]
    assert got == pytest.approx([result.predictions[0].probability for result in model.classify(FRAMES)], abs=1e-5)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("form", "mode"), [("JPEG", "RGB"), ("TIFF", "RGB"), ("PNG", "P"), ("WEBP", "RGBA")])
def test_a_snapshot_shows_what_its_file_does(tmp_path, form, mode, is_loaded):
    path = write(tmp_path, encode(scene().convert(mode), form, exif=exif(6)))
    with Image.open(path) as image:
        if is_loaded:
            image.load()
        taken = snapshot(image)
    assert np.array_equal(shown(taken), shown(path))


def test_a_broken_image_fails_in_its_turn_and_by_name(tmp_path):
    path = write(tmp_path, encode(scene(), "PNG"))
    with Image.open(path) as image:
        pass
    taken = snapshot(image)
    with pytest.raises(ImageError, match="closed") as caught:
        shown(taken)
    assert caught.value.name == str(path)
