"""A zip as a tree of members, which are read in place. No file stays open, so threads and forks share nothing."""

import io
import os
import re
import struct
import threading
import zipfile
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from resrun.errors import DataError
from resrun.system.pool import PerProcess
from resrun.system.text import printable

# ImageNet with its annotations has 2 million entries and 170 GB.
MAX_ENTRIES = 3_000_000
MAX_UNPACKED_BYTES = 10**12
MAX_FILE_BYTES = 2 * 10**9
_MAX_NAME_LENGTH = 1024
_MAX_INDEX_BYTES = 10**9
_KEPT_OPEN = 16
# `zipfile` bounds the output of Deflate alone, and 40 bytes of bzip2 can hold 45 MB.
_CHUNK_BYTES = {
    zipfile.ZIP_STORED: 1 << 16,
    zipfile.ZIP_DEFLATED: 1 << 16,
    zipfile.ZIP_BZIP2: 32,
    zipfile.ZIP_LZMA: 512,
}
_IS_ENCRYPTED, _IS_UTF_8 = 0x1, 0x800
LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the two fields before the data

Tree: TypeAlias = dict[str, "Tree | zipfile.ZipInfo"]

_indexing = PerProcess(threading.Lock)


class _Repeated(zipfile.ZipInfo):
    """A placeholder for a name that several different files in the zip share."""

    def __init__(self, last: zipfile.ZipInfo) -> None:
        super().__init__(last.filename)
        self.CRC = -1  # unlike any file's


class Member(NamedTuple):
    archive: str
    info: zipfile.ZipInfo

    def unpacked(self) -> io.BytesIO:
        """The member's decompressed bytes. Raises OSError."""
        if isinstance(self.info, _Repeated):
            raise OSError(0, "the zip has different files of this name. Unpack it, and keep the one that you mean")
        if self.info.file_size > MAX_FILE_BYTES:
            raise OSError(0, f"it unpacks to over {MAX_FILE_BYTES / 1e9:g} GB, the limit for a file in a zip")
        with open(self.archive, "rb") as file:
            try:
                return self._read_from(file)
            except MemoryError:
                raise
            except Exception:  # each decompressor has errors of its own
                raise OSError(0, "its data in the zip is damaged") from None

    def _read_from(self, file: io.BufferedReader) -> io.BytesIO:
        file.seek(self.info.header_offset)
        signature, *lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
        file.seek(sum(lengths), os.SEEK_CUR)
        data, stream = io.BytesIO(), zipfile.ZipExtFile(file, "r", self.info)
        stream.MIN_READ_SIZE = _CHUNK_BYTES[self.info.compress_type]
        while chunk := stream.read(stream.MIN_READ_SIZE):
            data.write(chunk)
        if signature != b"PK\3\4" or data.tell() != self.info.file_size:
            raise zipfile.BadZipFile
        data.seek(0)
        return data


def tree_of(archive: str, status: os.stat_result) -> Tree:
    """The zip's folder tree, cached. Raises DataError for a zip that cannot be used."""
    with _indexing.get():
        try:
            return _tree(os.path.abspath(archive), status.st_size, status.st_mtime_ns, status.st_ino)
        except _RefusedZipError as cause:
            raise DataError(printable(f"{archive} {cause}")) from None


class _RefusedZipError(Exception):
    pass


class _BoundedIndex(io.BufferedReader):
    """A file that refuses an oversized zip index. `zipfile` reads the index in one call, before parsing it."""

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > _MAX_INDEX_BYTES or (data := super().read(size)).count(b"PK\1\2") > MAX_ENTRIES:
            raise _RefusedZipError(f"has over {MAX_ENTRIES:,} entries, the limit for a zip. Unpack it first")
        return data


@lru_cache(_KEPT_OPEN)
def _tree(archive: str, size: int, *version: int) -> Tree:
    infos = _index(archive)
    _check(infos, size)
    root: Tree = {}
    for info in infos:
        *folders, name = _name_of(info).split("/")
        node = root
        for folder in folders:
            if folder not in ("", "."):
                if not isinstance(inner := node.setdefault(folder, {}), dict):
                    _require_empty(inner)
                    node[folder] = inner = {}
                node = inner
        if name and (other := node.setdefault(name, info)) is not info:
            if isinstance(other, dict):
                _require_empty(info)
            elif (other.CRC, other.file_size) != (info.CRC, info.file_size):
                node[name] = _Repeated(info)
    return root


def _require_empty(info: zipfile.ZipInfo) -> None:
    """Refuse a file that shares a folder's name, unless it is empty: some writers list a folder that way."""
    if info.file_size:
        raise _RefusedZipError(f"has both a file and a folder named {info.filename}. Unpack it, and rename one")


def _index(archive: str) -> list[zipfile.ZipInfo]:
    try:
        with _BoundedIndex(io.FileIO(archive)) as file:
            began_well = file.read(2) == b"PK"
            with suppress(zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
                return zipfile.ZipFile(file).infolist()
    except OSError as error:
        raise _RefusedZipError(f"cannot be read: {error.strerror}") from None
    raise _RefusedZipError("is truncated or damaged; fetch it again" if began_well else "is not a zip file")


def _check(infos: list[zipfile.ZipInfo], size: int) -> None:
    if any(info.flag_bits & _IS_ENCRYPTED for info in infos):
        raise _RefusedZipError("is encrypted. Unpack it with its password first")
    if any(info.compress_type not in _CHUNK_BYTES for info in infos):
        raise _RefusedZipError("is compressed by a method that we don't read, such as Deflate64. Unpack it first")
    if sum(info.file_size for info in infos) > MAX_UNPACKED_BYTES:
        raise _RefusedZipError(f"unpacks to over {MAX_UNPACKED_BYTES / 1e12:g} TB, the limit for a zip")
    if sum(info.compress_size for info in infos) > size:
        raise _RefusedZipError("is damaged, or one part of several: its entries claim more bytes than it has")
    if any(len(info.filename) > _MAX_NAME_LENGTH for info in infos):
        raise _RefusedZipError(f"has a name of over {_MAX_NAME_LENGTH:,} characters, the limit for a zip")


def _name_of(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not (name.isascii() or info.flag_bits & _IS_UTF_8):
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return re.sub("^[A-Za-z]:/", "", name.replace("\\", "/"))
