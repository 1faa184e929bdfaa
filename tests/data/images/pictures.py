"""Small images and image files that the loader's tests make for themselves."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

from resrun.data.images.decode import open_picture


def noise(width, height, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


def scene(width=48, height=32):
    """Smooth enough for lossy formats, and unlike any of its flips and turns."""
    return Image.fromarray(noise(4, 3)).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.Base.Make] = "Camera"
    return tags.tobytes()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(size, bits, colour_type, rows, extra=b""):
    """A PNG of a kind that Pillow cannot write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, bits, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + png_chunk(b"IEND", b"")


def tiff(samples, photometric=1, deflate=False, extra=()):
    """A one-strip little-endian TIFF of unsigned samples."""
    height, width, channels = samples.shape
    data = zlib.compress(samples.tobytes()) if deflate else samples.tobytes()
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflate else 1, 262: photometric}
    tags |= {273: 256, 277: channels, 278: height, 279: len(data), **dict(extra)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    return (b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries).ljust(256, b"\0") + data


def shown(source, **options):
    with open_picture(source, **options) as picture:
        assert picture.mode == "RGB"
        return np.array(picture)


def distance(first, second):
    """The mean difference, in levels of 255."""
    first, second = np.asarray(first, int), np.asarray(second, int)
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def write(folder, data, name="image"):
    path = folder / name
    path.write_bytes(data)
    return path


def resize_then_crop(image, preprocessing):
    """torchvision's Resize and CenterCrop."""
    (width, height), short, size = image.size, preprocessing.resize, preprocessing.size
    width, height = (short, int(short * height / width)) if width <= height else (int(short * width / height), short)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling[preprocessing.interpolation.upper()])
    return np.asarray(resized, int)[top : top + size, left : left + size]
