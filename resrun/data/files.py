"""Paths that may lead into a zip, as `photos.zip/a/b.jpg` does. A call may raise DataError for an unusable zip."""

import errno
import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO
from zipfile import ZipInfo

from resrun.data.zips import Member, Tree, tree_of
from resrun.errors import DataError

FILE, FOLDER, LOOP, UNKNOWN = "fdlu"

_ZIP_SUFFIX = re.compile(rf"\.[zZ][iI][pP](?=$|[/{re.escape(os.sep)}])")


def is_zipped(path: str) -> bool:
    """Whether this is a zip, or a path into one."""
    return _in_zip(path) is not None


def read_indexes(paths: Iterable[str]) -> None:
    """Load the index of each zip among `paths` now, so that the memory budget counts it. Never raises."""
    for path in paths:
        with suppress(DataError):
            _in_zip(path)


def member(path: str) -> Member | None:
    """The zip member that `path` names, or None."""
    found = _in_zip(path)
    return found if isinstance(found, Member) else None


def is_folder(path: str) -> bool:
    found = _in_zip(path)
    return os.path.isdir(path) if found is None else isinstance(found, dict)


def is_file(path: str) -> bool:
    found = _in_zip(path)
    return os.path.isfile(path) if found is None else isinstance(found, Member)


def exists(path: str) -> bool:
    return os.path.lexists(path) or is_file(path) or is_folder(path)


def same_file(first: str, second: str) -> bool:
    if is_zipped(first) or is_zipped(second):
        return os.path.abspath(first) == os.path.abspath(second)
    return os.path.samefile(first, second)


def stamp(path: str) -> tuple[int, int]:
    """A file's size, and a number that changes with its content. Raises OSError."""
    if found := member(path):
        return found.info.file_size, found.info.CRC
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def open_file(path: str) -> IO[bytes]:
    """Open a plain file or a zip member for binary reading. Raises OSError."""
    return found.unpacked() if (found := member(path)) else open(path, "rb")


def sha256_of(path: str) -> bytes:
    """Raises OSError."""
    with open_file(path) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload,no-any-return]


def entries(folder: str) -> Iterator[tuple[str, str]]:
    """(name, kind) for each entry of a folder, in no order. Raises OSError."""
    if isinstance(found := _in_zip(folder), dict):
        yield from ((name, FOLDER if isinstance(node, dict) else FILE) for name, node in found.items())
    else:
        with os.scandir(folder) as listing:
            yield from ((entry.name, _kind(entry)) for entry in listing)


def _kind(entry: os.DirEntry[str]) -> str:
    try:
        return FOLDER if entry.is_dir() else FILE
    except OSError as error:
        return LOOP if error.errno == errno.ELOOP else UNKNOWN


def _in_zip(path: str) -> Tree | Member | bool | None:
    """The folder or member that `path` names in a zip. None for a plain path, and False if the zip lacks it."""
    for suffix in _ZIP_SUFFIX.finditer(path) if ".zip" in path.lower() else ():
        archive, inner = path[: suffix.end()], path[suffix.end() :].replace(os.sep, "/")
        try:
            status = os.stat(archive)
        except (OSError, ValueError):
            return None
        if stat.S_ISREG(status.st_mode):
            node: Tree | ZipInfo = tree_of(archive, status)
            for name in posixpath.normpath(f"./{inner}").split("/"):
                if name != ".":
                    if not isinstance(node, dict) or name not in node or name == "..":
                        return False
                    node = node[name]
            return node if isinstance(node, dict) else Member(archive, node)
    return None
