"""resrun's own graph in an export's metadata, for the exports whose ONNX nodes differ from it: int8 and standalone.

With it the file loads back as the very model that was exported. It counts only while the nodes and their constants have
the stored digest. A file that another tool has changed is translated like any other.
"""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import INT8, value_types
from resrun.graph.ops import Shape
from resrun.graph.serialize import graph_from_json, graph_to_json
from resrun.models.formats.model_file import METADATA_KEY
from resrun.models.formats.onnx.file import OnnxFile, OnnxNode, read_layer
from resrun.models.formats.onnx.qdq import original_weight
from resrun.models.formats.onnx.values import Constant
from resrun.models.network import Network

EMBEDDED_KEY = "resrun.graph"


def embedded_text(network: Network, body: GraphProto, constants: Mapping[str, NDArray[Any]]) -> str:
    """The metadata's value. It also holds the parameters that no node reads by name, such as the int8 epilogues'."""
    layers, graph = [read_layer(node) for node in body.node], network.graph
    read = {name for layer in layers for name in layer.inputs}
    derived = {name: Constant.of(constants[name]) for name in (read & constants.keys()) - graph.parameters.keys()}
    tensors = {
        name: b64encode(network.weights[name].tobytes()).decode() for name in graph.parameters if name not in read
    }
    contents = {
        "digest": _digest(layers, [y.name for y in body.output], derived),
        "graph": graph_to_json(graph),
        "tensors": tensors,
    }
    return json.dumps(contents, separators=(",", ":"))


def embedded_graph(file: OnnxFile) -> tuple[Graph, dict[str, Constant]] | None:
    """The graph and its parameters. None if the file has none, or no longer computes it."""
    if not file.metadata.keys() >= {METADATA_KEY, EMBEDDED_KEY}:
        return None
    try:
        contents, stored = json.loads(file.metadata[EMBEDDED_KEY]), file.body.constants
        graph = graph_from_json(contents["graph"])
        derived = {name: constant for name, constant in stored.items() if name not in graph.parameters}
        if contents["digest"] != _digest(file.body.layers, file.body.outputs, derived):
            return None
        types, constants = value_types(graph), {}
        for name, shape in graph.parameters.items():
            if name not in stored:
                constants[name] = Constant.of(
                    np.frombuffer(b64decode(contents["tensors"][name]), types[name]).reshape(shape)
                )
            else:
                constants[name] = _int8_weight(stored[name], shape) if types[name] == INT8 else stored[name]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ModelError(f"its metadata under {EMBEDDED_KEY} is damaged. Export or download it again") from None
    return graph, constants


def _int8_weight(stored: Constant, shape: Shape) -> Constant:
    if stored.shape not in (shape, (int(np.prod(shape[1:])), shape[0])) or stored.dtype.itemsize != 1:
        raise ValueError
    return Constant(shape, INT8, lambda out: np.copyto(out, original_weight(stored.read(), shape)))


def _digest(layers: Iterable[OnnxNode], outputs: Sequence[str], constants: Mapping[str, Constant]) -> str:
    digest = hashlib.sha256(json.dumps(outputs).encode())
    for layer in layers:
        fields = layer.op, layer.inputs, layer.outputs, layer.attributes
        digest.update(json.dumps(fields, sort_keys=True, default=lambda _: None).encode())
    for name in sorted(constants):
        constant = constants[name]
        digest.update(json.dumps([name, constant.shape, constant.dtype.name]).encode())
        digest.update(constant.read().data)
    return digest.hexdigest()
