"""The Open Inference Protocol's messages, with Triton's extensions: binary tensors, classification and the config."""

import json
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from resrun.data.images.streams import FileBytes
from resrun.engine.backend import Array
from resrun.errors import UsageError, checked_count
from resrun.graph.ops import Shape
from resrun.server.base64_images import files_of
from resrun.server.json_text import parsed
from resrun.system.text import counted

INPUT, OUTPUT, DATATYPE, BYTES, VERSION = "x", "logits", "FP32", "BYTES", "1"
PLATFORM = "resrun_graph"  # the protocol's form is <project>_<format>, and it lists only other runtimes
EXTENSIONS = "binary_tensor_data", "classification", "model_configuration"
HEADER_LENGTH = "Inference-Header-Content-Length"
NUMBER_BYTES = 100  # of one in an answer: as an object, as text, and as that text's copies on their way out
_FLOAT = np.dtype("<f4")
_LENGTH = struct.Struct("<I")  # before each element of a BYTES tensor
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", int: "an integer"}


def metadata(name: str, image: Shape, width: int) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": [{"name": INPUT, "datatype": DATATYPE, "shape": [-1, *image]}],
        "outputs": [{"name": OUTPUT, "datatype": DATATYPE, "shape": [-1, width]}],
    }


def config(name: str, image: Shape, width: int, most_images: int, digest: str) -> dict[str, Any]:
    """Triton's ModelConfig. Its `dims` leave out the batch axis."""
    return {
        "name": name,
        "platform": PLATFORM,
        "backend": "resrun",
        "max_batch_size": most_images,
        "input": [{"name": INPUT, "data_type": f"TYPE_{DATATYPE}", "format": "FORMAT_NCHW", "dims": image}],
        "output": [{"name": OUTPUT, "data_type": f"TYPE_{DATATYPE}", "dims": [width]}],
        "dynamic_batching": {},
        "parameters": {"model_digest": {"string_value": digest}},
    }


def split(body: bytes, header_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary data after it."""
    text = str(len(body)) if header_length is None else header_length
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= len(body)):
        raise UsageError(f"{HEADER_LENGTH} must be the length of the JSON, within the body's {len(body)} bytes")
    return body[: int(text)], memoryview(body)[int(text) :]


@dataclass(frozen=True)
class Inference:
    """A parsed inference request, whose tensor data is not yet validated."""

    id: str | None
    has_files: bool  # whether the input is image files, as BYTES
    shape: Shape
    data: list[Any] | memoryview
    answers_in_binary: bool
    class_count: int  # the best classes to name in place of the logits; 0 for the logits

    @classmethod
    def parse(cls, text: bytes, binary: memoryview) -> "Inference":
        inputs = _field(message := parsed(text), "inputs", list, [])
        if len(inputs) != 1 or _field(inputs[0], "name", str) != INPUT:
            raise UsageError(f"the model has one input, named {INPUT}")
        if (datatype := _field(tensor := inputs[0], "datatype", str)) not in (DATATYPE, BYTES):
            raise UsageError(f"{INPUT}'s datatype must be {DATATYPE}, or {BYTES} for image files")
        shape = _field(tensor, "shape", list, [])
        is_positive = all(type(side) is int and 0 < side < 2**31 for side in shape)
        if datatype == BYTES and not (is_positive and shape and shape[1:] in ([], [1])):
            raise UsageError(f"as {BYTES}, {INPUT}'s shape must be [N] or [N, 1], for N image files")
        if datatype == DATATYPE and not (is_positive and len(shape) == 4):
            raise UsageError(f"{INPUT}'s shape must be four positive integers: images, channels, height and width")
        size, data = _field(_parameters(tensor), "binary_data_size", int), _field(tensor, "data", list)
        if (size is None) == (data is None):
            raise UsageError(f"{INPUT} needs either data, or the parameter binary_data_size")
        if (size or 0) != len(binary):
            raise UsageError(f"binary_data_size gives {size or 0} bytes, but {len(binary)} follow the JSON")
        in_binary, classes = _field(_parameters(message), "binary_data_output", bool, False), 0
        for number, output in enumerate(_field(message, "outputs", list, [])):
            if number or _field(output, "name", str) != OUTPUT:
                raise UsageError(f"the model has one output, named {OUTPUT}")
            in_binary = _field(_parameters(output), "binary_data", bool, in_binary)
            classes = checked_count("classification", _field(_parameters(output), "classification", int, 0), least=0)
        given = binary if data is None else data
        return cls(_field(message, "id", str), datatype == BYTES, tuple(shape), given, in_binary, classes)

    def _flat(self, elements: list[Any]) -> list[Any]:
        for side in self.shape[1:] if elements and isinstance(elements[0], list) else ():
            if not all(isinstance(row, list) and len(row) == side for row in elements):
                raise UsageError("nested data must follow the shape")
            elements = [each for row in elements for each in row]
        return elements

    def files(self) -> list[FileBytes]:
        count = self.shape[0]
        if not isinstance(self.data, memoryview):
            if len(texts := self._flat(self.data)) != count or not all(isinstance(text, str) for text in texts):
                raise UsageError(f"that shape takes {count} strings of base64, flat or nested to match it")
            return files_of(texts)
        files, end = list[FileBytes](), 0
        while len(files) < count and (start := end + _LENGTH.size) <= len(self.data):
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            files.append(FileBytes("", bytes(self.data[start:end])))
        if (len(files), end) != (count, len(self.data)):
            raise UsageError(
                f"that shape takes {counted(count, 'file')}, each after its length in 4 little-endian bytes"
            )
        return files

    def array(self) -> Array:
        count = math.prod(self.shape)
        if isinstance(self.data, memoryview):
            if len(self.data) != count * _FLOAT.itemsize:
                raise UsageError(f"that shape takes {count * _FLOAT.itemsize} bytes, but there are {len(self.data)}")
            x = np.frombuffer(self.data, _FLOAT)
        else:
            numbers = self._flat(self.data)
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

    def answer(self, name: str, digest: str, classes: tuple[str, ...], logits: Array) -> tuple[bytes, bytes]:
        """The JSON, and any binary data after it."""
        values: Any = _best_classes(logits, classes, self.class_count) if self.class_count else logits
        output = {"name": OUTPUT, "datatype": BYTES if self.class_count else DATATYPE, "shape": values.shape}
        binary = b""
        if self.answers_in_binary and self.class_count:
            elements = (text.encode(errors="replace") for text in values.ravel().tolist())
            binary = b"".join(_LENGTH.pack(len(each)) + each for each in elements)
        elif self.answers_in_binary:
            binary = logits.astype(_FLOAT).tobytes()
        output |= {"parameters": {"binary_data_size": len(binary)}} if binary else {"data": values.ravel().tolist()}
        message = {"model_name": name, "model_version": VERSION, "parameters": {"model_digest": digest}}
        return json.dumps(
            message | {"outputs": [output]} | ({} if self.id is None else {"id": self.id})
        ).encode(), binary


def _best_classes(logits: Array, classes: tuple[str, ...], count: int) -> Any:
    """Each as logit:index:label, best first. A binary model's logit is its second class's, and the first has 0."""
    logits = np.pad(logits, ((0, 0), (len(classes) - logits.shape[1], 0)))
    best = np.argsort(-logits, kind="stable")[:, :count]
    return np.array(
        [[f"{row[k]:f}:{k}:{classes[k]}" for k in ks] for row, ks in zip(logits, best, strict=True)], object
    )


def _field(holder: object, name: str, kind: type, default: Any = None) -> Any:
    if not isinstance(holder, dict):
        raise UsageError(f"the request needs an object with the field {name}")
    if (value := holder.get(name)) is not None and type(value) is not kind:
        raise UsageError(f"{name} must be {_KINDS[kind]}")
    return default if value is None else value


def _parameters(holder: object) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(holder, "parameters", dict, {})
    if parameters.get("shared_memory_region"):  # to ignore it would give a wrong answer
        raise UsageError("this server does not have the extension for shared_memory_region")
    return parameters
