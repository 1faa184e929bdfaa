"""A `Network` from tensors that do not describe their own graph."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.ops import Dense, Shape
from resrun.models.class_names import class_lists_in, names_from
from resrun.models.families.family import Recognised
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.recognition import Hints, recognise
from resrun.models.formats.configs import Config
from resrun.models.imagenet import default_classes, wordnet_ids
from resrun.models.network import Network, with_implied_task, with_sigmoids
from resrun.models.notes import Notes, noted, says_multi_label
from resrun.models.overrides import Overrides
from resrun.models.tasks.sigmoid import BINARY
from resrun.models.weights import Renamed, SavedTensors, Tensors, Weights
from resrun.system.text import printable, some_of

log = logging.getLogger("resrun")

_STATISTICS = "data_preprocessor.mean", "data_preprocessor.std"  # OpenMMLab's, of pixels from 0 to 255
_BLUE_FIRST_MEAN = 103.53, 116.28, 123.675  # ImageNet's, which shows that the channels are in that order
_NOTED_STATISTICS = "{}", "img_{}", "image_{}", "norm_{}", "normalize_{}"
_MOST_COLOURS = 4  # a convolution with so few inputs reads the picture
_CLASSIFIER_WEIGHT = re.compile(r"(.*\.)?(fc|classifier|last_linear)(\.\d)?\.weight")


class _Reshaped(Renamed):
    """The tensors in `shapes`, which differ from their own only by axes of size 1."""

    def __init__(self, tensors: Tensors, shapes: Mapping[str, Shape]) -> None:
        super().__init__(tensors, {name: name for name in shapes})
        self.layouts = {name: replace(tensors.layouts[name], shape=shape) for name, shape in shapes.items()}

    def read(self, name: str) -> NDArray[Any]:
        return super().read(name).reshape(self.layouts[name].shape)


def _as_linear(name: str, shape: Shape) -> Shape:
    """A classifier that is a 1x1 convolution is a linear layer, before the average pool or after it."""
    return (
        shape[:2] if shape[2:] == (1, 1) and shape[1] > _MOST_COLOURS and _CLASSIFIER_WEIGHT.fullmatch(name) else shape
    )


def recognised(tensors: Tensors, hints: Hints) -> tuple[str, Recognised, Tensors]:
    """The network's name, the network, and the tensors that belong to it, still by their stored names."""
    shapes = {name: _as_linear(name, each.shape) for name, each in tensors.layouts.items() if name not in _STATISTICS}
    name, found = recognise(shapes, hints)
    if isinstance((last := found.graph.nodes[-1]).op, Dense):
        weight = found.stored_names[last.inputs["weight"]]
        shapes[weight] = last.op.weight_shape(*shapes[weight])
    return name, found, _Reshaped(tensors, {stored: shapes[stored] for stored in found.stored_names.values()})


def from_checkpoint(
    tensors: SavedTensors, config: Config, label: str, overrides: Overrides, file_name: str = ""
) -> Network:
    notes, tensors.notes = tensors.notes, {}  # the network keeps the tensors, and need not keep all that was saved
    variant = config.variant if overrides.variant is None else overrides.variant
    name, found, used = recognised(tensors, Hints(variant, file_name))
    weights = Weights(used, found.graph, found.stored_names)
    if found.note:
        log.info("%s: %s", label, found.note)
    for assumption in found.assumed:
        log.warning("%s: %s", label, printable(assumption))
    if left_out := tensors.layouts.keys() - used.layouts.keys() - set(_STATISTICS):
        level = logging.INFO if found.classes else logging.WARNING
        log.log(level, "%s: left out %s. The body runs with the usual strides.", label, printable(some_of(left_out)))
    network = Network(name, found.graph, weights, (), _preprocessing(tensors, notes, found, config, label, overrides))
    if not found.classes:
        whole = f". To classify with its own head, {THROUGH_ONNX}" if left_out else ""
        return replace(network, why_no_classes=found.refusal + whole)
    classes = config.classes or _stored_classes(notes, found.classes, "" if overrides.classes else label)
    if (found.classes, len(classes)) == (1, 2):
        return replace(network, classes=classes, task=BINARY)
    if len(classes) != found.classes:
        raise ModelError(f"its config names {len(classes)} classes, but its classifier has {found.classes}")
    multi_label = config.multi_label or says_multi_label(notes)
    weighted = [key for key, value in notes.items() if key.endswith("pos_weight") and value is not None]
    if weighted and found.classes > 1 and not (multi_label or overrides.multi_label):
        log.warning(
            "%s has %s, as a loss over sigmoids does, but gets a softmax. "
            "If each class has a sigmoid, give --multi-label.",
            *(label, printable(some_of(weighted))),
        )
    return (with_sigmoids if multi_label else with_implied_task)(replace(network, classes=classes))


def _stored_classes(notes: Notes, count: int, label: str) -> tuple[str, ...]:
    """One logit may have a name for each of its two classes. With no `label`, nothing is logged."""
    class_lists = class_lists_in(notes)
    for key, value in class_lists.items():
        names = names_from(value, count) or (names_from(value, 2) if count == 1 else None)
        if names and (not key.endswith("labels") or len(set(names)) == len(names)):  # or they are each image's
            if label:
                log.info("%s names its classes in %s.", label, key)
            return default_classes(count) if names == wordnet_ids() else names
    if label and class_lists:
        keys = some_of(class_lists)
        log.warning("%s has %s, but not as the names of %d classes. Give --class-names.", label, keys, count)
    return default_classes(count)


def _preprocessing(
    tensors: Tensors, notes: Notes, found: Recognised, config: Config, label: str, overrides: Overrides
) -> Preprocessing:
    if config.preprocessing:
        return _over_channels(config.preprocessing, found.channels, label, overrides)
    usual = Preprocessing.for_channels(found.channels)
    usual = replace(usual, size=found.image_size, resize=found.image_size) if found.image_size else usual
    if not tensors.layouts.keys() & set(_STATISTICS):
        return _with_noted_statistics(usual, notes, label, overrides)
    if any(
        name not in tensors.layouts or np.prod(tensors.layouts[name].shape) != found.channels for name in _STATISTICS
    ):
        raise ModelError(f"{' and '.join(_STATISTICS)} must each have a number for each of {found.channels} channels")
    mean, std = (tensors.read(name).astype(np.float64).ravel() for name in _STATISTICS)
    bgr = found.channels == 3 and bool(np.allclose(mean, _BLUE_FIRST_MEAN, atol=0.01))
    red_first = slice(None, None, -1 if bgr else 1)
    log.info("%s gets its data_preprocessor's mean and deviation%s.", label, ", with blue first" if bgr else "")
    return replace(
        usual, mean=tuple((mean[red_first] / 255).tolist()), std=tuple((std[red_first] / 255).tolist()), bgr=bgr
    )


def _with_noted_statistics(usual: Preprocessing, notes: Notes, label: str, overrides: Overrides) -> Preprocessing:
    """Only a number from 0 to 1 for each channel is clear: others may be blue first, or not be about pixels at all."""
    means, deviations = (noted(notes, [key.format(word) for key in _NOTED_STATISTICS]) for word in ("mean", "std"))
    if means and deviations and not (overrides.mean and overrides.std):
        (mean_key, mean), (std_key, std) = next(iter(means.items())), next(iter(deviations.items()))
        mean, std = _shares(mean, len(usual.mean)), _shares(std, len(usual.mean))
        if mean and std and all(std):
            log.info("%s gets its own %s and %s.", label, mean_key, std_key)
            return replace(usual, mean=mean, std=std)
        log.warning(
            "%s has %s and %s, but not as lists with a number from 0 to 1 for each channel, so they are not used. "
            "If they are its pixels', give --mean and --std.",
            *(label, mean_key, std_key),
        )
    overrides.log_assumed(label, usual)
    return usual


def _shares(value: object, count: int) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) and len(value) == count else ()
    return tuple(map(float, items)) if all(isinstance(item, int | float) and 0 <= item <= 1 for item in items) else ()


def _over_channels(stated: Preprocessing, channels: int, label: str, overrides: Overrides) -> Preprocessing:
    """A config often keeps its three colours when the stem is changed."""
    if len(stated.mean) == channels:
        return stated
    if len({*zip(stated.mean, stated.std, strict=True)}) > 1 and not (overrides.mean and overrides.std):
        log.warning(
            "%s takes %d channel(s), but its config has a mean and deviation for %d, so it gets their averages. "
            "--mean and --std set others.",
            *(label, channels, len(stated.mean)),
        )
    return replace(stated, mean=(fmean(stated.mean),) * channels, std=(fmean(stated.std),) * channels)
