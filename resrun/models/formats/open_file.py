"""A model's file, read by position: from any thread, after fork, and with no memory map."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resrun.errors import ModelError
from resrun.system.text import printable

COPY_AGAIN = "Copy or download it again"
GIT_LFS_POINTER = b"version https://git-lfs"


class Damaged(ModelError):
    """A file contradicts its format. The reader that knows the file adds its name and a remedy."""


class OpenFile:
    """A file that is read by offset. If `held` open, it stays readable after its path is replaced or removed."""

    def __init__(self, path: Path, *, held: bool = True) -> None:
        self.label, self._path, self._seeking = printable(str(path)), path.absolute(), threading.Lock()
        self._held: int | None = None
        with self._descriptor() as descriptor:
            self._opened = os.fstat(descriptor)
            if held:
                self._held = os.dup(descriptor)
                weakref.finalize(self, os.close, self._held).atexit = False  # work that is queued may still read
        self.size = self._opened.st_size

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            if self._held is not None:
                yield self._held
            elif os.path.exists(self._path) and not os.path.isfile(self._path):  # opening a pipe would wait for ever
                raise ModelError(f"cannot read {self.label}: it is not a regular file")
            else:
                with self._path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise ModelError(f"cannot read {self.label}: {error.strerror or error}") from None

    def require(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise Damaged("it is cut short, or its data is not where it says")

    def first_bytes(self, most: int) -> bytes:
        return self.read(0, min(most, self.size))

    def read(self, start: int, size: int) -> bytes:
        self.require(start, size)
        with self._descriptor() as descriptor:
            if hasattr(os, "pread"):
                data = os.pread(descriptor, size, start)
            else:  # Windows, which has no fork to share the position with
                with self._seeking:
                    os.lseek(descriptor, start, os.SEEK_SET)
                    data = os.read(descriptor, size)
        self.require_unchanged()
        if len(data) < size:
            raise ModelError(f"cannot read {self.label}: it ends before its stated size")
        return data

    def require_unchanged(self) -> None:
        """Raise if the file was overwritten in place, as `cp` and `torch.save` do, which would mix two models."""
        with self._descriptor() as descriptor:
            now = os.fstat(descriptor)
        if (now.st_mtime_ns, now.st_size) != (self._opened.st_mtime_ns, self.size):
            raise ModelError(f"{self.label} was overwritten while in use. Load the model again")
