"""Copying a caller's image when it is submitted, since the caller may change or close it before it is decoded."""

import io
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from resrun.data.images.depth import DeepImage
from resrun.data.images.formats import UnreadableError
from resrun.data.images.guards import lock_for, quietly
from resrun.data.images.sources import read_header, source_name
from resrun.data.images.streams import FileBytes, captured


def snapshot(source: Any) -> Any:
    """A private copy of `source`. An error is stored in the copy, and raised when that image is decoded."""
    if not isinstance(source, Image.Image | np.ndarray):
        return captured(source)
    try:
        with quietly():
            header = read_header(source, None, ExitStack())  # refuses what is too large to copy
            if isinstance(source, np.ndarray):
                return source.copy()
            if (twin := _reopened(source)) is None:
                pixels, orientation = header.decode()
                if isinstance(pixels, DeepImage):  # its white level is not known yet
                    pixels = source
                twin = pixels.copy()
                twin.info.pop("exif", None)  # which may be broken
                twin.getexif()[ExifTags.Base.Orientation] = orientation
    except Exception as error:  # decoders raise nearly every type on malformed files
        fault = str(error) if isinstance(error, UnreadableError) else f"its pixels cannot be read ({error})"
        return FileBytes(source_name(source), fault=fault)
    twin.filename = source_name(source)  # type: ignore[attr-defined]
    return twin


def unread_file(image: Image.Image) -> bytes | None:
    """The file of a PIL image whose pixels are not loaded, and so cannot have been changed. Otherwise None."""
    with quietly():
        twin: Any = _reopened(image)
    return None if twin is None else twin.fp.getvalue()


def _reopened(image: Any) -> Image.Image | None:
    """A second lazy PIL image on a copy of the file's bytes, so that decoding waits. None if that is impossible."""
    with suppress(Exception), lock_for(image):
        is_unread = image.tile or image._im is None  # noqa: SLF001  # WebP and AVIF have no tiles until they load
        if is_unread and not getattr(image, "is_animated", False):
            position, _ = image.fp.tell(), image.fp.seek(0)
            data = image.fp.read()
            image.fp.seek(position)
            twin = Image.open(io.BytesIO(data), formats=[image.format])
            if (twin.size, twin.mode) == (image.size, image.mode):  # or its owner asked for a draft
                twin.info = image.info.copy()
                return twin
    return None
