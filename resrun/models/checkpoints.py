"""A `Network` from tensors that do not describe their own graph."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.data.class_names import names_in, parsed
from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.ops import Dense, Shape
from resrun.models.families.family import Recognised, is_non_commercial
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.recognition import Hints, recognise
from resrun.models.families.variant import STEM_POOLS, TENSORFLOW, Variant, in_words, variant_of
from resrun.models.formats.configs import Config
from resrun.models.imagenet import default_classes, wordnet_ids
from resrun.models.input_statistics import implied_normalisation, input_statistics
from resrun.models.network import Doubt, Network, with_implied_task, with_sigmoids
from resrun.models.notes import (
    Notes,
    class_lists_in,
    names_from,
    noted,
    pos_weights_in,
    says_multi_label,
    says_regression,
)
from resrun.models.overrides import Overrides
from resrun.models.padding import padding_shown
from resrun.models.script_settings import (
    architectures_in,
    preprocessing_in,
    require_stated_layers,
    require_usual_layers,
    variant_in,
    with_byte_statistics,
)
from resrun.models.stem_pool import check_stem_pool
from resrun.models.tasks.sigmoid import BINARY
from resrun.models.weights import Renamed, SavedTensors, Tensors, Weights
from resrun.system.text import printable, some_of

log = logging.getLogger("resrun")

_STATISTICS = "data_preprocessor.mean", "data_preprocessor.std"  # OpenMMLab's, of pixels from 0 to 255
_READINGS = {
    "plain": "the usual one",
    TENSORFLOW: "TensorFlow's padding (timm's tf_ names)",
    "avg-pool": "timm's aa names",
    "blur-pool": "timm's blur names",
}
_MOST_COLOURS = 4  # a convolution with so few inputs reads the picture
_CLASSIFIER_WEIGHT = re.compile(r"(.*\.)?(fc|classifier|last_linear)(\.\d)?\.weight")


class _Reshaped(Renamed):
    """The tensors named in `shapes`, reshaped to those shapes by adding or dropping axes of size 1."""

    def __init__(self, tensors: Tensors, shapes: Mapping[str, Shape]) -> None:
        super().__init__(tensors, {name: name for name in shapes})
        self.layouts = {name: replace(tensors.layouts[name], shape=shape) for name, shape in shapes.items()}

    def read(self, name: str) -> NDArray[Any]:
        return super().read(name).reshape(self.layouts[name].shape)


def _as_linear(name: str, shape: Shape) -> Shape:
    """The shape as (out, in) if this is a classifier stored as a 1x1 convolution, which equals a linear layer."""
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
    hints = Hints(variant, (*architectures_in(notes), ("its name", file_name)), variant_in(notes))
    name, found, used = recognised(tensors, hints)
    weights = Weights(used, found.graph, found.stored_names)
    if found.readings and (shown := _reading(found, weights, label)):
        name, found, used = recognised(tensors, Hints(shown))
        weights = Weights(used, found.graph, found.stored_names)
    if overrides.variant is None:
        require_stated_layers(notes, found)
    for choice in found.choices:
        log.info("%s: %s", label, printable(choice))
    if left_out := tensors.layouts.keys() - used.layouts.keys() - set(_STATISTICS):
        log.info("%s: left out %s. The body runs with the usual strides.", label, printable(some_of(left_out)))
    if variant is None and not hints.settings.intersection(STEM_POOLS):
        check_stem_pool(found.graph, weights)
    preprocessing = _preprocessing(tensors, weights, notes, found, config, label, overrides)
    licences = config.licence, *noted(notes, ("license", "licence")).values()
    licence = next((each.upper() for each in licences if isinstance(each, str) and is_non_commercial(each)), "")
    network = Network(name, found.graph, weights, (), preprocessing, licence=licence)
    if not found.classes:
        whole = f". To classify with its own head, {THROUGH_ONNX}" if left_out else ""
        return replace(network, why_no_classes=found.refusal + whole)
    require_usual_layers(notes)
    if overrides.scores == "probabilities":
        raise ModelError("it ends in a linear layer, which gives logits and no probabilities. Give --scores logits")
    classes = config.classes or _stored_classes(notes, found.classes, "" if overrides.classes else label)
    if len(classes) != found.classes and (found.classes, len(classes)) != (1, 2):
        raise ModelError(f"its config names {len(classes)} classes, but its classifier has {found.classes}")
    network = replace(network, classes=classes, task=BINARY if len(classes) > found.classes else network.task)
    if config.multi_label or says_multi_label(notes):
        return with_sigmoids(network)
    return replace(with_implied_task(network), doubt=_doubt(found, notes, config, label))


def _reading(found: Recognised, weights: Weights, label: str) -> Variant | None:
    """Choose among variants with the same tensors. None if the one that was built stands. Raises if it is unclear."""
    shown = padding_shown(found.graph, weights)
    choices = " or ".join(f"--variant {word} for {_READINGS[word]}" for word in found.readings)
    if found.named is not None:
        if shown in found.readings and (shown == TENSORFLOW) != (TENSORFLOW in found.named):
            raise ModelError(
                f"by its name it is the variant {in_words(found.named)}, but its BatchNorm statistics are those of "
                f"{shown}. Give {choices}"
            )
        return None
    if shown not in found.readings:
        raise ModelError(f"several networks have these tensors, and nothing says which this is. Give {choices}")
    log.info("%s: by its BatchNorm statistics, it is the variant %s.", label, shown)
    return variant_of(shown) if shown == TENSORFLOW else None


def _doubt(found: Recognised, notes: Notes, config: Config, label: str) -> Doubt | None:
    """A refusal if there are signs of an output activation other than softmax, which a checkpoint does not store."""
    head, signs = found.graph.nodes[-1], []
    if config.is_regression or says_regression(notes):
        signs.append("its config says that it is a regression, whose values model(x) gives in Python")
    if found.classes > 1 and (keys := pos_weights_in(notes)):
        signs.append(f"it has {printable(some_of(keys))}, as a loss over sigmoids does")
    if found.classes > 1 and (layer := found.stored_names[head.inputs["weight"]]).endswith(".0.weight"):
        signs.append(f"{printable(layer.removesuffix('.weight'))} starts a Sequential, so a sigmoid may follow it")
    choices = "--scores logits for a softmax over them, or --multi-label for a sigmoid of each"
    advice = f"Give {choices}" if found.classes > 1 else "If its one output is a logit, give --scores logits"
    refusal = f"it is not clear what the outputs of {label} are: {', and '.join(signs)}. {advice}"
    return Doubt(refusal, of_activation=True, head=head) if signs else None


def _stored_classes(notes: Notes, count: int, label: str) -> tuple[str, ...]:
    """The class names saved in the checkpoint, or defaults. One logit may have two. An empty `label` logs nothing."""
    others = []
    for key, value in class_lists_in(notes).items():
        found = names_in(parsed(value) if isinstance(value, str) else value)
        if not found or (key.endswith("labels") and len(set(found.names)) < len(found.names)):  # per-image labels
            continue
        if names := names_from(value, count) or (names_from(value, 2) if count == 1 else None):
            if label:
                log.info("%s names its classes in %s.", label, key)
            return default_classes(count) if names == wordnet_ids() else names
        others.append(key)
    if label and others:
        log.warning(
            "%s has %s, but not as the names of %d classes, so they are numbered. --class-names names them.",
            *(label, some_of(others), count),
        )
    return tuple(map(str, range(count))) if others else default_classes(count)


def _preprocessing(
    tensors: Tensors, weights: Weights, notes: Notes, found: Recognised, config: Config, label: str, given: Overrides
) -> Preprocessing:
    if config.preprocessing:
        return _over_channels(config.preprocessing, found.channels, label)
    usual = Preprocessing.for_channels(found.channels)
    if found.geometry:
        size, resize, interpolation = found.geometry
        usual = replace(usual, size=size, resize=resize, interpolation=interpolation)
    stated, keys, is_normalised = preprocessing_in(notes, usual, found, given)
    stated = _over_channels(stated, found.channels, label)
    if tensors.layouts.keys() & set(_STATISTICS):
        stated, keys = _with_stored_statistics(stated, tensors), [*keys, "its data_preprocessor"]
    elif not (is_normalised or (given.mean and given.std)):
        seen = input_statistics(found.graph, weights)
        if seen and (shown := implied_normalisation(seen, stated, given.bgr and found.channels == 3)):
            stated, keys = shown[1], [*keys, f"its first BatchNorm, which shows {shown[0]}"]
    if not keys:
        given.log_assumed(label, stated)
        return stated
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (stated.mean, stated.std))
    log.info(
        "%s gets its preprocessing from %s: %s to %d, %s %d, mean %s, deviation %s%s.",
        *(label, ", ".join(keys), stated.interpolation, stated.resize, stated.fit, stated.size, mean, std),
        ", blue first" if stated.bgr else "",
    )
    return stated


def _with_stored_statistics(usual: Preprocessing, tensors: Tensors) -> Preprocessing:
    channels = len(usual.mean)
    if any(name not in tensors.layouts or np.prod(tensors.layouts[name].shape) != channels for name in _STATISTICS):
        raise ModelError(f"{' and '.join(_STATISTICS)} must each have a number for each of {channels} channels")
    mean, std = (tensors.read(name).astype(np.float64).ravel().tolist() for name in _STATISTICS)
    return with_byte_statistics(usual, mean, std)


def _over_channels(stated: Preprocessing, channels: int, label: str) -> Preprocessing:
    """Average the mean and std over the channels if their counts differ, as when an RGB config has a grey stem."""
    if len(stated.mean) == channels:
        return stated
    log.info("%s takes %d channel(s), so each gets the average of its means and of its deviations.", label, channels)
    return replace(stated, mean=(fmean(stated.mean),) * channels, std=(fmean(stated.std),) * channels)
