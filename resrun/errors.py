"""Every error that resrun raises on purpose."""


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


class BudgetError(Error):
    """The job does not fit in the memory allowed."""
