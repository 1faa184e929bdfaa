import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from resrun.data.images.decode import ImageTooLargeError
from resrun.data.images.discovery import find_images
from resrun.errors import ImageError
from tests.data.images.pictures import distance, encode, exif, noise, png, png_chunk, scene, shown, tiff, write

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "DIB", "GIF", "PPM"]
LOSSY = {"JPEG", "MPO", "WEBP", "AVIF", "GIF"}


def cause_of(path, **options):
    with pytest.raises(ImageError) as caught:
        shown(path, **options)
    assert caught.value.name == str(path)
    assert not isinstance(caught.value, ImageTooLargeError)
    return caught.value.cause


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_is_read_by_content_not_suffix(tmp_path, form):
    path = write(tmp_path, encode(scene(), form), "misnamed.heic")
    assert distance(shown(path), scene()) <= (6 if form in LOSSY else 0)


@pytest.mark.parametrize("form", ["MPO", "PNG", "WEBP", "AVIF", "TIFF", "GIF"])
def test_the_first_frame_stands_for_many(tmp_path, form):
    data = encode(scene(), form, save_all=True, append_images=[scene().rotate(180)])
    assert distance(shown(write(tmp_path, data)), scene()) <= (6 if form in LOSSY else 0)


@pytest.mark.parametrize("form", ["EPS", "PCX", "TGA", "ICO"])
def test_pillows_other_formats_are_refused(tmp_path, form):
    assert cause_of(write(tmp_path, encode(scene(), form), "a.jpg")).startswith("unknown format")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"\n<!DOCTYPE html><title>404</title>", "web page"),
        ("a.jpg", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.jpg", b"\0\0\0\x18ftypcrx \0\0\0\1", "camera RAW"),
        ("a.NEF", tiff(noise(8, 8), 2), "camera RAW"),
        ("a.tif", tiff(noise(8, 8), 2, extra={50706: 1}), "camera RAW"),
        ("a.jpg", encode(scene(), "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit JPEG"),
        ("a.png", png((8, 8), 8, 0, [bytes(8)] * 8).replace(b"IDATx", b"IDAT?"), "damaged or unsupported PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_its_cause(tmp_path, name, data, cause):
    assert cause in cause_of(write(tmp_path, data, name))


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("form", [*FORMATS, "deflated TIFF"])
def test_truncation_is_named_and_prints_nothing(tmp_path, capfd, form, share):
    data = encode(Image.fromarray(noise(64, 64)), form) if form in FORMATS else tiff(noise(64, 64), 2, deflate=True)
    assert cause_of(write(tmp_path, data[: int(share * len(data))])) == "the file is truncated"
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("form", FORMATS)
def test_damage_gives_a_picture_or_an_image_error(tmp_path, form):
    data, random = encode(scene(16, 8), form), np.random.default_rng(0)
    for _ in range(40):
        damaged = bytearray(data)
        damaged[random.integers(min(len(data), 300))] ^= 1 << random.integers(3)
        try:
            shown(write(tmp_path, damaged))
        except ImageError as error:
            assert error.cause  # noqa: PT017


@pytest.mark.parametrize(
    "header",
    [
        png((20000, 10001), 8, 0, []),
        b"P6 20000 10001 255 ",
        b"GIF89a" + struct.pack("<HH3xc4xHH2B", 1, 1, b",", 20000, 10001, 0, 8),
        tiff(noise(1, 1), 2, extra={256: 20000, 257: 10001}),
        encode(scene(), "JPEG").replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, 10001, 20000)),
    ],
    ids=["PNG", "PPM", "GIF", "TIFF", "JPEG"],
)
def test_over_200_megapixels_is_refused_from_the_header(tmp_path, header):
    assert "too many pixels" in cause_of(write(tmp_path, header), least_side=8, reserve=pytest.fail)


@pytest.mark.parametrize(
    "segment",
    [b"\xff\xe0\0\x06JFIF", b"\xff\xee\0\x07Adobe", b"\xff\xe2\0\x0eICC_PROFILE\0", b"\xff\xe2\0\x08MPF\0??"],
    ids=["JFIF", "Adobe", "ICC", "MPF"],
)
def test_a_broken_jpeg_segment_costs_neither_pixels_nor_orientation(tmp_path, segment):
    data = encode(scene(), "JPEG", exif=exif(6))
    assert np.array_equal(shown(write(tmp_path, data[:2] + segment + data[2:], "broken")), shown(write(tmp_path, data)))


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after"])
@pytest.mark.parametrize(
    "chunk",
    [png_chunk(b"tEXt", b"a\0b")[:-4] + b"????", png_chunk(b"iCCP", b"a\0\7"), png_chunk(b"pHYs", b"?")],
    ids=["checksum", "iCCP", "pHYs"],
)
def test_a_broken_png_chunk_costs_neither_pixels_nor_orientation(tmp_path, chunk, at):
    data = encode(scene(), "PNG", exif=exif(3))
    assert np.array_equal(shown(write(tmp_path, data[:at] + chunk + data[at:])), scene().rotate(180))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("start", [b"????\0\0\0\x08", b"MM\0*\x7f\xff\xff\xff"], ids=["magic", "offset"])
@pytest.mark.filterwarnings("error")
def test_broken_exif_is_ignored(tmp_path, form, start):
    data = encode(scene(), form, exif=exif(1))
    assert b"MM\0*\0\0\0\x08" in data
    assert distance(shown(write(tmp_path, data.replace(b"MM\0*\0\0\0\x08", start))), scene()) <= 6


def test_broken_tiff_metadata_is_ignored(tmp_path):
    data = tiff(noise(8, 4), 2, extra={274: 3, 34665: 2**31, 40965: 1})
    assert np.array_equal(shown(write(tmp_path, data)), noise(8, 4)[::-1, ::-1])


def test_png_orientation_may_follow_the_pixels(tmp_path):
    data = encode(scene(), "PNG")
    late = data[:-12] + png_chunk(b"eXIf", exif(3)[6:]) + data[-12:]
    assert np.array_equal(shown(write(tmp_path, late)), scene().rotate(180))


def test_a_jpeg_imports_one_plugin_and_not_pillow_heif(tmp_path):
    program = (
        "import sys; from resrun.data.images.loader import load_pixels, Preprocessing;"
        "load_pixels(sys.argv[1], Preprocessing());"
        "print(*[name for name in sys.modules if name.endswith(('ImagePlugin', 'pillow_heif', 'ImageCms'))])"
    )
    path = write(tmp_path, encode(scene(), "JPEG"))
    imported = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True)
    assert imported.stdout.split() == ["PIL.JpegImagePlugin"]


# The samples that use little of their range, and state no white level.
WHITE_LEVELS = {"10ct_32bit_128.tiff": 3.2, "12in16bit.tif": 30, "16_bit_noise.tif": 1023, "i_trns.png": 255}
WHITE_LEVELS |= {"16bit.MM.cropped.tif": 1023, "16bit.cropped.tif": 1023}


@pytest.mark.filterwarnings("error")
def test_every_sample_gives_a_picture_or_its_cause(shared_data):
    causes, count = {}, 0
    for count, path in enumerate(find_images([str(shared_data / "formats")]), 1):  # noqa: B007
        try:
            pixels = shown(path, white_level=WHITE_LEVELS.get(os.path.basename(path)))
        except ImageError as error:
            causes[path.replace("\\", "/").rpartition("/")[2]] = error.cause
        else:
            assert pixels.max() > 50, path
            assert pixels.min() < 200, path
    assert count > 200
    assert causes == {
        "rgb32bf.bmp": "a damaged or unsupported BMP file (Unsupported BMP bitfields layout)",
        "testorig12.jpg": "12-bit JPEG is unsupported; save it as an 8-bit JPEG or a PNG",
        "truncated_jpeg.jpg": "the file is truncated",
        "ultrahdr.jpg": "the file is truncated",
    }


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        ("exif_orientation/Landscape_6.jpg", "exif_orientation/Landscape_1.jpg", 5),
        ("webp/hopper_orientation_6.webp", "webp/hopper.webp", 6),
        ("avif/hopper.avif", "webp/hopper.webp", 6),
        ("heic/RGB_10__128x128.heif", "depth16/RGB_16__128x128.png", 2),
        ("jpeg_other/testimgari.jpg", "jpeg_other/testorig.jpg", 1),
        ("depth16/16bit.MM.cropped.tif", "depth16/16bit.cropped.tif", 0),
        ("transparency/i_trns.png", "transparency/l_trns.png", 0),
        ("pngsuite/tbbn2c16.png", "pngsuite/tbwn3p08.png", 1),
        ("pngsuite/tbbn0g04.png", "pngsuite/tbwn0g16.png", 8),
    ],
)
def test_samples_of_one_picture_agree(shared_data, first, second, tolerance):
    level = WHITE_LEVELS.get(os.path.basename(first))
    assert (
        distance(*(shown(shared_data / "formats" / name, white_level=level) for name in (first, second))) <= tolerance
    )


def test_a_truncated_heic_is_named(tmp_path, shared_data):
    data = (shared_data / "formats/heic/RGB_10__128x128.heif").read_bytes()
    for length in (100, len(data) // 2):
        assert cause_of(write(tmp_path, data[:length])) == "the file is truncated"
