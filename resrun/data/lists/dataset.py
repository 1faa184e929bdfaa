"""Labelled images, from a list or from a folder with one subfolder per class."""

import logging
import os
import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from resrun.data import files
from resrun.data.images.discovery import Skipped, find_images, is_hidden_name, is_image_name
from resrun.data.lists.class_folders import GIVE_LABELS, check_classes
from resrun.data.lists.options import ListOptions
from resrun.data.lists.packed import PackedPaths, Picked
from resrun.data.lists.problems import quoted
from resrun.data.lists.reading import ImageList
from resrun.data.lists.tags import JOINER, ONE_LABEL, WHOLE, tag_splitter, tagged
from resrun.data.lists.unread import unread_images, unread_labels
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

# MXNet writes 3.000000, which a spreadsheet may turn into 3,000000, and NumPy writes 3.000000000000000000e+00.
# "1,000" is left alone, as it may be a thousand.
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}((\.[0-9]*)?([eE][+-]0?[0-9])?|,(?!000$)0+)")
_FROM_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_MOST_EXAMPLES = 3


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images and their label texts, in step. `lines` holds their line numbers, or is None for a folder."""

    source: str
    paths: Sequence[str]
    labels: Sequence[str]
    lines: Sequence[int] | None = None
    wrappers: tuple[str, ...] = ()  # the names of the folders that were passed through to reach the classes

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """These rows, in this order. The paths are shared, not copied."""
        rows = array("q", map(range(len(self)).__getitem__, indices))
        lines = None if self.lines is None else array("I", map(self.lines.__getitem__, rows))
        return Dataset(self.source, Picked(self.paths, rows), Picked(self.labels, rows), lines)

    def tags(self, known: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
        """Each of `labels` as the several that it stands for."""
        cells = {label: label.split(JOINER) for label in set(self.labels)}
        if self.lines is None:  # a folder has one name
            return {label: (label,) for label in cells}
        every = {cell for own in cells.values() for cell in own}
        has_cells = any(len(own) > 1 for own in cells.values())
        split = tag_splitter(every, has_cells, known)
        return {
            label: tuple(sorted({plain_label(tag) for cell in own for tag in split(cell)} - {""}))
            for label, own in cells.items()
        }

    @property
    def shows_several(self) -> bool:
        """For a list that was read for several labels: whether it plainly does not have one for each image."""
        labels = set(self.labels)
        counts = {sum(bool(cell.strip(WHOLE)) for cell in label.split(JOINER)) for label in labels}
        return self.lines is not None and (counts != {1} or bool(tagged(labels)))

    def where(self, index: int) -> str:
        """A row's place, for a message: its line, or in a folder its path."""
        return quoted(self.paths[index]) if self.lines is None else f"line {self.lines[index]}"


def plain_label(text: str) -> str:
    """The one spelling of a label: `3.000000` and `03` are `3`, and spaces, accents and widths are plain."""
    text = " ".join(text.translate(_FROM_FULL_WIDTH).split())
    if _NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return unicodedata.normalize("NFC", text)


class _LabelColumn:
    """Labels at four bytes a row."""

    def __init__(self) -> None:
        self._code_of: dict[str, int] = {}
        self._codes = array("I")

    def append(self, text: str) -> None:
        self._codes.append(self._code_of.setdefault(text, len(self._code_of)))

    def finish(self) -> Sequence[str]:
        return Picked([plain_label(text) for text in self._code_of], self._codes)


def read_list(source: str, options: ListOptions) -> Dataset:
    listing = ImageList(source, options)
    paths, labels, lines, hashes = PackedPaths(listing.base), _LabelColumn(), array("I"), array("q")
    for entry, label in listing.labelled_entries():
        paths.append(entry.path)
        labels.append(label)
        lines.append(entry.line)
        hashes.append(hash(entry.path))
    listing.finish(len(paths))
    dataset = Dataset(listing.name, paths, labels.finish(), lines)
    del listing  # Its text is the largest thing alive.
    if options.multi_label:
        return _with_repeats_joined(dataset)
    _warn_of_repeats(dataset, hashes)
    if several := tagged(set(dataset.labels)):
        examples = ", ".join(map(quoted, several[:_MOST_EXAMPLES]))
        log.warning(
            "%s: labels such as %s look like several tags, but each is taken as one class. %s",
            dataset.source,
            examples,
            ONE_LABEL,
        )
    return dataset


def _with_repeats_joined(dataset: Dataset) -> Dataset:
    """One row for each image, in the place of its first."""
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(dataset.paths):
        rows.setdefault(path, []).append(row)
    labels = _LabelColumn()
    for own in rows.values():
        labels.append(JOINER.join(dict.fromkeys(dataset.labels[row] for row in own)))
    return replace(dataset.subset(own[0] for own in rows.values()), labels=labels.finish())


def _warn_of_repeats(dataset: Dataset, path_hashes: Sequence[int]) -> None:
    # Sorting hashes takes a tenth of the memory of a set of paths. A collision could only cost a stray warning.
    hashes = np.asarray(path_hashes)
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    again = np.flatnonzero(hashes[1:] == hashes[:-1])
    again = again[np.argsort(order[again + 1])]
    earlier, later, labels = order[again], order[again + 1], dataset.labels
    agree = np.fromiter((labels[a] == labels[b] for a, b in zip(earlier, later, strict=True)), bool, len(again))
    for rows, fault in ((np.flatnonzero(agree), "duplicated row"), (np.flatnonzero(~agree), "conflicting label")):
        if len(rows):
            examples = "; ".join(
                f"{quoted(dataset.paths[a])} is {quoted(labels[a])} on {dataset.where(a)} "
                f"and {quoted(labels[b])} on {dataset.where(b)}"
                for a, b in zip(earlier[rows[:_MOST_EXAMPLES]], later[rows[:_MOST_EXAMPLES]], strict=True)
            )
            examples += f". {ONE_LABEL}" if fault.startswith("conflicting") else ""
            log.warning("%s has %s, and all rows are kept: %s", dataset.source, counted(len(rows), fault), examples)


def read_folder(folder: str) -> Dataset:
    prefix = os.path.join(folder, "")
    paths, labels, skipped = PackedPaths(folder), _LabelColumn(), Skipped()
    filled: dict[str, set[str]] = {}  # each class's own subfolders
    loose = 0
    for path in find_images([folder], skipped):
        relative = path.removeprefix(prefix)
        top, _, rest = relative.partition(os.sep)
        if rest and is_image_name(rest):
            paths.append(relative)
            labels.append(top)
            filled.setdefault(top, set()).update(rest.split(os.sep, 1)[:-1])
        elif is_image_name(path) and not files.is_folder(path):
            loose += 1
        else:
            raise DataError(f"cannot read {quoted(path)}; check its permissions")
    _check_class_folders(folder, filled, loose)
    if summary := skipped.summary():
        log.info("%s: %s", folder, summary)
    return Dataset(folder, paths, labels.finish())


def _check_class_folders(folder: str, filled: dict[str, set[str]], loose: int) -> None:
    if not filled:
        raise DataError(
            f"{folder} holds {counted(loose, 'image')} but no subfolders of images. "
            f"{GIVE_LABELS}{unread_labels(folder)}{unread_images(folder)}"
        )
    check_classes(folder, filled)
    if loose:
        log.warning("%s: left out %s in the top folder, outside every class", folder, counted(loose, "image"))
    subfolders = (name for name, kind in files.entries(folder) if kind == files.FOLDER)
    if empty := sorted(name for name in subfolders if name not in filled and not is_hidden_name(name)):
        examples = ", ".join(map(quoted, empty[:_MOST_EXAMPLES]))
        log.warning("%s: left out %s with no images: %s", folder, counted(len(empty), "subfolder"), examples)
