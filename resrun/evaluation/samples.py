"""Labelled images, with their labels as a model's class indices."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.copies import Hashes
from resrun.data.images.rows import RowImage
from resrun.data.label_names import names_beside
from resrun.data.lists.dataset import INTEGER, Dataset, plain_label
from resrun.data.lists.labels import are_integers, label_indices, multi_hot_labels, spelling_key
from resrun.data.lists.options import ListOptions
from resrun.data.lists.packed import Chained, Picked
from resrun.data.lists.tags import tags_of
from resrun.evaluation.label_order import AS_WRITTEN, Orders, advice_on, fitting, orders_of
from resrun.models import imagenet
from resrun.models.network import Network
from resrun.models.tasks.task import Labels, label_rows
from resrun.models.trained_images import Digests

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
    orders: Orders | None = None  # the class orders that integer labels could be in, if they were read as indices
    hashes: Hashes | None = None  # once the images have been decoded
    # For multi-label data, (images, classes). `labels` then holds each image's rarest class, for sampling and weights.
    multi_hot: NDArray[np.bool_] | None = None
    digests: Digests | None = None  # of their files
    groups: NDArray[np.int64] | None = None  # a number above 0 for each --group-column value
    ids: Rows | None = None  # each image's number among all the images of a training run
    soft_labels: NDArray[np.float16] | None = None  # (images, classes): probabilities to train on, from a teacher

    @classmethod
    def of(cls, dataset: Dataset, network: Network) -> "Samples":
        """Raises DataError for labels that are none of the network's classes."""
        classes, multi_label, aliases = network.classes, network.task.multi_label, _imagenet_aliases(network.classes)
        advice = "\nThose are ImageNet's classes. For a model of your own, give --model." if aliases else ""
        known = {*map(plain_label, classes), *aliases}
        labels = set[str]().union(*tags_of(dataset, known).values()) if multi_label else set(dataset.labels)
        if not labels & known and (names := [name for name in map(plain_label, dataset.wrappers) if name in known]):
            dataset = replace(dataset, labels=names[-1:] * len(dataset))  # the "wrapper" folder is the class
        numbers, orders = _class_numbers(dataset, network, labels)
        if orders and numbers is orders[AS_WRITTEN] and not numbers.keys() >= labels:
            advice = f" Their indices are 0 to {len(classes) - 1}.{advice}{advice_on(fitting(orders, labels))}"
        if network.label_numbers and are_integers(list(labels)) and not dataset.options.label_order:
            advice += (
                f"\nIf the labels are class indices, and not the model's own numbers, give --label-order {AS_WRITTEN}."
            )
        if network.is_unnamed and not are_integers(list(labels)):
            advice += "\nThe model has no class names. Give them in the order of its outputs, with --class-names FILE."
        groups = np.fromiter(map(_group_number, dataset.groups), np.int64) if dataset.groups else None
        if multi_label:
            multi_hot = multi_hot_labels(dataset, classes, aliases | numbers, advice)
            return cls(dataset.paths, rarest_classes(multi_hot), multi_hot=multi_hot, groups=groups)
        indices = label_indices(dataset, classes, aliases | numbers, advice)
        orders = fitting(orders, labels) if orders and are_integers(list(labels)) else None
        return cls(dataset.paths, indices, orders, groups=groups)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def truth(self) -> Labels:
        """The labels as a task takes them: class indices, or multi-hot rows for a multi-label model."""
        return self.labels if self.multi_hot is None else self.multi_hot

    @property
    def to_learn(self) -> Labels:
        return self.truth if self.soft_labels is None else self.soft_labels

    def counts(self, classes: int) -> NDArray[np.int64]:
        return np.bincount(self.labels, minlength=classes) if self.multi_hot is None else np.sum(self.multi_hot, 0)

    def take(self, rows: Rows) -> "Samples":
        arrays = {name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, paths=Picked(self.paths, rows), **arrays)  # type: ignore[arg-type]

    def joined(self, other: "Samples") -> "Samples":
        """These samples and then the others, with the arrays that both have. One without soft labels gets its truth."""
        parts = [self, other]
        if soft := [each.soft_labels for each in parts if each.soft_labels is not None]:
            rows = (label_rows(each.to_learn, soft[0].shape[1]).astype(np.float16, copy=False) for each in parts)
            parts = [replace(each, soft_labels=own) for each, own in zip(parts, rows, strict=True)]
        pairs = {name: [getattr(each, name) for each in parts] for name in vars(self)}
        arrays = {name: np.concatenate(p) for name, p in pairs.items() if all(isinstance(a, np.ndarray) for a in p)}
        return Samples(Chained(self.paths, other.paths), **arrays)  # type: ignore[arg-type]

    def fingerprint(self) -> str:
        """A hash of the labels and file names. It leaves out folders, so moving the data set does not change it.

        A row's number says nothing of its image, so that image's digest stands for it.
        """
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(b"" if self.multi_hot is None else self.multi_hot.tobytes())
        for row, path in enumerate(self.paths):
            is_row = isinstance(path, RowImage) and self.digests is not None
            name = str(self.digests[row]) if is_row else PurePath(path).name  # type: ignore[index]
            digest.update(name.encode("utf-8", "surrogatepass") + b"\0")
        return digest.hexdigest()


def numbered(network: Network, dataset: Dataset, val: Dataset | None) -> list[Samples]:
    """[data] or [data, val], with `ids` that run through both."""
    return [
        replace(Samples.of(each, network), ids=np.arange(first, first + len(each)))
        for each, first in ((dataset, 0), (val, len(dataset)))
        if each is not None
    ]


def rarest_classes(multi_hot: NDArray[np.bool_]) -> Labels:
    """Each image's rarest class. An image with none counts as the commonest."""
    by_rarity = np.argsort(multi_hot.sum(0), kind="stable")
    return np.asarray(np.where(multi_hot.any(1), by_rarity[multi_hot[:, by_rarity].argmax(1)], by_rarity[-1]))


def for_model(options: ListOptions, network: Network | None) -> ListOptions:
    """`options`, with the multi-label setting and the label columns that the model was trained with."""
    if network is None:
        return options
    multi_label = options.multi_label or network.task.multi_label
    return replace(options, multi_label=multi_label, remembered_columns=network.label_columns)


def _group_number(name: str) -> int:
    """A positive hash of a group's name, the same in every list and on every rank. 0 for an empty name."""
    return 1 + int.from_bytes(hashlib.sha256(plain_label(name).casefold().encode()).digest()[:7]) if name else 0


def _class_numbers(dataset: Dataset, network: Network, labels: set[str]) -> tuple[dict[str, int], Orders | None]:
    """The class index of each integer label, and the candidate orders if that mapping is only an assumption."""
    if network.label_numbers and not dataset.options.label_order:
        return {str(number): index for index, number in enumerate(network.label_numbers)}, None
    orders = orders_of(labels, len(network.classes))
    if order := dataset.options.label_order:
        return orders[order], None
    # If a class is named by an integer, a label that the model lacks would silently become another class.
    if not network.is_unnamed and any(INTEGER.fullmatch(plain_label(name)) for name in network.classes):
        return {}, None
    index_of = {spelling_key(plain_label(name)): index for index, name in enumerate(network.classes)}
    named = {label: spelling_key(plain_label(name)) for label, name in names_beside(dataset, labels).items()}
    if named and len(index_of) == len(network.classes) and index_of.keys() >= set(named.values()):
        return {label: index_of[name] for label, name in named.items()}, None
    return orders[AS_WRITTEN], orders


def _imagenet_aliases(classes: Sequence[str]) -> dict[str, int]:
    """For a model with ImageNet's classes, the index of each WordNet id and short name. Otherwise empty."""
    names = imagenet.class_names()
    if len(classes) != len(names) or not classes[0].startswith(names[0]):
        return {}
    return {name: index for spelling in (names, imagenet.wordnet_ids()) for index, name in enumerate(spelling)}


def _positions_within_class(labels: Labels, random: np.random.Generator) -> tuple[Rows, Rows]:
    """Each row's place in a shuffle of its own class, and that class's size."""
    counts, shuffled = np.bincount(labels), random.permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[order]]
    return ranks, counts[labels]


def stratified(labels: Labels, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """A mask of about `share` of each class. It never takes a class's last row."""
    ranks, sizes = _positions_within_class(labels, random)
    return np.asarray(ranks < np.minimum(np.round(share * sizes), sizes - 1))


def stratified_order(labels: Labels, random: np.random.Generator) -> Rows:
    """A shuffle of the rows that starts with one of each class, and whose every prefix is stratified."""
    ranks, sizes = _positions_within_class(labels, random)
    return np.argsort(ranks / sizes, kind="stable")


def at_most(samples: Samples, count: int, random: np.random.Generator) -> Samples:
    return samples if len(samples) <= count else samples.take(np.sort(stratified_order(samples.labels, random)[:count]))
