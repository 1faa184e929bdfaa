"""Every error that resrun raises on purpose."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path


class Error(Exception):
    """The base of resrun's errors. Its message is written for the user."""


class UsageError(Error, ValueError):
    """An argument or option has a value that cannot work."""


class ShapeError(UsageError):
    """A tensor's shape breaks a layer's rule."""


class ImageError(Error):
    """One image cannot be read."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class DataError(Error):
    """A folder or list of images cannot be used."""


class ModelError(Error):
    """A model cannot be found, read or run."""


class OutputError(Error):
    """A result cannot be written."""


class TrainingError(Error):
    """Training cannot go on."""


class BudgetError(Error):
    """The job does not fit in the memory allowed."""

    least = 0  # the limit, in bytes, at which the refused work would fit, where that is known


def checked_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, or a UsageError that names the argument."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= (most or int(value)):
        return int(value)
    raise UsageError(f"{name} must be an integer from {least} {f'to {most}' if most else 'up'}, not {value!r}")


def checked_number(name: str, value: object, most: float = math.inf) -> float:
    """`value` as a finite float from zero up, or a UsageError that names the argument."""
    if isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most:
        return float(value)
    raise UsageError(f"{name} must be a number from 0 {'up' if most == math.inf else f'to {most}'}, not {value!r}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Blame `path` for what the system refuses in this block."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
