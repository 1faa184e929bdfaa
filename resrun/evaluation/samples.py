"""Labelled images, with their labels as a model's class indices."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.copies import Hashes
from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.labels import are_integers, label_indices, label_marks
from resrun.data.lists.packed import Picked
from resrun.errors import DataError
from resrun.models import imagenet
from resrun.models.tasks.task import Labels

MOST_UNREADABLE = 200  # that are kept by name

Rows = NDArray[np.intp]


@dataclass
class Unreadable:
    count: int = 0
    first: list[tuple[str, str]] = field(default_factory=list)  # (path, cause)

    def add(self, path: str, cause: str) -> None:
        self.count += 1
        if len(self.first) < MOST_UNREADABLE:
            self.first.append((path, cause))


@dataclass(frozen=True, eq=False)
class Samples:
    paths: Sequence[str]
    labels: Labels
    were_indices: bool = False  # in the list, where they could be off by one
    hashes: Hashes | None = None  # once the images have been decoded
    # With several labels, a row for each image. `labels` then has its rarest, by which it is drawn and weighted.
    marks: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, dataset: Dataset, classes: Sequence[str], several: bool = False) -> "Samples":
        """Raises DataError for labels that `classes` lack."""
        aliases = _aliases(classes)
        if several:
            marks = label_marks(dataset, classes, aliases)
            by_rarity = np.argsort(marks.sum(0), kind="stable")
            rarest = np.where(marks.any(1), by_rarity[marks[:, by_rarity].argmax(1)], by_rarity[-1])
            return cls(dataset.paths, rarest, marks=marks)
        known, labels = {*map(plain_label, classes), *aliases}, set(dataset.labels)
        if not labels & known and (names := [name for name in map(plain_label, dataset.wrappers) if name in known]):
            labels = {names[-1]}  # it was no wrapper, but one class with subfolders
            dataset = replace(dataset, labels=names[-1:] * len(dataset))
        were_indices = are_integers(list(labels)) and not labels & known
        try:
            return cls(dataset.paths, label_indices(dataset, classes, aliases=aliases), were_indices)
        except DataError as error:
            hint = "\nThose are ImageNet's classes. For a model of your own, give --model." if aliases else ""
            raise DataError(f"{error}{hint}") from None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def truth(self) -> Labels:
        """What a task takes."""
        return self.labels if self.marks is None else self.marks

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.labels) if self.marks is None else np.asarray(self.marks.sum(0))

    def take(self, rows: Rows) -> "Samples":
        hashes, marks = (None if each is None else each[rows] for each in (self.hashes, self.marks))
        return Samples(Picked(self.paths, rows), self.labels[rows], hashes=hashes, marks=marks)  # type: ignore[arg-type]

    def fingerprint(self) -> str:
        """The same wherever the images are kept, and from whatever folder the command is run."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(b"" if self.marks is None else self.marks.tobytes())
        for path in self.paths:
            digest.update(PurePath(path).name.encode("utf-8", "surrogatepass") + b"\0")
        return digest.hexdigest()


def _aliases(classes: Sequence[str]) -> dict[str, int]:
    """Whichever spelling of ImageNet's names a model has, WordNet's ids and the short names mean its classes."""
    names = imagenet.class_names()
    if len(classes) != len(names) or not classes[0].startswith(names[0]):
        return {}
    return {name: index for spelling in (names, imagenet.wordnet_ids()) for index, name in enumerate(spelling)}


def _ranks(labels: Labels, random: np.random.Generator) -> tuple[Rows, Rows]:
    """Each row's place in a shuffle of its own class, and that class's size."""
    counts, shuffled = np.bincount(labels), random.permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[order]]
    return ranks, counts[labels]


def stratified(labels: Labels, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """A mask of about `share` of each class. It never takes a class's last row."""
    ranks, sizes = _ranks(labels, random)
    return np.asarray(ranks < np.minimum(np.round(share * sizes), sizes - 1))


def in_turns_of_class(labels: Labels, random: np.random.Generator) -> Rows:
    """An order of the rows whose every start keeps the classes' proportions, after one of each class."""
    ranks, sizes = _ranks(labels, random)
    return np.argsort(ranks / sizes, kind="stable")


def at_most(samples: Samples, count: int, random: np.random.Generator) -> Samples:
    return (
        samples if len(samples) <= count else samples.take(np.sort(in_turns_of_class(samples.labels, random)[:count]))
    )
