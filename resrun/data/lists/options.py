"""The user's say in how a data set is read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from resrun.errors import UsageError, checked_count

LABEL_ORDERS = "as-written", "minus-1", "plus-1", "text"
NO_SEPARATOR = "none"


@dataclass(frozen=True)
class ListOptions:
    """What to use in place of the reader's own findings. A column is a header's name, or a number from 1."""

    root: str | None = None
    path_column: str | None = None
    label_column: Sequence[str] = ()
    multi_label: bool = False
    class_level: int | None = None
    ignore: Sequence[str] = ()
    tag_separator: str | None = None
    label_order: str | None = None
    group_column: str | None = None
    remembered_columns: tuple[str, ...] = ()  # the label columns that the model remembers

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", self.root and os.fspath(self.root))
        for name in "label_column", "ignore":
            given = getattr(self, name)
            several = given if isinstance(given, list | tuple) else [] if given is None else [given]
            object.__setattr__(self, name, tuple(map(str, several)))
        for flag, column in ("--path-column", self.path_column), *(("--label-column", c) for c in self.label_column):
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
        return any(
            name == each or whole.endswith(os.path.abspath(each)) or fnmatchcase(whole, f"*/{os.path.normpath(each)}")
            for each in self.ignore
        )


DEFAULT_OPTIONS = ListOptions()
