import io

import numpy as np
import pytest
from PIL import Image

from resrun.data.images.snapshots import snapshot
from resrun.errors import ImageError
from tests.data.images.pictures import encode, noise, png, png_chunk, shown, tiff

pytestmark = pytest.mark.filterwarnings("error")

MAX_SAMPLE, SIGNED_MAX_SAMPLE = 281, 341
FORMS = "gray PNG", "PNG", "gray and alpha PNG", "RGBA PNG", "gray TIFF", "TIFF", "gray PPM", "PPM"


def picture(form, brightest=255):
    return noise(9, 7, 1 if "gray" in form else 3) * float(brightest) // 255


def file_of(form, samples, opaque=65535, extra=b"", maxval=65535):
    samples = samples.round().astype(">u2")
    if "TIFF" in form:
        return tiff(samples, 1 if "gray" in form else 2, extra=extra)
    if "PPM" in form:
        return b"P%d 9 7 %d\n" % (5 if "gray" in form else 6, maxval) + samples.tobytes()
    if "alpha" in form or "RGBA" in form:
        samples = np.dstack([samples, np.full((7, 9), opaque)]).astype(">u2")
    return png((9, 7), 16, (0, 4, 2, 6)[samples.shape[2] - 1], [row.tobytes() for row in samples], extra)


@pytest.mark.parametrize("white", [255, 1023, 3000, 4095, 65535])
@pytest.mark.parametrize("form", FORMS)
def test_bright_and_dark_images_get_the_one_white_level(form, white):
    for brightest in 255, 50, 3:
        pixels = picture(form, brightest)
        for opaque in 65535, white:
            assert (shown(file_of(form, pixels * white / 255, opaque), white_level=white) == pixels).all()


@pytest.mark.parametrize("form", FORMS)
def test_with_no_level_an_image_is_read_at_full_scale_or_refused(form):
    assert (shown(file_of(form, picture(form, 80) * 257)) == picture(form, 80)).all()
    assert not shown(file_of(form, picture(form, 0))).any()
    for white in 255, 1023, 4095, 16383:
        with pytest.raises(ImageError, match=rf"--white-level .*: {white} if they fill their range, or 65535 if"):
            shown(file_of(form, picture(form) * white / 255))


def test_one_hot_pixel_does_not_pass_12_bits_off_as_16():
    samples = noise(100, 100, 1).astype("<u2") * 16
    samples[0, 0] = 65535
    with pytest.raises(ImageError, match="--white-level"):
        shown(tiff(samples))
    assert (shown(tiff(samples), white_level=4080)[1:] == noise(100, 100, 1)[1:]).all()


@pytest.mark.parametrize("given", [None, 65535, 255])
@pytest.mark.parametrize("brightest", [255, 10])
@pytest.mark.parametrize("form", FORMS)
def test_a_files_own_level_comes_first(form, brightest, given):
    pixels, significant = picture(form, brightest), png_chunk(b"sBIT", b"\x0c" * (1 if "gray" in form else 3))
    twelve_bits = (pixels * 4095 / 255).round()
    if "PNG" in form:
        gains = (1, 16, 65535 / 4095) if brightest == 255 else (1,)  # as they are, shifted, and scaled
        files = [file_of(form, (twelve_bits + 3 * (pixels == 1)) * gain, extra=significant) for gain in gains]
    elif "TIFF" in form:
        files = [file_of(form, twelve_bits, extra={tag: 4095}) for tag in (MAX_SAMPLE, SIGNED_MAX_SAMPLE)]
        files.append(tiff((pixels * 1000 / 255).astype("<f4"), 2 - ("gray" in form), extra={341: 1000.0}))
    else:
        files = [file_of(form, twelve_bits, maxval=4095)]
    for data in files:
        assert (shown(data, white_level=given) == pixels).all()


def test_significant_bits_that_may_be_shifted_or_not_settle_nothing():
    data = file_of("PNG", picture("PNG") * 16, extra=png_chunk(b"sBIT", b"\x0c" * 3))
    with pytest.raises(ImageError, match="4095 if they fill their range, or 65535"):
        shown(data)
    assert (shown(data, white_level=4080) == picture("PNG")).all()
    assert shown(data, white_level=65535).max() == 16


@pytest.mark.parametrize("tag", [MAX_SAMPLE, SIGNED_MAX_SAMPLE])
@pytest.mark.parametrize("value", [803, 65535, 255], ids=["its own maximum", "its type's", "below its samples"])
def test_a_maximum_that_is_no_white_level_is_passed_over(tag, value):
    data = tiff(np.array([[[0], [803]]], "<u2"), extra={tag: value})
    assert shown(data, white_level=4095)[0, :, 0].tolist() == [0, 50]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.float32([0, 0.2, 0.6]), [0, 51, 153]),
        (np.float32([-0.02, 0.2, 1.03]), [0, 51, 255]),
        (np.float32([np.nan, -np.inf, 0.2, np.inf]), [0, 0, 51, 255]),
        (np.float32([np.nan]), [0]),
        (np.int32([0, 13107, 65535]), [0, 51, 255]),
    ],
    ids=str,
)
def test_floats_up_to_1_and_integers_that_fill_16_bits_need_no_level(samples, expected):
    image = Image.fromarray(samples[None])
    for source in image, snapshot(image), encode(image, "TIFF"):
        assert shown(source)[..., 0].tolist() == [expected]


@pytest.mark.parametrize(
    ("samples", "level", "expected"),
    [
        (np.float32([0, 51, 153]), 255, [0, 51, 153]),
        (np.float32([0, 0.25, 1.25]), 1.25, [0, 51, 255]),
        (np.float32([0, 2e-4, 1e-3]), 1e-3, [0, 51, 255]),
        (np.float32([-1, 0.2, 1]), 1, [0, 51, 255]),
        (np.float32([-3, -3]), 1, [0, 0]),
        (np.int32([-1000, 800, 4000]), 4000, [0, 51, 255]),
        (np.int32([0, 200_000, 1_000_000]), 1e6, [0, 51, 255]),
        (np.uint16([0, 6, 30]), 30, [0, 51, 255]),
    ],
    ids=str,
)
def test_other_ranges_need_one(samples, level, expected):
    image = Image.fromarray(samples[None])
    with pytest.raises(ImageError, match="--white-level"):
        shown(image)
    assert shown(image, white_level=level)[..., 0].tolist() == [expected]


@pytest.mark.parametrize(("dtype", "white", "shade"), [("<u2", 65535, "white"), ("<f4", 1, "black")])
def test_an_image_on_another_scale_is_refused_and_not_left_blank(dtype, white, shade):
    data = tiff((noise(9, 7) * (white / 255)).astype(dtype), 2)
    with pytest.raises(ImageError, match=rf"white level 4095 would make {shade}.*--white-level .* with {white}$"):
        shown(data, white_level=4095)
    assert np.array_equal(shown(data, white_level=white), noise(9, 7))


def test_a_callers_unread_png_keeps_its_low_bytes():
    image = Image.open(io.BytesIO(file_of("PNG", picture("PNG") * 4095 / 255)))
    assert (shown(image, white_level=4095) == picture("PNG")).all()


@pytest.mark.parametrize("mode", ["I;16", "RGB;16"])
def test_a_dark_heic_keeps_its_bit_depth(mode):
    import pillow_heif

    samples, file = np.full((64, 64, 1 if mode == "I;16" else 3), 10 * 257, np.uint16), io.BytesIO()
    pillow_heif.from_bytes(mode, (64, 64), samples.tobytes()).save(file, quality=-1)
    for given in None, 4095:
        assert np.abs(shown(file.getvalue(), white_level=given) - 10.0).max() <= 1
