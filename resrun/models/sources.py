"""From whatever a user calls a model to a `Network`."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from types import MappingProxyType
from typing import Any

from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.budget import Budget
from resrun.errors import ModelError, ShapeError, UsageError
from resrun.graph.graph import Graph
from resrun.models.checkpoints import from_checkpoint, recognised
from resrun.models.custom import fitted
from resrun.models.families.family import CC_BY_NC
from resrun.models.families.recognition import Hints
from resrun.models.families.table import MODELS, find_entry
from resrun.models.families.variant import PLAIN, variant_of
from resrun.models.formats import hub
from resrun.models.formats.configs import Config, Json, misfit, read_config
from resrun.models.formats.open_file import COPY_AGAIN
from resrun.models.formats.table import (
    SUFFIXES,
    ModelSource,
    file_tensors,
    format_of_file,
    loading,
    split_part,
    state_tensors,
)
from resrun.models.imagenet import default_classes
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network, with_implied_task
from resrun.models.overrides import NO_OVERRIDES, Overrides
from resrun.models.weights import Tensors
from resrun.system import machine
from resrun.system.text import printable, some_of

log = logging.getLogger("resrun")

WEIGHTS_FILE = "model.safetensors"

_WEIGHTS_FILES = (WEIGHTS_FILE, "pytorch_model.bin")  # of a folder or a repository, in order of preference
_HUB = "hf://"
_LOCAL_FOLDER = re.compile(r"(run|model|checkpoint|ckpt|weight|output|out|result|experiment|log)s?|saved\w*")
# Facebook's weakly and semi-supervised weights, whose configs on the hub need not state their licence.
_NON_COMMERCIAL_IDS = re.compile(r"timm/.*\.fb_(wsl|ssl|swsl)_", re.IGNORECASE)


def open_network(
    source: ModelSource,
    *,
    progress: bool = True,
    overrides: Overrides = NO_OVERRIDES,
    budget: Callable[[], Budget] = lambda: Budget.measure(None, 1, machine.resident_memory()),
) -> Network:
    """Open a name from the table, a local file or folder, a Hugging Face id, or a state dict.

    `budget` is measured only if the opening itself takes much memory, as that of an ONNX file can.
    """
    network = _open(source, progress, overrides, budget)
    if network.licence:
        label = "the state dict" if isinstance(source, Mapping) else source
        log.warning("The weights of %s are for non-commercial use only (%s).", label, printable(network.licence))
    return overrides.applied_to(network)


def _open(source: object, progress: bool, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    if isinstance(source, Mapping):
        return _open_state_dict(source, overrides)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is a name, a Hugging Face id, a path or a state dict, not {type(source).__name__}")
    path, part = split_part(Path(os.path.expanduser(source)))
    if isinstance(source, str) and (repo := _repository(source, path)):
        return _open_hub(repo, source.removeprefix(_HUB), progress, overrides, budget)
    return _open_local(path, part, overrides, budget)


def _repository(text: str, path: Path) -> str | None:
    """The Hugging Face repository that `text` means, or None for a local model. Raises if it could be either."""
    if text.startswith(_HUB):
        if not hub.is_hub_id(repo := text.removeprefix(_HUB)):
            raise ModelError(f"{text} is not a Hugging Face id, such as {_HUB}microsoft/resnet-50")
        return repo
    if text in MODELS:
        repo = MODELS[text].hub_id
        if os.path.isfile(path) or any(each.name.lower().endswith(SUFFIXES) for each in path.glob("*")):
            raise ModelError(
                f"{text} is both a local model and the name of a pretrained one. "
                f"Give --model ./{text} for the local one, or --model {_HUB}{repo} for the pretrained one"
            )
        return repo
    if text.lower().endswith(SUFFIXES) or (text and os.path.lexists(path)):
        return None
    if not hub.is_hub_id(text):
        return None if os.path.dirname(text) else find_entry(text).hub_id
    owner = text.partition("/")[0]
    if (os.path.isdir(owner) or _LOCAL_FOLDER.fullmatch(owner)) and all(e.hub_id != text for e in MODELS.values()):
        raise ModelError(
            f"there is no {path.name} in the folder {owner}. Correct the path, "
            f"or give --model {_HUB}{text} to download the Hugging Face model of that id"
        )
    return text


def _is_named(source: object) -> bool:
    return isinstance(source, str) and source in MODELS and bool(_repository(source, Path(source)))


def unread_network(source: ModelSource, *, overrides: Overrides = NO_OVERRIDES, **how: Any) -> Network:
    """As `open_network`, for a caller that needs no weights. A built-in name then downloads nothing."""
    if not (isinstance(source, str) and _is_named(source) and overrides.variant is None):
        return open_network(source, overrides=overrides, **how)
    classes = default_classes(1000)
    graph = MODELS[source].spec.graph(len(classes))
    return overrides.applied_to(Network(source, graph, MappingProxyType({}), classes, Preprocessing()))


def unless_built_in(source: object, opened: Callable[[], Network]) -> Network | None:
    """The opened network, or None for a built-in name, so that a bad list can fail before any download."""
    return None if _is_named(source) else opened()


def fresh_network(
    net: str | Graph, *, classes: int | Sequence[str] | None = None, seed: int = 0, image_size: int | None = None
) -> Network:
    """A named network or a user's own graph, with random weights. `classes` is their number or their names."""
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"the seed must be an integer from 0 up, not {seed!r}")
    if isinstance(net, str):
        name, names = net, _class_names(1000 if classes is None else classes)
        graph, preprocessing = find_entry(net).spec.graph(len(names)), Preprocessing().adjusted(image_size)
    else:
        name, graph = "custom", net
        preprocessing, count = fitted(graph, image_size)
        names = tuple(map(str, range(count))) if classes is None else _class_names(classes)
        if len(names) != count:
            raise ShapeError(f"classes gives {len(names)} classes, but the network has {count} outputs")
    return with_implied_task(Network(name, graph, fresh_weights(graph, seed), names, preprocessing))


def _class_names(classes: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    if isinstance(classes, Integral) and not isinstance(classes, bool):
        names = default_classes(int(classes))
    elif isinstance(classes, Sequence) and not isinstance(classes, str):
        names = tuple(classes)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"classes must be a number from 1 up or a list of names, not {classes!r}")
    return names


def _open_state_dict(state: Mapping[str, Any], overrides: Overrides) -> Network:
    with loading("the state dict"):
        network = from_checkpoint(state_tensors(state), Config(), "The state dict", overrides)
        return replace(network, weights=dict(network.weights))


def _open_local(path: Path, part: str, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    if os.path.isdir(path):
        path = _weights_in(path)

    def load(filename: str) -> Json | None:
        beside = path.with_name(filename)
        return _read_json(beside, COPY_AGAIN) if os.path.exists(beside) else None

    with loading(path):
        if network := format_of_file(path).network(path, COPY_AGAIN, part, overrides, budget):
            overrides.refuse_variant()
            return network
        if path.name in _WEIGHTS_FILES:
            config, name = read_config(load), path.absolute().parent.name
            return from_checkpoint(file_tensors(path, COPY_AGAIN, part), config, str(path), overrides, name)
        tensors = file_tensors(path, COPY_AGAIN, part)
        config = read_config(load) if _config_fits(path, tensors, load) else Config()
        return from_checkpoint(tensors, config, str(path), overrides, path.name)


def _config_fits(path: Path, tensors: Tensors, load: Callable[[str], Json | None]) -> bool:
    """Whether the config.json beside `path` describes these tensors. It may belong to another model there."""
    if not os.path.isfile(beside := path.with_name("config.json")):
        return False
    has_statistics = any(name.endswith("running_mean") for name in tensors.layouts)
    try:  # the tensors are the same in every variant that has this kind of norm
        found = recognised(tensors, Hints(settings=PLAIN if has_statistics else variant_of("groups=1")))[1]
        cause = misfit(load(beside.name) or {}, found)
    except ModelError as error:
        cause = str(error)
    log.info("%s is %s.", beside, f"not used for {path}: {printable(cause)}" if cause else f"used for {path}")
    return not cause


def _weights_in(folder: Path) -> Path:
    for name in _WEIGHTS_FILES:
        if os.path.lexists(folder / name):
            return folder / name
    try:
        found = [name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES)]
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}") from None
    advice = f". Name the file that you mean: it holds {some_of(found)}" if found else ""
    raise ModelError(f"the folder {folder} has no {' or '.join(_WEIGHTS_FILES)}{advice}")


def _open_hub(repo: str, name: str, progress: bool, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    def load(filename: str) -> Json | None:
        path = hub.fetch(repo, filename, progress=progress, optional=True)
        return None if path is None else _read_json(path, hub.remedy(path))

    with loading(repo):
        config = read_config(load)  # first, so that a refusal comes before the long download
        path = hub.fetch_any(repo, _WEIGHTS_FILES, progress=progress)
        if path is None:
            raise ModelError(f"the repository has no {' or '.join(_WEIGHTS_FILES)}")
        if not path.with_name("config.json").exists():  # the weights may be of a newer commit than the config
            config = read_config(load)
        remedy = hub.remedy(path)
        if network := format_of_file(path).network(path, remedy, "", overrides, budget):
            overrides.refuse_variant()
        network = network or from_checkpoint(file_tensors(path, remedy, ""), config, repo, overrides, repo)
    return replace(network, name=name, licence=CC_BY_NC if _NON_COMMERCIAL_IDS.match(repo) else network.licence)


def _read_json(path: Path, remedy: str) -> Json:
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        contents = None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} is damaged: it is not a JSON object. {remedy}")
    return contents
