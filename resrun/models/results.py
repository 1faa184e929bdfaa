"""What classifying an image gives."""

from dataclasses import asdict, dataclass
from typing import Any


class _Fields:
    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, name: str) -> Any:
        """A field by name, so that code written for the jsonl format reads these too."""
        return vars(self)[name]


@dataclass(frozen=True)
class Prediction(_Fields):
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Result(_Fields):
    """`path` is None for an image that came from memory. With an `error` there are no predictions."""

    path: str | None
    predictions: tuple[Prediction, ...] = ()
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--format jsonl` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "predictions": [asdict(prediction) for prediction in self.predictions]}
