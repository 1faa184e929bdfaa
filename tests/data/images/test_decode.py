import gc
import os
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image, ImageOps

from resrun.data.images.decode import ImageTooLargeError, open_picture
from resrun.errors import BudgetError, ImageError
from tests.data.images.pictures import distance, encode, exif, scene, shown, write

# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: np.rot90(upright),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "TIFF tiff_lzw"])
def test_orientation_is_applied_once(tmp_path, form, orientation):
    form, _, compression = form.partition(" ")
    stored = Image.fromarray(STORED[orientation](np.asarray(scene())))
    path = write(tmp_path, encode(stored, form, exif=exif(orientation), compression=compression or None))
    assert distance(shown(path), scene()) < 6
    with open_picture(path) as picture:
        assert distance(shown(picture), scene()) < 6
    with Image.open(path) as opened:
        assert distance(shown(opened), scene()) < 6
        assert distance(shown(opened), scene()) < 6
        assert distance(shown(ImageOps.exif_transpose(opened)), scene()) < 6


@pytest.mark.parametrize("orientation", [0, 9])
def test_an_unknown_orientation_is_ignored(tmp_path, orientation):
    assert np.array_equal(shown(write(tmp_path, encode(scene(), "PNG", exif=exif(orientation)))), scene())


@pytest.mark.parametrize(("least_side", "height"), [(None, 400), (201, 400), (200, 200), (100, 100), (1, 50)])
def test_a_draft_keeps_the_least_side(tmp_path, least_side, height):
    path = write(tmp_path, encode(scene(800, 400), "JPEG"))
    assert shown(path, least_side=least_side).shape == (height, 2 * height, 3)


def test_the_reservation_is_held_from_before_decoding_until_the_picture_is_freed(tmp_path):
    path = write(tmp_path, encode(scene(), "JPEG"))
    events = []

    @contextmanager
    def reserve(count):
        events.append("reserved")
        try:
            yield
        finally:
            events.append("released")
            for picture in pictures:
                with pytest.raises(ValueError, match="closed"):
                    picture.load()

    pictures = []
    with open_picture(path, reserve=reserve) as picture:
        pictures.append(picture)
        events.append("used")
    assert events == ["reserved", "used", "released"]

    events.clear()
    with pytest.raises(ImageError, match="truncated"):
        shown(write(tmp_path, path.read_bytes()[:-50]), reserve=reserve)
    assert events == ["reserved", "released"]


def test_a_refused_reservation_names_the_file_its_size_and_the_cause(tmp_path):
    def refuse(count):
        raise BudgetError("only 1 MB is free")

    path = write(tmp_path, b"P5 20000 10000 255 ", "huge.pgm")
    with pytest.raises(ImageTooLargeError, match=r"huge.pgm: .*20000x10000 .* 1,0\d\d MB: only 1 MB is free") as caught:
        shown(path, reserve=refuse)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_other_errors_of_the_caller_pass_through():
    def cancel(count):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        shown(scene(), reserve=cancel)
    with pytest.raises(ZeroDivisionError), open_picture(scene()):
        raise ZeroDivisionError


def test_running_out_of_memory_names_the_image():
    with pytest.raises(ImageTooLargeError, match=r"48x32.*not enough memory"), open_picture(scene()):
        raise MemoryError


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_a_kept_error_holds_no_file_and_no_pixels(tmp_path):
    path = write(tmp_path, encode(scene(123, 45), "JPEG")[:-50])
    open_files = len(os.listdir("/proc/self/fd"))
    with pytest.raises(ImageError) as caught:
        shown(path)
    assert caught.value.cause == "the file is truncated"
    assert len(os.listdir("/proc/self/fd")) <= open_files
    assert not [kept for kept in gc.get_objects() if issubclass(type(kept), Image.Image) and kept.size == (123, 45)]
