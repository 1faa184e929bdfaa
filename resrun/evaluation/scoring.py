"""Scoring a model on labelled images."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from resrun.api.model import Model, ModelSource, load
from resrun.data.lists.dataset import read_dataset
from resrun.data.lists.reading import ListOptions
from resrun.errors import DataError, ImageError, ModelError
from resrun.evaluation.samples import Samples
from resrun.models.results import Result
from resrun.models.table import DEFAULT_MODEL
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions


@dataclass(frozen=True)
class ClassScore:
    """A share with nothing to count, such as the precision of a class that was never predicted, is 0."""

    index: int
    label: str
    images: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Evaluation:
    """Shares are fractions of `images`, which counts those that could be read."""

    images: int
    top1: float
    top5: float
    loss: float
    classes: tuple[ClassScore, ...] = field(repr=False)  # those that occur as a label or as a prediction
    confusions: dict[tuple[int, int], int] = field(repr=False)  # (true index, predicted index) -> images
    errors: tuple[Result, ...] = ()

    def confusion_matrix(self) -> list[list[int]]:
        """A row for each true class and a column for each predicted one, in the order of `classes`."""
        indices = [score.index for score in self.classes]
        return [[self.confusions.get((true, predicted), 0) for predicted in indices] for true in indices]


class NotFiniteError(ModelError):
    """The model's outputs hold NaN or infinity."""


def evaluate(
    data: str | os.PathLike[str],
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    fit: str | None = None,
    image_size: int | None = None,
    root: str | os.PathLike[str] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Evaluation:
    """Score a model on an image list, or on a folder with a subfolder for each class."""
    dataset = read_dataset(data, ListOptions(root and os.fspath(root), path_column, label_column))  # type: ignore[arg-type]
    model = model if isinstance(model, Model) else load(model)
    options = ImageOptions(model._network.preprocessing.adjusted(image_size, fit))
    return score(model, Samples.of(dataset, model.classes), options, Observer())


def score(model: Model, samples: Samples, options: ImageOptions, observer: Observer) -> Evaluation:
    confusions, errors, in_top5, loss = Counter[tuple[int, int]](), [], 0, 0.0
    outcomes = model._pipeline(options, model._network.graph.outputs[0]).run(samples.paths)
    with observer.working("scoring", len(samples)) as advance:
        for (path, logits), label in zip(outcomes, map(int, samples.labels), strict=True):
            advance(1)
            if isinstance(logits, ImageError):
                errors.append(Result(str(path), error=logits.cause))
                observer.unreadable(logits)
                continue
            if not np.isfinite(logits).all():
                raise NotFiniteError(f"{model.name} gives outputs that are not finite: its weights are damaged")
            observer.scored(str(path), label, logits)
            best = np.argsort(-logits, kind="stable")[:5].tolist()
            confusions[label, best[0]] += 1
            in_top5 += label in best
            loss += float(np.logaddexp.reduce(logits, dtype=np.float64) - logits[label])
    if not (images := confusions.total()):
        raise DataError(f"none of the images can be read. The first is {errors[0].path}: {errors[0].error}")
    right = sum(count for (true, predicted), count in confusions.items() if true == predicted)
    scores = class_scores(confusions, model.classes)
    return Evaluation(images, right / images, in_top5 / images, loss / images, scores, dict(confusions), tuple(errors))


def class_scores(confusions: Counter[tuple[int, int]], names: Sequence[str]) -> tuple[ClassScore, ...]:
    labelled, predicted = Counter[int](), Counter[int]()
    for (true, guess), count in confusions.items():
        labelled[true] += count
        predicted[guess] += count
    scores = []
    for index in sorted(labelled.keys() | predicted.keys()):
        right, images, guesses = confusions[index, index], labelled[index], predicted[index]
        shares = right / (guesses or math.inf), right / (images or math.inf), 2 * right / (images + guesses)
        scores.append(ClassScore(index, names[index], images, *shares))
    return tuple(scores)
