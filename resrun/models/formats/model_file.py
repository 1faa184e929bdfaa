"""resrun's model file: a .safetensors file whose metadata describes the network."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError, OutputError, UsageError
from resrun.graph.flattened import logits_shape
from resrun.graph.graph import Graph
from resrun.graph.head import Head
from resrun.graph.int8_ops import FLOAT, value_types
from resrun.graph.serialize import graph_from_json, graph_to_json, listed, number, record, typed
from resrun.models.formats.open_file import COPY_AGAIN
from resrun.models.formats.tensor_file import TensorFile
from resrun.models.network import Network, with_implied_task
from resrun.models.ood import OodStatistics
from resrun.models.refit import Refit
from resrun.models.tasks.sigmoid import BINARY
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.table import TASKS
from resrun.models.trained_images import TrainedImages
from resrun.models.weights import StateDict, Weights
from resrun.system.atomic import replacing
from resrun.system.checksums import checksums

FORMAT_VERSION = 3  # the only one that is written. Every earlier version is still read
METADATA_KEY = "resrun"  # the only key: safetensors orders several at random, and equal models should be equal files
CHECKPOINT_KEY = "resrun-checkpoint"

_FIELDS = ("version", "name", "graph", "classes", "integer_labels", "preprocessing")
_ADDED_IN_2: dict[str, Any] = {"task": SINGLE_LABEL.name, "bgr": False}
_OPTIONAL_IN_2 = "thresholds", "familiar"
_OPTIONAL_IN_3 = (
    "white_level",
    "licence",
    "label_columns",
    "label_numbers",
    "trained_images",
    "refit",
    "min_probability",
    "checksums",
)
_PREPROCESSING_FIELDS = ("size", "resize", "fit", "interpolation", "mean", "std")


def save_network(network: Network, path: str | os.PathLike[str]) -> None:
    """Replace `path` with the whole file, or raise OutputError and leave it as it was."""
    write_described(network, path, METADATA_KEY, lambda description: description, {})


def write_described(
    network: Network,
    path: str | os.PathLike[str],
    key: str,
    wrap: Callable[[dict[str, Any]], dict[str, Any]],
    more_tensors: Mapping[str, Any],
) -> None:
    """Write the weights and `more_tensors`, with the network's description wrapped and stored under `key`."""
    with model_draft(path) as draft:
        description, tensors = describe(network), _checked_tensors(network)
        description |= {"checksums": checksums(tensors)} if key == METADATA_KEY else {}
        save_file(tensors | dict(more_tensors), draft, {key: json.dumps(wrap(description), separators=(",", ":"))})


@contextmanager
def model_draft(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Any failure becomes an OutputError."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"cannot write {path}: it is a folder or a device, not a file")
    try:
        with replacing(Path(path)) as draft:
            yield draft
    except (ModelError, UsageError) as error:
        raise OutputError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise OutputError(f"cannot write {path}: {str(error).rpartition('I/O error: ')[2]}") from None


def describe(network: Network) -> dict[str, Any]:
    _check_classifier(network)
    network.require_storable()
    optional = {
        "thresholds": network.thresholds,
        "min_probability": network.min_probability,
        "familiar": network.ood and network.ood.to_json(),
        "white_level": network.preprocessing.white_level,
        "licence": network.licence,
        "label_columns": network.label_columns,
        "label_numbers": network.label_numbers,
        "trained_images": network.trained_images.to_json(),
        "refit": network.refit and network.refit.to_json(),
    }
    return {
        "version": FORMAT_VERSION,
        "name": network.name,
        "graph": graph_to_json(network.graph),
        "classes": network.classes,
        "integer_labels": network.integer_labels,
        "preprocessing": {field: getattr(network.preprocessing, field) for field in _PREPROCESSING_FIELDS},
        "task": network.task.name,
        "bgr": network.preprocessing.bgr,
    } | {name: value for name, value in optional.items() if value}


def _implies_sigmoids(network: Network) -> bool:
    """For version 1, which stores no task. A lone logit means a sigmoid, unless training named that one class."""
    is_trained_on_one = len(network.classes) == 1 and (network.classes != ("0",) or network.integer_labels)
    ends_in_sigmoid = with_implied_task(network).graph != network.graph
    return ends_in_sigmoid or (len(network.classes) == 1 and not is_trained_on_one)


def _checked_tensors(network: Network) -> dict[str, Any]:
    """The weights, validated as on loading, so that a file that would not load never replaces one that does."""
    return dict(Weights(StateDict(dict(network.weights), copy=False), network.graph))


def read_network(path: Path, remedy: str = COPY_AGAIN) -> Network | None:
    """None for a .safetensors file that is not resrun's. Raises ModelError or UsageError, without the file's name."""
    file = TensorFile(path, remedy)
    if (description := description_in(file.metadata)) is not None:
        file.unverified = dict(typed(description.get("checksums", {}), dict, "the checksums"))
        return network_from(description, lambda graph: Weights(file, graph))
    if CHECKPOINT_KEY in file.metadata:
        raise ModelError("it is a training checkpoint, which --resume reads. The model is the file beside it")
    return None


def description_in(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    if METADATA_KEY not in metadata:
        return None
    try:
        return typed(json.loads(metadata[METADATA_KEY]), dict, "its description")
    except (ValueError, RecursionError):
        raise ModelError("its description is not JSON, so the file is damaged") from None


def network_from(description: dict[str, Any], weights: Callable[[Graph], Mapping[str, Any]]) -> Network:
    version = typed(description.get("version"), int, "the format version")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"it has format version {version}, and this resrun reads up to {FORMAT_VERSION}. Upgrade resrun"
        )
    if version < 1:
        raise ModelError(f"there is no format version {version}")
    description = _ADDED_IN_2 | record(
        description,
        "its description",
        (*_FIELDS, *(_ADDED_IN_2 if version > 1 else ())),
        (*(_OPTIONAL_IN_2 if version > 1 else ()), *(_OPTIONAL_IN_3 if version > 2 else ())),
    )
    if (task := typed(description["task"], str, "the task")) not in TASKS:
        raise ModelError(f"its task is {task!r}, and this resrun knows only {', '.join(TASKS)}. Upgrade resrun")
    graph = graph_from_json(description["graph"])
    network = Network(
        name=typed(description["name"], str, "the name"),
        graph=graph,
        weights=weights(graph),
        classes=listed(description["classes"], str, "the class names"),
        preprocessing=_read_preprocessing(description),
        integer_labels=typed(description["integer_labels"], bool, "integer_labels"),
        task=TASKS[task],
        thresholds=tuple(
            number(each, "a threshold", 0, 1) for each in typed(description.get("thresholds", []), list, "thresholds")
        ),
        min_probability=number(description.get("min_probability", 0), "min_probability", 0, 1) or None,
        ood=OodStatistics.from_json(description["familiar"]) if "familiar" in description else None,
        licence=typed(description.get("licence", ""), str, "the licence"),
        label_columns=listed(description.get("label_columns", []), str, "the label columns"),
        label_numbers=listed(description.get("label_numbers", []), int, "the label numbers"),
        trained_images=TrainedImages.from_json(typed(description.get("trained_images", ""), str, "trained_images")),
    )
    _check_classifier(network)
    if "refit" in description:
        head = Head(graph).linear
        features = graph.parameters[head.inputs["weight"]][1] if head and "bias" in head.inputs else 0
        network = replace(network, refit=Refit.from_json(description["refit"], len(network.classes), features))
    return with_implied_task(network) if version == 1 and _implies_sigmoids(network) else network


def _read_preprocessing(description: dict[str, Any]) -> Preprocessing:
    settings = record(description["preprocessing"], "the preprocessing", _PREPROCESSING_FIELDS)
    for field in "mean", "std":
        settings[field] = tuple(number(item, field) for item in typed(settings[field], list, field))
    if "white_level" in description:
        settings["white_level"] = number(description["white_level"], "the white level")
    return Preprocessing(**settings, bgr=description["bgr"])


def _check_classifier(network: Network) -> None:
    """Raise unless every layer's shapes are valid, and the output agrees with the class names."""
    graph = network.graph
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        raise ModelError("a classifier has one input and one output")
    if value_types(graph)[graph.outputs[0]] != FLOAT:
        raise ModelError("its scores must be floats")
    logits = logits_shape(graph, (1, *network.preprocessing.shape))
    is_backbone = not network.classes and len(logits) == 2 and Head(graph).ends_in_features
    fits = is_backbone or logits == (1, len(network.classes) and network.width)
    if not fits or (network.task == BINARY and len(network.classes) != 2):
        raise ModelError(f"it has {len(network.classes)} class names, but one image gives an output of shape {logits}")
    if network.thresholds and (not network.task.multi_label or len(network.thresholds) != len(network.classes)):
        raise ModelError("it has thresholds, but not one for each class of a multi-label model")
    if network.label_numbers and len(set(network.label_numbers)) != len(network.classes):
        raise ModelError("it has label numbers, but not one for each class")
    if network.integer_labels and not all(re.fullmatch(r"[-+]?[0-9]+", name) for name in network.classes):
        raise ModelError("it claims integer labels, but not every class name is an integer")
