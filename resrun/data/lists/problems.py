"""Gathering a data set's faults, so that the user can mend them all after one run."""

from resrun.errors import DataError
from resrun.system.text import counted

MOST_SHOWN = 40
_LONGEST_VALUE = 200


class Problems:
    """Keeps the first few dozen faults, and counts the rest."""

    def __init__(self, source: str) -> None:
        self.count = 0
        self._source = source
        self._shown: list[str] = []

    def add(self, place: str, cause: str) -> None:
        self.count += 1
        if len(self._shown) < MOST_SHOWN:
            self._shown.append(f"  {place}: {cause}")

    def raise_if_any(self, advice: str = "") -> None:
        if not self.count:
            return
        lines = [f"{self._source} has {counted(self.count, 'problem')}:", *self._shown]
        if self.count > len(self._shown):
            lines.append(f"  and {self.count - len(self._shown):,} more")
        raise DataError("\n".join([*lines, advice]).rstrip())


def quoted(value: str) -> str:
    """A value from the user's file, short and safe to print."""
    half = _LONGEST_VALUE // 2
    return repr(value if len(value) <= _LONGEST_VALUE else f"{value[:half]}...{value[-half:]}")
