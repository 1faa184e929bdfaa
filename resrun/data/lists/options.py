"""The user's say in how a data set is read."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Literal, get_args

from typer import Option

from resrun.errors import UsageError, checked_count

_option = partial(Option, rich_help_panel="Data set")
Root = Annotated[str | None, _option(metavar="DIR", help="The folder that a list's paths start from.")]
PathColumn = Annotated[str | None, _option(metavar="COLUMN", help="The column of paths: a title, or 1, 2...")]
LabelOrder = Literal["as-written", "minus-1", "plus-1", "text"]
LABEL_ORDERS = get_args(LabelOrder)
NO_SEPARATOR = "none"


@dataclass(frozen=True)
class ListOptions:
    """What to use in place of the reader's own findings. A column is a header's name, or a number from 1."""

    label_column: Annotated[
        list[str], _option(metavar="COLUMN", help="The column of labels. Repeat it for a column per class.")
    ] = None  # type: ignore[assignment]  # until __post_init__
    path_column: PathColumn = None
    root: Root = None
    class_level: Annotated[int | None, _option(min=1, help="The level of nested folders that has the classes.")] = None
    ignore: Annotated[
        list[str] | None, _option(metavar="NAME", help="A file, folder, column or sheet to leave out. Repeatable.")
    ] = None
    tag_separator: Annotated[
        str | None, _option(metavar="TEXT", help="What separates the tags in a label; none keeps it whole.")
    ] = None
    label_order: Annotated[
        LabelOrder | None, _option(help="How integers map to class indices: as-written, minus-1, plus-1 or text.")
    ] = None
    group_column: Annotated[
        str | None, _option(metavar="COLUMN", help="Rows with the same value stay on one side of the hold-out.")
    ] = None
    corrections: Annotated[
        str | None, _option(metavar="FILE.csv", help="Rows of path,label to apply. An empty label drops the image.")
    ] = None
    multi_label: bool = False
    remembered_columns: tuple[str, ...] = ()  # the label columns that the model remembers

    def __post_init__(self) -> None:
        for name in "root", "corrections":
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise UsageError(f"{name} must be a path, not a {type(path).__name__}")
            object.__setattr__(self, name, path and os.fspath(path))
        for name in "label_column", "ignore":
            given = getattr(self, name)
            values = given if isinstance(given, list | tuple) else [] if given is None else [given]
            object.__setattr__(self, name, list(map(str, values)))
        columns = [("--path-column", self.path_column), *(("--label-column", name) for name in self.label_column)]
        for flag, column in columns:
            if column is not None and (not column.strip() or (column.lstrip("-").isdecimal() and int(column) < 1)):
                raise UsageError(f"{flag} takes a header's name or a number from 1, not {column!r}")
        if self.class_level is not None:
            checked_count("class_level", self.class_level)
        if self.label_order not in (None, *LABEL_ORDERS):
            raise UsageError(f"label_order must be one of {', '.join(LABEL_ORDERS)}, not {self.label_order!r}")
        if self.tag_separator == "":
            raise UsageError(f"--tag-separator takes a character, or {NO_SEPARATOR}")

    def ignores(self, name: str) -> bool:
        """Whether --ignore names this column, sheet or path. The end of a path is enough, and `*` is any text."""
        whole = f"/{os.path.abspath(name)}"
        is_corrections = self.corrections and (
            is_named_as_corrections(name) or os.path.abspath(name) == os.path.abspath(self.corrections)
        )
        return bool(is_corrections) or any(
            name == each or whole.endswith(os.path.abspath(each)) or fnmatchcase(whole, f"*/{os.path.normpath(each)}")
            for each in self.ignore or ()
        )


def is_named_as_corrections(path: str) -> bool:
    """As the audit's page saves them, or a browser saves them again: `corrections (1).csv`."""
    return fnmatchcase(os.path.basename(path).lower(), "corrections*.csv")


DEFAULT_OPTIONS = ListOptions()
