"""The network that a run starts from, with the classes of its data set."""

import logging
from collections.abc import Callable
from dataclasses import replace

from resrun.data.class_names import NamesFile
from resrun.data.label_names import declared_numbers, given_names, names_beside
from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.labels import are_integers, new_classes, spelling_key
from resrun.data.lists.problems import quoted, quoted_list
from resrun.errors import DataError, UsageError
from resrun.evaluation.samples import Samples
from resrun.graph.int8_ops import require_trainable
from resrun.models import imagenet
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.trained_images import TrainedImages
from resrun.training.head import with_classes
from resrun.training.recipe import Recipe

log = logging.getLogger("resrun")


def needs_old_head(dataset: Dataset, opened: Callable[[], Network]) -> bool:
    """Whether to keep the head because the data has one class. Raises DataError if the model lacks that class."""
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


def starting_network(
    network: Network, recipe: Recipe, dataset: Dataset, overrides: Overrides, replace_classes: bool
) -> Network:
    require_trainable(network.graph)
    if recipe.keep_head and replace_classes:
        raise UsageError("--keep-head keeps the model's classes, and --replace-classes drops them: give one")
    given, network = network, replace(network, ood=None, refit=None)
    if not recipe.keep_head:
        network = _with_new_head(network, dataset, overrides)
    if not (replace_classes or recipe.from_scratch):
        _refuse_lost_classes(given, network, dataset)
    network.require_scores()
    if dataset.options.multi_label and not network.task.multi_label:
        raise UsageError("this model's one logit tells two classes apart. For multi-label data, leave out --keep-head")
    if recipe.from_scratch:
        weights = fresh_weights(network.graph, recipe.seed, network.weights)
        network = replace(network, weights=weights, licence="", trained_images=TrainedImages())
    return replace(network, label_columns=dataset.columns)


def with_classes_of(network: Network, like: Network, keep_head: bool) -> Network:
    """A network to train on the classes of `like`, which reads lists as that one does."""
    require_trainable(network.graph)
    if not keep_head:
        network = with_classes(network, like.classes, MULTI_LABEL if like.task.multi_label else SINGLE_LABEL)
    labels = {
        name: getattr(like, name) for name in ("integer_labels", "label_columns", "label_numbers", "min_probability")
    }
    return replace(network, ood=None, refit=None, **labels)


def _refuse_lost_classes(given: Network, new: Network, dataset: Dataset) -> None:
    """Refuse to drop classes of a model that resrun trained, or of a small one that has most of the list's classes."""
    old_keys, new_keys = ({spelling_key(plain_label(name)): name for name in each.classes} for each in (given, new))
    lost = [name for key, name in old_keys.items() if key not in new_keys]
    lost = [name for name in lost if name not in map(str, new.label_numbers)]  # an integer that has got its name
    is_same_task = 2 * len(new_keys.keys() & old_keys.keys()) >= len(new_keys) and len(old_keys) < imagenet.CLASS_COUNT
    if lost and (given.trained_images or given.ood or (is_same_task and not given.is_unnamed)):
        raise DataError(
            f"{dataset.source} has no images of the model's classes {quoted_list(lost)}. "
            f"To keep those classes, {'give --add-classes' if given.ood else 'add images of them'}. "
            "To drop them, give --replace-classes"
        )


def _with_new_head(network: Network, dataset: Dataset, overrides: Overrides) -> Network:
    """The network with a zeroed head for the data set's classes. Integer labels get names, if any are known."""
    labels = new_classes(dataset, dataset.options.multi_label)
    if overrides.classes and are_integers(labels):
        names = given_names(labels, NamesFile(overrides.classes, overrides.class_numbers))
    elif set(labels) <= (earlier := dict(zip(map(str, network.label_numbers), network.classes, strict=False))).keys():
        names = names_beside(dataset, labels) or earlier
    else:
        names = names_beside(dataset, labels)
    task = MULTI_LABEL if dataset.options.multi_label else SINGLE_LABEL
    network = with_classes(network, tuple(names.get(label, label) for label in labels), task)
    numbers = tuple(map(int, labels)) if names else declared_numbers(dataset, labels)
    return replace(network, label_numbers=numbers, integer_labels=False) if numbers else network
