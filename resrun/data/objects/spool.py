"""A temporary file of an iterator's images."""

import pickle
import shutil
import tempfile
import threading
import weakref
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from resrun.data.images.decode import open_picture
from resrun.data.images.rows import ImageColumn, may_be_deep, sha256_of_image
from resrun.data.images.snapshots import snapshot
from resrun.data.images.streams import FileBytes
from resrun.errors import DataError, ImageError, OutputError, writing
from resrun.system.machine import format_bytes

_DIGEST_BYTES = 32


class Spool(ImageColumn):
    """It takes at most half of the disk's free space, since an iterator may never end. The file has no name."""

    def __init__(self, name: str) -> None:
        self._name, self._folder, self._lock = name, Path(tempfile.gettempdir()), threading.Lock()
        with writing(self._folder):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._most_bytes = shutil.disk_usage(self._folder).free // 2
        self._offsets, self._deep = array("q", [0]), bytearray()

    def append(self, image: Any) -> None:
        digest = bytes(_DIGEST_BYTES)
        with suppress(DataError):
            digest = digest if image is None else sha256_of_image(image)
        record = digest + pickle.dumps(_picklable(image))
        if (end := self._offsets[-1] + len(record)) > self._most_bytes:
            raise OutputError(
                f"{self._name} is an iterator, whose images are kept in {self._folder}, and they take over half of "
                f"its free space ({format_bytes(self._most_bytes)}). Give paths, or an object that can be indexed"
            )
        with writing(self._folder):
            self._file.write(record)
            self._file.flush()
        self._offsets.append(end)
        self._deep.append(may_be_deep(image))

    def _read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)

    def image(self, row: int) -> Any:
        return pickle.loads(self._read(self._offsets[row] + _DIGEST_BYTES, self._offsets[row + 1]))

    def copied_bytes(self, row: int) -> int:
        return 2 * (self._offsets[row + 1] - self._offsets[row])  # the record, and the image in it

    def may_be_deep(self, row: int) -> bool:
        return bool(self._deep[row])

    def sha256(self, row: int) -> bytes:
        return self._read(self._offsets[row], self._offsets[row] + _DIGEST_BYTES)


def _picklable(image: Any) -> Any:
    """Pickling a PIL image would lose its orientation and its palette's transparency."""
    if not isinstance(image, Image.Image):
        return image if isinstance(image, FileBytes | np.ndarray) else None
    if may_be_deep(image):  # its white level is not known yet
        if isinstance(twin := snapshot(image), Image.Image):
            twin.info["exif"] = twin.getexif().tobytes()
        return twin
    try:
        with open_picture(image) as picture:
            return np.asarray(picture)
    except ImageError as error:
        return FileBytes("", fault=error.cause)
