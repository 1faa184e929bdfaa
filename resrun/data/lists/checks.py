"""Step 4 of reading a list: rows with no label, and images that have several rows."""

import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache

import numpy as np

from resrun.data.lists.dataset import JOINER, Dataset
from resrun.data.lists.labels import spelling_key
from resrun.data.lists.packed import Coded
from resrun.data.lists.problems import NoLabelsError, quoted
from resrun.data.lists.tags import ONE_LABEL
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

_IMAGES_FOR_A_CONFLICT = 20  # more conflicts than one in this many images are meant
_MOST_EXAMPLES = 3


def clean_rows(dataset: Dataset, path_hashes: Sequence[int], missing: Set[str], has_boxes: bool) -> Dataset:
    """Without unlabelled rows and conflicts. A repeated row stays, for weight, unless each row is a box."""
    hashes = np.asarray(path_hashes)
    if missing:
        labelled = np.fromiter((label not in missing for label in dataset.labels), bool, len(dataset))
        if not labelled.any():
            raise NoLabelsError(f"{dataset.source} gives no image a label. --label-column chooses another column")
        left_out, first = counted(len(dataset) - int(labelled.sum()), "row"), dataset.where(int(labelled.argmin()))
        log.warning("%s: left out %s with no label, such as %s", dataset.source, left_out, first)
        dataset, hashes = dataset.subset(np.flatnonzero(labelled)), hashes[labelled]
    # Sorting hashes takes a tenth of the memory of a set of paths.
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return dataset
    distinct, firsts = np.unique(hashes, return_index=True)
    first_rows = firsts.astype(np.uint32)[np.searchsorted(distinct, hashes)]  # of each row's image
    del ordered, distinct, firsts
    if dataset.options.multi_label:
        return _with_rows_joined(dataset, first_rows)
    return _without_conflicts(dataset, first_rows, has_boxes)


def _with_rows_joined(dataset: Dataset, first_rows: np.ndarray) -> Dataset:
    """One row for each image, with the labels of all its rows."""
    cells: dict[int, list[str]] = {}
    for first, label in zip(map(int, first_rows), dataset.labels, strict=True):
        cells.setdefault(first, []).append(label)
    labels = Coded(JOINER.join(dict.fromkeys(filter(None, own))) for own in cells.values())
    return replace(dataset.subset(cells), labels=labels)


def _without_conflicts(dataset: Dataset, first_rows: np.ndarray, has_boxes: bool) -> Dataset:
    """Leave out the few images whose rows disagree on the label, or refuse if there are many."""
    labels, is_first = dataset.labels, first_rows == np.arange(len(dataset))
    classes = np.asarray(Coded(map(cache(spelling_key), labels)).codes)
    rows = np.flatnonzero(classes != classes[first_rows])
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
