"""Keeping a caller's memory-mapped files out of this process's resident memory."""

import ctypes
import mmap
from bisect import bisect
from contextlib import suppress
from pathlib import Path

# A page fault also maps the pages around it, as far as one page table reaches.
_PAGE_TABLE_SPAN = mmap.PAGESIZE**2 // 8


class MappedFiles:
    """The files that are mapped now, on Linux. Every page that is read from one stays resident until it is released."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                addresses, permissions, _, _, inode, *_ = line.split()
                # A private, writable mapping may hold changes that its file lacks.
                if int(inode) and (b"s" in permissions or b"w" not in permissions):
                    start, end = (int(each, 16) for each in addresses.split(b"-"))
                    self._ranges.append((start, end))
        if self._ranges:
            self._madvise = ctypes.CDLL(None).madvise
            self._madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def pages_of(self, *extents: tuple[int, int]) -> list[tuple[int, int]]:
        """The mapped ranges that reading these (start, end) addresses may make resident.

        The memory must have been alive ever since this object was made, or its address could be another's.
        """
        pages: dict[int, tuple[int, int]] = {}
        for start, end in sorted(extents):
            at = bisect(self._ranges, start, key=lambda each: each[0]) - 1
            if at >= 0 and start < self._ranges[at][1]:
                low, high = pages.get(at, (start - start % _PAGE_TABLE_SPAN, 0))
                high = max(high, end + -end % _PAGE_TABLE_SPAN)
                pages[at] = max(low, self._ranges[at][0]), min(high, self._ranges[at][1])
        return list(pages.values())

    def release(self, pages: list[tuple[int, int]]) -> None:
        """Unmap what `pages_of` gave. The data stays in the page cache, and the next read maps it again."""
        for start, end in pages:
            self._madvise(start, end - start, mmap.MADV_DONTNEED)
