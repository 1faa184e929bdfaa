"""Step 1 of reading a list: a rectangular table, with its header and its column of paths."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from resrun.data.lists.dataset import NUMBER
from resrun.data.lists.names import meaning
from resrun.data.lists.options import ListOptions
from resrun.data.lists.paths import Reading, SampledRow, find_paths
from resrun.data.lists.problems import AmbiguityError, Problems, quoted
from resrun.data.lists.sheets import texts_of
from resrun.data.lists.text import ListText
from resrun.data.lists.titles import PATH_TITLE, is_known_title, says_label, title_key
from resrun.errors import DataError

DATE = re.compile(r"(\d{4}[-/:]\d\d[-/:]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]\d\d?:[\d:.+Z -]+)?")
# The second comes along with a list copied out of Markdown.
_COMMENT_MARKS = "#", "```"


class Table:
    """Columns count from 0. The header gives the width; with no header, the usual row does."""

    unit = "line"  # what a message calls a row

    def __init__(self, text: ListText, reading: Reading, options: ListOptions) -> None:
        self.name, self.text, self.reading, self.path_column = text.name, text, reading, reading.column
        self.sample = [row.cells for row in reading.rows if row.names_an_image]
        quoted_lines = sum(line.strip()[:1] + line.strip()[-1:] == '""' for _, line in text.sample)
        self._by_spaces = reading.delimiter == " " and quoted_lines < len(self.sample)  # which may be inside a cell
        lengths = Counter(len(cells) for cells in self.sample if any(cells[self.path_column + 1 :]))
        self.width = max(lengths, key=lambda length: (lengths[length], -length), default=self.path_column + 1)
        above = list(takewhile(lambda row: not _is_entry(row, reading), reading.rows))
        named_columns = *options.label_column, options.path_column
        header = self._find_header(above, {title_key(name or "") for name in named_columns})
        above = above[: above.index(header) + 1] if header and not reading.has_suffixes else above  # missing ids
        self._first_line = above[-1].line + 1 if above else 0
        self.titles_skipped = [row for row in above if row is not header]
        self._header_cells = header.cells if header else None
        self.header = self._aligned_titles(header.cells) if header else ()
        self.width = max(len(self.header) or self.width, self.path_column + 1)
        self._phrase = self._find_phrase(options) if self._by_spaces else None
        if self._phrase:
            self.width = self._phrase[0] + 1 + self._phrase[1]
        self.sample = [self._fitted_to_width(cells) for cells in self.sample]

    def rows(self, problems: Problems) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells. A short row is padded, and a long one is left to the caller."""
        reading, width = self.reading, self.width
        for line, text, fields in self.text.rows(reading.delimiter):
            # The header comes again wherever lists were concatenated.
            if line < self._first_line or (fields and fields == self._header_cells):
                continue
            cells = reading.cells(text, fields or [])
            path = cells[self.path_column] if self.path_column < len(cells) else ""
            if fields is None:
                problems.add(line, f"a quote is never closed in {quoted(text.strip())}")
            elif text.lstrip().startswith(_COMMENT_MARKS) and not reading.locator.matches(path):
                continue
            elif not path:
                problems.add(line, f"no path in {quoted(text.strip())}")
            elif len(cells) == width and (cells[-1] or not self._by_spaces):
                yield line, cells
            elif self._by_spaces and not self._phrase and self.path_column + 1 < len(_trimmed(cells)) < width:
                problems.add(line, f"a field is missing, and spaces cannot show which: {quoted(text.strip())}")
            else:
                yield line, self._fitted_to_width(cells)

    def title(self, column: int) -> str:
        """For messages, and for a model to remember."""
        return (self.header[column] if self.header else "") or str(column + 1)

    def _fitted_to_width(self, cells: list[str]) -> list[str]:
        """A row with a label of several words joined into one cell, and padded with empty cells."""
        cells = _trimmed(cells)
        if self._phrase and len(cells) > self.width:
            start, end = self._phrase[0], len(cells) - self._phrase[1]
            cells = [*cells[:start], " ".join(cells[start:end]), *cells[end:]]
        return cells + [""] * (self.width - len(cells))

    def _find_header(self, above: list[SampledRow], wanted: set[str]) -> SampledRow | None:
        """Of the rows above the first entry, the one that fits the table and has the most known titles."""
        lengths = {len(_trimmed(cells)) for cells in self.sample}

        def known_titles(row: SampledRow) -> int:
            return sum(is_known_title(cell) or title_key(cell) in wanted - {""} for cell in row.cells if cell)

        def can_be_header(row: SampledRow) -> bool:
            titles = _trimmed(self._aligned_titles(row.cells))
            is_named = PATH_TITLE.fullmatch(title_key(row.path)) is not None
            if not self._by_spaces:
                is_wide = len(self._aligned_titles(row.cells)) >= max(lengths, default=0)
                is_wide = is_wide or (is_named and self.reading.delimiter != " ")
                return (len(titles) > 1 or self.width == 1) and is_wide
            # Any title splits at spaces, so there a header must show more.
            is_named = is_named or any(says_label(title) for at, title in enumerate(titles) if at != self.path_column)
            is_comment = row.cells[0].startswith("#") and len(titles) > max(lengths, default=0) > 2
            if is_comment or row.cells[0].endswith(":"):
                return False
            if len(titles) in lengths:
                return is_named or self._has_class_columns or known_titles(row) > 1
            return is_named and known_titles(row) > 1

        return max(filter(can_be_header, above), key=lambda row: (known_titles(row), row.line), default=None)

    def _aligned_titles(self, titles: list[str]) -> tuple[str, ...]:
        """The titles, shifted if the first column has none: R omits that of its row numbers, and CelebA of paths."""
        if self._by_spaces:
            titles = _trimmed(titles[1:] if titles[:2] == ["file", "name"] else titles)
        keys = dict(enumerate(map(title_key, titles)))
        at_path, before_path = keys.get(self.path_column, ""), keys.get(self.path_column - 1, "")
        is_short = max((len(_trimmed(cells)) for cells in self.sample), default=0) == len(titles) + 1
        is_shifted = (self._has_class_columns and len(titles) > 1) or PATH_TITLE.fullmatch(before_path)
        return ("", *titles) if is_short and is_shifted and not PATH_TITLE.fullmatch(at_path) else tuple(titles)

    @property
    def _has_class_columns(self) -> bool:
        """Whether each row is a path, and then 1, 0 or -1 for each of several classes."""
        cells = {cell for row in self.sample for cell in row[1:]}
        return not self.path_column and self.width > 2 and cells <= {"", "0", "1", "-1"}

    def _find_phrase(self, options: ListOptions) -> tuple[int, int] | None:
        """Between spaces, the column that may hold several words, and how many columns follow it.

        Columns of numbers, dates or splits stand alone. The words between them are one label, as in `a.png great dane`.
        """
        start = self.path_column + 1
        tails = [tail for cells in self.sample if (tail := _trimmed(cells)[start:])]
        if self.header or not tails or any(" " in cell or not cell for tail in tails for cell in tail):  # or has quotes
            return (start, 0) if len(self.header) == start + 1 else None
        shortest, is_even = min(map(len, tails)), len(set(map(len, tails))) == 1

        def stands_alone(at: int) -> bool:
            cells = {tail[at] for tail in tails}
            are_figures = all(NUMBER.fullmatch(cell) or DATE.fullmatch(cell) for cell in cells)
            return are_figures or all(meaning(cell).is_structural for cell in cells)

        before = len(list(takewhile(stands_alone, range(shortest))))
        after = len(list(takewhile(stands_alone, range(-1, -shortest - 1, -1))))
        if before + after >= shortest:  # some row has no words
            return None if is_even and shortest > 1 else (start, 0)
        words = {tuple(tail[before : len(tail) - after]) for tail in tails}
        if before + after == 1 and not options.label_column and _is_number_in_name(tails, 0 if before else -1):
            return start, 0
        # Columns combine freely, so there are at least as many phrases as words.
        combine = len(words) > 1 and len(words) >= sum(len(set(each)) for each in zip(*words, strict=False))
        is_columns = is_even and shortest - before - after > 1 and not options.multi_label
        return None if is_columns and (combine or options.label_column) else (start + before, after)


def parse_table(source: str, options: ListOptions, piped: bytes | None = None) -> Table:
    """The table in a list, or in the sheet of a workbook that names images. `-` is standard input."""
    texts = [
        text for text in texts_of(source, piped) if text.sample and not (text.sheet and options.ignores(text.sheet))
    ]
    if not texts:
        raise DataError(f"{'standard input' if source == '-' else source} lists no images")
    tables = [Table(text, find_paths(text, options), options) for text in texts]
    if len(finding := [table for table in tables if table.reading.found]) > 1:
        sheets = " and ".join(quoted(table.text.sheet) for table in finding)
        raise AmbiguityError(f"{source}: the sheets {sheets} name images. Leave out all but one, with --ignore SHEET")
    return (finding or tables)[0]


def _trimmed(cells: list[str] | tuple[str, ...]) -> list[str]:
    """Without the empty cells at the end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return list(cells[:end])


def _is_number_in_name(tails: list[list[str]], at: int) -> bool:
    """As in `grade 1`, `10 euro` and `Boeing 737`: the numbers repeat, and each always has the same words."""
    numbers, names = {tail[at] for tail in tails}, set(map(tuple, tails))
    has_one_word = at == -1 and len({name[:-1] for name in names}) == 1
    are_classes = 1 < len(numbers) == len(names) <= len(tails) / 3
    return all(map(NUMBER.fullmatch, numbers)) and (has_one_word or (are_classes and all(map(str.isdecimal, numbers))))


def _is_entry(row: SampledRow, reading: Reading) -> bool:
    """Whether a row near the top is an entry, perhaps a faulty one, that must not be dropped as a title."""
    cells = [cell for cell in row.cells if cell]
    if row.names_an_image:
        return True
    if is_known_title(row.path) or cells == [str(number) for number in range(len(cells))]:  # as pandas heads columns
        return False
    is_like_found_row = any(other.cells[1:] == row.cells[1:] for other in reading.rows if other.file)
    if any(map(says_label, cells)) and not is_like_found_row:
        return False
    if re.fullmatch(r"\S+\.\w{2,5}" if reading.has_suffixes else r"\S*\d\S*", row.path):
        return len(cells) > 1 or all(len(_trimmed(other.cells)) == 1 for other in reading.rows)
    others = (other.cells for other in reading.rows if other.names_an_image)
    return len(cells) > 1 and any(len(other) == len(row.cells) and _trimmed(other)[-1] == cells[-1] for other in others)
