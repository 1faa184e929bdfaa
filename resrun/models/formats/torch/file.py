"""Reading a PyTorch checkpoint one tensor at a time, without PyTorch."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError
from resrun.models.formats.open_file import COPY_AGAIN, Damaged, OpenFile
from resrun.models.formats.torch.layouts import MAX_AXES, SIGNATURE_BYTES, Saved, Storage, format_of
from resrun.models.formats.torch.pickles import Call, Global, Reference, TooLarge
from resrun.models.formats.torch.views import StorageView
from resrun.models.formats.unwrap import NoStateDict, unwrap
from resrun.models.notes import notes_in
from resrun.models.weights import TensorLayout

# Deflate, shared storages and strides all let a small file stand for much data. Dense weights deflate by a tenth.
MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 16 << 20  # bytes
_MAX_WRAPPERS = 8  # around one tensor; a cycle would have no end

_EXPORT = "torch.save(model.state_dict(), 'weights.pth')"
_PARAMETERS = "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"  # as saved up to PyTorch 0.4
_PLAIN_DTYPES = "uint16", "uint32", "uint64"
_EXTENDED_DTYPES = "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
_NOT_DENSE = {
    "_rebuild_qtensor": "is quantized. Save the float model's state dict",
    "_rebuild_sparse_tensor": "is sparse. Save it after .to_dense()",
    "_rebuild_meta_tensor_no_storage": "was on the meta device, so its values were never saved",
}


def is_torch_file(path: Path) -> bool:
    return format_of(OpenFile(path).first_bytes(SIGNATURE_BYTES)) is not None


class TorchFile:
    """The state dict in an open checkpoint, as `unwrap` finds it. Like a `TensorFile`, it stays readable from any
    thread, after fork, and after the path is replaced or removed.

    A refusal at opening that is not for damage leaves naming the file to the caller.
    """

    def __init__(self, path: Path, remedy: str = COPY_AGAIN, part: str = "") -> None:
        self.path, self._remedy = path, remedy
        with self._refusing():
            self._file = OpenFile(path)
            reader = format_of(self._file.first_bytes(SIGNATURE_BYTES))
            if reader is None:
                raise ModelError("it is not a PyTorch checkpoint")
            saved = reader(self._file)
        self.notes = notes_in(saved.root)
        self._views: dict[str, StorageView] = {}
        for name, tensor in _state_dict(saved, str(path), part).items():
            with self._refusing(name):
                self._views[name] = _view(name, tensor, saved)
        with self._refusing():
            self._check_expansion()
        self.layouts: Mapping[str, TensorLayout] = {
            name: TensorLayout(view.shape, view.dtype.name) for name, view in self._views.items()
        }

    def _check_expansion(self) -> None:
        records = {view.storage.record for view in self._views.values()}
        size = max(sum(view.cost for view in self._views.values()), sum(record.size for record in records))
        if size > max(_ALWAYS_ALLOWED, MAX_EXPANSION * self._file.size):
            raise TooLarge(f"its tensors take {size:,} bytes, over {MAX_EXPANSION} times the file's size")

    @contextmanager
    def _refusing(self, tensor: str = "") -> Iterator[None]:
        where = f"in {tensor}, " if tensor else ""
        try:
            yield
        except Damaged as error:
            raise self.damaged(f"{where}{error}") from None
        except TooLarge as error:
            raise ModelError(f"{where}{error}. Save the weights alone, with {_EXPORT}") from None

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. {self._remedy}")

    def read(self, name: str) -> NDArray[Any]:
        with self._refusing(name):
            return self._views[name].read()


def _state_dict(saved: Saved, label: str, part: str) -> dict[str, Any]:
    try:
        return unwrap(saved.root, _is_tensor, label, part)
    except NoStateDict as error:
        calls = [value for value in error.seen if isinstance(value, Call)]
        if any(isinstance(call.state, dict) and "_modules" in call.state for call in calls):
            raise ModelError(
                "it holds a whole pickled model, and resrun runs no code from a file. "
                f"Load it in PyTorch, and export its weights with {_EXPORT}"
            ) from None
        if any(call.function.endswith("multiarray._reconstruct") for call in calls):
            raise ModelError(f"{error}. NumPy arrays are not read from a pickle: save them as tensors") from None
        raise ModelError(f"{error}. Save the weights with {_EXPORT}") from None


def _is_tensor(value: object) -> bool:
    if isinstance(value, Call):
        return value.function in _PARAMETERS or (value.function.startswith("torch.") and "._rebuild_" in value.function)
    return isinstance(value, Reference) and isinstance(value.key, str | int)  # as the tar format has them


def _view(name: str, tensor: object, saved: Saved) -> StorageView:
    """The strided view that a pickled tensor describes, after unwrapping parameters and tensor subclasses."""
    for _ in range(_MAX_WRAPPERS):
        tensor = saved.resolve(tensor) if isinstance(tensor, Reference) else tensor
        if not isinstance(tensor, Call):
            break
        function = tensor.function.rpartition(".")[2]
        match function, tensor.arguments:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *more):
                return _dense(saved, storage, offset, shape, strides, None, more[2:])
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global(dtype), *more):
                return _dense(saved, storage, offset, shape, strides, dtype.removeprefix("torch."), more)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (inner, _, arguments, _):
                tensor = Call(inner, arguments)
            case "Parameter" | "Variable", _ if isinstance(tensor.state, tuple) and tensor.state:
                tensor = tensor.state[0]
            case (
                "Parameter"
                | "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor",
                (inner, *_),
            ):
                tensor = inner
            case _:
                cause = _NOT_DENSE.get(function, f"is not a plain tensor: it is made by {tensor.function!r}")
                raise ModelError(f"{name} {cause}")
    raise Damaged("its description is broken")


def _dense(
    saved: Saved, storage: object, offset: object, shape: object, strides: object, dtype: str | None, flags: list[Any]
) -> StorageView:
    storage = saved.resolve(storage) if isinstance(storage, Reference) else storage
    if not (isinstance(storage, Storage) and isinstance(offset, int)):
        raise Damaged("its storage is missing")
    if any(flags):
        raise ModelError("a tensor is a lazily negated or conjugated view. Save a .clone() of it")
    return StorageView(storage, _numpy_type(dtype or storage.dtype, storage), offset, _sizes(shape), _sizes(strides))


def _numpy_type(name: str, storage: Storage) -> np.dtype[Any]:
    if name in _EXTENDED_DTYPES:
        importlib.import_module("ml_dtypes")  # teaches NumPy the type
    if name in (storage.dtype, *_PLAIN_DTYPES, *_EXTENDED_DTYPES):
        return np.dtype(name)
    raise ModelError(f"a tensor holds {name!r}, which resrun does not read. Save it as float32")


def _sizes(value: object) -> tuple[int, ...]:
    if isinstance(value, Call) and value.function == "torch.Size" and value.arguments:
        value = value.arguments[0]
    if not (isinstance(value, tuple | list) and len(value) <= MAX_AXES and all(type(size) is int for size in value)):
        raise Damaged(f"its shape or strides are not up to {MAX_AXES} integers")
    return tuple(value)
