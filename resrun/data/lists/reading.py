"""From a list's table and its columns' roles to a data set."""

import logging
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache, lru_cache, partial
from itertools import takewhile

from resrun.data.lists.checks import clean_rows
from resrun.data.lists.columns import is_on
from resrun.data.lists.dataset import JOINER, WHOLE, Dataset, missing_among, plain_label
from resrun.data.lists.folders import class_folders_in
from resrun.data.lists.locating import SearchingLocator
from resrun.data.lists.names import OTHER_SPLIT_HINT, TRAIN, advice_on_unread, meaning, split_in, stem_of
from resrun.data.lists.options import DEFAULT_OPTIONS, ListOptions
from resrun.data.lists.packed import Coded, PackedPaths, Picked
from resrun.data.lists.problems import Problems, quoted, quoted_list
from resrun.data.lists.roles import Roles
from resrun.data.lists.table import Table, parse_table
from resrun.data.lists.tags import ONE_LABEL, names_in_cells
from resrun.errors import DataError

log = logging.getLogger("resrun")

# What Cyrillic, Greek, Chinese or UTF-8 looks like when it is decoded as Windows-1252.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{3}|^[^a-zA-Z]*[^\0-\x7f]{2}[^a-zA-Z]*$|[ÂÃ][^\0-\x7f]")
_UNLABELLED = "N/A"
_MOST_CACHED = 1024


def read_paths(source: str, options: ListOptions = DEFAULT_OPTIONS, piped: bytes | None = None) -> Sequence[str]:
    """The images that a list names, in order; `-` is standard input, whose text may be given as `piped`.

    Labels are ignored. A missing file is returned like any other, so that loading reports it by name.
    """
    _log_table(table := parse_table(source, options, piped))
    return paths_in(table)


def paths_in(table: Table, must_exist: bool = False) -> Sequence[str]:
    paths = PackedPaths(table.reading.locator.base)
    for _, _, file in _rows_with_files(table, Problems(table.name, table.unit), must_exist):
        paths.append(file)
    return paths


def read_list(table: Table, roles: Roles, options: ListOptions, missing: Set[str] | None = None) -> Dataset:
    """The images and labels of a table. One DataError reports all missing files and bad lines.

    `missing` are the cells that stand for no label, if those are known.
    """
    problems, base = Problems(table.name, table.unit), table.reading.locator.base
    _log_table(table)
    _log_roles(table, roles)
    paths, cells_read, splits, lines, hashes = PackedPaths(base), Coded(), Coded(), array("I"), array("q")
    groups, label_of = Coded(), _label_reader(table, roles, options, problems)
    for line, cells, file in _rows_with_files(table, problems, must_exist=True):
        paths.append(file)
        cells_read.append(label_of(line, cells, file))
        lines.append(line)
        hashes.append(hash(file))
        if roles.group is not None:
            groups.append(cells[roles.group])
        if roles.split is not None:
            splits.append(roles.split_of.get(cells[roles.split], ""))
            if cells[roles.split] not in roles.split_of:
                column = quoted(table.title(roles.split))
                advice = f"Write train, val or test in column {column}, or use every row with --ignore {column}."
                problems.add(line, f"{quoted(cells[roles.split])} is no split", advice)
    if table.text.encoding == "cp1252" and (odd := next(filter(_NOT_WESTERN.search, cells_read.distinct), None)):
        raise DataError(
            f"{table.name} is not UTF-8, and in Windows-1252 it has the label {quoted(odd)}. Save it as UTF-8"
        )
    missing = missing_among(cells_read.distinct) if missing is None else missing
    texts, had_boxes = names_in_cells(cells_read.distinct, missing, options)
    names = [plain_label(text) for text in texts]
    # Among several labels, an empty cell is an image that has none.
    missing = (set(map(plain_label, missing)) | {""}).intersection(names) - ({""} if options.multi_label else set())
    labels = Picked(names, cells_read.codes)
    if roles.split is None:
        splits = _splits_by_folder(table, paths, names)
    is_remembered = options.label_column or (table.header and not roles.classes)
    columns = tuple(map(table.title, roles.labels)) if is_remembered else ()
    several_splits = splits if len(splits.distinct) > 1 else None
    dataset = Dataset(
        table.name, paths, labels, lines, several_splits, options, columns, groups=groups or None, unit=table.unit
    )
    return clean_rows(dataset, hashes, missing, has_boxes=had_boxes or roles.has_boxes or roles.presence is not None)


def _splits_by_folder(table: Table, paths: PackedPaths, labels: list[str]) -> Coded:
    """Each row's split, if one list runs over `train/` and another split's folder. Else it is empty."""
    sampled = {folder for file in table.reading.found for folder in file.split(os.sep)[:-1]}
    has_training = any(split_in([folder]) == TRAIN for folder in sampled)
    # A list that is named for a split has chosen its images.
    if meaning(stem_of(table.name)).split or not (has_training and paths.may_hold(OTHER_SPLIT_HINT)):
        return Coded()
    places = Coded(map(os.path.dirname, paths))
    folders = [place.split(os.sep) for place in places.distinct]
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))
    split_of = [split_in(own[shared:]) for own in folders]
    are_classes = None in split_of and split_in(labels)  # such as `car` and `train`
    if set(split_of) - {None} > {TRAIN} and not are_classes:
        log.info("%s: its folders give the splits. A list named train.csv is trained on whole", table.name)
        return Coded(split_of[code] or TRAIN for code in places.codes)
    return Coded()


def _rows_with_files(table: Table, problems: Problems, must_exist: bool) -> Iterator[tuple[int, list[str], str]]:
    """Each row's line, cells and file, relative to the list's base. At the end it raises all `problems`."""
    locator, line = table.reading.locator, None
    where = f"Relative paths were looked up in {os.path.abspath(locator.base)}; --root names another folder."
    if must_exist and table.reading.rows and not table.reading.found:
        where += advice_on_unread(os.path.dirname(table.name))
    for line, cells in table.rows(problems):
        if len(found := locator.matches(written := cells[table.path_column])) > 1:
            advice = f"Give each path in full. For subfolders as classes, name their folder with --ignore {table.name}"
            problems.add(line, f"{quoted(written)} could be {' or '.join(map(quoted, found))}", advice)
        elif found or not must_exist:
            yield line, cells, found[0] if found else locator.normalized(written)
        else:
            problems.add(line, f"no such file: {quoted(locator.normalized(written))}", where)
    problems.raise_if_any()
    if line is None:
        raise DataError(f"{table.name} lists no images")


def _label_reader(
    table: Table, roles: Roles, options: ListOptions, problems: Problems
) -> Callable[[int, list[str], str], str]:
    """The function that gives a row's label as written, from its line, cells and file. Empty is no label."""
    multi_label, skips_extra_cells = options.multi_label, options.label_column and not table.header
    reads_extra_cells = multi_label and not roles.classes and table.width - 1 in (*roles.labels, table.path_column)
    folder_class = cache(_class_in_path)
    is_given = lru_cache(_MOST_CACHED)(lambda cell: not missing_among([cell]))
    read_classes = lru_cache(_MOST_CACHED)(partial(_read_classes, roles.classes, multi_label))

    def label_of(line: int, cells: list[str], file: str) -> str:
        if len(cells) > table.width and not (reads_extra_cells or skips_extra_cells):
            row = quoted(table.reading.delimiter.join(cells))
            advice = "Put quotes round a cell that holds the separator. If the extra fields are notes, give "
            advice += f"{'them a title' if table.header else '--label-column'}. If they are more labels: {ONE_LABEL}"
            problems.add(line, f"{len(cells)} fields, where the list has {table.width}: {row}", advice)
        if roles.classes:
            label, fault, advice = read_classes(*[cells[column] for column in roles.labels])
            if fault:
                problems.add(line, f"{quoted(file)} has {fault}", advice)
            return label
        if roles.presence is not None and is_on(cells[roles.presence]) is False:
            return ""
        values = [cells[column] for column in roles.labels]
        if reads_extra_cells:
            values += cells[table.width :]
        if len(values) == 1:
            if "\n" in values[0]:
                problems.add(line, f"the label runs over several lines: {quoted(values[0])}")
            return values[0]
        if values:
            values = list(filter(is_given, values))
            prefix = WHOLE if len(values) > 1 else ""
            return JOINER.join(prefix + value for value in values) if multi_label else " ".join(values)
        if not (folder := folder_class(os.path.dirname(file))):
            advice = "--label-column takes the labels from a column." * (table.width > 1)
            problems.add(line, f"{quoted(file)} has no label, and no folder to take one from", advice)
        return WHOLE * multi_label + folder

    return label_of


def _class_in_path(folder: str) -> str:
    """The innermost folder that could be a class. Only where nothing else can be, a year or `photos` is the class."""
    names = class_folders_in(folder.split(os.sep))
    return names[-1] if names else os.path.basename(folder).strip(".")


def _read_classes(classes: Sequence[str], multi_label: bool, *cells: str) -> tuple[str, str, str]:
    """The label that a row's class cells give; or else their fault, and advice on it."""
    if not any(cells):
        return "", "", ""
    if odd := [cell for cell in cells if cell and is_on(cell) is None]:
        if missing_among(cells) == set(cells):
            return _UNLABELLED, "", ""
        return "", f"a value other than 0 or 1: {quoted_list(odd)}", "Write 0 or 1 in each class's cell."
    names = [name for name, cell in zip(classes, cells, strict=True) if is_on(cell)]
    if multi_label:
        return JOINER.join(WHOLE + name for name in names), "", ""
    if len(names) == 1:
        return names[0], "", ""
    advice = f"{ONE_LABEL} --label-column takes one column, for the classes 0 and 1."
    return "", f"the labels {quoted_list(names)}" if names else "no label", advice


def _log_table(table: Table) -> None:
    name, locator = table.name, table.reading.locator
    if table.text.encoding == "cp1252":
        log.info("%s is not UTF-8, so it is read as Windows-1252", name)
    for row in table.titles_skipped:
        log.info("%s: line %d is taken as a title: %r", name, row.line, " ".join(row.cells)[:80])
    if isinstance(locator, SearchingLocator):
        log.info("%s: its images are found by name below %s", name, locator.base or ".")
    elif locator.base not in ("", os.path.dirname(name)):
        log.info("%s: its images are in %s (--root chooses another folder)", name, locator.base)


def _log_roles(table: Table, roles: Roles) -> None:
    if roles.classes:
        log.info("%s has a column for each class, with 1 for its images: %s", table.name, quoted_list(roles.classes))
    elif not roles.labels:
        log.info("%s has no labels, so each image takes the name of its folder", table.name)
    elif table.width > 2:
        columns = quoted_list([table.title(column) for column in roles.labels])
        log.info("%s: the labels are in column %s (--label-column chooses another)", table.name, columns)
    for column, role in (roles.split, "gives the splits"), (roles.presence, "is 0 where a label is absent"):
        if column is not None:
            log.info("%s: column %s %s (--ignore leaves it out)", table.name, quoted(table.title(column)), role)
