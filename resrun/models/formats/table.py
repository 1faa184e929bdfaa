"""The file formats, and choosing one for a path."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resrun.engine.budget import Budget
from resrun.errors import ModelError, UsageError, checked_number
from resrun.models.formats.model_file import read_network, save_network
from resrun.models.formats.open_file import COPY_AGAIN
from resrun.models.formats.tensor_file import state_dict_in
from resrun.models.formats.torch.file import TorchFile, is_torch_file
from resrun.models.formats.unwrap import unwrap
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.weights import Renamed, SavedTensors, StateDict, Tensors, is_tensor

log = logging.getLogger("resrun")

ModelSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class FileFormat:
    """Readers take a path and the remedy for a damaged file. They leave naming the file to `loading`."""

    suffixes: tuple[str, ...]
    recognises: Callable[[Path], bool]
    # The state dict under a #KEY, from which a family tells the network.
    tensors: Callable[[Path, str, str], SavedTensors] | None = None
    # The network, if the file describes its own. The second text is the #KEY.
    network: Callable[[Path, str, str, Overrides, Callable[[], Budget]], Network | None] = lambda *_: None
    save: Callable[..., None] | None = None  # takes the network, the path and the format's own options


def _open_model_file(
    path: Path, remedy: str, part: str, overrides: Overrides, budget: Callable[[], Budget]
) -> Network | None:
    network = read_network(path, remedy)
    if network and overrides.scores == "probabilities":
        raise ModelError("a model file's graph gives logits, not probabilities. Give --scores logits")
    return network


def _open_onnx(path: Path, remedy: str, part: str, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    from resrun.models.formats.onnx.classifier import open_classifier  # deferred, as onnx is slow to import

    return open_classifier(path, part, overrides, budget)


def _save_onnx(network: Network, path: str | os.PathLike[str], **options: bool) -> None:
    from resrun.models.formats.onnx.export import save_onnx

    save_onnx(network, path, **options)


FORMATS = (
    FileFormat((".onnx",), lambda path: path.suffix.lower() == ".onnx", network=_open_onnx, save=_save_onnx),
    FileFormat((".pth", ".pt", ".bin", ".ckpt", ".tar"), is_torch_file, TorchFile),
    # Last, since its reader says what a file of no known format seems to be.
    FileFormat((".safetensors",), lambda _: True, state_dict_in, _open_model_file, save_network),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
SAVERS = {suffix: each.save for each in FORMATS if each.save for suffix in each.suffixes}


def format_of_file(path: Path) -> FileFormat:
    return next(each for each in FORMATS if each.recognises(path))


def file_tensors(path: Path, remedy: str, part: str) -> SavedTensors:
    return next(each.tensors for each in FORMATS if each.tensors and each.recognises(path))(path, remedy, part)


def state_tensors(state: Mapping[str, Any]) -> SavedTensors:
    tensors = unwrap(state, is_tensor, "The state dict")
    return Renamed(StateDict(tensors), {name: name for name in tensors}, state)


def open_tensors(source: ModelSource) -> Tensors:
    """The state dict in a mapping or a file, without wrappers and their prefixes.

    A path may end in #KEY, to choose among several. Tensors are read when they are asked for.
    """
    if isinstance(source, Mapping):
        with loading("the state dict"):
            return state_tensors(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"weights are a path or a state dict, not {type(source).__name__}")
    path, part = split_part(Path(os.path.expanduser(source)))
    with loading(path):
        return file_tensors(path, COPY_AGAIN, part)


def save_by_suffix(
    network: Network,
    path: str | os.PathLike[str],
    *,
    standalone: bool = False,
    min_probability: float | None = None,
    overwrite: bool = False,
) -> None:
    """`min_probability` replaces the network's own, and 0 removes it. `overwrite` is for an ONNX file's NAME.json."""
    if (suffix := Path(path).suffix.lower()) in (".pt", ".pth"):
        raise UsageError(f"cannot write {path}: resrun saves .safetensors and .onnx files")
    if standalone and suffix != ".onnx":
        raise UsageError(f"only an ONNX file can be standalone: name it {Path(path).stem}.onnx")
    if standalone or min_probability:
        network.require_scores()
    if min_probability is not None:
        network = replace(network, min_probability=checked_number("min_probability", min_probability, most=1) or None)
    if not network.classes:
        log.warning("%s gets only the backbone, which gives features and no classes.", path)
    options = {"standalone": standalone, "overwrite": overwrite} if suffix == ".onnx" else {}
    SAVERS.get(suffix, save_network)(network, path, **options)


@contextmanager
def loading(label: object) -> Iterator[None]:
    """Put the model's name in front of a refusal. A bad value inside a file is the file's fault, not the caller's."""
    try:
        yield
    except (ModelError, UsageError) as error:
        starts = f"{label} is ", f"{label} was ", f"cannot read {label}:", f"cannot load {label}:"
        if isinstance(error, ModelError) and str(error).startswith(starts):
            raise
        raise ModelError(f"cannot load {label}: {error}") from None


def split_part(path: Path) -> tuple[Path, str]:
    """Split `run.pth#ema` into the file and the key or keys. A file that really has such a name comes first."""
    file = text = str(path)
    while "#" in file and not os.path.lexists(file):
        file = file.rpartition("#")[0]
    return (Path(file), text[len(file) + 1 :]) if os.path.isfile(file) else (path, "")
