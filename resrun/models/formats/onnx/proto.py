"""Parsing a file without its weights.

`onnx.load` holds the whole file in memory twice. Here the outer fields are walked by hand, a large tensor's bytes
are noted as external data in the file itself, and protobuf parses all the rest.
"""

from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto

from resrun.errors import ModelError
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.storage import OWN_FILE
from resrun.models.formats.open_file import GIT_LFS_POINTER, OpenFile

LARGE_BYTES = 1024
MOST_FIELDS = 500_000  # that are walked by hand; a network of 1,000 layers has about 20,000
MOST_PARSED_BYTES = 2**31 - 2**12  # the most that one read gives, and about the most that protobuf takes
PARSED_GROWTH = 8  # parsed fields take up to about this many times their bytes

_TOWARDS_TENSORS = "graph", "initializer", "node", "attribute", "t"
_PLAIN_NUMBERS = "raw_data", "float_data", "double_data"  # all are little-endian values, end to end
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_LONGEST_HEADER = 20


def read_proto(file: OpenFile, allowance: Allowance) -> ModelProto:
    model = ModelProto()
    try:
        _FieldWalk(file, allowance).merge(model, 0, file.size)
    except DecodeError:
        if file.first_bytes(32).startswith(GIT_LFS_POINTER):
            raise ModelError("it is a Git LFS pointer, not the model. Fetch that with `git lfs pull`") from None
        raise ModelError("it is cut short or damaged, or is not an ONNX file. Copy or download it again") from None
    return model


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Decode a protobuf varint: its value, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError


class _FieldWalk:
    def __init__(self, file: OpenFile, allowance: Allowance) -> None:
        self._file, self._allowance, self._fields = file, allowance, 0

    def merge(self, message: Any, start: int, end: int) -> None:
        while start < end:
            number, body, stop = self._field(start, end)
            field = message.DESCRIPTOR.fields_by_number.get(number)
            name = field.name if field and stop - body >= LARGE_BYTES else ""
            if name in _TOWARDS_TENSORS:
                part = getattr(message, name)
                self.merge(part.add() if hasattr(part, "add") else part, body, stop)
            elif name in _PLAIN_NUMBERS:
                message.data_location = TensorProto.EXTERNAL
                for key, value in ("location", OWN_FILE), ("offset", body), ("length", stop - body):
                    message.external_data.add(key=key, value=str(value))
            elif stop - start > MOST_PARSED_BYTES:
                raise DecodeError
            else:
                self._allowance.spend(PARSED_GROWTH * (stop - start))
                message.MergeFromString(self._file.read(start, stop - start))
            start = stop
        if isinstance(message, TensorProto) and any(entry.value == OWN_FILE for entry in message.external_data):
            message.data_location = TensorProto.EXTERNAL  # a later field may have said otherwise

    def _field(self, start: int, end: int) -> tuple[int, int, int]:
        """The number of the field at `start`, and where its contents begin and end."""
        self._fields += 1
        header = self._file.read(start, min(_LONGEST_HEADER, end - start))
        tag, body = _varint(header, 0)
        if tag & 7 == _DELIMITED:
            length, body = _varint(header, body)
        elif tag & 7 == _VARINT:
            length = _varint(header, body)[1] - body
        else:
            length = _FIXED_BYTES.get(tag & 7, end)
        if start + body + length > end or self._fields > MOST_FIELDS:
            raise DecodeError
        return tag >> 3, start + body, start + body + length
