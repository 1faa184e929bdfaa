"""From label texts to classes, and to a model's class indices."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.problems import Problems, quoted
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NO_ALIASES: Mapping[str, int] = MappingProxyType({})
MOST_MARKS = 10**9
_UNKNOWN = -1
_MOST_CLASSES_NAMED = 10
_MOST_CLASSES_COUNTED = 50
# Below this, one image a class is an ordinary smoke test rather than a sign of the wrong column.
_MANY_CLASSES = 20


def new_classes(dataset: Dataset, several: bool = False) -> tuple[str, ...]:
    """The classes of a new head: integers in numeric order, else names in sorted order."""
    names = list({tag for tags in dataset.tags().values() for tag in tags} if several else set(dataset.labels))
    if not names:
        raise DataError(f"{dataset.source} gives no image a label")
    classes = tuple(sorted(names, key=int) if are_integers(names) else sorted(names))
    if not several or len(classes) > 1:
        _warn_of_odd_classes(dataset, classes)
    return classes


def are_integers(classes: Sequence[str]) -> bool:
    """Whether there are classes, and every one is named by an integer."""
    return len(classes) > 0 and all(map(_INTEGER.fullmatch, classes))


def label_indices(
    dataset: Dataset,
    classes: Sequence[str],
    *,
    aliases: Mapping[str, int] = _NO_ALIASES,
    integers_are_indices: bool = True,
) -> NDArray[np.int64]:
    """Each row's index among a model's classes: by name, else by alias, else as the index itself.

    An integer is an index only if no class is named by one. Otherwise a label that the model lacks would
    silently become another class.
    """
    names = [plain_label(name) for name in classes]
    # ImageNet has two cranes, a bird and a machine, so a name alone can be too little.
    shared = {name for name, count in Counter(names).items() if count > 1}
    by_index = integers_are_indices and not any(map(_INTEGER.fullmatch, names))
    index_of = {str(index): index for index in range(len(names))} if by_index else {}
    index_of |= aliases
    index_of |= {name: index for index, name in enumerate(names) if name not in shared}
    indices = np.fromiter((index_of.get(label, _UNKNOWN) for label in dataset.labels), np.int64, len(dataset))

    problems = Problems(dataset.source)
    for row in map(int, np.flatnonzero(indices == _UNKNOWN)):
        label = dataset.labels[row]
        fault = "names several of the model's classes" if label in shared else "is not one of the model's classes"
        problems.add(dataset.where(row), f"the label {quoted(label)} {fault}")
    as_indices = f", or by index 0 to {len(names) - 1}" if by_index else ""
    advice = f"The model's classes are {_some(names)}{as_indices}."
    if by_index and problems.count and set(dataset.labels) <= {str(index + 1) for index in range(len(names))}:
        advice += " These labels may all be one too high: if they count from 1, subtract 1 from each."
    problems.raise_if_any(advice)
    return indices


def label_marks(dataset: Dataset, classes: Sequence[str], aliases: Mapping[str, int]) -> NDArray[np.bool_]:
    """For images with several labels: a row for each, and a column for each class."""
    if len(dataset) * len(classes) > MOST_MARKS:
        raise DataError(f"with several labels, the images times the classes may be at most {MOST_MARKS:,}")
    tags = dataset.tags({*map(plain_label, classes), *aliases})
    rows = np.repeat(np.arange(len(dataset)), [len(tags[label]) for label in dataset.labels])
    each = replace(dataset.subset(rows.tolist()), labels=[tag for label in dataset.labels for tag in tags[label]])
    marks = np.zeros((len(dataset), len(classes)), bool)
    marks[rows, label_indices(each, classes, aliases=aliases)] = True
    return marks


def describe_classes(classes: Sequence[str], counts: NDArray[np.int64]) -> str:
    """The classes that have images, with their counts."""
    found = np.flatnonzero(counts)
    text = ", ".join(f"{quoted(classes[index])} ({counts[index]:,})" for index in found[:_MOST_CLASSES_COUNTED])
    if len(rest := counts[found[_MOST_CLASSES_COUNTED:]]):
        text += f" and {len(rest):,} more, of {rest.min():,} to {counted(int(rest.max()), 'image')} each"
    return text


def _warn_of_odd_classes(dataset: Dataset, classes: Sequence[str]) -> None:
    source = dataset.source
    if len(classes) == 1:
        log.warning("%s has a single class, %s, so a model would give it to every image", source, quoted(classes[0]))
    if len(classes) >= _MANY_CLASSES and 2 * len(classes) > len(dataset) and dataset.lines is not None:
        images = counted(len(dataset), "image")
        log.warning("%s has %d classes for %s; if that is wrong, see --label-column", source, len(classes), images)
    words = [name for name in classes if not _INTEGER.fullmatch(name)]
    if 0 < len(words) <= 2 <= len(classes) - len(words):
        log.warning("%s: the labels are integers except for %s, so all are taken as names", source, _some(words))
    bare = {name: re.sub(r"[ ._-]", "", name.casefold()) for name in words}
    spellings = Counter(bare.values())
    if alike := [name for name in words if spellings[bare[name]] > 1]:
        log.warning("%s: these are separate classes, though only case or punctuation differs: %s", source, _some(alike))


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_CLASSES_NAMED
    return ", ".join(map(quoted, names[:_MOST_CLASSES_NAMED])) + (f" and {more:,} more" if more > 0 else "")
