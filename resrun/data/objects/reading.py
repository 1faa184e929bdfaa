"""From a Python object to its data sets."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from resrun.data.lists import titles
from resrun.data.lists.dataset import Dataset
from resrun.data.lists.layouts import Source, Sources
from resrun.data.lists.names import TRAIN
from resrun.data.lists.options import DEFAULT_OPTIONS, NO_SEPARATOR, ListOptions
from resrun.data.lists.problems import NoLabelsError, quoted_list
from resrun.data.lists.reading import paths_in, read_list
from resrun.data.lists.roles import Roles, find_roles
from resrun.data.objects.arrow import UNLABELLED
from resrun.data.objects.kinds import rows_of, splits_of
from resrun.data.objects.rows import KINDS
from resrun.data.objects.table import RowNames, RowTable
from resrun.errors import UsageError

Progress = Callable[[str, Iterable[Any], int], Generator[Any, None, None]]  # as `Observer.over`

_PAIR_ROLES = Roles((1,), (), None, {}, None, False, None)


class Objects:
    """A Python object, and the argument that it was given as. Each split is scanned once, when it is first needed."""

    def __init__(self, value: Any, name: str, over: Progress) -> None:
        self.name, self._splits, self._over = name, splits_of(value, name), over
        self._tables: dict[str, RowTable] = {}

    def sources(self, options: ListOptions) -> Sources:
        names = {
            split: name for split, (name, _) in self._splits.items() if split == TRAIN or not options.ignores(name)
        }
        return {split: Source(name, partial(self._read, split, options)) for split, name in names.items()}

    def images(self, options: ListOptions = DEFAULT_OPTIONS, must_exist: bool = True) -> Sequence[str]:
        """Every row's image, whatever its label."""
        if len(self._splits) > 1:
            raise UsageError(
                f"{self.name} has several splits. Give one, such as {next(iter(self._splits.values()))[0]}"
            )
        table = self._table(next(iter(self._splits), TRAIN), options)
        return RowNames(table, paths := paths_in(table, must_exist), range(len(paths)))

    def _table(self, split: str, options: ListOptions) -> RowTable:
        if split not in self._tables:
            name, value = self._splits[split]
            source = rows_of(value, name, options)
            with closing(self._over(f"reading {name}", source.scan(), source.count or 0)) as scanned:
                self._tables[split] = RowTable(source, scanned, options)
        return self._tables[split]

    def _read(self, split: str, options: ListOptions) -> Dataset:
        table = self._table(split, options)
        source = table.source
        if not source.is_titled and table.width < 2:
            raise NoLabelsError(f"{table.name} has images, but no labels. {KINDS}")
        roles = find_roles(table, _with_class_label(table, options)) if source.is_titled else _PAIR_ROLES
        if not roles.labels and table.in_memory.any():
            raise NoLabelsError(
                f"{table.name} has no column of labels; it has {quoted_list(table.header)}. label_column chooses one"
            )
        declared = source.class_labels.get(roles.labels[0]) if len(roles.labels) == 1 else None
        if declared and not declared.holds_lists:  # each name is one class
            dataset = read_list(table, roles, replace(options, tag_separator=NO_SEPARATOR), missing={UNLABELLED})
        else:
            dataset = read_list(table, roles, options)
        assert dataset.lines is not None
        columns = dataset.columns if source.is_titled else ()
        paths, names = RowNames(table, dataset.paths, dataset.lines), declared.names if declared else ()
        return replace(dataset, paths=paths, columns=columns, declared_classes=names)


def _with_class_label(table: RowTable, options: ListOptions) -> ListOptions:
    """A Dataset's only ClassLabel is its label, unless another column's title says so more plainly."""
    usable = [title for title in table.header if not options.ignores(title) and title != options.group_column]
    declared = [table.header[at] for at in table.source.class_labels]
    declared = [
        title for title in declared if title in usable and not titles.SPLIT_TITLE.fullmatch(titles.title_key(title))
    ]
    titled = [title for title in usable if titles.title_key(title) in ("label", "labels")]
    titled = titled or list(filter(titles.says_label, usable)) or declared
    is_remembered = options.remembered_columns and set(options.remembered_columns) <= set(table.header)
    if is_remembered or len(declared) != 1 or declared[0] not in titled:
        return options
    return replace(options, remembered_columns=(declared[0],))
