"""An object's rows as a table of text, in which an image that has no file goes by its row's name."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from resrun.data import files
from resrun.data.images.rows import RowImage, RowName
from resrun.data.lists.locating import Locator
from resrun.data.lists.options import ListOptions
from resrun.data.lists.packed import PackedPaths, Strings
from resrun.data.lists.paths import Reading, find_paths
from resrun.data.lists.problems import Problems, quoted_list
from resrun.data.lists.sheets import as_tab_separated
from resrun.data.lists.table import Table
from resrun.data.objects.rows import Rows, require_image, spread
from resrun.data.objects.values import path_in, text_of
from resrun.errors import DataError, UsageError

MOST_ROWS = 20_000_000  # more than ImageNet-21k. An iterator may never end

_BETWEEN_CELLS = "\0"


class RowTable(Table):
    """Its header is known, and its rows count from 0."""

    unit = "row"

    def __init__(self, source: Rows, scanned: Iterable[tuple[int, Sequence[Any]]], options: ListOptions) -> None:
        self.source, self.name, self.titles_skipped = source, source.name, []
        self.header, self.width = tuple(source.titles), len(source.titles)
        self._lines, numbers, in_memory = PackedPaths(), array("I"), bytearray()
        for row, values in scanned:
            if len(numbers) == MOST_ROWS:
                raise DataError(f"{self.name} has over {MOST_ROWS:,} rows, the limit. Give a part of them")
            if not numbers and source.image_column is not None:
                require_image(values[source.image_column], f"{self.name}[{row}]")
            in_memory.append(source.image_column is not None and path_in(values[source.image_column]) is None)
            self._lines.append(_BETWEEN_CELLS.join(self._cells(row, values)))
            numbers.append(row)
        self._order = np.argsort(numbers).astype(np.uint32)
        self.in_memory = np.asarray(in_memory, bool)[self._order]
        self.sample = [self._row(row) for row in spread(len(numbers))]
        self.text = as_tab_separated(self.name, [self.header, *self.sample])
        self.path_column, locator = self._find_paths(options)
        # With no sampled rows, folders such as `val/` give no splits: the caller's code has chosen these rows.
        self.reading = Reading("\t", self.path_column, locator, True, [])

    def _cells(self, row: int, values: Sequence[Any]) -> Iterator[str]:
        for at, value in enumerate(values):
            if at == self.source.image_column:
                yield f"{self.name}[{row}]" if (path := path_in(value)) is None else path.replace(_BETWEEN_CELLS, "?")
                continue
            text = text_of(value)
            is_fraction = isinstance(value, float | np.floating) and text and not value.is_integer()
            if not self.source.is_titled and (text is None or is_fraction):
                raise UsageError(
                    f"{self.name}[{row}] has the label {value!r:.60}. A label is a name, an integer, or a list of them"
                )
            yield text or ""

    def _row(self, row: int) -> list[str]:
        return self._lines[int(self._order[row])].split(_BETWEEN_CELLS)

    def _find_paths(self, options: ListOptions) -> tuple[int, Locator]:
        column = self.source.image_column
        if column is not None and self.in_memory.any():
            if options.root is not None and not files.is_folder(options.root):
                raise DataError(f"root {options.root} is not a folder")
            return column, _RowLocator(options.root or "", self.name)
        reading = find_paths(self.text, options if column is None else replace(options, path_column=str(column + 1)))
        if column is None and not (reading.found or reading.has_suffixes or options.path_column):
            raise DataError(
                f"{self.name} has no column of images, or of paths that lead to any; "
                f"it has {quoted_list(self.header)}. root gives the folder that paths start from. "
                "A Dataset's column of arrays needs cast_column(NAME, datasets.Image())"
            )
        return reading.column, reading.locator

    def rows(self, problems: Problems) -> Iterator[tuple[int, list[str]]]:
        for row in range(len(self._order)):
            if (cells := self._row(row))[self.path_column]:
                yield row, cells
            else:
                problems.add(row, "no path")


class _RowLocator(Locator):
    def __init__(self, base: str, name: str) -> None:
        super().__init__(base, "utf_8")
        self._row_name = re.compile(rf"{re.escape(name)}\[\d+\]")

    def matches(self, written: str) -> list[str]:
        return [written] if self._row_name.fullmatch(written) else super().matches(written)


class RowNames(Strings):
    """The `paths` that were read from these `rows` of a table, as names that lead back to them."""

    def __init__(self, table: RowTable, paths: Sequence[str], rows: Sequence[int]) -> None:
        self._source, self._in_memory, self._rows = table.source, table.in_memory, rows
        self._paths = () if table.in_memory.all() else paths

    def __len__(self) -> int:
        return len(self._rows)

    def _item(self, index: int) -> RowName:
        row = self._rows[index]
        name = RowImage(f"{self._source.name}[{row}]") if self._in_memory[row] else RowName(self._paths[index])
        name.column, name.row = self._source, row
        return name
