"""A checkpoint's tensors, from a file of any format or from memory, with no network in mind."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resrun.errors import ModelError, UsageError
from resrun.models.formats.tensor_file import COPY_AGAIN, TensorFile
from resrun.models.formats.torch.file import TorchFile, is_torch_file
from resrun.models.formats.unwrap import unwrap
from resrun.models.weights import Renamed, StateDict, Tensors, is_tensor


def open_tensors(source: str | os.PathLike[str] | Mapping[str, Any]) -> Tensors:
    """The state dict in a mapping, a .safetensors file or a PyTorch checkpoint, without wrappers and their prefixes.

    A path may end in #KEY, to choose among several. Tensors are read when they are asked for.
    """
    if isinstance(source, Mapping):
        with loading("the state dict"):
            return state_tensors(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"weights are a path or a state dict, not {type(source).__name__}")
    path, part = split_part(Path(os.path.expanduser(source)))
    file = open_file(path, part=part)
    with loading(path):
        return file_tensors(file, part)


@contextmanager
def loading(label: object) -> Iterator[None]:
    """Put the model's name in front of a refusal. A bad value inside a file is the file's fault, not the caller's."""
    try:
        yield
    except (ModelError, UsageError) as error:
        named = str(error).startswith((f"{label} is ", f"cannot read {label}:", f"cannot load {label}:"))
        raise ModelError(str(error) if named else f"cannot load {label}: {error}") from None


def split_part(path: Path) -> tuple[Path, str]:
    """`run.pth#ema` as the file and the key. A file that really has such a name comes first."""
    file, _, part = str(path).rpartition("#")
    return (Path(file), part) if not os.path.lexists(path) and os.path.isfile(file) else (path, "")


def open_file(path: Path, remedy: str = COPY_AGAIN, part: str = "") -> TensorFile | TorchFile:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ModelError(f"cannot read {path}: it is not a regular file")
    if not is_torch_file(path):
        return TensorFile(path, remedy)
    with loading(path):
        return TorchFile(path, remedy, part)


def file_tensors(file: TensorFile | TorchFile, part: str = "") -> Tensors:
    if isinstance(file, TorchFile):  # which has to unwrap before it knows its tensors
        return file
    return Renamed(file, unwrap({name: name for name in file.layouts}, lambda _: True, str(file.path), part))


def state_tensors(state: Mapping[str, Any]) -> Tensors:
    return StateDict(unwrap(state, is_tensor, "The state dict"))
