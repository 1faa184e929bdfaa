"""Working out a list's delimiter, base folder, header and columns from a sample of its lines.

Punctuation cannot tell `daisy a.png`, a label and a path, from a path with a space in it. So every delimiter, column
and base folder is tried, and the disk decides: the reading that finds the files wins.
"""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from resrun.data import files
from resrun.data.images.discovery import is_image_name
from resrun.data.lists.files import Locator, SearchingLocator
from resrun.data.lists.header import ID_NAME, PATH_NAME, find_header, title_key
from resrun.data.lists.layout import ListLayout, Row, column_at, first_image
from resrun.data.lists.names import home_of, image_folders, meaning, splits_for
from resrun.data.lists.options import ListOptions
from resrun.data.lists.text import ListText, split
from resrun.errors import DataError

log = logging.getLogger("resrun")

# Earlier ones win ties. No path holds a tab, so splitting on tabs also stands for taking whole lines.
_DELIMITERS = "\t,;| "
_MOST_COLUMNS_TRIED = 64


class _Reading(NamedTuple):
    """The sample as one layout reads it."""

    layout: ListLayout
    rows: list[Row]
    files: set[str]
    titles: list[str]

    def score(self) -> tuple[bool, bool, bool, bool, int, int]:
        return (
            bool(self.files),
            any(PATH_NAME.fullmatch(title) for title in self.titles),
            self.layout.has_suffixes,
            any(ID_NAME.fullmatch(title) for title in self.titles),
            len(self.files),
            sum(is_image_name(row.path) for row in self.rows),
        )


def columns_found(source: str, options: ListOptions) -> int:
    """How many columns a file has as a list, or 0 if it names no image that exists. It logs nothing."""
    try:
        best = max(_all_readings(ListText(source), options), key=_Reading.score, default=None)
    except DataError:
        return 0
    return best.layout.width if best and best.files else 0


def find_layout(text: ListText, options: ListOptions) -> tuple[ListLayout, list[Row]]:
    """The layout that fits a list best, and a sample of the rows below its header."""
    if text.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252", text.name)
    sample = text.sample()
    if not sample:
        raise DataError(f"{text.name} lists no images")
    readings = _all_readings(text, options)
    if not readings:
        raise DataError(
            f"{text.name} has no column {options.path_column!r} for --path-column; it begins {sample[0][1].strip()!r}"
        )
    best = max(readings, key=_Reading.score)
    for rival in readings:
        _check_rival(text.name, best, rival)
    if isinstance(best.layout.locator, SearchingLocator):
        log.info("%s: its images are found by name below %s", text.name, best.layout.locator.base or ".")
    elif best.layout.locator.base not in _bases(text, options):
        log.info("%s: its images are in %s (--root chooses another folder)", text.name, best.layout.locator.base)
    return find_header(text.name, _allow_phrases(best, options), best.rows, options)


def _all_readings(text: ListText, options: ListOptions) -> list[_Reading]:
    """From the usual bases; failing those, from a folder beside the list; failing those, by a search below them."""
    sample = text.sample()

    def read_with(*locators: Locator) -> list[_Reading]:
        readings = _readings(sample, list(locators))
        return [reading for reading in readings if _has_path_column(reading, options.path_column)]

    usual = read_with(*(Locator(base, text.encoding) for base in _bases(text, options)))
    if any(reading.files for reading in usual) or (options.root is None and not files.is_file(text.name)):
        return usual
    beside = list(image_folders(text.name)) if options.root is None else []
    for base in beside:
        readings = read_with(Locator(base, text.encoding))
        if any(reading.files for reading in readings):
            return readings
    splits = splits_for(text.name)
    own = [(base, None) for base in beside if meaning(os.path.basename(base)).split]
    top = (home_of(text.name), splits) if options.root is None else (options.root, splits if splits[0] else None)
    for base, allowed in [*own, top]:
        readings = read_with(SearchingLocator(os.fspath(base), text.encoding, allowed))
        if readings := [reading for reading in readings if _is_no_accident(reading, text.name)]:
            return readings
    return usual


def _is_no_accident(reading: _Reading, name: str) -> bool:
    """A search also finds `3.png` for the label 3, or for the line `3 cat` of a list of classes."""
    names_images = reading.layout.has_suffixes or reading.titles or meaning(os.path.basename(name)).split
    return bool(names_images) and 2 * len(reading.files) > len(reading.rows)


def _allow_phrases(reading: _Reading, options: ListOptions) -> ListLayout:
    """With spaces for a delimiter, take the words after a path as one label, unless they look like columns."""
    layout, start = reading.layout, reading.layout.path_column + 1
    if layout.delimiter != " " or layout.width <= start or options.label_column is not None:
        return layout
    tails = [row.columns[start:] for row in reading.rows if row.names_an_image and row.columns[start:]]
    headed = any(
        len(row.columns) == layout.width > start + 1 and PATH_NAME.fullmatch(title_key(row.path))
        for row in reading.rows
    )
    numbers = sum(tail[0].lstrip("-")[:1].isdecimal() for tail in tails)
    end_in_numbers = all(re.fullmatch(r".+( -?[\d.]+){2}", " ".join(tail)) for tail in tails)  # a size or a box
    if headed or end_in_numbers or 2 * numbers > len(tails):
        return layout
    return layout._replace(width=start + 1, label_is_phrase=True)


def _bases(text: ListText, options: ListOptions) -> list[str]:
    if options.root is not None:
        if not files.is_folder(os.fspath(options.root)):
            raise DataError(f"--root {options.root} is not a folder")
        return [os.fspath(options.root)]
    folder = os.path.dirname(text.name) if files.is_file(text.name) else ""
    return [folder] if files.is_zipped(folder) or os.path.samefile(folder or ".", ".") else [folder, ""]


def _readings(sample: list[tuple[int, str]], locators: list[Locator]) -> Iterator[_Reading]:
    for delimiter in _DELIMITERS:
        if delimiter != "\t" and not any(delimiter in line for _, line in sample):
            continue
        table = [(number, line, fields) for number, line in sample if (fields := split(line, delimiter))]
        widest = max((len(fields) for _, _, fields in table), default=0)
        for column, locator in itertools.product(range(min(widest, _MOST_COLUMNS_TRIED)), locators):
            yield _read(table, delimiter, column, locator)


def _read(table: list[tuple[int, str, list[str]]], delimiter: str, column: int, locator: Locator) -> _Reading:
    all_fields = [fields for _, _, fields in table]
    # With suffixes, a path runs from its column to the field that has one. An id is always one field.
    ends = [(fields, first_image(fields, column, default=-1)) for fields in all_fields]
    widths = [len(fields) - (end - column) for fields, end in ends if end == column or (end > 0 and delimiter != "\t")]
    usual_width = Counter(widths or map(len, all_fields)).most_common(1)[0][0]
    layout = ListLayout(delimiter, locator, column, max(usual_width, column + 1), has_suffixes=bool(widths))
    reading = _look_up(table, layout)
    if layout.has_suffixes and not reading.files:
        # The suffixes may be those of a later column, such as the address that an id's image came from.
        as_ids = _look_up(table, ListLayout(delimiter, locator, column, max(map(len, all_fields)), has_suffixes=False))
        return as_ids if as_ids.files else reading
    return reading


def _look_up(table: list[tuple[int, str, list[str]]], layout: ListLayout) -> _Reading:
    rows = []
    for number, line, fields in table:
        columns = layout.columns(line, fields)
        path = column_at(columns, layout.path_column)
        rows.append(Row(number, columns, path, next(iter(layout.locator.matches(path)), None)))
    above = itertools.takewhile(lambda row: not row.names_an_image, rows)
    return _Reading(layout, rows, {row.file for row in rows if row.file}, [title_key(row.path) for row in above])


def _has_path_column(reading: _Reading, wanted: str | None) -> bool:
    if wanted is None:
        return True
    return reading.layout.path_column == int(wanted) - 1 if wanted.isdecimal() else title_key(wanted) in reading.titles


def _check_rival(name: str, best: _Reading, rival: _Reading) -> None:
    """Speak up where another column, or the other base folder, finds files about as well as the best."""
    ours, theirs = best.layout, rival.layout
    if theirs.delimiter != ours.delimiter or rival.score()[:4] != best.score()[:4]:
        return
    pairs = [(a.file, b.file) for a, b in zip(best.rows, rival.rows, strict=True) if a.file and b.file]
    places = [(os.path.join(ours.locator.base, a), os.path.join(theirs.locator.base, b)) for a, b in pairs]
    if 2 * len(rival.files) <= len(best.files) or all(files.same_file(*pair) for pair in places):
        return
    if theirs.path_column == ours.path_column:
        here, there = (os.path.abspath(layout.locator.base) for layout in (ours, theirs))
        log.warning("%s: the paths exist in both %s and %s; using the first (--root chooses)", name, here, there)
    # A rival of another width is just the tail of a path with spaces. A last field such as 3 is a label, even
    # where 3.png exists.
    elif theirs.width == ours.width and (ours.has_suffixes or theirs.path_column < theirs.width - 1):
        first, second = sorted((ours.path_column + 1, theirs.path_column + 1))
        raise DataError(f"{name}: columns {first} and {second} both name images; choose one with --path-column")
