"""Telling a file's format from its content, and reading its header with that format's Pillow plugin alone.

`Image.open` would import other plugins, apply Pillow's pixel limit, and hide why a header was refused.
"""

import io
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import IO, Any

from PIL import ExifTags, ImageFile

from resrun.data.images import containers
from resrun.data.images.containers import file_size, read_at
from resrun.data.images.discovery import is_raw_name
from resrun.data.images.guards import MAX_PIXELS

TRUNCATED = "the file is truncated"
TOO_MANY_PIXELS = f"too many pixels: the limit is {MAX_PIXELS // 10**6} megapixels"
CAMERA_RAW = "camera RAW is a format that we don't read; export it as JPEG or TIFF"

_JPEG_FRAMES = bytes(set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC})
_LOOKALIKES = (
    (rb"II\*\x00.{4}CR|....ftypcrx |FUJIFILM|IIR[OS]|MMOR|IIU\x00|\x00MRM|FOVb|II.{4}HEAPCCDR", CAMERA_RAW),
    (rb"version https://git-lfs", "a Git LFS pointer, not the image itself; run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page, not an image"),
)


class UnreadableError(Exception):
    """Carries a cause in plain words up to the code that knows the image's name."""


class PastPixelLimit(UnreadableError):
    """The image's header declares more than MAX_PIXELS."""


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise PastPixelLimit(f"{TOO_MANY_PIXELS}, and this is {width}x{height}")
    if width * height == 0:
        raise UnreadableError(f"the image has no pixels: it is {width}x{height}")


@dataclass(frozen=True)
class Format:
    """An image file format. `amend` adds header fields that Pillow omits, and `is_cut_short` detects truncation."""

    name: str
    signature: bytes
    plugin: str
    check: Callable[[IO[bytes]], None] | None = None
    amend: Callable[[Any, IO[bytes]], None] | None = None
    without_metadata: Callable[[IO[bytes]], bytes] | None = None
    is_cut_short: Callable[[IO[bytes]], bool] | None = None

    def read_header(self, file: IO[bytes]) -> ImageFile.ImageFile:
        """The first or primary frame, not yet decoded. Metadata that the plugin trips over is left out."""
        if self.check:
            self.check(file)
        plugin = _plugin_class(self.plugin)
        try:
            file.seek(0)
            image = plugin(file)
        except (SyntaxError, ValueError, OSError, RuntimeError):
            if not self.without_metadata:
                raise
            image = plugin(io.BytesIO(self.without_metadata(file)))
        check_size(*image.size)
        if self.amend:
            self.amend(image, file)
        return image

    def explain(self, error: Exception, file: IO[bytes]) -> str:
        """Why this file failed, in plain words."""
        said_so = re.search(r"(?i)truncated|not enough image data|reached EOF|no more images", str(error))
        if said_so or (self.is_cut_short and self.is_cut_short(file)):
            return TRUNCATED
        return f"a damaged or unsupported {self.name} file ({' '.join(str(error).split()) or type(error).__name__})"


def identify(file: IO[bytes], name: str) -> Format:
    head = read_at(file, 0, 64)
    if not head:
        raise UnreadableError("the file is empty")
    for signature, cause in _LOOKALIKES:
        if re.match(signature, head, re.DOTALL):
            raise UnreadableError(cause)
    found = next((known for known in _FORMATS if re.match(known.signature, head, re.DOTALL)), None)
    # Most RAW files are TIFFs, whose first page is only a thumbnail.
    if (found is None or found.name == "TIFF") and is_raw_name(name):
        raise UnreadableError(CAMERA_RAW)
    if found is None:
        raise UnreadableError("unknown format: we read JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF and PPM")
    return found


@cache
def _plugin_class(path: str) -> type[ImageFile.ImageFile]:
    module, _, name = path.rpartition(".")

    def load_end(self: ImageFile.ImageFile) -> None:
        # Here the PNG and TIFF plugins parse more metadata, and fail if it is broken. TIFF's also turns the
        # picture upright, which we do alike for every format.
        self._size = self.im.size

    return type(name, (getattr(import_module(module), name),), {"load_end": load_end})


def _amend_jpeg(image: Any, file: IO[bytes]) -> None:
    for segment in containers.jpeg_segments(file):
        head = read_at(file, segment.start + 4, 6)
        if segment.kind in _JPEG_FRAMES:
            image.info["lossless"] = segment.kind[0] & 3 == 3
            if segment.kind[0] & 8:  # libjpeg's arithmetic decoder cannot pause for more input
                image.decodermaxblock = file_size(file)
        elif segment.kind == containers.JPEG_START_OF_SCAN:
            image.info["scan_per_channel"] = head[0] < image.layers
        elif head == b"Exif\0\0" and "exif" not in image.info:
            image.info["exif"] = segment.read(file)[4:]


def _check_jpeg(file: IO[bytes]) -> None:
    frame = next((segment for segment in containers.jpeg_segments(file) if segment.kind in _JPEG_FRAMES), None)
    if frame and (bits := read_at(file, frame.start + 4, 1)) and bits[0] in (12, 16):
        raise UnreadableError(f"{bits[0]}-bit JPEG is unsupported; save it as an 8-bit JPEG or a PNG")


def _jpeg_is_cut_short(file: IO[bytes]) -> bool:
    return not any(
        segment.kind == containers.JPEG_START_OF_SCAN and segment.end < file_size(file)
        for segment in containers.jpeg_segments(file)
    )


def _check_png(file: IO[bytes]) -> None:
    # The plugin allocates a canvas for some animations as soon as it has read their header.
    if len(header := read_at(file, 12, 12)) == 12 and header.startswith(b"IHDR"):
        check_size(*struct.unpack(">II", header[4:]))


def _amend_png(image: Any, file: IO[bytes]) -> None:
    for chunk in containers.png_chunks(file):
        if chunk.kind == b"eXIf":  # it may follow the pixels
            image.info["exif"] = chunk.read(file)[8:-4]
        elif chunk.kind == b"sBIT":
            counts = chunk.read(file)[8:-4]  # of gray or of each colour, then of any alpha
            if 0 < (significant := max(counts[: 1 if len(counts) < 3 else 3], default=0)) < 16:
                image.info["significant_bits"] = significant
    # Pillow brings samples of fewer bits to 8, but not the one colour that stands for "transparent".
    key, bits = image.info.get("transparency"), read_at(file, 24, 1)[0]
    if key is not None and image.mode == "L" and key < 2**bits:
        image.info["transparency"] = key * 255 // (2**bits - 1)


def _png_is_cut_short(file: IO[bytes]) -> bool:
    return max(
        (chunk.end for chunk in containers.png_chunks(file) if chunk.kind != b"IEND"), default=8
    ) + 8 > file_size(file)


def _amend_tiff(image: Any, file: IO[bytes]) -> None:
    tags, tag = image.tag_v2, ExifTags.Base
    if tags.get(tag.PlanarConfiguration) == 2 and tags.get(tag.SamplesPerPixel, 1) == 1:
        tags[tag.PlanarConfiguration] = 1  # the same layout, but for planes Pillow drops the depth and any inversion
        image._setup()  # noqa: SLF001
    # Left to find this out, libtiff writes its complaint straight to the terminal.
    starts = tags.get(tag.StripOffsets) or tags.get(tag.TileOffsets) or ()
    lengths = tags.get(tag.StripByteCounts) or tags.get(tag.TileByteCounts) or ()
    if image.use_load_libtiff and max(map(sum, zip(starts, lengths, strict=False)), default=0) > file_size(file):
        raise UnreadableError(TRUNCATED)
    if tags.get(tag.BitsPerSample) == (12,):
        image.info["white"] = 2**12 - 1


def _amend_ppm(image: Any, file: IO[bytes]) -> None:
    # Pillow scales gray samples from the file's maxval to 16 bits.
    if image.mode == "I" and isinstance(args := image.tile[0].args, tuple) and args[1] != 2**16 - 1:
        image.info["white"] = 2**16 - 1


def _amend_heic(image: Any, file: IO[bytes]) -> None:
    image.info["white"] = 2**16 - 1  # pillow-heif scales any samples that it leaves deep to 16 bits


def _amend_avif(image: Any, file: IO[bytes]) -> None:
    # The depth and chroma layout decide how much memory decoding takes. The keys are those that pillow-heif uses.
    boxes = b"".join(box.read(file) for box in containers.iso_boxes(file) if box.kind in (b"meta", b"moov"))
    if flags := b"".join(re.findall(rb"(?s)av1C\x81.(.)", boxes)):
        image.info["bit_depth"] = 10 if any(flag & 0x40 for flag in flags) else 8
        image.info["chroma"] = 420 if all(flag & 0x0C == 0x0C for flag in flags) else 444


def _iso_is_cut_short(file: IO[bytes]) -> bool:
    return any(box.end > file_size(file) for box in containers.iso_boxes(file))


def _webp_is_cut_short(file: IO[bytes]) -> bool:
    return 8 + int.from_bytes(read_at(file, 4, 4), "little") > file_size(file)


_FORMATS = (
    Format(
        "JPEG",
        rb"\xff\xd8\xff",
        "PIL.JpegImagePlugin.JpegImageFile",
        check=_check_jpeg,
        amend=_amend_jpeg,
        without_metadata=containers.jpeg_without_metadata,
        is_cut_short=_jpeg_is_cut_short,
    ),
    Format(
        "PNG",
        rb"\x89PNG\r\n\x1a\n",
        "PIL.PngImagePlugin.PngImageFile",
        check=_check_png,
        amend=_amend_png,
        without_metadata=containers.png_without_metadata,
        is_cut_short=_png_is_cut_short,
    ),
    Format("WebP", rb"RIFF....WEBP", "PIL.WebPImagePlugin.WebPImageFile", is_cut_short=_webp_is_cut_short),
    Format(
        "AVIF",
        rb"....ftyp(....){0,8}avi[fs]",  # as the main brand or a compatible one
        "PIL.AvifImagePlugin.AvifImageFile",
        amend=_amend_avif,
        without_metadata=containers.iso_without_metadata,
        is_cut_short=_iso_is_cut_short,
    ),
    Format(
        "HEIC",
        rb"....ftyp(he[iv][cxms]|mif1|msf1)",
        "pillow_heif.HeifImageFile",
        amend=_amend_heic,
        without_metadata=containers.iso_without_metadata,
        is_cut_short=_iso_is_cut_short,
    ),
    Format(
        "TIFF",
        rb"(II|MM)([*+]\x00|\x00[*+])",
        "PIL.TiffImagePlugin.TiffImageFile",
        amend=_amend_tiff,
    ),
    Format("BMP", rb"BM", "PIL.BmpImagePlugin.BmpImageFile"),
    Format("BMP", rb"[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00", "PIL.BmpImagePlugin.DibImageFile"),
    Format("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin.GifImageFile"),
    Format("PPM", rb"P[1-6f]\s", "PIL.PpmImagePlugin.PpmImageFile", amend=_amend_ppm),
)
