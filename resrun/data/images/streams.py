"""A file's bytes, and open files, as images."""

import inspect
import io
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from resrun.data.images.guards import lock_for
from resrun.data.zips import MAX_FILE_BYTES

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileBytes:
    name: str
    data: bytes = field(default=b"", repr=False)
    fault: str | None = None  # why reading failed. It is raised when this image is decoded


def is_stream(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or (
        hasattr(source, "read") and not hasattr(source, "__fspath__")
    )


def stream_name(source: object) -> str:
    names = (getattr(source, attribute, None) for attribute in ("filename", "name"))
    return next((name for name in names if name and isinstance(name, str)), f"<{type(source).__name__}>")


def captured(source: Any) -> Any:
    """Read bytes or an open file into a FileBytes now, before the caller changes it. Other sources pass through."""
    if not is_stream(source):
        return source
    name = stream_name(source)
    try:
        return FileBytes(name, _read(source) if hasattr(source, "read") else bytes(source))
    except Exception as error:  # a network's stream raises its own library's errors
        return FileBytes(name, fault=f"it cannot be read: {error}")


def _read(file: Any) -> bytes:
    """Read the whole file from its start, as Pillow does. A seekable file's position is restored."""
    if inspect.iscoroutinefunction(file.read):
        if not hasattr(file, "file"):  # Starlette's uploads keep a plain one there
            raise ValueError("it is asynchronous. Give the bytes of `await file.read()`")
        file = file.file
    if isinstance(file, io.TextIOBase) or isinstance(file.read(0), str):
        raise ValueError('it is open in text mode. Open it with "rb"')
    with lock_for(file):
        position = None
        with suppress(AttributeError, OSError):
            position, _ = file.tell(), file.seek(0)
        if position is not None:
            try:
                return _rest_of(file)
            finally:
                file.seek(position)
    return _rest_of(file)


def _rest_of(file: Any) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(_CHUNK_BYTES):
        if data.write(chunk) and data.tell() > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES / 1e9:g} GB, the limit for an open file")
    return data.getvalue()
