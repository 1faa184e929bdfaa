"""What one value of a Python object is: an image, a path, or the text of a table's cell."""

import io
import json
import math
import os
import re
from collections.abc import Mapping, Set
from enum import Enum
from typing import Any

import numpy as np
from PIL import Image

from resrun.data.images.formats import UnreadableError, identify
from resrun.data.images.snapshots import unread_file
from resrun.data.images.streams import FileBytes, captured, is_stream
from resrun.data.lists.text import PADDING

_LONGEST_CELL = 4096  # as long as a path can be
_IN_ZIP = re.compile(r"zip://(?P<member>.+)::(?P<zip>.+)")  # as datasets names a zip's member


def is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def is_encoded(value: Any) -> bool:
    """Whether it is an image as datasets stores one, and as pandas reads that from Parquet."""
    return isinstance(value, Mapping) and "bytes" in value and value.keys() <= {"bytes", "path"}


def stored_image(value: Any) -> Any:
    """An encoded image's bytes, or else its path. Any other value passes through."""
    if not is_encoded(value):
        return value
    if value["bytes"] is None and (path := value.get("path")):
        return _IN_ZIP.sub(r"\g<zip>/\g<member>", path)
    return value["bytes"]


def path_in(value: Any) -> str | None:
    """The path that a value gives for its image. None if it gives none, or holds the image itself."""
    return os.fsdecode(value) if isinstance(value := stored_image(value), str | os.PathLike) else None


def holds_image(value: Any) -> bool:
    """Whether it is more than a path or a label. Other bytes, such as a checksum, are no image."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _is_image_file(bytes(value[:64]))
    is_array = getattr(value, "ndim", 0) > 1 and getattr(value, "dtype", None) != np.dtype(object)
    return is_array or isinstance(value, Image.Image) or is_encoded(value) or is_stream(value)


def _is_image_file(start: bytes) -> bool:
    try:
        return bool(identify(io.BytesIO(start), ""))
    except UnreadableError:
        return False


def image_in(value: Any) -> Any:
    """The value as the decoder takes it. A fault is kept, and raised when the image is decoded."""
    if isinstance(value := stored_image(value), Image.Image):
        # The caller's image then keeps no pixels, and it is decoded exactly as its file would be.
        data = unread_file(value)
        return FileBytes("", data) if data and _is_image_file(data[:64]) else value
    if is_missing(value):
        return FileBytes("", fault="the row has no image")
    try:
        return np.asarray(value) if hasattr(value, "__array__") else captured(value)
    except (TypeError, RuntimeError) as error:  # as for a tensor on a GPU
        return FileBytes("", fault=f"NumPy cannot read it ({error})")


def text_of(value: Any) -> str | None:
    """The cell that a list would have for this value. None for what no label can be, such as an embedding."""
    if isinstance(value, Enum):
        value = value.name
    elif getattr(value, "ndim", 0) > 1:
        return None
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bytes) and not holds_image(value):
        value = value[:_LONGEST_CELL].decode(errors="replace")
    if isinstance(value, str):
        return " ".join(value[:_LONGEST_CELL].replace("\0", " ").splitlines()).strip(PADDING)
    if isinstance(value, int | float):
        return "" if is_missing(value) else str(value)
    if isinstance(value, list | tuple | Set):
        return _listed(sorted(value, key=str) if isinstance(value, Set) else value)
    return "" if is_missing(value) else None if isinstance(value, Mapping) or holds_image(value) else str(value)


def _listed(values: list[Any] | tuple[Any, ...]) -> str | None:
    items: list[int | str] = []
    for value in values:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, str | bytes | Enum):
            items.append(text_of(value) or "")
        elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            items.append(int(value))
        else:
            return None
    return json.dumps(items, ensure_ascii=False)
