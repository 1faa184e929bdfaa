"""Paths that come through standard input while the command runs.

A table's delimiter, encoding and columns are chosen from all its rows, so it is read to its end first. Only a list
whose first entry is a whole line can be followed line by line.
"""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, Queue

from resrun.data import files
from resrun.data.lists.locating import Locator
from resrun.data.lists.names import has_suffix
from resrun.data.lists.options import ListOptions
from resrun.data.lists.reading import paths_in, read_paths
from resrun.data.lists.table import parse_table
from resrun.data.lists.text import MAX_LIST_BYTES, PADDING
from resrun.errors import DataError

log = logging.getLogger("resrun")

WHOLE_LIST_SECONDS = 0.25  # a list that ends this soon is read whole, so that its length is known
MOST_TITLE_LINES = 100
_CHUNK_BYTES, _CHUNKS_AHEAD = 1 << 16, 16
_DELIMITERS = re.compile(r'[\t,;| "]')


def read_piped(options: ListOptions) -> tuple[Sequence[str], "LiveList | None"]:
    """The paths on standard input so far, and the rest of them if they can be followed as they come."""
    if sys.stdin.buffer.seekable():
        return read_paths("-", options), None
    pipe, head, text = _Pipe(sys.stdin.fileno()), b"", ""
    for _ in range(MOST_TITLE_LINES):
        head += (line := pipe.line())
        if not line or any(map(has_suffix, _DELIMITERS.split(text := _stripped(line)))) or files.is_file(text):
            break
    if not pipe.ends_within(WHOLE_LIST_SECONDS):
        if (live := LiveList(pipe, head, options)).starts_with_path(text):
            return read_paths("-", options, head), live
        log.info("Standard input is not one path a line, so classifying starts when it ends.")
    return read_paths("-", options, head + pipe.rest()), None


def _stripped(line: bytes) -> str:
    return os.fsdecode(line).strip(PADDING)


class LiveList:
    """The lines after `head`, which is the list as far as its first entry."""

    def __init__(self, pipe: "_Pipe", head: bytes, options: ListOptions) -> None:
        self._pipe, self._head, self._options = pipe, head, options
        self._locator = Locator(options.root or "", "utf_8")

    def starts_with_path(self, text: str) -> bool:
        """Whether the first entry, `text`, is all path. A missing one may start a search below --root instead."""
        with suppress(DataError):
            path = self._as_path(text)
            is_whole = (has_suffix(text) or files.is_file(path)) and self._parsed(self._head)[-1] == path
            return is_whole and (self._options.root is None or files.is_file(path))
        return False

    def wait(self) -> bool:
        """Wait for another line. False at the end."""
        return self._pipe.has_line(wait=True)

    def arrived(self) -> Iterator[str]:
        """The paths that can be had without waiting."""
        while self._pipe.has_line(wait=False):
            if not (text := _stripped(line := self._pipe.line())):
                continue
            paths = [self._as_path(text)]
            if not (has_suffix(text) and files.is_file(paths[0])):  # it may be a comment, or quoted, or have a label
                with suppress(DataError):  # then it fails as one image, and the list goes on
                    paths = self._parsed(self._head + line)[len(self._parsed(self._head)) :]
            yield from paths

    def _as_path(self, text: str) -> str:
        return os.path.join(self._locator.base, self._locator.normalized(text))

    def _parsed(self, lines: bytes) -> list[str]:
        return list(paths_in(parse_table("-", self._options, lines)))


class _Pipe:
    """A thread reads the descriptor itself: blocked in `sys.stdin`, it would hold a lock that Python needs at exit."""

    def __init__(self, descriptor: int) -> None:
        self._chunks = Queue[bytes | OSError](_CHUNKS_AHEAD)
        self._buffer, self._has_ended = bytearray(), False
        threading.Thread(target=self._read, args=[descriptor], name="resrun-stdin", daemon=True).start()

    def _read(self, descriptor: int) -> None:
        try:
            while chunk := os.read(descriptor, _CHUNK_BYTES):
                self._chunks.put(chunk)
            self._chunks.put(b"")
        except OSError as error:
            self._chunks.put(error)

    def _receive(self, seconds: float | None) -> bytes:
        """The next chunk, which is added to the buffer. Empty at the end, or if none comes in time."""
        try:
            chunk = b"" if self._has_ended else self._chunks.get(timeout=seconds)
        except Empty:
            return b""
        if isinstance(chunk, OSError):
            raise DataError(f"cannot read standard input: {chunk.strerror}")
        self._buffer += chunk
        self._has_ended = not chunk
        if len(self._buffer) > MAX_LIST_BYTES:
            raise DataError(f"standard input is over {MAX_LIST_BYTES / 1e9:g} GB, the limit for a list of images")
        return chunk

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and self._receive(left):
            pass
        return self._has_ended

    def has_line(self, wait: bool) -> bool:
        latest: bytes | bytearray = self._buffer
        while b"\n" not in latest:
            if not (latest := self._receive(None if wait else 0)):
                return self._has_ended and bool(self._buffer)
        return True

    def line(self) -> bytes:
        """The next line, once it is whole. Empty at the end."""
        self.has_line(wait=True)
        line = bytes(self._buffer[: self._buffer.find(b"\n") + 1 or None])
        del self._buffer[: len(line)]
        return line

    def rest(self) -> bytes:
        while self._receive(None):
            pass
        return bytes(self._buffer)
