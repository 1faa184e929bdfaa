"""The arguments that hold images, as a job takes them."""

import os
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice
from typing import Any, TypeAlias, TypeGuard

from resrun.data.lists.layouts import Data, DataPath
from resrun.data.objects.reading import Objects
from resrun.runtime.observer import Observer

# A path, (image, label) pairs, (images, labels), a pandas DataFrame, or a Hugging Face Dataset or DatasetDict.
LabelledImages: TypeAlias = DataPath | Iterable[Any] | Any


def as_data(value: LabelledImages, name: str, observer: Observer) -> Data:
    return value if _is_path(value) else Objects(value, name, observer.over)


def with_data(options: dict[str, Any], observer: Observer) -> dict[str, Any]:
    """The options, with `data`, `val` and `unlabelled` as a request has them."""
    val, unlabelled = options.get("val"), options.get("unlabelled")
    return options | {
        "data": as_data(options["data"], "data", observer),
        "val": None if val is None else as_data(val, "val", observer),
        "unlabelled": None if unlabelled is None else _as_unlabelled(unlabelled, observer),
    }


def _as_unlabelled(value: Any, observer: Observer) -> list[DataPath] | Data:
    """Paths alone may name folders and lists too, as on the command line."""
    if _is_path(value):
        return [value]
    if isinstance(value, Iterator):
        first = list(islice(value, 1))
        value = [*first, *value] if all(map(_is_path, first)) else chain(first, value)
    if isinstance(value, list | tuple | Set) and all(map(_is_path, value)):
        return list(value)
    return as_data(value, "unlabelled", observer)


def _is_path(value: object) -> TypeGuard[DataPath]:
    return isinstance(value, str | os.PathLike)
