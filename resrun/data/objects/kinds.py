"""Telling what kind of object a data set is."""

import os
import sys
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from resrun.data.lists.names import SPLITS, TRAIN, has_suffix, meaning
from resrun.data.lists.options import ListOptions
from resrun.data.lists.problems import AmbiguityError, quoted_list
from resrun.data.objects.arrow import ArrowRows
from resrun.data.objects.rows import KINDS, Columns, Indexed, Listed, Rows, Streamed
from resrun.data.objects.values import holds_image, is_missing, path_in
from resrun.errors import DataError, UsageError

_END = object()


def _is(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_table(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame") or any(_is(value, "datasets", name) for name in ("Dataset", "DatasetDict"))


def splits_of(value: Any, name: str) -> dict[str, tuple[str, Any]]:
    """Each split's name and object. Only a DatasetDict, or a dict like one, has several."""
    if not isinstance(value, Mapping):
        return {TRAIN: (name, value)}
    keys = [key for key in value if isinstance(key, str) and meaning(key).split]
    if not (any(meaning(key).is_structural for key in keys) or any(map(is_table, value.values()))):
        return {TRAIN: (name, value)}
    chosen = {TRAIN: next(iter(value))} if len(value) == 1 and not keys else {}
    for split in SPLITS:
        named = [key for key in keys if meaning(key).split == split]
        if len(named := [key for key in named if key.lower().startswith(split) and key.isalpha()] or named) > 1:
            raise AmbiguityError(f"{name}: {quoted_list(named)} could each be the {split} split. Give one, or keep one")
        chosen |= dict.fromkeys([split], *named) if named else {}
    if not chosen:
        raise DataError(f"none of the splits of {name} is train, validation or test. Give one: {name}[{min(value)!r}]")
    return {split: (f"{name}[{key!r}]", value[key]) for split, key in chosen.items()}


def rows_of(value: Any, name: str, options: ListOptions) -> Rows:
    wanted = options.path_column
    if _is(value, "datasets", "IterableDataset"):
        raise UsageError(
            f"{name} is an IterableDataset, and resrun reads each image many times, in any order. "
            "Load it without streaming=True, or store a part of it: "
            f"datasets.Dataset.from_generator({name}.take(N).__iter__, {name}.features)"
        )
    if isinstance(value, bytes | bytearray | str) or not (isinstance(value, Iterable) or _is_indexable(value)):
        raise UsageError(f"{name} cannot be {type(value).__name__}. {KINDS}")
    if isinstance(value, Sized) and _is_indexable(value) and not len(value):
        raise DataError(f"{name} has no images")
    if _is(value, "datasets", "Dataset"):
        return ArrowRows(name, value, wanted, keeps_numbers=bool(options.label_order))
    if _is(value, "pandas", "DataFrame"):
        return _columns(name, *_frame_columns(value), wanted)
    if isinstance(value, Mapping):
        return _columns(name, list(map(str, value)), list(value.values()), wanted)
    if _is_images_and_labels(value):
        if _is(value[1], "pandas", "DataFrame"):
            titles, columns = _frame_columns(value[1])
            return _columns(name, ["image", *titles], [value[0], *columns], "1")
        return _columns(name, None, value, None)
    value = _by_position(value)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OUS":
        return Columns(name, None, [value], None)
    if isinstance(value, np.ndarray | list | tuple):
        return Listed(name, value.tolist() if isinstance(value, np.ndarray) else value, wanted)
    if _is_indexable(value):
        return Indexed(name, value, wanted)
    if (first := next(items := iter(value), _END)) is _END:
        raise DataError(f"{name} has no images. An iterator can be read only once")
    return Streamed(name, first, items, wanted)


def _is_indexable(value: Any) -> bool:
    is_stream = _is(value, "torch.utils.data", "IterableDataset")  # which inherits a __getitem__ that raises
    return hasattr(value, "__getitem__") and isinstance(value, Sized) and not is_stream


def _is_images_and_labels(value: Any) -> bool:
    """Whether it is (images, labels), and not two pairs."""
    if not (isinstance(value, tuple) and len(value) == 2) or isinstance(first := value[0], Mapping | str | os.PathLike):
        return False
    if isinstance(first, tuple | list) and len(first) == 2:
        return holds_image(first[1]) or has_suffix(path_in(first[1]) or "")
    return isinstance(first, Iterable) or _is_indexable(first)


def _by_position(column: Any) -> Any:
    """A Series is indexed by its own labels."""
    return column.to_numpy() if _is(column, "pandas", "Series") or _is(column, "pandas", "Index") else column


def _frame_columns(frame: Any) -> tuple[list[str], list[Any]]:
    """With any index that has a name, as `read_csv(index_col=...)` leaves it."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [frame.index.get_level_values(name) for name in levels] + [column for _, column in frame.items()]
    return [str(title) for title in (*levels, *frame.columns)], [column.array for column in columns]


def _columns(name: str, titles: list[str] | None, columns: Any, wanted: str | None) -> Rows:
    columns = list(map(_by_position, columns))
    if not columns or any(
        isinstance(each, str | bytes) or is_missing(each) or not _is_indexable(each) for each in columns
    ):
        raise UsageError(f"the images and the labels of {name} must each be a list or an array. {KINDS}")
    if len(lengths := dict.fromkeys(map(len, columns))) > 1:
        raise DataError(f"the images and labels of {name} differ in length: {' and '.join(map(str, lengths))}")
    if 0 in lengths:
        raise DataError(f"{name} has no images")
    if all(
        isinstance(each, list | tuple | np.ndarray) or _is(each, "pandas.api.extensions", "ExtensionArray")
        for each in columns
    ):
        return Columns(name, titles, columns, wanted)
    return Indexed(name, _Zipped(titles, columns), wanted)


class _Zipped:
    """Columns that are read on demand, as HDF5's are."""

    def __init__(self, titles: list[str] | None, columns: list[Any]) -> None:
        self._titles, self._columns = titles, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: int) -> Any:
        values = [column[row] for column in self._columns]
        return dict(zip(self._titles, values, strict=True)) if self._titles else values
