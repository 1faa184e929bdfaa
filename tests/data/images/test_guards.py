import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from resrun.data.images.guards import quietly
from resrun.data.images.loader import load_pixels
from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ImageError
from tests.data.images.pictures import distance, encode, noise, scene, shown, write


@pytest.mark.filterwarnings("error")
def test_only_the_decoding_thread_is_quiet_and_only_meanwhile():
    with quietly(), ThreadPoolExecutor(1) as pool:
        warnings.warn("ours", stacklevel=1)
        assert isinstance(pool.submit(warnings.warn, "another thread's").exception(), UserWarning)
    with pytest.raises(UserWarning):
        warnings.warn("the caller's", stacklevel=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pillows_limit", [10, 1000], ids=["would refuse", "would warn"])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "GIF"])
def test_pillows_pixel_limit_is_neither_obeyed_nor_changed(tmp_path, monkeypatch, form, pillows_limit):
    preprocessing = Preprocessing(32, 32)
    path = write(tmp_path, encode(scene(), form, disposal=2))
    expected = load_pixels(path, preprocessing)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    with ThreadPoolExecutor(4) as pool:
        assert all(distance(pixels, expected) == 0 for pixels in pool.map(load_pixels, [path] * 8, [preprocessing] * 8))
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "GIF"])
def test_a_callers_load_truncated_images_pads_only_its_own_images(monkeypatch, form):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(Image.fromarray(noise(100, 100)), form)
    half = data[: len(data) // 2]
    with pytest.raises(ImageError, match="truncated"):
        shown(half)
    with quietly(), ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: np.asarray(Image.open(io.BytesIO(half))).shape[:2]).result() == (100, 100)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True
