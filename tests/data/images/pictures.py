"""Small images and image files that the loader's tests make for themselves."""

import io
import struct
import zlib
from itertools import accumulate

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


def tiff(samples, photometric=1, deflate=False, extra=(), planar=False, rows=None, tile=None, predictor=1):
    """A TIFF of (H, W, bands), in the samples' byte order: in strips of `rows`, or square tiles. `extra` adds tags."""
    (height, width, bands), order = samples.shape, ">" if samples.dtype.byteorder == ">" else "<"
    down, across = (tile, tile) if tile else (rows or height, width)
    padded = np.pad(samples, [(0, -height % down if tile else 0), (0, -width % across), (0, 0)]).astype(samples.dtype)
    pieces = [
        _predicted(plane[top : top + down, left : left + across].copy(), predictor)
        for plane in (np.split(padded, bands, 2) if planar else [padded])
        for top in range(0, height, down)
        for left in range(0, width, across)
    ]
    pieces = list(map(zlib.compress, pieces)) if deflate else pieces
    starts, lengths = list(accumulate(map(len, pieces[:-1]), initial=8)), list(map(len, pieces))
    tags = {256: width, 257: height, 258: [8 * samples.itemsize] * bands, 259: 8 if deflate else 1, 262: photometric}
    tags |= {277: bands, 284: 1 + planar, 317: predictor, 339: [1 + "uif".index(samples.dtype.kind)] * bands}
    tags |= {322: tile, 323: tile, 324: starts, 325: lengths} if tile else {273: starts, 278: down, 279: lengths}
    body, entries = b"".join(pieces), []
    for tag, value in sorted((tags | dict(extra)).items()):
        values = value if isinstance(value, list) else [value]
        kind, code = (12, "d") if isinstance(value, float) else (4, "I") if max(values) >> 16 else (3, "H")
        data = struct.pack(f"{order}{len(values)}{code}", *values)
        place = data.ljust(4, b"\0") if len(data) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        entries.append(struct.pack(f"{order}HHI", tag, kind, len(values)) + place)
        body += data
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def _predicted(piece, predictor):
    height, _, bands = piece.shape
    if predictor == 3:  # each row's most significant bytes come first
        as_bytes = piece.astype(piece.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1, piece.itemsize)
        piece = as_bytes.transpose(0, 2, 1).reshape(height, -1, bands)
    if predictor > 1:
        piece[:, 1:] = np.diff(piece, axis=1)
    return piece.tobytes()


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
