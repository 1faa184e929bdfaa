"""Step 2 of reading a list: each column's role, from its title and all its cells. Never from its position."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from resrun.data.lists import titles
from resrun.data.lists.names import TRAIN, VAL, meaning
from resrun.data.lists.options import ListOptions
from resrun.data.lists.paths import has_suffix
from resrun.data.lists.problems import Problems, quoted, some
from resrun.data.lists.table import DATE, NUMBER, Table
from resrun.errors import DataError

# As pandas, databases and spreadsheets write it.
MISSING = frozenset({"", "n/a", "#n/a", "nan", "null", "<na>", "#div/0!", "#value!", "#ref!", "#name?", "#num!"})

_BINARY = re.compile(r"(?P<on>\+?0*1([.,]0*)?(e\+?0+)?|true)|(\+?0+|-1)([.,]0*)?(e\+?0+)?|false", re.IGNORECASE)
_MOST_VALUES = 5000  # that are counted in a column
_MOST_GRADES = 20  # more fractions than this are measurements
_MOST_SHOWN = 12


@lru_cache(256)
def is_on(cell: str) -> bool | None:
    """Whether a class's cell holds 1, or else 0 or -1. None if it holds neither."""
    return bool(match["on"]) if (match := _BINARY.fullmatch(unicodedata.normalize("NFKC", cell))) else None


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))


class Column:
    """What a column holds. `values` counts its cells that are not empty, in the order in which they first come."""

    def __init__(self, table: Table, index: int, cells: Counter[str]) -> None:
        self.index, self.name, self.title = index, table.title(index), table.header[index] if table.header else ""
        self.key, self.rows = titles.title_key(self.title), cells.total()
        self.values = Counter({cell: count for cell, count in cells.items() if cell.lower() not in MISSING})
        self.is_numeric = bool(self.values) and all(map(NUMBER.fullmatch, self.values))
        self.is_binary = bool(self.values) and all(is_on(cell) is not None for cell in self.values)
        self.has_fractions = self.is_numeric and not all(_number(cell).is_integer() for cell in self.values)
        self.is_unique = len(self.values) == self.rows
        # With no title, a cell that is only sometimes there may be a second label.
        self.varies = len(self.values if table.header else cells) > 1

    def __str__(self) -> str:
        count = f"{'over ' * (len(self.values) >= _MOST_VALUES)}{len(self.values):,} class{'es' * self.varies}"
        return f"--label-column {quoted(self.name)}: {count}, such as {some(list(self.values)[:3])}"

    @property
    def counts_rows(self) -> bool:
        return self.rows > 2 and any(list(self.values) == [str(n + one) for n in range(self.rows)] for one in (0, 1))

    @property
    def is_no_label(self) -> bool:
        """By a title that says so; or it holds measurements, dates or other files."""
        is_id = self.key != "name" and (titles.ID_TITLE.fullmatch(self.key) or titles.PATH_TITLE.fullmatch(self.key))
        is_titled = titles.NOTES_TITLE.fullmatch(self.key) or titles.BOX_TITLE.fullmatch(self.key)
        if not self.values or is_titled or (is_id and self.is_unique and self.rows > 1):
            return True
        if self.has_fractions:
            return len(self.values) > min(_MOST_GRADES, self.rows / 2)
        return all(has_suffix(cell) or DATE.fullmatch(cell) or "://" in cell for cell in self.values)


@dataclass(frozen=True)
class Roles:
    labels: tuple[int, ...]  # none, if the folders give them
    classes: tuple[str, ...]  # if each of `labels` stands for a class, and holds 1 for its images
    split: int | None
    split_of: dict[str, str]  # for the cells of that column
    holds: int | None  # 0 here says that the row's label is absent
    has_boxes: bool
    group: int | None


def find_roles(table: Table, options: ListOptions) -> Roles:
    every, is_one_hot = _profile(table)
    columns = [each for each in every if not options.ignores(each.name)]
    chosen = _chosen(table, every, options)
    group = next(iter(_named(every, options.group_column or "")), None)
    others = [column for column in columns if column not in chosen and column is not group]
    split, split_of = _find_split(table, others)
    others = [column for column in others if column is not split]
    boxes = [column for column in others if titles.BOX_TITLE.fullmatch(column.key)] or _find_box(table, others)
    labels = chosen or _find_labels(table, others, boxes, options, is_one_hot)
    is_lone_class = options.multi_label and table.header and not any(titles.says_label(c.title) for c in labels)
    are_classes = all(c.is_binary or not c.values for c in labels) and (len(labels) > 1 or is_lone_class)
    are_classes = (are_classes and any(c.values for c in labels)) or _is_roboflow(table)
    for column in labels if are_classes else ():
        if {_number(cell) for cell in column.values if NUMBER.fullmatch(cell)} >= {0, -1}:
            raise DataError(
                f"{table.name}: the column {quoted(column.name)} holds both 0 and -1, so -1 may mean uncertain. "
                "Replace each -1 with 1 or 0"
            )
    classes = tuple(column.title or str(number) for number, column in enumerate(labels)) if are_classes else ()
    holds = None if are_classes else _find_holds(table, [column for column in others if column not in labels])
    split_at, holds_at, group_at = (column.index if column else None for column in (split, holds, group))
    return Roles(tuple(c.index for c in labels), classes, split_at, split_of, holds_at, len(boxes) > 1, group_at)


def _profile(table: Table) -> tuple[list[Column], bool]:
    """The columns beside the paths, and whether the binary ones have a single 1 in each sampled row."""
    counts = {index: Counter[str]() for index in range(table.width) if index != table.path_column}
    rows = table.rows(Problems(table.name))
    while counts and (chunk := [cells for _, cells in islice(rows, 1000)]):
        for index, cells in enumerate(zip(*chunk, strict=False)):
            if index in counts and len(counts[index]) < _MOST_VALUES:
                counts[index].update(cells)
    columns = [Column(table, index, cells) for index, cells in counts.items()]
    binary = [column.index for column in columns if column.is_binary]
    return columns, {sum(bool(is_on(cells[index])) for index in binary) for cells in table.sample} == {1}


def _named(columns: list[Column], wanted: str) -> list[Column]:
    exact = [column for column in columns if column.title == wanted != ""]
    return exact or [c for c in columns if titles.title_key(wanted) in (c.key or None, str(c.index + 1))]


def _chosen(table: Table, columns: list[Column], options: ListOptions) -> list[Column]:
    """By the user, or else by the model's training."""
    for wanted in options.label_column:
        if len(_named(columns, wanted)) != 1:
            header = f"its header is {', '.join(map(repr, table.header))}" if table.header else ""
            header = header or f"it has no header, and the paths are column {table.path_column + 1} of {table.width}"
            raise DataError(f"{table.name} has no single column {wanted!r} of labels for --label-column; {header}")
    if options.label_column:
        return list(dict.fromkeys(_named(columns, wanted)[0] for wanted in options.label_column))
    remembered = [c for name in options.remembered_columns for c in columns if c.name == name and not c.counts_rows]
    return remembered if len(remembered) == len(options.remembered_columns) else []


def _find_split(table: Table, columns: list[Column]) -> tuple[Column | None, dict[str, str]]:
    found = []
    for column in columns:
        is_titled = titles.SPLIT_TITLE.fullmatch(column.key)
        said = {cell: meaning(cell) for cell in column.values}
        split_of = {cell: each.split for cell, each in said.items() if each.split and (is_titled or not each.rest)}
        if column.is_binary and titles.IS_SPLIT_TITLE.fullmatch(column.key):
            own = meaning(column.key.removeprefix("is")).split or TRAIN
            split_of = {cell: own if is_on(cell) else VAL if own == TRAIN else TRAIN for cell in column.values}
            # fastai's `is_valid` marks the few validation images. On most of them, it says that they are sound.
            if column.key != "isvalid" or 2 * sum(n for c, n in column.values.items() if is_on(c)) <= column.rows:
                found.append((column, split_of))
        elif is_titled or len(split_of) == len(said) > 0 or len(set(split_of.values())) > 1:
            is_label = titles.says_label(column.title) and len(split_of) < len(said)
            found += [(column, split_of)] * (bool(column.values) and not is_label)
    if len(found := [each for each in found if each[0].varies] or found[:1]) > 1:
        names = " or ".join(quoted(column.name) for column, _ in found)
        raise DataError(f"{table.name}: the splits could be in column {names}. Leave out all but one, with --ignore")
    return found[0] if found else (None, {})


def _find_box(table: Table, columns: list[Column]) -> list[Column]:
    """With no header to name them: four numbers of one kind in a row, where there is a column besides."""
    numbers = {c.index: c for c in columns if c.is_numeric and not (table.header or (c.is_binary and c.varies))}
    fours = [[numbers[at + step] for step in range(4)] for at in numbers if all(at + n in numbers for n in range(4))]
    fours = [four for four in fours if len({column.has_fractions for column in four}) == 1 and len(columns) > 4]

    def are_corners(four: list[Column]) -> bool:
        boxes = ([cells[column.index] for column in four] for cells in table.sample)
        corners = [list(map(_number, box)) for box in boxes if all(map(NUMBER.fullmatch, box))]
        return all(left <= right and top <= bottom and right + bottom > 2 for left, top, right, bottom in corners)

    def are_varied(four: list[Column]) -> bool:
        """Labels repeat more than coordinates do."""
        fewest = min(len(column.values) for column in columns if column not in four)
        return all(len(column.values) >= max(2 * fewest, min(_MOST_GRADES, column.rows / 2)) for column in four)

    found = (list(filter(evidence, fours)) for evidence in (are_varied, are_corners))
    return next((each[0] for each in found if len(each) == 1), [])


def _find_labels(
    table: Table, columns: list[Column], boxes: list[Column], options: ListOptions, is_one_hot: bool
) -> list[Column]:
    binary, several = [column for column in columns if column.is_binary], options.multi_label
    are_all_binary = all(column.is_binary or not column.values for column in columns)
    # A class may have any name, even `label` or `y`.
    if _is_roboflow(table) or (are_all_binary and len(binary) > (1 if several else 2 if is_one_hot else len(binary))):
        return binary
    has_x = any(column.key == "x" for column in columns)
    candidates = (
        [column for column in columns if column.key in ("label", "labels")]
        or [column for column in columns if titles.says_label(column.title) and not column.is_no_label]
        or [column for column in columns if column.key == "y" and not has_x]
        or _untitled_candidates(table, [column for column in columns if column not in boxes])
    )
    binary = [column for column in candidates if column.is_binary]
    # Notes are filled in now and then.
    filled = [c for c in candidates if c.is_binary or (c.varies and 2 * c.values.total() > c.rows)]
    if len(binary) > (1 if table.header else 2) and filled == binary:
        return binary
    if several and not table.header and len({column.is_numeric for column in candidates}) < 2:
        return candidates
    varying = [column for column in candidates if column.varies]
    if len(candidates := varying or candidates) > 1:
        choices = "".join(f"\n  {column}" for column in candidates[:_MOST_SHOWN])
        raise DataError(
            f"{table.name}: the labels could be in {len(candidates)} columns. Choose one:{choices}\n"
            "Repeat the option to join columns into one label, or to choose columns of 0 and 1 that each are a class."
        )
    return candidates


def _untitled_candidates(table: Table, columns: list[Column]) -> list[Column]:
    candidates = [column for column in columns if not column.is_no_label]
    # pandas leaves its index unnamed, and MXNet's lists are an index, the labels and then the path.
    if table.header or table.path_column == table.width - 1 > 1:
        candidates = [c for c in candidates if c.index or c.title or not (c.is_numeric and c.is_unique)]
    # Glow's `a.png,0`, `b.png,1`, `c.png,2` are labels, though they count up as row numbers do.
    if [column.index for column in candidates] != [table.path_column + 1]:
        candidates = [column for column in candidates if not column.counts_rows]
    about = titles.HOLDS_TITLE, titles.DOUBT_TITLE
    plain = [column for column in candidates if not any(title.fullmatch(column.key) for title in about)]
    return plain if any(not column.is_binary for column in plain) else candidates


def _find_holds(table: Table, columns: list[Column]) -> Column | None:
    """The column that says whether a row's label holds."""
    holds = [c for c in columns if titles.HOLDS_TITLE.fullmatch(c.key) and (c.is_numeric or c.is_binary)]
    unsure = [c for c in holds if not c.is_binary and min(map(_number, c.values)) < 0.5]
    unsure += [c for c in columns if titles.DOUBT_TITLE.fullmatch(c.key) and c.is_binary and c.varies]
    holds = [column for column in holds if column.is_binary]
    for column in unsure + holds[1:]:
        raise DataError(
            f"{table.name}: the column {quoted(column.name)} may say that some rows' labels do not hold. "
            f"Delete those rows, or use every row with --ignore {quoted(column.name)}"
        )
    return holds[0] if holds else None


def _is_roboflow(table: Table) -> bool:
    return table.name.lower().endswith("_classes.csv") and bool(table.header) and table.header[0] == "filename"
