"""A `Network` from tensors that do not describe their own graph."""

import logging
from dataclasses import replace
from statistics import fmean

import numpy as np

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.models.class_names import names_from
from resrun.models.families.family import Recognised
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.table import recognise_network
from resrun.models.formats.configs import Config
from resrun.models.imagenet import default_classes, wordnet_ids
from resrun.models.network import Network, with_implied_task, with_sigmoids
from resrun.models.overrides import Overrides
from resrun.models.tasks.sigmoid import BINARY
from resrun.models.weights import Renamed, SavedTensors, Tensors, Weights
from resrun.system.text import printable, some_of

log = logging.getLogger("resrun")

_STATISTICS = "data_preprocessor.mean", "data_preprocessor.std"  # OpenMMLab's, of pixels from 0 to 255
_BLUE_FIRST_MEAN = 103.53, 116.28, 123.675  # ImageNet's, which shows that the channels are in that order


def recognised(tensors: Tensors) -> tuple[str, Recognised, Tensors]:
    """The network's name, the network, and the tensors that belong to it, still by their stored names."""
    name, found = recognise_network({n: each.shape for n, each in tensors.layouts.items() if n not in _STATISTICS})
    return name, found, Renamed(tensors, {stored: stored for stored in found.stored_names.values()})


def from_checkpoint(tensors: SavedTensors, config: Config, label: str, overrides: Overrides) -> Network:
    name, found, used = recognised(tensors)
    weights = Weights(used, found.graph, found.stored_names)
    for assumption in found.assumed:
        log.warning("%s: %s", label, printable(assumption))
    if left_out := tensors.layouts.keys() - used.layouts.keys() - set(_STATISTICS):
        level = logging.INFO if found.classes else logging.WARNING
        log.log(level, "%s: left out %s. The body runs with the usual strides.", label, printable(some_of(left_out)))
    network = Network(name, found.graph, weights, (), _preprocessing(tensors, found, config, label, overrides))
    if not found.classes:
        whole = f". To classify with its own head, {THROUGH_ONNX}" if left_out else ""
        return replace(network, why_no_classes=found.refusal + whole)
    classes = config.classes or _stored_classes(tensors, found.classes, "" if overrides.classes else label)
    if (found.classes, len(classes)) == (1, 2):
        return replace(network, classes=classes, task=BINARY)
    if len(classes) != found.classes:
        raise ModelError(f"its config names {len(classes)} classes, but its classifier has {found.classes}")
    return (with_sigmoids if config.multi_label else with_implied_task)(replace(network, classes=classes))


def _stored_classes(tensors: SavedTensors, count: int, label: str) -> tuple[str, ...]:
    """One logit may have a name for each of its two classes. With no `label`, nothing is logged."""
    for key, value in tensors.class_lists.items():
        names = names_from(value, count) or (names_from(value, 2) if count == 1 else None)
        if names and (not key.endswith("labels") or len(set(names)) == len(names)):  # or they are each image's
            if label:
                log.info("%s names its classes in %s.", label, key)
            return default_classes(count) if names == wordnet_ids() else names
    if label and tensors.class_lists:
        keys = some_of(tensors.class_lists)
        log.warning("%s has %s, but not as the names of %d classes. Give --class-names.", label, keys, count)
    return default_classes(count)


def _preprocessing(
    tensors: Tensors, found: Recognised, config: Config, label: str, overrides: Overrides
) -> Preprocessing:
    if config.preprocessing:
        return _over_channels(config.preprocessing, found.channels, label, overrides)
    usual = Preprocessing.for_channels(found.channels)
    usual = replace(usual, size=found.image_size, resize=found.image_size) if found.image_size else usual
    if not tensors.layouts.keys() & set(_STATISTICS):
        overrides.log_assumed(label, usual)
        return usual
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
