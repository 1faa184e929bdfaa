"""An object's rows: all of them once, for their labels, and then each image whenever it is needed."""

import threading
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from resrun.data.images.formats import UnreadableError
from resrun.data.images.rows import ImageColumn, may_be_deep, sha256_of_image
from resrun.data.images.snapshots import snapshot
from resrun.data.images.sources import check_array
from resrun.data.images.streams import FileBytes, is_stream
from resrun.data.lists.problems import AmbiguityError, quoted_list
from resrun.data.lists.titles import PATH_TITLE, title_key
from resrun.data.objects.spool import Spool
from resrun.data.objects.values import holds_image, image_in, is_missing, path_in, text_of
from resrun.errors import DataError, UsageError
from resrun.system.mapped_files import MappedFiles

PAIR = "image", "label"
SAMPLED_ROWS = 100
KINDS = (
    "Give a path, (image, label) pairs, a tuple (images, labels), a pandas DataFrame, "
    "or a Hugging Face Dataset or DatasetDict"
)


class ClassLabel(NamedTuple):
    """What a column declares of its labels."""

    names: tuple[str, ...]
    holds_lists: bool


class Rows(ImageColumn):
    """A table of any values. `image_column` is None if no column holds images, so that one must hold paths."""

    name: str
    titles: Sequence[str]
    image_column: int | None
    count: int | None = None  # if it is known before the rows are read
    is_titled = True  # or else it has an image and perhaps a label in each row, and no roles to find
    class_labels: Mapping[int, ClassLabel] = {}  # by column

    @abstractmethod
    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        """Each row's number and values, in any order. It is called once, before any image is read."""

    def find_image_column(self, holding: Sequence[int], wanted: str | None) -> int | None:
        """Of the columns `holding` images, the `wanted` one, or the only one, or the one whose title says so."""
        if wanted:
            called = [at for at, title in enumerate(self.titles) if title_key(title) == title_key(wanted)]
            called = called or [at for at in range(len(self.titles)) if str(at + 1) == wanted]
            if len(called) != 1:
                titles = quoted_list(self.titles)
                raise DataError(f"{self.name} has no single column {wanted!r} for path_column; it has {titles}")
            return called[0] if called[0] in holding else None
        titled = [at for at in holding if PATH_TITLE.fullmatch(title_key(self.titles[at]))]
        if len(found := titled or holding) > 1:
            titles = quoted_list([self.titles[at] for at in found])
            raise AmbiguityError(f"{self.name}: the columns {titles} all hold images; choose one with path_column")
        return found[0] if found else None


def spread(count: int) -> range:
    """The rows to sample."""
    return range(0, count, count // SAMPLED_ROWS + 1)


def require_image(value: Any, name: str) -> None:
    """Refuse at the first row what would make every row unreadable, such as a transform's float tensors."""
    if hasattr(value, "ndim") and path_in(value) is None:
        try:
            if isinstance(image := image_in(value), FileBytes):
                raise UnreadableError(image.fault)
            check_array(image)
        except UnreadableError as error:
            raise UsageError(
                f"{name} has the shape {tuple(value.shape)}, but {error}. "
                "Give single images as they are stored, with no transform that batches or normalises them"
            ) from None
    elif not (holds_image(value) or is_stream(value) or is_missing(value) or path_in(value) is not None):
        raise UsageError(f"{name} has {type(value).__name__} in place of an image. {KINDS}")


class _ReadOnce:
    """Keeps the bytes of open files that cannot be rewound, such as HTTP responses."""

    def __init__(self) -> None:
        self._kept: dict[int, Any] = {}
        self._lock = threading.Lock()

    def image(self, row: int, value: Any) -> Any:
        if not (is_stream(value) and hasattr(value, "read")):
            return image_in(value)
        with self._lock:
            if row in self._kept:
                return self._kept[row]
            can_rewind = not getattr(value, "closed", False) and getattr(value, "seekable", bool)()
            return image_in(value) if can_rewind else self._kept.setdefault(row, image_in(value))


class Columns(Rows):
    """Columns that are in memory or memory-mapped: a DataFrame's, or lists and arrays."""

    def __init__(self, name: str, titles: Sequence[str] | None, columns: Sequence[Any], wanted: str | None) -> None:
        self.name, self.titles, self._columns = name, titles or PAIR[: len(columns)], columns
        self.count, self.is_titled = len(columns[0]), titles is not None
        rows = spread(self.count)
        holding = [at for at, column in enumerate(columns) if any(holds_image(column[row]) for row in rows)]
        self.image_column = self.find_image_column(holding, wanted) if titles else 0
        self._images = columns[self.image_column or 0]
        self._mapped, self._streams = MappedFiles(), _ReadOnce()
        is_array = isinstance(self._images, np.ndarray) and self._images.ndim > 1
        self._is_mapped = is_array and bool(self._mapped.pages_of(byte_bounds(self._images)))

    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        return enumerate(zip(*self._columns, strict=True))

    def image(self, row: int) -> Any:
        if not self._is_mapped:
            return self._streams.image(row, self._images[row])
        copy = np.array(view := self._images[row])
        self._mapped.release(self._mapped.pages_of(byte_bounds(view)))
        return copy

    def copied_bytes(self, row: int) -> int:
        return self._images[row].nbytes if self._is_mapped else 0

    def may_be_deep(self, row: int) -> bool:
        return not self._is_mapped and super().may_be_deep(row)


class _Items(Rows):
    """Rows that come one at a time: (image, label) pairs, dicts, or bare images. The first shows which."""

    def __init__(self, name: str, first: Any, wanted: str | None) -> None:
        self.name, self.image_column = name, 0
        self.is_titled = isinstance(first, Mapping) and not holds_image(first)
        self._keys = list(first) if self.is_titled else []
        self.titles = list(map(str, self._keys)) or PAIR[: 1 + isinstance(first, tuple | list)]
        if self.is_titled:
            holding = [at for at, key in enumerate(self._keys) if holds_image(first[key])]
            self.image_column = self.find_image_column(holding, wanted)

    def _values(self, item: Any, row: int) -> Sequence[Any]:
        if self.is_titled and isinstance(item, Mapping):
            return list(map(item.get, self._keys))
        values = item if isinstance(item, tuple | list) else [item]
        if self.is_titled or len(values) != len(self.titles):
            wanted = "a dict" if self.is_titled else "an (image, label) pair" if self.titles[1:] else "an image"
            given = f"{len(values)} values" if values is item else type(item).__name__
            raise UsageError(f"{self.name}[{row}] must be {wanted}, not {given}")
        return values

    def _held(self, values: Sequence[Any]) -> Any:
        """The row's image, or None if it gives a path."""
        if self.image_column is None or path_in(values[self.image_column]) is not None:
            return None
        return image_in(values[self.image_column])


class Listed(_Items):
    """A list or tuple, whose images all exist at once."""

    def __init__(self, name: str, items: Sequence[Any], wanted: str | None) -> None:
        super().__init__(name, items[0], wanted)
        self._items, self.count, self._streams = items, len(items), _ReadOnce()

    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        return ((row, self._values(item, row)) for row, item in enumerate(self._items))

    def image(self, row: int) -> Any:
        return self._streams.image(row, self._values(self._items[row], row)[self.image_column or 0])


class Indexed(_Items):
    """The caller's own object, such as a PyTorch Dataset. One thread calls it at a time. It may reuse buffers."""

    def __init__(self, name: str, items: Any, wanted: str | None) -> None:
        self.name, self._items, self.count, self._lock = name, items, len(items), threading.Lock()
        self._label_hashes, self._deep = array("q"), bytearray()
        super().__init__(name, self._item(0), wanted)

    def _item(self, row: int) -> Any:
        try:
            return self._items[row]
        except Exception as error:
            raise DataError(f"{self.name}[{row}] raised {type(error).__name__}: {error}") from error

    def _label_hash(self, values: Sequence[Any]) -> int:
        return hash(tuple(text_of(value) for at, value in enumerate(values) if at != self.image_column))

    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        for row in range(self.count or 0):
            values = self._values(self._item(row), row)
            self._label_hashes.append(self._label_hash(values))
            self._deep.append(may_be_deep(self._held(values)))
            yield row, values

    def _again(self, row: int) -> Any:
        try:
            values = self._values(self._items[row], row)
        except Exception as error:
            return FileBytes("", fault=f"it raised {type(error).__name__}: {error}")
        if self._label_hash(values) != self._label_hashes[row]:
            return FileBytes("", fault="its label has changed. Each index must always give the same image and label")
        return self._held(values)

    def image(self, row: int) -> Any:
        with self._lock:
            return snapshot(self._again(row))

    def may_be_deep(self, row: int) -> bool:
        return bool(self._deep[row])

    def sha256(self, row: int) -> bytes:
        with self._lock:
            return sha256_of_image(self._again(row))


class Streamed(_Items):
    """An iterator. Training reads each image many times and in any order, so they go to a temporary file."""

    def __init__(self, name: str, first: Any, rest: Iterable[Any], wanted: str | None) -> None:
        super().__init__(name, first, wanted)
        self._items, self._spool = chain([first], rest), Spool(name)

    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        for row, item in enumerate(self._items):
            yield row, (values := self._values(item, row))
            self._spool.append(self._held(values))

    def image(self, row: int) -> Any:
        return self._spool.image(row)

    def copied_bytes(self, row: int) -> int:
        return self._spool.copied_bytes(row)

    def may_be_deep(self, row: int) -> bool:
        return self._spool.may_be_deep(row)

    def sha256(self, row: int) -> bytes:
        return self._spool.sha256(row)
