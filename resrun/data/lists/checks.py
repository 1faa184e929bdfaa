"""Step 4 of reading a list: rows with no label, and images that have several rows."""

import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache

import numpy as np

from resrun.data.lists.dataset import JOINER, Dataset
from resrun.data.lists.labels import spelling_key
from resrun.data.lists.packed import Coded
from resrun.data.lists.problems import quoted
from resrun.data.lists.tags import ONE_LABEL
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

_IMAGES_FOR_A_CONFLICT = 20  # more conflicts than one in this many images are meant
_MOST_EXAMPLES = 3


def checked(dataset: Dataset, path_hashes: Sequence[int], missing: Set[str], has_boxes: bool) -> Dataset:
    """A repeated row is kept, as it may be there for weight, unless the list has a row for each box."""
    hashes = np.asarray(path_hashes)
    if missing:
        labelled = np.fromiter((label not in missing for label in dataset.labels), bool, len(dataset))
        if not labelled.any():
            raise DataError(f"{dataset.source} gives no image a label. --label-column chooses another column")
        left_out, first = counted(len(dataset) - int(labelled.sum()), "row"), dataset.where(int(labelled.argmin()))
        log.warning("%s: left out %s with no label, such as %s", dataset.source, left_out, first)
        dataset, hashes = dataset.subset(np.flatnonzero(labelled)), hashes[labelled]
    # Sorting hashes takes a tenth of the memory of a set of paths.
    if np.diff(np.sort(hashes)).all():
        return dataset
    order = np.argsort(hashes, kind="stable")
    is_first = np.append(True, np.diff(hashes[order]) != 0)
    first_rows = np.empty(len(order), np.uint32)  # of each row's image
    first_rows[order] = np.repeat(order[is_first], np.diff(np.append(np.flatnonzero(is_first), len(order))))
    del order, is_first
    if dataset.options.multi_label:
        return _with_rows_joined(dataset, first_rows)
    return _without_conflicts(dataset, first_rows, has_boxes)


def _with_rows_joined(dataset: Dataset, first_rows: np.ndarray) -> Dataset:
    cells: dict[int, list[str]] = {}
    for first, label in zip(map(int, first_rows), dataset.labels, strict=True):
        cells.setdefault(first, []).append(label)
    labels = Coded()
    for own in cells.values():
        labels.append(JOINER.join(dict.fromkeys(filter(None, own))))
    return replace(dataset.subset(cells), labels=labels)


def _without_conflicts(dataset: Dataset, first_rows: np.ndarray, has_boxes: bool) -> Dataset:
    labels, classes, is_first = dataset.labels, Coded(), first_rows == np.arange(len(dataset))
    for key in map(cache(spelling_key), labels):
        classes.append(key)
    rows = np.flatnonzero(np.asarray(classes.codes) != np.asarray(classes.codes)[first_rows])
    conflicts = np.unique(first_rows[rows])
    examples = "; ".join(
        f"{quoted(dataset.paths[a])} is {quoted(labels[a])} on {dataset.where(a)} "
        f"and {quoted(labels[b])} on {dataset.where(b)}"
        for a, b in zip(first_rows[rows[:_MOST_EXAMPLES]], rows[:_MOST_EXAMPLES], strict=True)
    )
    count = counted(len(conflicts), "image")
    if len(conflicts) * _IMAGES_FOR_A_CONFLICT > is_first.sum():
        raise DataError(f"{dataset.source} has {count} under several labels: {examples}. {ONE_LABEL}")
    if len(conflicts):
        log.warning("%s: left out %s under several labels: %s", dataset.source, count, examples)
    kept = ~np.isin(first_rows, conflicts) & (is_first | (not has_boxes))
    if repeats := int((kept & ~is_first).sum()):
        log.info("%s repeats %s, and each counts again", dataset.source, counted(repeats, "row"))
    return dataset if kept.all() else dataset.subset(np.flatnonzero(kept))
