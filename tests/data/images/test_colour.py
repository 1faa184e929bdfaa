import itertools
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.data.images.pictures import distance, encode, noise, png, png_chunk, scene, shown, tiff, write

pytestmark = pytest.mark.filterwarnings("error")

RAMP = np.arange(256).reshape(16, 16)


def gray_of(source):
    pixels = shown(source)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0]


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "YCbCr", "HSV", "RGBX", "LAB"])
def test_opaque_modes_match_pillow_across_tile_borders(mode):
    image = Image.fromarray(noise(300, 300)).convert(mode)
    assert np.array_equal(shown(image), image.convert("RGB"))


def test_a_row_longer_than_a_tile():
    row = noise(70000, 2, 1)
    assert np.array_equal(gray_of(row), row[..., 0])


def test_alpha_is_composited_on_white():
    rgba = noise(300, 300, 4)
    alpha = rgba[..., 3:] / 255
    assert np.abs(shown(rgba) - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 0.51


@pytest.mark.parametrize(("mode", "colour"), [("LA", (100, 51)), ("La", (20, 51)), ("RGBa", (20, 20, 20, 51))])
def test_gray_and_premultiplied_alpha(mode, colour):
    assert gray_of(Image.new(mode, (1, 1), colour)) == 20 + 204


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "expected"),
    [
        (1, 0, b"\x40", b"\0\0", [255, 255]),
        (2, 0, b"\x60", b"\0\1", [255, 170]),
        (4, 0, b"\x12", b"\0\1", [255, 34]),
        (8, 0, b"\1\2", b"\0\1", [255, 2]),
        (16, 0, b"\x80\1\x80\2", b"\x80\1", [255, 128]),
        (8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3, [255, 2]),
        (16, 2, b"\x80\x20" * 3 + b"\x20\x80" * 3, b"\x80\x20" * 3, [255, 32]),
        (16, 2, b"\0\1" * 3 + b"\x08\0" * 3, b"\0\1" * 3, [255, 8]),
        (8, 3, b"\0\1", b"\0\x33", [255, 204]),
    ],
)
def test_pngs_transparent_colour_becomes_white(tmp_path, bits, colour_type, row, key, expected):
    palette = png_chunk(b"PLTE", bytes(6)) if colour_type == 3 else b""
    data = png((2, 1), bits, colour_type, [row], palette + png_chunk(b"tRNS", key))
    assert gray_of(write(tmp_path, data)).tolist() == [expected]


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_is_scaled_by_the_depth_in_use(tmp_path, form, white):
    half_bright = RAMP // 2
    image = Image.fromarray((half_bright * white / 255).round().astype(np.uint16))
    assert np.array_equal(gray_of(write(tmp_path, encode(image, form))), half_bright)


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("form", ["PNG", "TIFF", "deflated TIFF"])
def test_16_bit_colour_is_scaled_by_the_depth_in_use(tmp_path, form, white):
    samples = (noise(9, 7) * (white / 255)).round().astype("<u2")
    rows = [row.astype(">u2").tobytes() for row in samples]
    data = png((9, 7), 16, 2, rows) if form == "PNG" else tiff(samples, 2, deflate=form != "TIFF")
    assert np.array_equal(shown(write(tmp_path, data)), noise(9, 7))


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.float32([0, 0.2, 0.6]), [0, 51, 153]),
        (np.float32([0, 51, 153]), [0, 51, 153]),
        (np.float32([0, 0.25, 1.25]), [0, 51, 255]),
        (np.float32([0, 2e-4, 1e-3]), [0, 51, 255]),
        (np.float32([-1, -0.2, 1]), [0, 102, 255]),
        (np.float32([np.nan, -np.inf, 0.2, np.inf]), [0, 0, 51, 255]),
        (np.float32([np.nan]), [0]),
        (np.float32([-3, -3]), [0, 0]),
        (np.int32([-1000, 0, 4000]), [0, 51, 255]),
        (np.int32([0, 200_000, 1_000_000]), [0, 51, 255]),
        (np.uint16([0, 6, 30]), [0, 51, 255]),
        (np.uint16([20, 20]), [20, 20]),
        (np.uint16([0, 0]), [0, 0]),
    ],
    ids=str,
)
def test_unusual_ranges_stay_visible(samples, expected):
    assert gray_of(Image.fromarray(samples[None])).tolist() == [expected]


def test_tiff_samples_may_be_unsigned_or_inverted(tmp_path):
    assert np.array_equal(gray_of(write(tmp_path, tiff((RAMP * 0x01010101).astype("<u4")[..., None]))), RAMP)
    assert np.array_equal(gray_of(write(tmp_path, tiff((RAMP * 257).astype("<u2")[..., None], 0))), 255 - RAMP)


def press_profile():
    """An ICC profile for a press on which every ink prints gray: each at full strength halves the lightness."""
    corners = b"".join(bytes([255 >> sum(inks), 128, 128]) for inks in itertools.product((0, 1), repeat=4))
    identity, curve = (np.eye(3) * 65536).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + curve * 4 + corners + curve * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize(
    ("profile", "expected"),
    [(press_profile(), [118] * 3), (b"broken", [0, 255, 255]), (None, [0, 255, 255])],
    ids=["sound", "broken", "none"],
)
def test_cmyk_follows_its_profile_if_it_has_a_sound_one(tmp_path, profile, expected):
    cyan = encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert distance(shown(write(tmp_path, cyan))[0, 0], expected) <= 2


def test_an_rgb_profile_is_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert np.array_equal(shown(write(tmp_path, encode(scene(), "PNG", icc_profile=swapped))), scene())
