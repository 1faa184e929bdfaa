"""Where a list keeps its paths, and how its rows divide into columns."""

from collections.abc import Sequence
from typing import NamedTuple

from resrun.data.images.discovery import is_image_name
from resrun.data.lists.files import Locator


class ListLayout(NamedTuple):
    """Where a list's paths are. Columns count from 0, and a path that holds the delimiter counts as one."""

    delimiter: str
    locator: Locator
    path_column: int
    width: int
    has_suffixes: bool
    first_line: int = 1
    header: tuple[str, ...] = ()
    label_is_phrase: bool = False  # As in `a.png golden retriever`: all that follows the path is one field.

    def columns(self, line: str, fields: list[str]) -> list[str]:
        """A row's fields, with a path that the delimiter cut up made whole again."""
        start = self.path_column
        if self.has_suffixes and self.delimiter != "\t" and start < len(fields):
            end = start + max(0, len(fields) - self.width)
            if not is_image_name(fields[end]):
                end = first_image(fields, start, default=end)
            if end > start:
                return [*fields[:start], _as_written(line, fields, start, end, self.delimiter), *fields[end + 1 :]]
        return fields


class Row(NamedTuple):
    """A sampled line, and the file that its path leads to."""

    line: int
    columns: list[str]
    path: str
    file: str | None

    @property
    def names_an_image(self) -> bool:
        return self.file is not None or any(map(is_image_name, self.columns))


def first_image(fields: list[str], start: int, default: int) -> int:
    return next((index for index in range(start, len(fields)) if is_image_name(fields[index])), default)


def column_at(columns: Sequence[str], index: int) -> str:
    return columns[index] if index < len(columns) else ""


def _as_written(line: str, fields: list[str], start: int, end: int, delimiter: str) -> str:
    """The stretch of a line that some fields came from, with the spaces that splitting dropped."""
    begin = position = 0
    for index, field in enumerate(fields[: end + 1]):
        position = line.find(field, position)
        if position < 0:  # Its quotes were doubled.
            return delimiter.join(fields[start : end + 1])
        if index == start:
            begin = position
        position += len(field)
    return line[begin:position]
