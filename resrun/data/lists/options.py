"""The user's say in how a list is read."""

from dataclasses import dataclass

from resrun.errors import UsageError


@dataclass(frozen=True)
class ListOptions:
    """What to use in place of the reader's own findings. A column is a header's name, or a number from 1."""

    root: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    multi_label: bool = False

    def __post_init__(self) -> None:
        for flag, column in (("--path-column", self.path_column), ("--label-column", self.label_column)):
            if column is not None and (not column.strip() or (column.lstrip("-").isdecimal() and int(column) < 1)):
                raise UsageError(f"{flag} takes a header's name or a number from 1, not {column!r}")


DEFAULT_OPTIONS = ListOptions()
