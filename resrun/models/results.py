"""What classifying and scoring give."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from resrun.system.display import MOST_SHOWN, data_frame, html_table

# Why a result is unsure. If several hold, the first is given.
Reason = Literal[
    "below-thresholds",  # no class of a multi-label model has reached its threshold
    "unknown",  # the image is unlike the training images
    "low-probability",  # the best class is less likely than min_probability
]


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
        return {"path": self.path, "predictions": [vars(prediction).copy() for prediction in self.predictions]}


@dataclass(frozen=True)
class JudgedResult(Result):
    """A result that may be `unsure`, and then has a `reason`."""

    unsure: bool = field(init=False)
    reason: Reason | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "unsure", self.reason is not None)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"unsure": self.unsure} | ({"reason": self.reason} if self.reason else {})


def reason_of(result: Result) -> Reason | None:
    """Why any result is unsure, or None if it is not."""
    return result.reason if isinstance(result, JudgedResult) else None


@dataclass(frozen=True)
class Coverage:
    """The fraction of images whose top probability reaches `threshold`, and the accuracy on those images."""

    threshold: float
    coverage: float
    accuracy: float | None


@dataclass(frozen=True)
class ClassScore:
    """One class's metrics. A ratio of 0 / 0, such as the precision of a class that was never predicted, is 0."""

    index: int
    label: str
    images: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class ChangedAnswer(_Fields):
    """An image that only one of two models gets right. Several classes are joined by |."""

    path: str
    label: str
    before: str
    after: str
    change: Literal["fixed", "broken"]


@dataclass(frozen=True)
class ClassChange(_Fields):
    """For a multi-label model, `fixed` and `broken` count the decisions on this class, in all the images."""

    index: int
    label: str
    images: int
    fixed: int
    broken: int


@dataclass(frozen=True)
class Changes:
    """What changed from the model `against`. `before` and `after` are the fractions of right answers."""

    against: str
    before: float
    after: float
    fixed: int
    broken: int
    p_value: float  # of McNemar's test
    classes: tuple[ClassChange, ...] = field(repr=False)
    answers: tuple[ChangedAnswer, ...] = field(repr=False)

    def to_pandas(self) -> Any:
        """A row for each of `answers`."""
        return data_frame([each.name for each in fields(ChangedAnswer)], map(vars, self.answers))

    def _repr_html_(self) -> str:
        caption = f"Against {self.against}: {self.fixed:,} fixed and {self.broken:,} broken, "
        caption += f"from {self.before:.1%} to {self.after:.1%} right (p = {self.p_value:.2g})."
        worst = sorted(self.classes, key=lambda each: each.fixed - each.broken)
        return html_table(caption, [vars(each) for each in worst if each.fixed or each.broken][:MOST_SHOWN])

    @property
    def could_be_chance(self) -> bool:
        """Whether the models differ in accuracy, but not significantly at the 5% level."""
        return self.fixed != self.broken and self.p_value > 0.05


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics. Accuracies are fractions of `images`, which counts the images that could be read."""

    images: int
    top1: float
    top5: float
    loss: float
    classes: tuple[ClassScore, ...] = field(repr=False)  # those that occur as a label or as a prediction
    confusions: dict[tuple[int, int], int] = field(repr=False)  # (true index, predicted index) -> images
    errors: tuple[Result, ...] = ()
    ece: float = 0.0  # the expected calibration error, over 15 equal bins
    thresholds: tuple[Coverage, ...] = field(default=(), repr=False)
    map: float | None = None  # the mean average precision of a multi-label model, which has no confusions
    changes: Changes | None = field(default=None, repr=False)  # with `against`

    @property
    def accuracy(self) -> float:
        """Top-1, or the mean average precision of a multi-label model."""
        return self.top1 if self.map is None else self.map

    def confusion_matrix(self) -> list[list[int]]:
        """A row for each true class and a column for each predicted one, in the order of `classes`."""
        indices = [score.index for score in self.classes]
        return [[self.confusions.get((true, predicted), 0) for predicted in indices] for true in indices]

    def to_pandas(self) -> Any:
        """A row for each of `classes`."""
        return data_frame([each.name for each in fields(ClassScore)], map(vars, self.classes))

    def _repr_html_(self) -> str:
        scores = f"Top-1 {self.top1:.1%}, top-5 {self.top5:.1%}"
        scores = scores if self.map is None else f"Mean average precision {self.map:.1%}"
        caption = f"{scores} on {self.images:,} images. Loss {self.loss:.3f}, calibration error {self.ece:.1%}."
        caption += f" Unreadable images left out: {len(self.errors):,}." * bool(self.errors)
        weakest = sorted(self.classes, key=lambda each: (not each.images, each.f1))
        changes = self.changes._repr_html_() if self.changes else ""
        return html_table(f"{caption} Classes, lowest F1 first:", list(map(vars, weakest))) + changes


@dataclass(frozen=True)
class Finding(_Fields):
    """A row of an audit: label, duplicate, leak, stray or unreadable. `other` is the image that this one repeats."""

    path: str
    label: str
    finding: str
    score: float  # from 0 to 1, and only to be compared within a kind
    suggested: str = ""
    other: str = ""


@dataclass(frozen=True)
class RowFinding(Finding):
    """A finding in a Python object. Rows are positions, as `iloc` takes them."""

    row: int | None = None  # None for an image of another object, such as `val`
    other_row: int | None = None  # a leak's is in the validation images
