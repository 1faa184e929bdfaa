"""Writing a network as an ONNX file, with its class names and preprocessing in the metadata and in NAME.json."""

import json
import logging
import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from resrun.graph.int8_ops import is_int8, parameter_bytes
from resrun.models.formats.model_file import METADATA_KEY, describe, model_draft
from resrun.models.formats.onnx.beside import read_sidecar
from resrun.models.formats.onnx.embedded import EMBEDDED_KEY, embedded_text
from resrun.models.formats.onnx.file import needed_layers, read_layer
from resrun.models.formats.onnx.qdq import QdqWriter
from resrun.models.formats.onnx.sidecar import PRODUCER, sidecar_path, sidecar_text
from resrun.models.formats.onnx.standalone import PIXELS, STANDALONE_KEY, standalone_graph
from resrun.models.network import Network
from resrun.models.trained_images import TrainedImages

log = logging.getLogger("resrun")

IR_VERSION = 9
MOST_INLINE_BYTES = 2_000_000_000  # protobuf stops at 2 GiB
DATA_ALIGNMENT = 4096  # so that a runtime can map each tensor


def unrelated_json(path: Path) -> Path | None:
    """The file in the way of this export's NAME.json, unless an earlier export wrote it."""
    sidecar = sidecar_path(path)
    return sidecar if sidecar.exists() and read_sidecar(sidecar) is None else None


def save_onnx(
    network: Network, path: str | os.PathLike[str], standalone: bool = False, overwrite: bool = False
) -> None:
    """Replace `path` with the whole file. Weights over 2 GB go beside it, in a file whose name adds `.data`.

    NAME.json replaces an unrelated file only with `overwrite`.
    """
    graph, data = network.graph, Path(f"{os.fspath(path)}.data")
    with ExitStack() as files:
        draft = files.enter_context(model_draft(path))
        model, tensors = _structure(network, standalone)
        if not overwrite and (other := unrelated_json(Path(path))):
            log.warning("%s gets no classes and preprocessing beside it, since %s is another file.", path, other)
        else:
            files.enter_context(model_draft(sidecar_path(Path(path)))).write_text(
                sidecar_text(network, model, standalone)
            )
        external = parameter_bytes(graph) > MOST_INLINE_BYTES
        file = files.enter_context(files.enter_context(model_draft(data)).open("wb")) if external else None
        for name in dict.fromkeys(name for node in model.graph.node for name in node.input if name in tensors):
            tensor = numpy_helper.from_array(tensors[name], name)
            if file and name in graph.parameters:
                offset = file.seek(-file.tell() % DATA_ALIGNMENT, os.SEEK_CUR)
                onnx.external_data_helper.set_external_data(tensor, data.name, offset, file.write(tensor.raw_data))
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
        draft.write_bytes(model.SerializeToString())


def _structure(network: Network, standalone: bool) -> tuple[onnx.ModelProto, Mapping[str, NDArray[Any]]]:
    """The ONNX model without its initializers, and the tensors that they come from."""
    description = describe(replace(network, trained_images=TrainedImages(), refit=None))
    del description["graph"]
    graph = standalone_graph(network) if standalone else network.graph
    writer = QdqWriter(graph, network.weights)
    if standalone:
        description[STANDALONE_KEY] = True
        writer.write_normalisation(PIXELS, graph.inputs[0], network.preprocessing)
    for node in graph.nodes:
        writer.write(node)
    used = {layer.outputs[0] for layer in needed_layers([read_layer(node) for node in writer.nodes], graph.outputs)[0]}
    nodes = [node for node in writer.nodes if node.output[0] in used]
    width = len(network.classes) if standalone else network.width
    scores = helper.make_tensor_value_info(graph.outputs[0], onnx.TensorProto.FLOAT, ["batch", width])
    model = helper.make_model(
        helper.make_graph(nodes, network.name or "network", [_input(network, standalone)], [scores]),
        opset_imports=[helper.make_opsetid("", writer.opset)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    metadata = {METADATA_KEY: json.dumps(description)}
    if standalone or is_int8(graph):
        metadata[EMBEDDED_KEY] = embedded_text(network, model.graph, writer.constants)
    helper.set_model_props(model, metadata)
    return model, ChainMap(writer.constants, network.weights)  # type: ignore[arg-type]


def _input(network: Network, standalone: bool) -> onnx.ValueInfoProto:
    channels, size, _ = network.preprocessing.shape
    if standalone:
        return helper.make_tensor_value_info(PIXELS, onnx.TensorProto.UINT8, ["batch", size, size, 3])
    sides = (size, size) if network.fits_one_size else ("height", "width")
    return helper.make_tensor_value_info(network.graph.inputs[0], onnx.TensorProto.FLOAT, ["batch", channels, *sides])
