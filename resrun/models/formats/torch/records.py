"""Runs of bytes inside an open file, read by position: from any thread, after fork, and with no memory map."""

import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from resrun.models.formats.open_file import Damaged, OpenFile
from resrun.models.formats.torch.pickles import TooLarge

CHUNK = 1 << 20  # the most that a read holds beside its result
_DEFLATED_CHUNK = 1 << 16
_RESTART_SPACING = 4 << 20  # a restart point holds about 100 kB


class _Restart(NamedTuple):
    """A place in a deflated record from which inflating can go on."""

    position: int
    consumed: int
    inflater: Any


@dataclass(eq=False)
class Record:
    """`size` bytes at `start` in the file, or the `deflated_size` bytes there that inflate to them.

    The first read goes through the whole record, to check `checksum` and to note where inflating can restart.
    """

    file: OpenFile
    start: int
    size: int
    deflated_size: int | None = None
    checksum: int | None = None

    def __post_init__(self) -> None:
        self.file.require(self.start, self.size if self.deflated_size is None else self.deflated_size)
        self._restarts: dict[int, _Restart] = {}

    def read_into(self, out: memoryview, start: int) -> None:
        """Fill `out` from byte `start`. The caller keeps both inside the record."""
        end, expected, checksum = start + len(out), self.checksum, 0
        chunks = self._stored if self.deflated_size is None else self._inflated
        for position, chunk in chunks(start, end) if expected is None else chunks(0, self.size):
            first, last = max(start, position), min(end, position + len(chunk))
            if first < last:
                out[first - start : last - start] = memoryview(chunk)[first - position : last - position]
            if expected is not None:
                checksum = zlib.crc32(chunk, checksum)
        if expected not in (None, checksum):
            raise Damaged("its data does not match its checksum")
        self.checksum = None

    def _stored(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        for position in range(start, end, CHUNK):
            yield position, self.file.read(self.start + position, min(CHUNK, end - position))

    def _inflated(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, chunk) of a deflated record, from the nearest restart point and not from its beginning."""
        earlier = filter(None, map(self._restarts.get, range(start // _RESTART_SPACING, 0, -1)))
        position, consumed, inflater = next(earlier, _Restart(0, 0, zlib.decompressobj(-zlib.MAX_WBITS)))
        inflater = inflater.copy()
        while position < end:
            data = self.file.read(self.start + consumed, min(_DEFLATED_CHUNK, (self.deflated_size or 0) - consumed))
            try:
                chunk = inflater.decompress(data, min(CHUNK - position % CHUNK, end - position))
            except zlib.error:
                raise Damaged("its compressed data is broken") from None
            if not chunk and (inflater.eof or not data):
                raise Damaged("its compressed data is cut short")
            yield position, chunk
            position, consumed = position + len(chunk), consumed + len(data) - len(inflater.unconsumed_tail)
            if chunk and position % _RESTART_SPACING == 0:
                self._restarts[position // _RESTART_SPACING] = _Restart(position, consumed, inflater.copy())

    def stream(self, limit: int, what: str) -> IO[bytes]:
        """The record as a file for a parser, which may read `limit` bytes of it in all."""
        return _Stream(self, limit, what)


class _Stream(io.BufferedReader):
    def __init__(self, record: Record, limit: int, what: str) -> None:
        self._cursor = _Cursor(record, limit, what)
        super().__init__(self._cursor, CHUNK if record.deflated_size else io.DEFAULT_BUFFER_SIZE)

    def read(self, size: int | None = -1, /) -> bytes:
        """Read, but check a large `size` against the limit first, since a damaged file may state any length."""
        if size is not None and size > io.DEFAULT_BUFFER_SIZE:
            size = max(0, min(size, self._cursor.record.size - self.tell()))
            self._cursor.allow(size)
        return super().read(size)


class _Cursor(io.RawIOBase):
    def __init__(self, record: Record, limit: int, what: str) -> None:
        self.record, self._limit, self._what = record, limit, what
        self._position = self._spent = 0

    def allow(self, size: int) -> None:
        if self._spent + size > self._limit:
            raise TooLarge(f"{self._what} takes over {self._limit:,} bytes")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.record.size)[whence]
        self._position = min(max(position, 0), self.record.size)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        out = memoryview(buffer)[: self.record.size - self._position]
        self.allow(len(out))
        self.record.read_into(out, self._position)
        self._position += len(out)
        self._spent += len(out)
        return len(out)
