"""What each of a table's columns holds, from its title and its cells."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from itertools import islice
from operator import itemgetter

from resrun.data.lists import titles
from resrun.data.lists.dataset import NUMBER, missing_among
from resrun.data.lists.names import has_suffix
from resrun.data.lists.problems import Problems, quoted, quoted_list
from resrun.data.lists.table import DATE, Table

MOST_GRADES = 20  # more fractions than this are measurements
_MOST_VALUES = 5000  # that are counted in a column
_ROWS_FOR_A_SLIP = 20
_ON = re.compile(r"\+?0*1([.,]0*)?(e\+?0+)?|true|yes|y")
_OFF = re.compile(r"(\+?0+|-1)([.,]0*)?(e\+?0+)?|false|no|n")
_CHECKSUM_OR_CAPTION = re.compile(r"[0-9a-f]{32,}|(?=(\S+ ){4})(.* )?(an?|the|of|in|on|with) .*", re.IGNORECASE)


@lru_cache(256)
def is_on(cell: str) -> bool | None:
    """Whether a cell says 1 or yes, or else 0, -1 or no. None if it says neither."""
    cell = unicodedata.normalize("NFKC", cell).lower()
    return True if _ON.fullmatch(cell) else False if _OFF.fullmatch(cell) else None


def number_in(cell: str) -> float:
    return float(cell.replace(",", "."))


class Column:
    """`values` counts its cells that are not missing, in the order in which they first come."""

    def __init__(self, table: Table, index: int, cells: Counter[str]) -> None:
        self.index, self.name, self.title = index, table.title(index), table.header[index] if table.header else ""
        self.key, self.rows = titles.title_key(self.title), cells.total()
        missing = missing_among(cells)
        self.values = Counter({cell: count for cell, count in cells.items() if cell not in missing})
        self.has_gaps = bool(self.values and missing)
        self.varies = len(self.values) > 1
        self.is_unique = len(self.values) > 0.9 * self.rows  # a few repeats change nothing
        self.is_numeric = bool(self.values) and all(map(NUMBER.fullmatch, self.values))
        self.has_fractions = self.is_numeric and not all(number_in(cell).is_integer() for cell in self.values)
        slips = sum(count for cell, count in self.values.items() if is_on(cell) is None)
        self.is_binary = bool(self.values) and not slips
        self.is_nearly_binary = self.is_binary or (slips == 1 and self.values.total() >= _ROWS_FOR_A_SLIP)

    def __str__(self) -> str:
        count = f"{'over ' * (len(self.values) >= _MOST_VALUES)}{len(self.values):,} class{'es' * self.varies}"
        found = f"{count}, such as {quoted_list(list(self.values)[:3])}" if self.values else "empty"
        return f"--label-column {quoted(self.name)}: {found}"

    @property
    def is_row_numbers(self) -> bool:
        return self.rows > 2 and any(list(self.values) == [str(n + one) for n in range(self.rows)] for one in (0, 1))

    @property
    def can_be_classes(self) -> bool:
        """False if it is empty, or holds measurements or the names of other files."""
        if self.has_fractions:
            are_codes = titles.says_label(self.title) and "target" not in self.key  # as road signs have
            return len(self.values) <= self.rows / 2 and (are_codes or len(self.values) <= MOST_GRADES)
        return not all(has_suffix(cell) or "://" in cell for cell in self.values)

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it holds ids, notes, dates or the like, if its title does not say that it holds labels."""
        if self.is_unique and self.rows > 1:
            is_titled = self.key != "name" and titles.ONE_FOR_EACH_TITLE.fullmatch(self.key)
            if is_titled or (self.rows > 2 and all(map(_CHECKSUM_OR_CAPTION.fullmatch, self.values))):
                return True
        if self.is_binary:  # a class may be called `no` or `date`
            return bool(titles.FOLD_TITLE.fullmatch(self.key))
        is_dates = all(map(DATE.fullmatch, self.values))
        return is_dates or not self.can_be_classes or bool(titles.NOTES_TITLE.fullmatch(self.key))


def columns_of(table: Table) -> list[Column]:
    """Every column but that of the paths, with its cells counted."""
    counts = {index: Counter[str]() for index in range(table.width) if index != table.path_column}
    rows = table.rows(Problems(table.name))
    while counts and (chunk := [cells for _, cells in islice(rows, 1000)]):
        for index, count in counts.items():
            if len(count) < _MOST_VALUES:
                count.update(map(itemgetter(index), chunk))
    return [Column(table, index, cells) for index, cells in counts.items()]
