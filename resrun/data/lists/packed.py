"""Sequences of strings that stay small at millions of rows, where a list would add 60 bytes to each."""

import os
import re
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload


class Strings(Sequence[str]):
    @abstractmethod
    def _item(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        positions = range(len(self))
        return Picked(self, positions[index]) if isinstance(index, slice) else self._item(positions[index])

    def __iter__(self) -> Iterator[str]:
        return map(self._item, range(len(self)))

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self[:3]))}{f', ... {len(self):,} in all' if len(self) > 3 else ''}]"


class PackedPaths(Strings):
    """Paths end to end in one buffer. Those that are relative come out joined to a base that is stored once."""

    def __init__(self, base: str = "") -> None:
        self._base = base
        self._bytes = bytearray()
        self._offsets = array("q", [0])

    def append(self, path: str) -> None:
        self._bytes += path.encode("utf-8", "surrogatepass")
        self._offsets.append(len(self._bytes))

    def may_hold(self, pattern: re.Pattern[bytes]) -> bool:
        """A quick search of all the paths at once. A match may run from one path into the next."""
        return pattern.search(self._bytes) is not None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _item(self, index: int) -> str:
        path = self._bytes[self._offsets[index] : self._offsets[index + 1]].decode("utf-8", "surrogatepass")
        return os.path.join(self._base, path)


class Picked(Strings):
    """`[items[i] for i in indices]`, without the copy."""

    def __init__(self, items: Sequence[str], indices: Sequence[int]) -> None:
        self._items = items
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def _item(self, index: int) -> str:
        return self._items[self._indices[index]]

    def __iter__(self) -> Iterator[str]:
        return map(self._items.__getitem__, self._indices)


class Chained(Strings):
    """`[*first, *second]`, without the copy."""

    def __init__(self, first: Sequence[str], second: Sequence[str]) -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def _item(self, index: int) -> str:
        return self._first[index] if index < len(self._first) else self._second[index - len(self._first)]


class Coded(Picked):
    """Strings that repeat, at four bytes a row."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.distinct: list[str] = []
        self.codes = array("I")
        self._code_of: dict[str, int] = {}
        super().__init__(self.distinct, self.codes)
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        if (code := self._code_of.setdefault(text, len(self.distinct))) == len(self.distinct):
            self.distinct.append(text)
        self.codes.append(code)
