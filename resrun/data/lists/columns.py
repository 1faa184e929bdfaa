"""The column of a list that holds its labels, or the columns that each stand for a class."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

from resrun.data.lists.header import LABEL_NAMES, names_no_label, title_key
from resrun.data.lists.layout import ListLayout, Row, column_at
from resrun.errors import DataError

log = logging.getLogger("resrun")

# One column, or the class of each of several, or all from one on, or None for a list with no labels.
LabelColumns: TypeAlias = int | slice | dict[int, str] | None

# Fewer than the rows at the top of a sample, which are the only ones that follow each other.
_ROWS_COUNTED = 50
_MARK = re.compile(r"(?P<yes>\+?0*1([.,]0*)?(e\+?0+)?|true)|\+?0+([.,]0*)?(e\+?0+)?|false|", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d{1,2})?")


def is_marked(cell: str) -> bool | None:
    """Whether a class's cell holds 1 or 0, or None if it holds neither."""
    return bool(match["yes"]) if (match := _MARK.fullmatch(unicodedata.normalize("NFKC", cell))) else None


def find_label_columns(
    name: str, layout: ListLayout, rows: list[Row], wanted: str | None, several: bool = False
) -> LabelColumns:
    titles = {column: title_key(title) for column, title in enumerate(layout.header) if column != layout.path_column}
    if wanted is not None:
        if wanted.isdecimal():
            width = max([layout.width, *(len(row.columns) for row in rows)])
            chosen = [column for column in range(width) if column == int(wanted) - 1 != layout.path_column]
        else:
            chosen = [column for column, title in titles.items() if title == title_key(wanted)]
        if not chosen:
            raise DataError(f"{name} has no labels in a column {wanted!r} for --label-column; {_describe(layout)}")
        return _only(name, layout, chosen)
    entries = [row for row in rows if row.names_an_image]
    others = [column for column in range(layout.width) if column != layout.path_column]
    marks = [c for c in others if _mostly(is_marked(cell) is not None for cell in _cells(entries, c))]
    marks = [c for c in marks if (layout.header[c] if layout.header else any(_cells(entries, c)))]
    if several and not layout.header and any(len(row.columns) != layout.width for row in entries):
        marks = []  # rows of any length list their labels
    classes = {column: column_at(layout.header, column) or str(index) for index, column in enumerate(marks)}
    is_one_hot = all(sum(bool(is_marked(column_at(row.columns, c))) for c in marks) == 1 for row in entries)
    # A class may have any name, even "y" or "label".
    is_roboflow = os.path.basename(name).lower() == "_classes.csv"
    if marks and marks == others and (is_roboflow or (is_one_hot and len(marks) > 2) or (several and len(marks) > 1)):
        return classes
    for pattern in LABEL_NAMES:
        named = [column for column, title in titles.items() if pattern.fullmatch(title)]
        if named := [column for column in named if titles[column] != "y" or "x" not in titles.values()]:
            return _only(name, layout, named)
    candidates = [c for c in others if any(_cells(rows, c)) and not names_no_label(titles.get(c, ""))]
    if layout.header[:1] == ("",):  # pandas leaves its index unnamed.
        candidates = [column for column in candidates if column != 0]
    if not layout.header:
        candidates = _without_measures(entries, candidates)
    # Glow's `a.png,0`, `b.png,1`, `c.png,2` are labels, though they count up as row numbers do.
    if candidates != [layout.path_column + 1]:
        candidates = [column for column in candidates if not _are_row_numbers(rows, column)]
    are_many = several or len(candidates) > (1 if layout.header else 2) or (is_one_hot and layout.header)
    if len(marks) > 1 and set(candidates) <= set(marks) and are_many:
        return classes
    kinds = {_mostly(map(_NUMBER.fullmatch, filter(None, _cells(entries, column)))) for column in others}
    if several and not layout.header and len(kinds) < 2 and not layout.path_column:  # numbers beside words are boxes
        return slice(1, None)
    if not candidates:
        return None
    if layout.header:
        return _only(name, layout, candidates)
    if len(candidates) > 1:
        choices = " or ".join(str(column + 1) for column in candidates[-10:])
        log.warning("%s: the labels could be in column %s. The last is taken; --label-column chooses", name, choices)
    return candidates[-1]


def _mostly(facts: Iterable[object]) -> bool:
    """A few bad cells must not change what a column is."""
    truths = list(map(bool, facts))
    return 3 * sum(truths) > 2 * len(truths)


def _cells(rows: list[Row], column: int) -> list[str]:
    return [column_at(row.columns, column) for row in rows]


def _without_measures(rows: list[Row], columns: list[int]) -> list[int]:
    """Leave out boxes and scores, in a list with no header to name them."""
    numeric = [column for column in columns if _mostly(map(_NUMBER.fullmatch, filter(None, _cells(rows, column))))]
    if words := [column for column in columns if column not in numeric]:
        after = [column for column in numeric if column > words[-1]]
        is_wordnet = _mostly(re.fullmatch(r"n\d{8}", cell) for cell in _cells(rows, words[-1]))
        if len(after) > 1 and (is_wordnet or len(after) % 4 == 0):
            columns = [column for column in columns if column not in after]
    rows = [row for row in rows if all(_NUMBER.fullmatch(column_at(row.columns, column)) for column in numeric)]
    numbers = {c: [float(cell.replace(",", ".")) for cell in _cells(rows, c)] for c in numeric if c in columns}
    if len(columns) < 2 or all(set(values) <= {0, 1} for values in numbers.values()):
        return columns
    fours = [range(c, c + 4) for c in numbers if all(c + step in numbers for step in range(4))]
    corners = [
        four
        for four in fours
        if all(a < c and b < d for a, b, c, d in zip(*(numbers[column] for column in four), strict=True))
    ]
    scores = [column for column, values in numbers.items() if not all(value.is_integer() for value in values)]
    if len(scores) < len(columns) and len(fours) == 2 and len(corners) != 1:
        # A label at one end, and a box that may have a width and height. Labels repeat more than coordinates.
        first, last = (len(set(numbers[c])) + len(rows) * (c in scores) for c in (fours[0][0], fours[1][-1]))
        corners = fours[1:] if first < last else fours[:1] if 2 * last <= first else []
    boxes = corners if len(corners) == 1 else fours if len(fours) == 1 and len(columns) > 4 else []
    rest = [column for column in columns if not any(column in box for box in boxes)]
    return [column for column in rest if column not in scores] or rest


def _are_row_numbers(rows: list[Row], column: int) -> bool:
    values = _cells(rows[:_ROWS_COUNTED], column)
    return len(values) >= 3 and any(values == [str(first + n) for n in range(len(values))] for first in (0, 1))


def _only(name: str, layout: ListLayout, columns: list[int]) -> int:
    if len(columns) > 1:
        choices = " or ".join(f"{column + 1} ({layout.header[column]!r})" for column in columns[:10])
        raise DataError(f"{name}: the labels could be in column {choices}; choose one with --label-column")
    return columns[0]


def _describe(layout: ListLayout) -> str:
    if layout.header:
        return f"its header is {', '.join(map(repr, layout.header))}"
    return f"it has no header, and the paths are column {layout.path_column + 1} of {layout.width}"
