"""The Open Inference Protocol's messages, with its binary tensor extension."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from resrun.engine.backend import Array
from resrun.errors import UsageError
from resrun.graph.ops import Shape

INPUT, OUTPUT, DATATYPE, VERSION = "x", "logits", "FP32", "1"
HEADER_LENGTH = "Inference-Header-Content-Length"
NUMBER_BYTES = 100  # of one in an answer: as an object, as text, and as that text's copies on their way out
_FLOAT = np.dtype("<f4")
_UNSUPPORTED = {"classification", "shared_memory_region"}  # to ignore these would give a wrong answer
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", int: "an integer"}


def metadata(name: str, image: Shape, width: int) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "resrun",
        "inputs": [{"name": INPUT, "datatype": DATATYPE, "shape": [-1, *image]}],
        "outputs": [{"name": OUTPUT, "datatype": DATATYPE, "shape": [-1, width]}],
    }


def split(body: bytes, header_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary data after it."""
    text = str(len(body)) if header_length is None else header_length
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= len(body)):
        raise UsageError(f"{HEADER_LENGTH} must be the length of the JSON, within the body's {len(body)} bytes")
    return body[: int(text)], memoryview(body)[int(text) :]


def parsing_bytes(text: bytes) -> int:
    """An upper bound on the memory that parsing this JSON takes, which can be thirty times its size."""
    copies = 2 if text.isascii() and b"\\" not in text else 9  # one wide character makes a whole string wide
    return copies * len(text) + 60 * text.count(b",") + 200 * sum(map(text.count, (b"[", b"{", b":")))


@dataclass(frozen=True)
class Inference:
    """A parsed inference request, whose tensor data is not yet validated."""

    id: str | None
    shape: Shape
    data: list[Any] | memoryview
    answers_in_binary: bool

    @classmethod
    def parse(cls, text: bytes, binary: memoryview) -> "Inference":
        try:  # calls into Python release the GIL, which the C parser alone would hold until it ends
            message = json.loads(text, parse_float=lambda digits: float(digits), parse_int=lambda digits: int(digits))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the request is not valid JSON: {error}") from None
        inputs = _field(message, "inputs", list, [])
        if len(inputs) != 1 or _field(inputs[0], "name", str) != INPUT:
            raise UsageError(f"the model has one input, named {INPUT}")
        if _field(tensor := inputs[0], "datatype", str) != DATATYPE:
            raise UsageError(f"{INPUT}'s datatype must be {DATATYPE}. For image files, use /classify")
        shape = _field(tensor, "shape", list, [])
        if len(shape) != 4 or not all(type(side) is int and 0 < side < 2**31 for side in shape):
            raise UsageError(f"{INPUT}'s shape must be four positive integers: images, channels, height and width")
        size, data = _field(_parameters(tensor), "binary_data_size", int), _field(tensor, "data", list)
        if (size is None) == (data is None):
            raise UsageError(f"{INPUT} needs either data, or the parameter binary_data_size")
        if (size or 0) != len(binary):
            raise UsageError(f"binary_data_size gives {size or 0} bytes, but {len(binary)} follow the JSON")
        in_binary = _field(_parameters(message), "binary_data_output", bool, False)
        for output in _field(message, "outputs", list, []):
            if _field(output, "name", str) != OUTPUT:
                raise UsageError(f"the model has one output, named {OUTPUT}")
            in_binary = _field(_parameters(output), "binary_data", bool, in_binary)
        return cls(_field(message, "id", str), tuple(shape), binary if data is None else data, in_binary)

    def array(self) -> Array:
        count = math.prod(self.shape)
        if isinstance(self.data, memoryview):
            if len(self.data) != count * _FLOAT.itemsize:
                raise UsageError(f"that shape takes {count * _FLOAT.itemsize} bytes, but there are {len(self.data)}")
            x = np.frombuffer(self.data, _FLOAT)
        else:
            numbers = self.data
            for side in self.shape[1:] if numbers and isinstance(numbers[0], list) else ():
                if not all(isinstance(row, list) and len(row) == side for row in numbers):
                    raise UsageError("nested data must follow the shape")
                numbers = [each for row in numbers for each in row]
            if len(numbers) != count or not all(type(number) in (float, int) for number in numbers):
                raise UsageError(f"that shape takes {count} numbers, flat or nested to match it")
            try:
                with np.errstate(over="ignore"):
                    x = np.array(numbers, _FLOAT)
            except OverflowError:
                x = np.array([np.inf], _FLOAT)
        if not (np.isfinite(x.min()) and np.isfinite(x.max())):
            raise UsageError(f"{INPUT} has values that are not finite in {DATATYPE}")
        return x.reshape(self.shape)

    def answer(self, name: str, logits: Array) -> tuple[bytes, bytes]:
        """The JSON, and any binary data after it."""
        output: dict[str, Any] = {"name": OUTPUT, "datatype": DATATYPE, "shape": logits.shape}
        binary = logits.astype(_FLOAT).tobytes() if self.answers_in_binary else b""
        output |= {"parameters": {"binary_data_size": len(binary)}} if binary else {"data": logits.ravel().tolist()}
        message = {"model_name": name, "model_version": VERSION, "outputs": [output]}
        return json.dumps(message | ({} if self.id is None else {"id": self.id})).encode(), binary


def _field(holder: object, name: str, kind: type, default: Any = None) -> Any:
    if not isinstance(holder, dict):
        raise UsageError(f"the request needs an object with the field {name}")
    if (value := holder.get(name)) is not None and type(value) is not kind:
        raise UsageError(f"{name} must be {_KINDS[kind]}")
    return default if value is None else value


def _parameters(holder: object) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(holder, "parameters", dict, {})
    if asked := sorted(name for name in _UNSUPPORTED if parameters.get(name)):
        raise UsageError(f"this server does not have the extension for {asked[0]}")
    return parameters
