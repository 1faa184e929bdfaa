import io

import numpy as np
import pytest
from PIL import Image

from resrun.data.images.snapshots import snapshot
from resrun.errors import ImageError
from tests.data.images.pictures import encode, noise, shown, tiff, write

pytestmark = pytest.mark.filterwarnings("error")

EXTRA_SAMPLES, ORIENTATION = 338, 274
WHITES = {"u1": 255, "u2": 65535, "i2": 32767, "u4": 2**32 - 1, "f2": 1, "f4": 1, "f8": 1}


def stored(pixels, dtype):
    values = pixels * (WHITES[dtype[-2:]] / 255)
    return (values if "f" in dtype else values.round()).astype(dtype)


@pytest.mark.parametrize("pieces", [{}, {"rows": 5}, {"tile": 16}], ids=str)
@pytest.mark.parametrize("coding", ["none", "deflate", "predictor"])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", ">i2", "<u4", "<f2", "<f4", ">f4", ">f8"])
def test_planes_and_interleaved_samples_give_the_picture(dtype, coding, pieces):
    predictor = 1 if coding != "predictor" else 3 if "f" in dtype else 2
    for bands in 1, 2, 3, 4:
        pixels, extra = noise(37, 21, bands), {} if bands % 2 else {EXTRA_SAMPLES: 2}
        colour, alpha = (pixels, 1) if bands % 2 else (pixels[..., :-1], pixels[..., -1:] / 255)
        settings = stored(pixels, dtype), 1 + (bands > 2), coding != "none", extra
        interleaved, planar = (
            shown(tiff(*settings, planar, predictor=predictor, **pieces), white_level=WHITES[dtype[-2:]])
            for planar in (False, True)
        )
        assert np.array_equal(planar, interleaved)
        assert np.abs(planar - (colour * alpha + 255 * (1 - alpha))).max() < 0.7


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
@pytest.mark.parametrize(("dtype", "predictor"), [("<u2", 1), ("<u2", 2), ("<f4", 3)])
def test_what_libtiff_compresses(compression, dtype, predictor):
    pixels = noise(37, 21, 1)
    image, tags = Image.fromarray(stored(pixels[..., 0], dtype)), {} if compression == "packbits" else {317: predictor}
    assert (shown(encode(image, "TIFF", compression=compression, tiffinfo=tags, strip_size=500)) == pixels).all()


@pytest.mark.parametrize("dtype", ["u1", ">u2"])
def test_planes_may_be_cmyk_inverted_turned_or_premultiplied(dtype):
    inks = noise(9, 7, 4)
    expected = Image.frombytes("CMYK", (9, 7), inks.tobytes()).convert("RGB")
    assert np.array_equal(shown(tiff(stored(inks, dtype), 5, planar=True)), expected)
    assert (shown(tiff(stored(inks[..., :1], dtype), 0, planar=True)) == 255 - inks[..., :1]).all()
    turned = tiff(stored(inks[..., :3], dtype), 2, extra={ORIENTATION: 6}, planar=True)
    assert np.array_equal(shown(turned), np.rot90(inks[..., :3], -1))
    faint = tiff(stored(np.array([[[20, 20, 20, 51]]]), dtype), 2, extra={EXTRA_SAMPLES: 1}, planar=True)
    assert (shown(faint, white_level=65535) == 20 + 204).all()


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "<u2", "<f4"])
@pytest.mark.parametrize(
    ("photometric", "bands", "extra"),
    [(1, 13, [0] * 12), (1, 13, None), (1, 2, [0]), (1, 3, [0, 0]), (2, 4, [0]), (2, 5, [2, 0]), (5, 6, [0, 0])],
)
def test_more_bands_than_colour_and_alpha_are_refused(photometric, bands, extra, dtype, planar):
    pixels = noise(9, 7, bands)
    data = tiff(stored(pixels, dtype), photometric, True, {EXTRA_SAMPLES: extra} if extra else {}, planar)
    with pytest.raises(ImageError, match=f"it has {bands} bands.*one band as a gray image, or three as an RGB"):
        shown(data)
    assert (shown(tiff(stored(pixels[..., 1:2], dtype))) == pixels[..., 1:2]).all()


def test_a_constant_fourth_band_is_padding():
    assert np.array_equal(shown(encode(Image.fromarray(noise(9, 7)).convert("RGBX"), "TIFF")), noise(9, 7))


def test_a_callers_image_is_read_from_its_file_or_refused(tmp_path):
    path = write(tmp_path, tiff(stored(noise(9, 7), "<u2"), 2, planar=True))
    with Image.open(path) as image:
        assert np.array_equal(shown(image), noise(9, 7))
        assert np.array_equal(shown(snapshot(image)), noise(9, 7))
        image.load()
        with pytest.raises(ImageError, match="Give its path"):
            shown(image)
    assert np.array_equal(shown(path), noise(9, 7))


def test_a_callers_image_of_many_bands_is_refused():
    image = Image.open(io.BytesIO(tiff(noise(9, 7, 5), 2, extra={EXTRA_SAMPLES: [0, 0]})))
    with pytest.raises(ImageError, match="5 bands"):
        shown(image)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [({273: [8, 8, 10**6]}, "truncated"), ({273: 8, 279: 8}, "do not cover"), ({259: 8}, "damaged")],
    ids=["a plane past the end", "one plane of three", "not deflated"],
)
def test_damaged_planes_are_named(tags, cause):
    with pytest.raises(ImageError, match=cause):
        shown(tiff(stored(noise(9, 7), "<u2"), 2, extra=tags, planar=True))
