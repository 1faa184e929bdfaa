"""Which delimiter, column and base folder give a list's paths.

Punctuation cannot tell `daisy a.png`, a label and a path, from a path with a space in it. So each is tried on a sample
of the lines, and the disk decides: the reading that finds the files wins.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import NamedTuple

from resrun.data import files
from resrun.data.lists.locating import Locator, SearchingLocator, locators_for
from resrun.data.lists.names import has_suffix, meaning, stem_of
from resrun.data.lists.options import ListOptions
from resrun.data.lists.problems import AmbiguityError
from resrun.data.lists.text import ListText, csv_rows
from resrun.data.lists.titles import ID_TITLE, PATH_TITLE, title_key
from resrun.errors import DataError

_MOST_COLUMNS_TRIED = 64  # for ids. A column of image names is tried wherever it is


class SampledRow(NamedTuple):
    line: int
    cells: list[str]
    path: str
    file: str | None  # that the path leads to

    @property
    def names_an_image(self) -> bool:
        return self.file is not None or any(map(has_suffix, self.cells))


@dataclass
class Reading:
    """One way to find the paths, and the sample as it reads that. Columns count from 0."""

    delimiter: str
    column: int
    locator: Locator
    has_suffixes: bool
    rows: list[SampledRow]

    def cells(self, line: str, fields: list[str]) -> list[str]:
        """A row's fields, with a path that the delimiter cut up made whole again. An id is always one field."""
        start = self.column
        if not self.has_suffixes or self.delimiter == "\t" or start >= len(fields) or has_suffix(fields[start]):
            return fields
        end = next((index for index in range(start, len(fields)) if has_suffix(fields[index])), start)
        begin = position = 0
        for index, field in enumerate(fields[: end + 1]):
            if (position := line.find(field, position)) < 0:  # Its quotes were doubled.
                return [*fields[:start], self.delimiter.join(fields[start : end + 1]), *fields[end + 1 :]]
            begin, position = position if index == start else begin, position + len(field)
        return [*fields[:start], line[begin:position], *fields[end + 1 :]]

    @property
    def found(self) -> set[str]:
        return {row.file for row in self.rows if row.file}

    @property
    def titles(self) -> list[str]:
        """What stands above the first path."""
        return [title_key(row.path) for row in takewhile(lambda row: not row.names_an_image, self.rows)]

    def evidence(self) -> tuple[bool, bool, bool, bool, int, int]:
        """How well it reads the sample, as a sort key: files found, then titles and suffixes, then counts."""
        titles, found = self.titles, self.found
        said = any(map(PATH_TITLE.fullmatch, titles)), self.has_suffixes, any(map(ID_TITLE.fullmatch, titles))
        return bool(found), *said, len(found), sum(has_suffix(row.path) for row in self.rows)


def find_paths(text: ListText, options: ListOptions) -> Reading:
    """The reading that finds the files. If none does, the likeliest, so that the missing files can be reported."""
    readings: list[Reading] = []
    for locators in locators_for(text.name, text.encoding, options.root):
        tried = list(_possible_readings(text, locators))
        if wanted := options.path_column:
            tried = [reading for reading in tried if _has_paths_in_column(reading, wanted)]
        readings = readings or tried
        if finding := [reading for reading in tried if _finds_files(reading, text.name)]:
            readings = finding
            break
    if not readings:
        start = text.sample[0][1].strip()
        raise DataError(f"{text.name} has no column {options.path_column!r} for --path-column; it begins {start!r}")
    best = max(readings, key=Reading.evidence)
    for rival in readings:
        _refuse_rival(text.name, best, rival)
    if not best.has_suffixes and not options.path_column:
        _refuse_converted_images(text.name, best)
    return best


def _possible_readings(text: ListText, locators: Sequence[Locator]) -> Iterator[Reading]:
    """The sample as read with each delimiter, each column for the paths, and each base folder."""
    for delimiter in (each for each in text.delimiters if each == "\t" or any(each in line for _, line in text.sample)):
        table = [(at, line, fields) for at, line in text.sample if any(fields := next(csv_rows([line], delimiter)))]
        named = {index for *_, fields in table for index, field in enumerate(fields) if has_suffix(field)}
        widest = min(max((len(fields) for *_, fields in table), default=0), _MOST_COLUMNS_TRIED)
        for column, locator in product(sorted({*range(widest), *named}), locators):
            # A later suffix may end a path that was cut up, or be that of the address that an id's image came from.
            may_end_later = delimiter != "\t" and column < max(named, default=0)
            for has_suffixes in {column in named, column in named or may_end_later}:
                reading = Reading(delimiter, column, locator, has_suffixes, [])
                for number, line, fields in table:
                    path = "".join((cells := reading.cells(line, fields))[column : column + 1])
                    reading.rows.append(SampledRow(number, cells, path, next(iter(locator.matches(path)), None)))
                yield reading


def _has_paths_in_column(reading: Reading, wanted: str) -> bool:
    return reading.column == int(wanted) - 1 if wanted.isdecimal() else title_key(wanted) in reading.titles


def _finds_files(reading: Reading, name: str) -> bool:
    if not isinstance(reading.locator, SearchingLocator):
        return bool(reading.found)
    # A search also finds `3.png` for the label 3, or for the line `3 cat` of a list of classes.
    is_titled = any(PATH_TITLE.fullmatch(title) or ID_TITLE.fullmatch(title) for title in reading.titles)
    is_mostly_found = 2 * sum(row.file is not None for row in reading.rows) > len(reading.rows) - is_titled
    return bool(reading.has_suffixes or is_titled or meaning(stem_of(name)).split) and is_mostly_found


def _refuse_rival(name: str, best: Reading, rival: Reading) -> None:
    """Refuse if another column, or the other base folder, finds other files about as well as the best reading."""
    if rival.delimiter != best.delimiter or rival.evidence()[:4] != best.evidence()[:4]:
        return
    pairs = [(ours, theirs) for ours, theirs in zip(best.rows, rival.rows, strict=True) if ours.file and theirs.file]
    bases = [os.path.abspath(each.locator.base) for each in (best, rival)]
    if all(files.same_file(*map(os.path.join, bases, (ours.file or "", theirs.file or ""))) for ours, theirs in pairs):
        return
    if rival.column == best.column and bases[0] != bases[1] and len(rival.found) == len(best.found):
        raise AmbiguityError(f"{name}: its paths find other images in {' than in '.join(bases)}. Choose with --root")
    # The label 3 finds 3.png too, but labels repeat. A rival with more cells is the tail of a path with spaces.
    is_as_good = 2 * len(rival.found) > len(best.found) if best.has_suffixes else len(rival.found) == len(best.found)
    if rival.column != best.column and is_as_good and all(len(a.cells) == len(b.cells) for a, b in pairs):
        first, second = sorted((best.column + 1, rival.column + 1))
        raise AmbiguityError(f"{name}: columns {first} and {second} both name images; choose one with --path-column")


def _refuse_converted_images(name: str, ids: Reading) -> None:
    """Refuse to take row numbers as ids, if another column names other images that exist under another suffix."""
    for row in ids.rows:
        for cell in filter(has_suffix, row.cells):
            converted = next(iter(ids.locator.matches(os.path.splitext(cell)[0])), None)
            if row.file and converted and converted != row.file and not ids.locator.matches(cell):
                raise AmbiguityError(
                    f"{name}: line {row.line} could mean {row.file} or {converted}, as {cell!r} does not exist. "
                    f"Correct the suffixes, or give --path-column {ids.column + 1} if that column names the images"
                )
