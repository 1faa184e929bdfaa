"""Step 2 of reading a list: each column's role, from its title and all its cells. Never from its position."""

import os
import re
from dataclasses import dataclass

from resrun.data.lists import titles
from resrun.data.lists.columns import MOST_GRADES, Column, columns_of, is_on, number_in
from resrun.data.lists.dataset import NUMBER
from resrun.data.lists.names import TRAIN, VAL, meaning, words_of
from resrun.data.lists.options import ListOptions
from resrun.data.lists.problems import AmbiguityError, quoted
from resrun.data.lists.table import Table
from resrun.errors import DataError

_MOST_SHOWN = 12
_SHORT_SPLITS = {"tr", "va", "te"}


@dataclass(frozen=True)
class Roles:
    labels: tuple[int, ...]  # none, if the folders give them
    classes: tuple[str, ...]  # if each of `labels` stands for a class, and holds 1 for its images
    split: int | None
    split_of: dict[str, str]  # for the cells of that column
    presence: int | None  # 0 here says that the row's label is absent
    has_boxes: bool
    group: int | None


def find_roles(table: Table, options: ListOptions) -> Roles:
    """Each role takes its columns in turn, and leaves the others for the next."""
    every = columns_of(table)
    chosen = _chosen_labels(table, every, options)
    group = next(iter(_columns_called(every, options.group_column or "")), None)
    others = [each for each in every if each not in (*chosen, group) and not options.ignores(each.name)]
    split, split_of = _find_split(table, others, chosen)
    others = [column for column in others if column is not split]
    box = _find_box(table, others)
    others = [column for column in others if column not in box]
    labels = chosen or _find_class_columns(table, others, options) or _find_labels(table, others, options)
    classes = _class_names(table, labels, options)
    presence = None if classes else _find_presence(table, [column for column in others if column not in labels], labels)
    split_at, presence_at, group_at = (column.index if column else None for column in (split, presence, group))
    return Roles(tuple(c.index for c in labels), classes, split_at, split_of, presence_at, len(box) > 1, group_at)


def _columns_called(columns: list[Column], wanted: str) -> list[Column]:
    """The columns with this title, or else with a like title or this number."""
    exact = [column for column in columns if column.title == wanted != ""]
    return exact or [c for c in columns if titles.title_key(wanted) in (c.key or None, str(c.index + 1))]


def _chosen_labels(table: Table, columns: list[Column], options: ListOptions) -> list[Column]:
    """The label columns that the user named, or else those that the model was trained on."""
    for wanted in options.label_column:
        if len(_columns_called(columns, wanted)) != 1:
            header = f"its header is {', '.join(map(repr, table.header))}" if table.header else ""
            header = header or f"it has no header, and the paths are column {table.path_column + 1} of {table.width}"
            raise DataError(f"{table.name} has no single column {wanted!r} of labels for --label-column; {header}")
    if options.label_column:
        return list(dict.fromkeys(_columns_called(columns, wanted)[0] for wanted in options.label_column))
    remembered = [c for name in options.remembered_columns for c in columns if c.name == name and not c.is_row_numbers]
    return remembered if len(remembered) == len(options.remembered_columns) else []


def _find_split(table: Table, columns: list[Column], chosen: list[Column]) -> tuple[Column | None, dict[str, str]]:
    """The column that gives the splits, if any, and the split that each of its cells stands for."""
    found = {}
    for column in columns:
        others = [other for other in (*columns, *chosen) if other is not column]
        split_of = _flagged_splits(column, others) if column.is_binary else None
        if (split_of := split_of or _named_splits(column, others)) is not None:
            found[column] = split_of
    if len(varying := [column for column in found if column.varies]) > 1:
        names = " or ".join(quoted(column.name) for column in varying)
        raise DataError(f"{table.name}: the splits could be in column {names}. Leave out all but one, with --ignore")
    return next(((column, found[column]) for column in varying or found), (None, {}))


def _flagged_splits(column: Column, others: list[Column]) -> dict[str, str] | None:
    """The split of each cell in a column such as `is_test`."""
    if not (title := titles.IN_SPLIT_TITLE.fullmatch(column.key)):
        return None
    own, binary = meaning(title["split"]).split or TRAIN, [other for other in others if other.is_binary]
    # A bare `train` may be a class, and a bare `test` the label.
    is_no_class = _titled_as_labels(others) if len(binary) < 2 else own != TRAIN
    # fastai's `is_valid` marks the few validation images. On most of them, it says that they are sound.
    is_on_most = 2 * sum(count for cell, count in column.values.items() if is_on(cell)) > column.rows
    if not (title["is"] or is_no_class) or (title["split"] == "valid" and (is_on_most or not title["is"])):
        return None
    rest = VAL if own == TRAIN else TRAIN
    return {cell: own if is_on(cell) else rest for cell in (*column.values, "")}


def _named_splits(column: Column, others: list[Column]) -> dict[str, str] | None:
    """The split of each cell that names one, if this is a column of splits. Its other cells are refused by line."""
    said = {cell: meaning(cell) for cell in column.values}
    named = {cell: each.split for cell, each in said.items() if each.split}
    is_hinted = others and titles.MAY_BE_SPLIT_TITLE.fullmatch(column.key) and (named or said.keys() & _SHORT_SPLITS)
    if said and (is_hinted or titles.SPLIT_TITLE.fullmatch(column.key)):
        return named
    plain = {cell: split for cell, split in named.items() if not said[cell].rest}
    has_several = len(set(plain.values())) > 1 and not titles.says_label(column.title)
    return plain if has_several or len(plain) == len(said) > 0 else None


def _find_box(table: Table, columns: list[Column]) -> list[Column]:
    """The columns of a bounding box: by their titles, or with no header four numbers of one kind in a row."""
    titled = [column for column in columns if titles.BOX_TITLE.fullmatch(column.key)]
    has_x = any(column.key == "x" for column in titled)  # without it, `y` is the label
    titled = [column for column in titled if has_x or column.key != "y"]
    if not all(column.is_binary for column in titled):  # as classes such as `top` and `left` are
        return titled
    numbers = {c.index: c for c in columns if c.is_numeric and not (table.header or (c.is_binary and c.varies))}
    fours = [[numbers[at + step] for step in range(4)] for at in numbers if all(at + n in numbers for n in range(4))]
    fours = [four for four in fours if len({column.has_fractions for column in four}) == 1 and len(columns) > 4]

    def are_corners(four: list[Column]) -> bool:
        boxes = ([cells[column.index] for column in four] for cells in table.sample)
        corners = [list(map(number_in, box)) for box in boxes if all(map(NUMBER.fullmatch, box))]
        return all(left <= right and top <= bottom and right + bottom > 2 for left, top, right, bottom in corners)

    def are_varied(four: list[Column]) -> bool:
        """Labels repeat more than coordinates do."""
        fewest = min(len(column.values) for column in columns if column not in four)
        return all(len(column.values) >= max(2 * fewest, min(MOST_GRADES, column.rows / 2)) for column in four)

    found = (list(filter(evidence, fours)) for evidence in (are_varied, are_corners))
    return next((each[0] for each in found if len(each) == 1), [])


def _titled_as_labels(columns: list[Column]) -> list[Column]:
    """Those whose titles say most plainly that they hold labels."""
    return (
        [column for column in columns if re.fullmatch(r"labels?\d*", column.key)]
        or [column for column in columns if titles.says_label(column.title)]
        or [column for column in columns if column.key == "y"]
    )


def _are_one_hot(table: Table, columns: list[Column]) -> bool:
    """Whether these are three or more, and nearly every row has a 1 in exactly one."""
    ones = [sum(bool(is_on(cells[column.index])) for column in columns) for cells in table.sample]
    return len(columns) > 2 and ones.count(1) > 0.9 * len(ones)


def _find_class_columns(table: Table, columns: list[Column], options: ListOptions) -> list[Column]:
    """A column of 0 and 1 for each class, if nothing else could be the label. A class may be called `label`."""
    if _is_roboflow(table):
        return [column for column in columns if column.is_binary]
    titled = [column for column in _titled_as_labels(columns) if column.values]
    candidates = _possible_labels(table, columns)
    binary = [column for column in candidates if column.is_nearly_binary]
    # Notes are filled in now and then.
    rivals = [column for column in candidates if column.varies and 2 * column.values.total() > column.rows]
    if not set(binary).issuperset(rivals + titled) or len(binary) < (2 if table.header or options.multi_label else 3):
        return []
    is_label_with_flags = titled and titled != binary and not (options.multi_label or _are_one_hot(table, binary))
    return [] if is_label_with_flags else binary


def _find_labels(table: Table, columns: list[Column], options: ListOptions) -> list[Column]:
    """One column; or with several labels, a run of like ones; or none, if the folders give the labels."""
    titled, binary = _titled_as_labels(columns), [column for column in columns if column.is_binary]
    if len(titled) > 1 and set(binary).issuperset(titled) and len({words_of(c.title)[0] for c in titled}) == 1:
        return titled  # as pandas' get_dummies names them
    if not titled or (set(binary).issuperset(titled) and _are_one_hot(table, binary)):
        return _choose_untitled(table, _possible_labels(table, columns), options)
    usable = [column for column in titled if column.can_be_classes]
    if not usable and any(column.values for column in titled):
        doubt = f"{quoted(titled[0].name)} seems to hold no classes"
        raise _ambiguity(table, titled + _possible_labels(table, columns), doubt)
    usable = [column for column in usable if column.varies or column.has_gaps] or usable or titled[:1]
    are_numbered = len({column.key.rstrip("0123456789") for column in usable}) == 1
    if len(usable) > 1 and not (options.multi_label and are_numbered):
        raise _ambiguity(table, usable, f"the labels could be in {len(usable)} columns")
    return usable


def _possible_labels(table: Table, columns: list[Column]) -> list[Column]:
    """Those that could hold labels, though no title says so."""

    def is_index(column: Column) -> bool:
        # Glow's `a.png,0`, `b.png,1`, `c.png,2` are labels, though they count up as row numbers do.
        if column.is_row_numbers:
            return len(columns) > 1 or column.index != table.path_column + 1
        # pandas and MXNet put theirs first, with no title.
        is_first = column.index == 0 and not column.title and (bool(table.header) or table.width > 2)
        return is_first and column.is_numeric and column.is_unique

    return [c for c in columns if titles.LIKELY_LABEL_TITLE.fullmatch(c.key) or not (c.is_bookkeeping or is_index(c))]


def _choose_untitled(table: Table, columns: list[Column], options: ListOptions) -> list[Column]:
    """The label among columns whose titles don't say: the only one that varies. Refuses if several do."""
    columns = [column for column in columns if not column.key.endswith("confidence")] or columns
    if options.multi_label and not table.header and len({column.is_numeric for column in columns}) < 2:
        return columns
    # With no title, a cell that is only sometimes there may be a second label.
    varying = [column for column in columns if column.varies or (column.has_gaps and not table.header)]
    columns = [c for c in columns if c in varying or not varying or titles.LIKELY_LABEL_TITLE.fullmatch(c.key)]
    if len(columns) > 1:
        raise _ambiguity(table, columns, f"the labels could be in {len(columns)} columns")
    if columns and _may_be_ids(table, columns[0]):
        name = quoted(columns[0].name)
        raise _ambiguity(table, columns, f"the labels could be column {name}, or with --ignore {name} the folders")
    return columns


def _may_be_ids(table: Table, column: Column) -> bool:
    """Whether it is like ids, while the images lie in folders that could be their classes."""
    is_glow = not table.header and column.index == table.path_column + 1
    is_like_ids = column.is_unique or column.key.endswith("id")
    folders = {os.path.dirname(cells[table.path_column]) for cells in table.sample}
    has_class_folders = 1 < len(folders) < len(column.values) / 2
    return is_like_ids and has_class_folders and not (is_glow or titles.LIKELY_LABEL_TITLE.fullmatch(column.key))


def _ambiguity(table: Table, columns: list[Column], doubt: str) -> AmbiguityError:
    choices = "".join(f"\n  {column}" for column in list(dict.fromkeys(columns))[:_MOST_SHOWN])
    advice = (
        "\nRepeat the option to join columns into one label, or to choose columns of 0 and 1 that each are a class."
    )
    return AmbiguityError(f"{table.name}: {doubt}. Choose one:{choices}{advice * (len(columns) > 1)}")


def _class_names(table: Table, labels: list[Column], options: ListOptions) -> tuple[str, ...]:
    """The classes' names, if each label column stands for a class and holds 0 or 1. Else nothing."""
    filled = [column for column in labels if column.values]
    is_lone_class = options.multi_label and table.header and not any(titles.says_label(c.title) for c in labels)
    are_binary = all(column.is_nearly_binary if len(labels) > 1 else column.is_binary for column in filled)
    if not (_is_roboflow(table) or (filled and are_binary and (len(labels) > 1 or is_lone_class))):
        return ()
    for column in labels:
        if {number_in(cell) for cell in column.values if NUMBER.fullmatch(cell)} >= {0, -1}:
            raise DataError(
                f"{table.name}: the column {quoted(column.name)} holds both 0 and -1, so -1 may mean uncertain. "
                "Replace each -1 with 1 or 0"
            )
    return tuple(column.title or str(number) for number, column in enumerate(labels))


def _find_presence(table: Table, columns: list[Column], labels: list[Column]) -> Column | None:
    """The column that says whether a row's label holds. Refuses one that only may say so."""
    presence = None
    for column in columns:
        is_titled = titles.HOLDS_TITLE.fullmatch(column.key)
        is_about_label = column.key.endswith("confidence") or _titled_as_labels(labels)
        if is_titled and is_about_label and column.is_binary and not (presence or column.has_gaps):
            presence = column
            continue
        is_flag = len(column.values) + column.has_gaps > 1 and (column.is_binary or not column.varies)
        is_low = is_titled and column.is_numeric and min(map(number_in, column.values)) < 0.5
        if is_low or (is_flag and (is_titled or titles.DOUBT_TITLE.fullmatch(column.key))):
            raise DataError(
                f"{table.name}: the column {quoted(column.name)} may say that some rows' labels do not hold. "
                f"Delete those rows, or use every row with --ignore {quoted(column.name)}"
            )
        if is_flag and titles.IN_SPLIT_TITLE.fullmatch(column.key):
            raise DataError(
                f"{table.name}: the column {quoted(column.name)} may give the splits. "
                f"If so, title it is_{column.key}. Or use every row with --ignore {quoted(column.name)}"
            )
    return presence


def _is_roboflow(table: Table) -> bool:
    return table.name.lower().endswith("_classes.csv") and bool(table.header) and table.header[0] == "filename"
