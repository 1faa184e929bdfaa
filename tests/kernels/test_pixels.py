"""The kernels that resize and normalise, against Pillow and NumPy."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from resrun.data.images import pixel_kernels
from resrun.data.images.augment import Augmentation, augmented_pixels
from resrun.data.images.preprocessing import FITS, INTERPOLATIONS, Preprocessing
from resrun.data.images.resize import make_square, resized, working_bytes
from resrun.kernels.isa import current_isa
from resrun.kernels.library import load_library

GUARD, MARK = 1024, 0xA5


def load(monkeypatch, isa):
    monkeypatch.setattr(pixel_kernels, "_kernels", {})
    pixel_kernels.use(load_library("pixels", isa).addresses)


@pytest.fixture
def kernels(monkeypatch):
    load(monkeypatch, current_isa())


def without_kernels(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixel_kernels, "_kernels", {})
        return call()


class Guarded:
    """Makes arrays between guard zones."""

    def __init__(self):
        self.blocks = []

    def empty(self, shape, dtype):
        self.blocks.append(np.full(np.prod(shape) * np.dtype(dtype).itemsize + 2 * GUARD, MARK, np.uint8))
        return self.blocks[-1][GUARD:-GUARD].view(dtype).reshape(shape)

    def check(self):
        assert self.blocks
        while self.blocks:
            block = self.blocks.pop()
            assert (block[:GUARD] == MARK).all()
            assert (block[-GUARD:] == MARK).all()


def random_size(rng, most):
    return tuple(int(side) for side in np.exp(rng.uniform(0, np.log(most), 2)))


def random_picture(rng, size):
    pixels = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels if rng.random() < 0.5 else pixels // 128 * 255)  # which bicubic overshoots


def random_range(rng, side):
    return sorted(rng.choice(side + 1, 2, replace=False).tolist()) if rng.random() < 0.7 else [0, side]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_gives_pillows_bytes_and_stays_in_its_buffers(isa, interpolation, monkeypatch):
    load(monkeypatch, isa)
    rng, guarded = np.random.default_rng(0), Guarded()
    monkeypatch.setattr(pixel_kernels, "np", SimpleNamespace(empty=guarded.empty, uint8=np.uint8, float32=np.float32))
    for case in range(400):
        picture = random_picture(rng, random_size(rng, 300))
        size = picture.size if case % 20 == 0 else random_size(rng, 120)
        (x0, x1), (y0, y1), (left, right), (top, bottom) = (random_range(rng, side) for side in picture.size + size)
        box = np.array([x0, y0, x1, y1]) + rng.uniform(0, 0.5, 4) * [1, 1, -1, -1] * (case % 3 == 0)
        box, kept, mirrored = tuple(box.tolist()), (left, top, right, bottom), case % 2 == 1
        expected = np.asarray(picture.resize(size, Image.Resampling[interpolation.upper()], box).crop(kept))
        actual = resized(picture, size, interpolation, box, kept=kept, mirrored=mirrored)
        assert np.array_equal(actual, expected[:, ::-1] if mirrored else expected), (picture.size, size, box, kept)
        if picture.height <= 100 * picture.width:
            guarded.check()


@pytest.mark.parametrize("fit", FITS)
def test_every_fit_and_augmentation_is_the_same_without_the_kernels(fit, kernels):
    rng = np.random.default_rng(1)
    for case in range(120):
        picture, side = random_picture(rng, random_size(rng, 700)), int(rng.integers(1, 40))
        interpolation = INTERPOLATIONS[case % 6 if case < 30 else 1 + case % 2]
        preprocessing = Preprocessing(side, int(rng.integers(side, 2 * side)), fit, interpolation)
        augmentation = Augmentation(0.3 if case % 3 == 0 else None, flip=True)

        def view(picture=picture, preprocessing=preprocessing, augmentation=augmentation, seed=case):
            return augmented_pixels(picture, preprocessing, augmentation, np.random.default_rng(seed))

        assert np.array_equal(view(), without_kernels(view)), (picture.size, preprocessing)
        square = make_square(picture, preprocessing)
        assert np.array_equal(make_square(picture, preprocessing, mirrored=True), square[:, ::-1])


@pytest.mark.parametrize("size", [(500, 375), (375, 500), (300, 1000), (1000, 250), (9000, 20), (30, 20)])
@pytest.mark.parametrize("fit", FITS)
def test_working_bytes_bound_what_the_kernel_allocates(size, fit, kernels):
    picture = Image.new("RGB", size)
    for preprocessing in Preprocessing(fit=fit, interpolation="bicubic"), Preprocessing(16, 16, fit):
        tracemalloc.start()
        make_square(picture, preprocessing)
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert peak <= working_bytes(size, preprocessing) + 10_000  # Python's own objects


@pytest.mark.parametrize(("setting", "value"), [("alignment", 64), ("block_size", 4096)])
def test_pictures_with_padded_rows_or_several_blocks_are_left_to_pillow(setting, value, kernels):
    before, change = getattr(Image.core, f"get_{setting}")(), getattr(Image.core, f"set_{setting}")
    change(value)
    try:
        picture = random_picture(np.random.default_rng(2), (51, 70))
        assert np.array_equal(resized(picture, (20, 20), "bicubic"), picture.resize((20, 20)))
    finally:
        change(before)


def test_a_picture_that_borrows_its_pixels_is_left_to_pillow(kernels):
    owner = random_picture(np.random.default_rng(2), (51, 70))
    picture = Image.fromarrow(owner, "RGB", owner.size)
    assert np.array_equal(resized(picture, (20, 20), "bicubic"), owner.resize((20, 20)))


@pytest.mark.parametrize(("box", "kept"), [((0, 0, 9, 8), None), ((-1, 0, 8, 8), None), (None, (0, 0, 4, 5))])
def test_a_box_outside_the_picture_never_reaches_the_kernel(box, kept, kernels):
    with pytest.raises(ValueError, match="cannot resize"):
        resized(Image.new("RGB", (8, 8)), (4, 4), "bilinear", box, kept=kept)


@pytest.mark.parametrize("channels_last", [False, True])
def test_normalize_gives_numpys_bits_and_stays_in_its_buffer(isa, channels_last, monkeypatch):
    load(monkeypatch, isa)
    rng, guarded = np.random.default_rng(3), Guarded()
    for case in range(60):
        pixels = np.asarray(random_picture(rng, random_size(rng, 60)))
        mean, std = rng.uniform(0, 1, 3), rng.uniform(0.01, 2, 3)
        preprocessing = replace(Preprocessing(), mean=tuple(mean), std=tuple(std), bgr=case % 2 == 1)
        image = guarded.empty(pixels.shape if channels_last else (3, *pixels.shape[:2]), np.float32)
        image = image.transpose(2, 0, 1) if channels_last else image
        assert pixel_kernels.can_normalize(pixels, image)
        preprocessing.normalize_into(image[None], [pixels])
        expected = (pixels * np.float32(1 / (255 * std)) - np.float32(mean / std)).transpose(2, 0, 1)
        assert np.array_equal(image, expected[::-1] if preprocessing.bgr else expected)
        guarded.check()
