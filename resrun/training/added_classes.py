"""--add-classes: a network with its own classes and then the data set's new ones."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from resrun.data.class_names import NamesFile
from resrun.data.label_names import given_names, names_beside
from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.labels import are_integers, new_classes, spelling_key
from resrun.data.lists.problems import quoted, quoted_list
from resrun.errors import DataError, ModelError, UsageError
from resrun.evaluation.samples import Samples
from resrun.graph.head import Head
from resrun.graph.int8_ops import require_trainable
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.tasks.label_sets import USUAL_THRESHOLD
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.trained_images import Digests
from resrun.training.head import weight_and_bias, with_classes, with_head_change

log = logging.getLogger("resrun")

LEAST_OLD_SHARE = 0.8  # of the model's training images. With fewer, fine-tuning would forget what the rest taught


def with_added_classes(network: Network, dataset: Dataset, overrides: Overrides) -> Network:
    """The network with a zeroed head for its classes and the new ones. Every old class keeps its index."""
    require_trainable(network.graph)
    network.require_scores()
    if dataset.options.multi_label and not network.task.multi_label:
        raise UsageError(f"{network.name} gives each image one class, so --add-classes cannot take --multi-label")
    labels = new_classes(dataset, dataset.options.multi_label)
    if network.label_numbers and are_integers(labels):
        added, new_numbers = _new_by_number(network, dataset, labels, overrides)
        numbers = (*network.label_numbers, *new_numbers)
    elif overrides.classes:
        raise UsageError("with --add-classes, the labels name the new classes. Leave out --class-names")
    else:
        added = _new_by_name(network, dataset, labels)
        numbers = _numbers_with(network, added, dataset)
    log.info("New classes: %s.", quoted_list(added) or "none")
    task = MULTI_LABEL if network.task.multi_label else SINGLE_LABEL
    wider = with_classes(network, (*network.classes, *added), task)
    wider = replace(wider, label_numbers=numbers, integer_labels=wider.integer_labels and not numbers)
    return replace(
        wider,
        min_probability=network.min_probability,
        label_columns=dataset.columns or network.label_columns,
        refit=None,
    )


def _numbers_with(network: Network, added: Sequence[str], dataset: Dataset) -> tuple[int, ...]:
    """Each class's integer label. New classes keep those of their ClassLabel if they are free, or take the next."""
    own = network.label_numbers or tuple(range(len(network.classes)))
    declared = {plain_label(name): number for number, name in enumerate(dataset.declared_classes)}
    new = [declared[name] for name in added if declared.get(name, own[0]) not in own]
    numbers = (*own, *(new if len(new) == len(added) else range(max(own) + 1, max(own) + 1 + len(added))))
    return numbers if network.label_numbers or numbers != tuple(range(len(numbers))) else ()


def _names_of_numbers(dataset: Dataset, labels: Sequence[str], overrides: Overrides) -> dict[str, str]:
    file = overrides.classes and NamesFile(overrides.classes, overrides.class_numbers)
    return given_names(labels, file) if file else names_beside(dataset, labels)


def refuse_reused_numbers(old: Network, dataset: Dataset, overrides: Overrides) -> None:
    """A list of only new photos may number its classes from the start again, and so reuse the model's integers."""
    labels, own = (
        new_classes(dataset, dataset.options.multi_label),
        dict(zip(old.label_numbers, old.classes, strict=False)),
    )
    reused = [label for label in labels if int(label) in own] if are_integers(labels) else []
    if reused and not _names_of_numbers(dataset, labels, overrides):
        raise DataError(
            f"in {dataset.source}, the label {reused[0]} could be the model's class {quoted(own[int(reused[0])])}, "
            "or a new class. Write class names in place of the numbers"
        )


def _new_by_number(
    network: Network, dataset: Dataset, labels: Sequence[str], overrides: Overrides
) -> tuple[list[str], list[int]]:
    """The new classes' names and numbers, for a model whose classes have both."""
    new = [label for label in labels if int(label) not in network.label_numbers]
    names = _names_of_numbers(dataset, labels, overrides)
    own = dict(zip(map(str, network.label_numbers), map(_key, network.classes), strict=True))
    for label, name in names.items():
        if own.get(label) != (_key(name) if _key(name) in own.values() else None):
            raise DataError(
                f"in {dataset.source}, the label {label} is {quoted(name)}, but the model numbers its classes "
                "in another way. Write class names in place of the numbers"
            )
    return [names.get(label, label) for label in new], list(map(int, new))


def _new_by_name(network: Network, dataset: Dataset, labels: Sequence[str]) -> list[str]:
    if not are_integers(labels):
        if network.is_unnamed:
            raise ModelError(f"{network.name} has no class names. Give them first, with resrun export --class-names")
    elif not any(are_integers([_key(name)]) for name in network.classes):
        labels = list(names_beside(dataset, labels).values())
    if not labels:
        raise DataError(
            f"the labels of {dataset.source} are integers, which could be new classes or the indices of the "
            f"model's: {quoted_list(network.classes)}. Write class names in place of the numbers"
        )
    own = set(map(_key, network.classes))
    return [label for label in labels if _key(label) not in own]


def _key(name: str) -> str:
    return spelling_key(plain_label(name))


def has_old_images(old: Network, wider: Network, dataset: Dataset, digests: Callable[[], Digests]) -> bool:
    """Whether the data set has every old class, and most of the images that the model records having learned from."""
    if not Samples.of(dataset, wider).counts(len(wider.classes))[: len(old.classes)].all():
        return False
    trained = old.trained_images
    return not trained or bool(trained.may_include(np.unique(digests())).sum() >= LEAST_OLD_SHARE * len(trained))


def ready_for_replay(old: Network, wider: Network) -> Network:
    """`wider`, with the old head's rows, thresholds and OOD statistics. See `replay`."""
    has_every_mean = old.ood and (old.task.multi_label or len(old.ood.means) == len(old.classes))
    if not (has_every_mean and Head(old.graph).linear):
        raise ModelError(
            "without its old images, the model can learn more classes only from the class statistics that a finished "
            "run of `resrun train` stores, and those are for its own size, fit and other preprocessing. Leave out any "
            "option that changes them. Or add images of every old class, and train without --add-classes"
        )
    rows, added = np.column_stack(weight_and_bias(old)), len(wider.classes) - len(old.classes)
    rows = np.pad(rows, ((len(old.classes) - len(rows), 0), (0, 0)))  # a binary model's logit is the second class's
    # A softmax ignores what all the rows share, so a new class starts from their mean.
    new = np.zeros_like(rows[0]) if old.task.multi_label else rows.mean(0)
    network = with_head_change(wider, np.vstack([rows, *[new] * added]))
    return replace(network, ood=old.ood, thresholds=old.thresholds and (*old.thresholds, *[USUAL_THRESHOLD] * added))
