from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
from PIL import Image

from resrun.data.images.discovery import find_images
from resrun.data.images.loader import load_pixels
from resrun.data.images.preprocessing import Preprocessing
from tests.data.images.pictures import distance, encode, resize_then_crop, scene, write

TIMM = Preprocessing(224, 235, interpolation="bicubic")


def test_every_kind_of_source_gives_the_same_bytes(tmp_path):
    image = scene(300, 300)
    path = write(tmp_path, encode(image, "PNG"))
    for source in (path, str(path), image, np.asarray(image)):
        pixels = load_pixels(source, TIMM)
        assert (pixels.dtype, pixels.flags.c_contiguous, pixels.flags.writeable) == (np.uint8, True, True)
        assert np.array_equal(pixels, resize_then_crop(image, TIMM))


def test_a_fast_jpeg_is_close_to_the_exact_one_and_needs_less_memory(tmp_path):
    path, reserved = write(tmp_path, encode(scene(2400, 2000), "JPEG")), []
    fast, exact = (
        load_pixels(path, TIMM, fast_jpeg=fast_jpeg, reserve=lambda count: nullcontext(reserved.append(count)))
        for fast_jpeg in (True, False)
    )
    with Image.open(path) as image:
        assert np.array_equal(exact, resize_then_crop(image, TIMM))
    assert 0 < distance(fast, exact) < 1
    assert reserved[0] < reserved[1] / 2


def test_threads_agree_with_one_thread(tmp_path):
    paths = [
        write(tmp_path, encode(scene(), form), form) for form in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF")
    ] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda path: load_pixels(path, TIMM), paths))
    assert np.array_equal(results, [load_pixels(path, TIMM) for path in paths])


def test_real_photos_have_the_bits_of_the_reference_transform(shared_data):
    paths = [*find_images([str(shared_data / "photos")]), *list(find_images([str(shared_data / "imagenet")]))[::10]]
    assert len(paths) == 27 + 40
    for path in paths:
        with Image.open(path) as image:
            expected = resize_then_crop(image.convert("RGB"), TIMM)
        assert np.array_equal(load_pixels(path, TIMM, fast_jpeg=False), expected), path
        assert distance(load_pixels(path, TIMM), expected) < 2, path
