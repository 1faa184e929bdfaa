"""Gathering a data set's faults, so that the user can mend them all after one run."""

from collections.abc import Sequence

from resrun.errors import DataError
from resrun.system.text import counted

MOST_SHOWN = 40
_LONGEST_VALUE = 200
_MOST_VALUES = 10


class AmbiguityError(DataError):
    """A list finds its images in two ways."""


class NoLabelsError(DataError):
    """No image has a label, as in a competition's test split."""


class Problems:
    """Keeps the first few dozen faults, and counts the rest."""

    def __init__(self, source: str, unit: str = "line") -> None:
        self.count = 0
        self._source, self._unit = source, unit
        self._shown: list[str] = []
        self._advice: dict[str, None] = {}

    def add(self, place: int | str, cause: str, advice: str = "") -> None:
        """`place` is a line's or a row's number, or any words."""
        self.count += 1
        if len(self._shown) < MOST_SHOWN:
            self._shown.append(f"  {f'{self._unit} ' * isinstance(place, int)}{place}: {cause}")
            self._advice |= {advice: None} if advice else {}

    def raise_if_any(self, advice: str = "") -> None:
        if not self.count:
            return
        lines = [f"{self._source} has {counted(self.count, 'problem')}:", *self._shown]
        if self.count > len(self._shown):
            lines.append(f"  and {self.count - len(self._shown):,} more")
        raise DataError("\n".join([*lines, *self._advice, advice]).rstrip())


def quoted(value: str) -> str:
    """A value from the user's file, short and safe to print."""
    half = _LONGEST_VALUE // 2
    return repr(value if len(value) <= _LONGEST_VALUE else f"{value[:half]}...{value[-half:]}")


def quoted_list(values: Sequence[str]) -> str:
    more = len(values) - _MOST_VALUES
    return ", ".join(map(quoted, values[:_MOST_VALUES])) + (f" and {more:,} more" if more > 0 else "")
