"""Upper bounds, from an image's header, on the resident memory that decoding it takes.

The figures follow the buffers that each decoder allocates. Tests hold them to measured peaks.
"""

import math
from collections.abc import Callable
from typing import Any

from PIL import ExifTags, Image

from resrun.system.machine import allowed_cores

# Plugins imported on first use, tables, read buffers, and the tiles that colours are converted in.
FIXED_BYTES = 6 << 20
# Pillow allocates in blocks of this size. A freed one can stay resident while the next image is allocated.
BLOCK_BYTES = 16 << 20
# A video codec's code, threads and contexts.
_HEVC_BYTES = 16 << 20
_DAV1D_BYTES, _DAV1D_THREAD_BYTES = 8 << 20, 300 << 10


def stored_bytes(mode: str, size: tuple[int, int]) -> int:
    """The bytes of a Pillow image, rotated or not: pixels padded to 1, 2 or 4 bytes, and a pointer to each row."""
    pixel = 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
    return pixel * size[0] * size[1] + 8 * max(size)


def decoder_bytes(image: Image.Image, file_bytes: int) -> int:
    """The decoder's working memory, apart from the decoded image. Call it before `image.draft`."""
    rows = 32 * image.width  # a few rows of up to 8 bytes a pixel
    return rows + math.ceil(_DECODERS.get(image.format or "", _streaming_decoder_bytes)(image, file_bytes))


def _streaming_decoder_bytes(image: Any, file_bytes: int) -> float:
    # Run-length BMP, and PPM in text or at odd depths, are decoded in Python: into a growing buffer, then a copy.
    if any(tile.codec_name in Image.DECODERS for tile in image.tile):
        return 2.25 * stored_bytes(image.mode, image.size) + BLOCK_BYTES
    # An animation keeps a canvas with which to erase its first frame.
    return stored_bytes(image.mode, image.size) if getattr(image, "dispose", None) else 0


def _jpeg_decoder_bytes(image: Any, file_bytes: int) -> float:
    total = 2 * image.decodermaxblock + 128 * image.width  # the input block, and a row of 16x16 blocks
    if image.info.get("progressive") or image.info.get("scan_per_channel"):
        # libjpeg holds every 16-bit coefficient at full size, even for a draft.
        samples = [across * down for _, across, down, _ in image.layer]
        total += 2 * (image.width + 32) * (image.height + 32) * sum(samples) / max(1, *samples)
    return float(total)


def _webp_decoder_bytes(image: Any, file_bytes: int) -> float:
    # libwebp's two RGBA canvases, and Pillow's copy of one.
    return float(12.25 * image.width * image.height + 2 * file_bytes)


def _avif_decoder_bytes(image: Any, file_bytes: int) -> float:
    # The planes, dav1d's own data on each block, and two copies in RGB.
    pixel = 1.5 * _plane_bytes(image) + 1 + len(image.mode)
    codec = _DAV1D_BYTES + _DAV1D_THREAD_BYTES * len(allowed_cores())  # Pillow starts a thread for each core
    return float(pixel * (image.width + 128) * (image.height + 128) + 2 * file_bytes + codec)


def _heic_decoder_bytes(image: Any, file_bytes: int) -> float:
    # The planes in libde265 and in libheif, and the steps from there to RGB.
    pixel = 2 * _plane_bytes(image) + len(image.mode)
    return float(pixel * (image.width + 64) * (image.height + 64) + 3 * file_bytes + _HEVC_BYTES)


def _plane_bytes(image: Image.Image) -> float:
    """Bytes per pixel in a video codec's luma, chroma and alpha planes; the worst case if the header does not say."""
    samples = (1.5 if image.info.get("chroma") == 420 else 3) + ("A" in image.mode.upper())
    return samples * (1 if image.info.get("bit_depth") == 8 else 2)


def _tiff_decoder_bytes(image: Any, file_bytes: int) -> float:
    tags, tag = image.tag_v2, ExifTags.Base
    width, height = tags[tag.ImageWidth], tags[tag.ImageLength]
    columns = tags.get(tag.TileWidth, width)
    rows = tags.get(tag.TileLength) or min(tags.get(tag.RowsPerStrip, height), height)
    pixel = tags.get(tag.SamplesPerPixel, 1) * max(tags.get(tag.BitsPerSample, (1,))) / 8
    strip = float(columns * rows * pixel)
    if not image.use_load_libtiff:
        # Pillow reads from one strip's start to the next in one piece, while it still holds the last.
        return 0 if len(image.tile) == 1 else min(2 * strip, file_bytes)
    if tags.get(tag.PhotometricInterpretation) == 6:  # YCbCr goes through RGBA, a full row of tiles at a time
        strip += 4 * width * rows
    return strip + file_bytes  # libtiff maps the file


_DECODERS: dict[str, Callable[[Any, int], float]] = {
    "JPEG": _jpeg_decoder_bytes,
    "MPO": _jpeg_decoder_bytes,
    "WEBP": _webp_decoder_bytes,
    "AVIF": _avif_decoder_bytes,
    "HEIF": _heic_decoder_bytes,
    "TIFF": _tiff_decoder_bytes,
}
