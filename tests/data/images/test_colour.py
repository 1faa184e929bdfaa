import itertools
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.data.images.pictures import distance, encode, noise, png, png_chunk, scene, shown, write

pytestmark = pytest.mark.filterwarnings("error")


def gray_of(source):
    pixels = shown(source, white_level=65535)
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


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile(first, second):
    return SRGB.replace(first, b"____").replace(second, first).replace(b"____", second)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_profile_far_from_srgb_is_applied(mode):
    image = scene().convert(mode)
    data = encode(image, "PNG", icc_profile=swapped_profile(b"rXYZ", b"bXYZ"))
    assert distance(shown(data), np.asarray(image.convert("RGB"))[..., ::-1]) < 1


def test_a_linear_gray_profile_is_applied():
    curve, white = b"curv" + bytes(8), b"XYZ " + bytes(4) + struct.pack(">3I", 63190, 65536, 54061)
    header = struct.pack(">I4xI12s12x4s", 188, 0x02100000, b"mntrGRAYXYZ ", b"acsp").ljust(128, b"\0")
    profile = header + struct.pack(">I4sII4sII", 2, b"kTRC", 156, 12, b"wtpt", 168, 20) + curve + white
    assert distance(shown(encode(Image.new("L", (1, 1), 55), "PNG", icc_profile=profile))[0, 0], [128] * 3) <= 1


@pytest.mark.parametrize("kind", ["sRGB", "a wider red", "broken"])
def test_other_profiles_leave_the_pixels_as_pytorch_has_them(kind):
    red = struct.unpack_from(">I", SRGB, SRGB.index(b"rXYZ") + 4)[0] + 8
    wider = SRGB[:red] + struct.pack(">I", int(0.5 * 65536)) + SRGB[red + 4 :]  # 0.44 in sRGB, and 0.52 in Display P3
    profile = {"sRGB": SRGB, "a wider red": wider, "broken": SRGB[:200]}[kind]
    assert np.array_equal(shown(encode(scene(), "PNG", icc_profile=profile)), scene())
