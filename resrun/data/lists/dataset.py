"""Labelled images, whatever they were read from."""

import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from resrun.data.lists.names import NO_LABEL
from resrun.data.lists.options import DEFAULT_OPTIONS, ListOptions
from resrun.data.lists.packed import Picked
from resrun.data.lists.problems import quoted

JOINER = "\0"  # between the cells of an image that has several. No list holds it
WHOLE = "\1"  # before a cell that is one name, whatever it holds
INTEGER = re.compile(r"-?[0-9]{1,18}")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d{1,2})?")

# As pandas, R, databases and spreadsheets write it. `Na` is sodium.
_MISSING = re.compile(rf"NA|\\N|(?i:#?n/a|nan|null|<na>|#(div/0|value|ref|num)!|#name\?|{NO_LABEL.pattern})|")
_MISSING_AMONG_NUMBERS = "na", "none", "?", "-", "--"

# MXNet writes 3.000000, which a spreadsheet may turn into 3,000000, and NumPy writes 3.000000000000000000e+00.
# "1,000" is left alone, as it may be a thousand.
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}((\.[0-9]*)?([eE][+-]0?[0-9])?|,(?!000$)0+)")
_FROM_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images and their label texts, in step. `lines` holds their line numbers, or is None for a folder."""

    source: str
    paths: Sequence[str]
    labels: Sequence[str]
    lines: Sequence[int] | None = None
    splits: Sequence[str] | None = None  # each row's, if they have several
    options: ListOptions = DEFAULT_OPTIONS  # that it was read with
    columns: tuple[str, ...] = ()  # that held the labels, for a model to remember
    wrappers: tuple[str, ...] = ()  # the names of the folders that were passed through to reach the classes
    groups: Sequence[str] | None = None  # each row's --group-column
    names_files: tuple[str, ...] = ()  # beside it, which may name its classes
    unit: str = "line"  # what `lines` count. A Python object has rows
    declared_classes: tuple[str, ...] = ()  # a ClassLabel's names, in the order of its integers
    corrections: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of any split. No label drops the path
    uncorrected: "Dataset | None" = None  # as it was read, if it has corrections

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """These rows, in this order. The paths are shared, not copied."""
        rows = array("I", map(range(len(self)).__getitem__, indices))
        lines = None if self.lines is None else array("I", map(self.lines.__getitem__, rows))
        splits, groups = (each and Picked(each, rows) for each in (self.splits, self.groups))
        paths, labels = Picked(self.paths, rows), Picked(self.labels, rows)
        return replace(self, paths=paths, labels=labels, lines=lines, splits=splits, groups=groups)

    def of_split(self, split: str) -> "Dataset":
        """It may be empty."""
        return replace(self.subset(row for row, own in enumerate(self.splits or ()) if own == split), splits=None)

    def where(self, index: int) -> str:
        """A row's place, for a message: its line, or in a folder its path."""
        return quoted(self.paths[index]) if self.lines is None else f"{self.unit} {self.lines[index]}"


def missing_among(cells: Collection[str]) -> set[str]:
    """Those of a column's cells that stand for no value."""
    missing = set(filter(_MISSING.fullmatch, cells))
    words = (cell for cell in cells if cell not in missing and not NUMBER.fullmatch(cell))
    if any(map(NUMBER.fullmatch, cells)) and all(word.lower() in _MISSING_AMONG_NUMBERS for word in words):
        return {cell for cell in cells if not NUMBER.fullmatch(cell)}
    return missing


def plain_label(text: str) -> str:
    """The one spelling of a label: `3.000000` and `03` are `3`, and spaces, accents and widths are plain."""
    text = " ".join(text.translate(_FROM_FULL_WIDTH).split())
    if _NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return unicodedata.normalize("NFC", text)
