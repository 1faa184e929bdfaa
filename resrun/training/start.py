"""The network that a run starts from, with the classes of its data set."""

import logging
from collections.abc import Callable
from dataclasses import replace

from resrun.data.class_names import NamesFile
from resrun.data.label_names import given_names, names_beside
from resrun.data.lists.dataset import Dataset
from resrun.data.lists.labels import are_integers, new_classes
from resrun.data.lists.problems import quoted
from resrun.errors import DataError, UsageError
from resrun.evaluation.samples import Samples
from resrun.graph.int8_ops import require_trainable
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.training.head import with_classes
from resrun.training.recipe import Recipe

log = logging.getLogger("resrun")


def needs_old_head(dataset: Dataset, opened: Callable[[], Network]) -> bool:
    """A new head for a single class would give it to every image. Raises DataError if the old head lacks that class."""
    if len(set(dataset.labels)) > 1 and (dataset.options.multi_label or len(new_classes(dataset)) > 1):
        return False
    if not dataset.options.multi_label and opened().classes:
        try:
            Samples.of(dataset, opened())
        except DataError:
            pass
        else:
            log.info("%s has a single class, which the model has, so its head is kept.", dataset.source)
            return True
    same = "the same labels" if dataset.options.multi_label else f"the label {quoted(dataset.labels[0])}"
    raise DataError(f"{dataset.source} gives every image {same}, so nothing can be learned. Add another class")


def starting_network(network: Network, recipe: Recipe, dataset: Dataset, overrides: Overrides) -> Network:
    require_trainable(network.graph)
    several, network = dataset.options.multi_label, replace(network, familiar=None)
    if not recipe.keep_head:
        network = _with_new_head(network, dataset, overrides)
    network.require_scores()
    if several and network.task != MULTI_LABEL:
        raise UsageError("this model's one logit tells two classes apart. For several labels, leave out --keep-head")
    if recipe.from_scratch:
        network = replace(network, weights=fresh_weights(network.graph, recipe.seed, network.weights), licence="")
    return replace(network, label_columns=dataset.columns)


def _with_new_head(network: Network, dataset: Dataset, overrides: Overrides) -> Network:
    labels = new_classes(dataset, dataset.options.multi_label)
    if overrides.classes and are_integers(labels):
        names = given_names(labels, NamesFile(overrides.classes, overrides.class_numbers))
    else:
        names = names_beside(dataset, labels)
    task = MULTI_LABEL if dataset.options.multi_label else SINGLE_LABEL
    network = with_classes(network, tuple(names.get(label, label) for label in labels), task)
    return replace(network, label_numbers=tuple(map(int, labels)), integer_labels=False) if names else network
