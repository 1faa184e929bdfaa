"""Reading a list of images, a row at a time."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from resrun.data.lists.columns import LabelColumns, find_label_columns, is_marked
from resrun.data.lists.files import SearchingLocator
from resrun.data.lists.layout import column_at
from resrun.data.lists.options import DEFAULT_OPTIONS, ListOptions
from resrun.data.lists.packed import PackedPaths
from resrun.data.lists.problems import Problems, quoted
from resrun.data.lists.sniffing import find_layout
from resrun.data.lists.tags import JOINER, ONE_LABEL, WHOLE
from resrun.data.lists.text import ListText
from resrun.data.lists.unread import unread_images, unread_labels
from resrun.errors import DataError
from resrun.system.text import counted

__all__ = ["ImageList", "ListOptions", "read_paths"]

log = logging.getLogger("resrun")

# The second comes along with a list copied out of Markdown.
_COMMENT_MARKS = ("#", "```")


def read_paths(source: str, options: ListOptions = DEFAULT_OPTIONS) -> Sequence[str]:
    """The images that a list names, in order; `-` is standard input.

    Labels are ignored. A missing file is returned like any other, so that loading reports it by name.
    """
    listing = ImageList(source, options)
    paths = PackedPaths(listing.base)
    for entry in listing.entries():
        paths.append(entry.path)
    listing.finish(len(paths))
    return paths


class ListRow(NamedTuple):
    line: int
    path: str  # Relative to the list's base, unless it is absolute.
    exists: bool
    columns: list[str]


class ImageList:
    """One pass over a list. Bad lines are left out and gathered in `problems`, which `finish` raises."""

    def __init__(self, source: str, options: ListOptions) -> None:
        self._text = ListText(source)
        self._options = options
        self._layout, self._sample = find_layout(self._text, options)
        self._advice: dict[str, None] = {}
        self._lacks_files = False
        self.name = self._text.name
        self.base = self._layout.locator.base
        self.problems = Problems(self.name)

    def entries(self) -> Iterator[ListRow]:
        layout = self._layout
        comments = 0
        for line, text, fields in self._text.rows(layout.delimiter):
            # The header comes again wherever lists were concatenated.
            if line < layout.first_line or (fields and tuple(fields) == layout.header):
                continue
            columns = layout.columns(text, fields or [])
            written = column_at(columns, layout.path_column)
            files = layout.locator.matches(written)
            if not files and text.lstrip().startswith(_COMMENT_MARKS) and fields:
                comments += 1
            elif fields is None:
                self._reject(line, f"a quote is never closed in {quoted(text.strip())}")
            elif not written:
                self._reject(line, f"no path in {quoted(text.strip())}")
            elif len(files) > 1:
                self._reject(line, f"{quoted(written)} could be {' or '.join(map(quoted, files))}")
                if isinstance(layout.locator, SearchingLocator):
                    advice = f"Give each path with its folders. For subfolders as classes, name {self.base or '.'}"
                    self._advice[f"{advice}, with no list in it."] = None
            else:
                yield ListRow(line, files[0] if files else layout.locator.tidy(written), bool(files), columns)
        if comments:
            log.info("%s: skipped %s", self.name, counted(comments, "comment line"))

    def labelled_entries(self) -> Iterator[tuple[ListRow, str]]:
        """The entries whose files exist, each with its label as written."""
        column = find_label_columns(
            self.name, self._layout, self._sample, self._options.label_column, self._options.multi_label
        )
        self._announce_labels(column)
        for entry in self.entries():
            if not entry.exists:
                self._lacks_files = True
                self._reject(entry.line, f"no such file: {quoted(entry.path)}")
            elif (label := self._label(entry, column)) is not None:
                yield entry, label

    def finish(self, count: int) -> None:
        """Raise all that was wrong with a list that gave `count` images."""
        if self._lacks_files:
            folder = os.path.dirname(self.name)
            advice = f"Relative paths were looked up in {os.path.abspath(self.base)}; --root names another folder"
            self._advice[f"{advice}{'' if count else unread_images(folder) + unread_labels(folder)}."] = None
        self.problems.raise_if_any("\n".join(self._advice))
        if not count:
            raise DataError(f"{self.name} lists no images")

    def _announce_labels(self, column: LabelColumns) -> None:
        layout = self._layout
        if column is None:
            advice = " (--label-column takes them from a column)" if layout.width > 1 else ""
            log.warning("%s has no labels, so each image takes the name of its folder%s", self.name, advice)
        elif isinstance(column, dict):
            log.info("%s has a column for each class, and a 1 marks an image's label", self.name)
        elif layout.width > 2 and isinstance(column, int):
            title = column_at(layout.header, column)
            shown = quoted(title) if title else column + 1
            log.info("%s: the labels are column %s (--label-column chooses another)", self.name, shown)

    def _label(self, entry: ListRow, column: LabelColumns) -> str | None:
        layout, columns = self._layout, entry.columns
        first = column.start if isinstance(column, slice) else column
        if layout.label_is_phrase and isinstance(first, int) and first == layout.path_column + 1:
            columns = [*columns[:first], " ".join(columns[first:])]
        width = max(layout.width, column + 1 if isinstance(column, int) else 0)
        if self._options.multi_label and isinstance(column, int) and (len(columns) <= width or column == width - 1):
            column = slice(column, None if column == width - 1 else column + 1)
        if isinstance(column, slice):
            return JOINER.join(WHOLE * (len(columns[column]) > 1) + cell for cell in columns[column])
        if len(columns) > width:
            row = quoted(layout.delimiter.join(columns))
            self._reject(entry.line, f"{len(columns)} fields, where the list has {width}: {row}")
            self._advice[f"If the extra fields are more labels: {ONE_LABEL}"] = None
        elif isinstance(column, dict):
            return self._marked_class(entry, column)
        elif column is None:
            folder = os.path.basename(os.path.dirname(entry.path))
            if folder not in ("", ".", ".."):
                return folder
            self._reject(entry.line, f"{quoted(entry.path)} has no label, and no folder to take one from")
        elif not (label := column_at(columns, column)):
            self._reject(entry.line, f"{quoted(entry.path)} has no label")
        elif "\n" in label:
            self._reject(entry.line, f"the label runs over several lines: {quoted(label)}")
        else:
            return label
        return None

    def _marked_class(self, entry: ListRow, classes: dict[int, str]) -> str | None:
        marks = {name: is_marked(column_at(entry.columns, column)) for column, name in classes.items()}
        marked = [name for name, mark in marks.items() if mark]
        if None in marks.values():
            self._reject(entry.line, f"{quoted(entry.path)} has a value other than 0 or 1 in a class's column")
        elif self._options.multi_label:
            return JOINER.join(WHOLE + name for name in marked)
        elif len(marked) == 1:
            return marked[0]
        else:
            labels = f"{len(marked)} labels: {quoted(', '.join(marked))}" if marked else "no label"
            self._reject(entry.line, f"{quoted(entry.path)} has {labels}")
            self._advice[f"{ONE_LABEL} --label-column takes one column, for the classes 0 and 1."] = None
        return None

    def _reject(self, line: int, cause: str) -> None:
        self.problems.add(f"line {line}", cause)
