"""Images that a Python object holds, under names such as `data[17]` that stand wherever a data set has paths."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from PIL import Image

from resrun.data import files
from resrun.data.images.guards import lock_for, quietly
from resrun.data.images.streams import FileBytes
from resrun.errors import DataError

JPEG_START = b"\xff\xd8"


class ImageColumn(ABC):
    """Images by their row. Any number of threads may read it."""

    @abstractmethod
    def image(self, row: int) -> Any:
        """A FileBytes, a PIL image or an array, which nothing else changes meanwhile."""

    def copied_bytes(self, row: int) -> int:
        """The memory that `image` allocates, where that is known beforehand."""
        return 0

    def may_be_deep(self, row: int) -> bool:
        return may_be_deep(self.image(row))

    def sha256(self, row: int) -> bytes:
        """Raises DataError."""
        return sha256_of_image(self.image(row))


class RowName(str):
    """An image's path, which also knows its row in a Python object."""

    column: ImageColumn
    row: int


class RowImage(RowName):
    """The name of an image that has no file."""


def may_be_deep(image: Any) -> bool:
    """False for the usual images that cannot have samples of over 8 bits."""
    if isinstance(image, FileBytes):
        return not image.data.startswith(JPEG_START)
    return isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))


def sha256_of_image(image: Any) -> bytes:
    """That of its file if it has one, so that a model knows it in either form. Or else that of its pixels."""
    if isinstance(image, FileBytes):
        return hashlib.sha256(image.data).digest()
    try:
        if isinstance(image, Image.Image):
            with lock_for(image), quietly():
                if isinstance(path := getattr(image, "filename", ""), str) and files.is_file(path) and not image.tell():
                    return files.sha256_of(path)
                image = np.asarray(image.convert("RGBA") if image.palette else image)
        digest = hashlib.sha256(repr(image.shape).encode())
        digest.update(np.ascontiguousarray(image).data)
    except Exception as error:  # decoders raise nearly every type on malformed files
        raise DataError("it cannot be read") from error
    return digest.digest()


def sha256_of(path: str) -> bytes:
    """Of a data set's image. Raises OSError or DataError."""
    return path.column.sha256(path.row) if isinstance(path, RowImage) else files.sha256_of(path)
