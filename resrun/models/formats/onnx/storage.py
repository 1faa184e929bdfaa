"""Tensors as the file stores them: inside its description, elsewhere in the file, or in files beside it."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from resrun.errors import ModelError
from resrun.graph.int8_ops import FLOAT
from resrun.models.formats.onnx.names import shown, text
from resrun.models.formats.onnx.values import Constant, checked_shape
from resrun.models.formats.open_file import OpenFile

OWN_FILE = "\0"  # as an external tensor's location: the model file itself. No real path holds this
PIECE_VALUES = 1 << 18  # converted at a time, so that a half-precision or transposed weight costs no second copy
MOST_OPEN_FILES = 16  # some models have a file for each tensor, more than a process may hold open

_FLOATS = "FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"
_INTEGERS = "BOOL", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type) if known else f"type {element_type}"


def working_dtype(element_type: int) -> np.dtype[Any]:
    """The NumPy dtype that holds values of an ONNX type. Every float type becomes float32."""
    if (name := type_name(element_type)) not in _FLOATS + _INTEGERS:
        raise ModelError(f"resrun does not compute with values of {name}")
    return FLOAT if name in _FLOATS else np.dtype(name.lower())


def _fill(file: OpenFile, start: int, stored: np.dtype[Any], out: NDArray[Any]) -> None:
    if out.size <= PIECE_VALUES:
        out[...] = np.frombuffer(file.read(start, out.size * stored.itemsize), stored).reshape(out.shape)
    elif len(out) == 1:
        _fill(file, start, stored, out[0])
    else:
        first, second = np.array_split(out, 2)
        _fill(file, start, stored, first)
        _fill(file, start + first.size * stored.itemsize, stored, second)


class TensorStore:
    """Turns a model's tensors into lazy constants. Their offsets are checked at once, and their values read later."""

    def __init__(self, path: Path, own: OpenFile) -> None:
        # In Hugging Face's cache the model and its data are both links into one other folder.
        self._folders = path.absolute().parent.resolve(), path.resolve().parent
        self._files = {OWN_FILE: own}

    def constant(self, tensor: TensorProto) -> Constant:
        try:
            shape, dtype = checked_shape(tuple(tensor.dims)), working_dtype(tensor.data_type)
            if tensor.data_location != TensorProto.EXTERNAL:
                return Constant(shape, dtype, Constant.of(numpy_helper.to_array(tensor)).fill)
            stored = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
            file, size = self._file(entries.get("location", "")), math.prod(shape) * stored.itemsize
            start, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            if length != size:
                raise ModelError(f"its shape {shape} takes {size} bytes, but it has {length}")
            if not 0 <= start <= file.size - size:
                raise ModelError(f"it lies outside {file.label}, which may be cut short. Copy or download it again")
            return Constant(shape, dtype, partial(_fill, file, start, stored))
        except (ModelError, ValueError, TypeError) as error:
            raise ModelError(f"tensor {shown(text(tensor.name))}: {shown(error, 2000)}") from None

    def _file(self, location: str) -> OpenFile:
        if location not in self._files:
            places = [folder / location for folder in self._folders]
            path = Path(os.path.realpath(next(filter(os.path.lexists, places), places[0])))
            climbs = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
            if climbs or not (path.is_relative_to(self._folders[0]) or path.parent == self._folders[1]):
                raise ModelError(f"its data is in {shown(location)}, which is outside the model's folder")
            self._files[location] = OpenFile(path, held=len(self._files) < MOST_OPEN_FILES)
        return self._files[location]
