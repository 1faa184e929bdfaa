import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from resrun.data.images.decode import open_picture
from resrun.errors import ImageError
from tests.data.images.pictures import encode, exif, noise, scene, shown, write


def test_arrays_of_any_layout():
    rgb = noise(7, 5)
    assert np.array_equal(shown(rgb), rgb)
    assert np.array_equal(shown(rgb[::-1, ::2, ::-1]), rgb[::-1, ::2, ::-1])
    assert np.array_equal(shown(np.asfortranarray(rgb)), rgb)
    assert np.array_equal(shown(np.dstack([rgb, np.full((5, 7), 255, np.uint8)])), rgb)
    for gray in (rgb[..., 0], rgb[..., :1]):
        assert np.array_equal(shown(gray), rgb[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((4, 4, 3), np.float32), "<array 4x4x3>: .*uint8.*not float32"),
        (np.zeros((3, 8, 8), np.uint8), "<array 3x8x8>: .*height, width, channels"),
        (np.zeros((1, 8, 8, 3), np.uint8), "height, width, channels"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.broadcast_to(np.uint8(0), (20000, 20000)), "too many pixels"),
        (Image.new("RGB", (0, 4)), "<PIL image 0x4>: .*no pixels"),
        (None, "<NoneType>: not an image"),
        (b"\xff\xd8\xff", "<bytes>: the file is truncated"),
        ("no/such.jpg", "no/such.jpg: not found"),
        ("a\0.jpg", "not a valid path"),
        (".", "a folder"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_source_is_explained(source, message):
    with pytest.raises(ImageError, match=message):
        shown(source)


@pytest.mark.skipif(os.name != "posix", reason="needs symlinks and FIFOs")
def test_pipes_and_bad_links_fail_without_hanging(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    os.symlink("nowhere", tmp_path / "dangling")
    os.symlink("loop", tmp_path / "loop")
    for name, cause in [
        ("pipe", "not a regular file"),
        ("dangling", "target is not found"),
        ("loop", "symbolic links"),
    ]:
        with pytest.raises(ImageError, match=cause):
            shown(tmp_path / name)


@pytest.mark.parametrize("call", ["open", "scandir"])
def test_a_forbidden_file_or_folder(tmp_path, monkeypatch, call):
    def forbid(*arguments):  # root ignores permission bits
        raise PermissionError(13, "Permission denied")

    path = write(tmp_path, b"?") if call == "open" else tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(os, call, forbid)
        with pytest.raises(ImageError, match="permission denied"):
            shown(path)


@pytest.mark.parametrize(("mode", "form"), [("RGB", "JPEG"), ("RGB", "BMP"), ("P", "GIF"), ("RGBA", "PNG")])
def test_the_callers_image_is_left_as_it_was(tmp_path, mode, form):
    options = {"transparency": 0} if mode == "P" else {"exif": exif(6)}
    path = write(tmp_path, encode(scene().convert(mode), form, **options))
    with Image.open(path) as image, Image.open(path) as untouched:
        with open_picture(image, least_side=1) as picture:
            picture.paste("red", (0, 0, 9, 9))
        assert image == untouched
        assert image.getpalette(None) == untouched.getpalette(None)


def test_a_closed_image_is_an_image_error(tmp_path):
    with Image.open(write(tmp_path, encode(scene(), "PNG"), "a.png")) as image:
        pass
    with pytest.raises(ImageError, match=r"a.png: .*closed"):
        shown(image)
    image = scene()
    image.close()
    with pytest.raises(ImageError, match="closed"):
        shown(image)


def test_threads_may_share_an_image_that_is_not_yet_decoded(tmp_path):
    pixels = noise(500, 500)
    path = write(tmp_path, encode(Image.fromarray(pixels), "PNG", compress_level=1))
    with Image.open(path) as image, ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(result, pixels) for result in pool.map(shown, [image] * 8))
