"""Reading a .safetensors file one tensor at a time."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from resrun.errors import ModelError
from resrun.models.formats.open_file import COPY_AGAIN, GIT_LFS_POINTER, OpenFile
from resrun.models.formats.unwrap import unwrap
from resrun.models.weights import Renamed, SavedTensors, TensorLayout
from resrun.system.checksums import checksum

_DTYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_COMPRESSED_STARTS = (b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class TensorFile:
    """An open file. It stays readable from any thread, after fork, and after the path is replaced or removed.

    `remedy` tells the user how to get a good copy if this one is damaged.
    """

    def __init__(self, path: Path, remedy: str = COPY_AGAIN) -> None:
        self.path, self._remedy = path, remedy
        self._open_file = OpenFile(path)
        try:
            # A memory map would keep every page that was read in the resident set, and die on a shrinking file.
            opened: Any = safe_open(path, "numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._unreadable(self._open_file.first_bytes(64), error) from None
        self._file = opened
        self.unverified: dict[str, int] = {}  # the checksums of tensors that have not been read yet
        self.metadata: Mapping[str, str] = self._file.metadata() or {}
        self.layouts: Mapping[str, TensorLayout] = {name: self._layout(name) for name in self._file.offset_keys()}
        if any(layout.dtype == "bfloat16" for layout in self.layouts.values()):
            importlib.import_module("ml_dtypes")  # teaches NumPy the type

    def _layout(self, name: str) -> TensorLayout:
        entry = self._file.get_slice(name)
        return TensorLayout(tuple(entry.get_shape()), _DTYPES.get(entry.get_dtype(), entry.get_dtype()))

    def _unreadable(self, start: bytes, error: Exception) -> ModelError:
        """Say what the file is, given that safetensors refused it."""
        if not start:
            return self.damaged("the file is empty")
        if start.startswith(GIT_LFS_POINTER):
            return ModelError(f"{self.path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`")
        if start.startswith(_COMPRESSED_STARTS) and start[8:9] != b"{":
            return ModelError(f"{self.path} is a compressed file. Unpack it first")
        if self.path.suffix.lower() == ".onnx":
            return ModelError(
                f"{self.path} is an ONNX file, which holds a whole model: give it to resrun.load or --model"
            )
        if len(start) <= 8 or start[8:9] == b"{":  # the header's length, and then its JSON
            return self.damaged(f"it is cut short, or its header is broken ({error})")
        if start.startswith(_PICKLE_STARTS):
            return ModelError(
                f"{self.path} is a pickle that torch.save did not write, or it is damaged. "
                "Save the weights with torch.save(model.state_dict(), 'weights.pth')"
            )
        return ModelError(
            f"{self.path} is not a .safetensors file or a PyTorch checkpoint, or it is damaged. {self._remedy}"
        )

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. {self._remedy}")

    def read(self, name: str) -> NDArray[Any]:
        try:
            tensor: NDArray[Any] = self._file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self.damaged(f"{name} cannot be read ({error})") from None
        finally:  # the true cause of any damage that the read met
            self._open_file.require_unchanged()
        if (expected := self.unverified.get(name)) is not None and checksum(tensor) != expected:
            raise ModelError(
                f"{self.path} is damaged: {name} does not match its checksum. {self._remedy}. "
                'If you changed the weights on purpose, delete "checksums" from the JSON in its metadata'
            )
        self.unverified.pop(name, None)
        return tensor


def state_dict_in(path: Path, remedy: str = COPY_AGAIN, part: str = "") -> SavedTensors:
    file = TensorFile(path, remedy)
    return Renamed(file, unwrap({name: name for name in file.layouts}, lambda _: True, str(path), part), file.metadata)
