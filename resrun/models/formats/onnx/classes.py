"""What a classifier's outputs stand for: their names, and whether they are class scores at all."""

import logging
import re
from dataclasses import replace

from resrun.data.class_names import CLASS_KEYS
from resrun.errors import ModelError
from resrun.graph.head import Head
from resrun.models.families.family import is_non_commercial
from resrun.models.formats.onnx.beside import names_beside
from resrun.models.formats.onnx.file import OnnxFile
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.scores import Scores
from resrun.models.formats.onnx.stated import Stated
from resrun.models.imagenet import default_classes, wordnet_ids
from resrun.models.network import Doubt, Network, as_features, with_sigmoids
from resrun.models.notes import names_from
from resrun.models.overrides import Overrides
from resrun.models.tasks.sigmoid import BINARY

log = logging.getLogger("resrun")

NAME_KEYS = "names", "labels", "classes", "class_names", "id2label", *CLASS_KEYS  # in the metadata
_FEATURES = re.compile(r"(\w*_)?(embed(ding)?s?|feat(ure)?s?|descriptors?)(_\d+)?|pooler_output", re.IGNORECASE)
_SAY_SCORES = (
    "Give --scores logits for a softmax over them, --multi-label for a sigmoid of each, "
    "or --scores probabilities to show them as they are"
)


def with_classes_of(network: Network, file: OnnxFile, stated: Stated, scores: Scores, overrides: Overrides) -> Network:
    """`network` with the class names and task that the file states, or with a doubt if its outputs are unclear."""
    width, is_said = network.width, bool(overrides.scores or overrides.multi_label)
    if is_non_commercial(stated.licence):
        network = replace(network, licence=stated.licence.upper())
    names = None
    try:
        names = None if overrides.classes else _names(file, stated, width)
    except ModelError as error:
        network = replace(network, doubt=Doubt(f"{error}. Give the names of its {width} outputs with --class-names"))
    if names:
        network = replace(network, classes=default_classes(width) if names == wordnet_ids() else names)
    elif stated.class_count == width:  # the config shows that they are classes, though it names none
        network = network if network.doubt else replace(network, integer_labels=network.may_be_backbone)
    elif not (overrides.classes or overrides.multi_label or stated.multi_label or scores.activation):
        if _FEATURES.fullmatch(scores.output):
            network = as_features(network, f"its output is called {shown(scores.output)}", overrides.scores)
        elif network.may_be_backbone:
            network = as_features(network, "its last layer is no classifier's", overrides.scores)
    if scores.is_doubtful and not is_said:
        cause = f"{file.path} ends in ops that do not show whether its outputs are logits or probabilities"
        network = replace(network, doubt=Doubt(f"{cause}. {_SAY_SCORES}", of_activation=True))
    elif stated.is_regression and not (is_said or scores.activation):
        refusal = f"the config of {file.path} says that its outputs are a regression's. {_SAY_SCORES}"
        network = replace(network, doubt=Doubt(refusal, of_activation=True, head=Head(network.graph).linear))
    if width > 1:
        return with_sigmoids(network) if stated.multi_label and not scores.activation else network
    return replace(network, task=BINARY) if len(network.classes) == 2 else with_sigmoids(network)


def _names(file: OnnxFile, stated: Stated, width: int) -> tuple[str, ...] | None:
    """Class names from the metadata, the config or a file beside the model. One logit may come with two names."""
    counts = (2, 1) if width == 1 else (width,)
    texts = {
        own: text.strip()
        for key in dict.fromkeys(NAME_KEYS)
        for own, text in file.metadata.items()
        if own.lower() == key and text.strip() and not text.strip().isdigit()  # a number is only a count
    }
    for key, text in texts.items():
        lists = [] if text.startswith(("[", "{")) else [[name.strip() for name in text.split(mark)] for mark in "\n,"]
        if names := next(filter(None, (names_from(each, count) for count in counts for each in (text, *lists))), None):
            log.info("%s names its classes in its metadata's %s.", file.path, key)
            return names
    if len(stated.classes) in counts:
        log.info("%s gets its class names from its config.", file.path)
        return stated.classes
    found = names_beside(file.path, counts)
    if len(found) > 1:
        listed = " and ".join(f"{path} ({shown(', '.join(names[:3]))}...)" for names, path in found.items())
        raise ModelError(f"{listed} could each name the classes of {file.path}")
    for names, path in found.items():
        log.info("%s gets its class names from %s.", file.path, path)
        return names
    if texts:
        raise ModelError(f"the metadata of {file.path} has {next(iter(texts))}, but not a name for each output")
    return None
