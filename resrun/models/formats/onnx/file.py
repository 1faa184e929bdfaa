"""An ONNX file as plain data, with its wiring checked and its nodes in running order."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper

from resrun.errors import ModelError
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.names import layer_name, shown, text
from resrun.models.formats.onnx.proto import read_proto
from resrun.models.formats.onnx.storage import TensorStore, working_dtype
from resrun.models.formats.onnx.values import Constant
from resrun.models.formats.open_file import OpenFile

_STANDARD_DOMAINS = "", "ai.onnx"


@dataclass(frozen=True)
class Input:
    """A graph input. `sizes` is None if the file gives no shape, and a dynamic size appears as its name."""

    dtype: np.dtype[Any]
    sizes: tuple[int | str, ...] | None

    @property
    def is_fixed(self) -> bool:
        return self.sizes is not None and all(isinstance(size, int) for size in self.sizes)

    def __str__(self) -> str:
        return "any shape" if self.sizes is None else f"({', '.join(map(shown, self.sizes))})"


@dataclass(frozen=True)
class OnnxNode:
    """A node. An optional input or output that is left out has the name ''."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def branches(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> set[str]:
        return set(self.inputs).union(*(branch.reads for branch in self.branches)) - {""}


@dataclass(frozen=True)
class Body:
    """A graph, or a branch of one: the layers that its outputs need, and the names that it `reads` from outside."""

    constants: Mapping[str, Constant]
    layers: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    reads: frozenset[str]

    def only(self, outputs: Sequence[str]) -> "Body":
        """The subgraph that computes `outputs`."""
        layers, needed = needed_layers(self.layers, outputs)
        constants = {name: constant for name, constant in self.constants.items() if name in needed}
        return Body(constants, layers, tuple(outputs), frozenset(needed - constants.keys()))

    def every_layer(self) -> Iterator[OnnxNode]:
        for layer in self.layers:
            yield layer
            for branch in layer.branches:
                yield from branch.every_layer()


@dataclass(frozen=True, eq=False)
class OnnxFile:
    path: Path
    opset: int
    inputs: Mapping[str, Input]
    body: Body
    metadata: Mapping[str, str]


def read_file(path: Path, allowance: Allowance) -> OnnxFile:
    """Raises ModelError, mostly without the file's name."""
    data = OpenFile(path)
    model = read_proto(data, allowance)
    if not model.graph.output:
        cause = "it has no graph with an output" if data.size else "the file is empty"
        raise ModelError(f"{cause}. Copy or download it again")
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not model.opset_import and model.ir_version >= 3:  # they come after the graph
        raise ModelError("it names no opset, so it may be cut short. Copy or download it again")
    if model.graph.sparse_initializer:
        raise ModelError("it has sparse weights, which resrun does not read")
    body = _body(model.graph, TensorStore(path, data))
    stored = {text(tensor.name) for tensor in model.graph.initializer}  # old files list these as inputs too
    inputs = {text(entry.name): _input(entry) for entry in model.graph.input if text(entry.name) not in stored}
    if unknown := body.reads - inputs.keys():
        raise ModelError(f"it is damaged: nothing computes the value {shown(min(unknown))}")
    metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return OnnxFile(path, max(opsets, default=1), inputs, body, metadata)


def _input(entry: ValueInfoProto) -> Input:
    tensor = entry.type.tensor_type
    try:
        if not entry.type.HasField("tensor_type"):
            raise ModelError("it is not a tensor")
        dtype = working_dtype(tensor.elem_type)
    except ModelError as error:
        raise ModelError(f"input {shown(text(entry.name))}: {error}") from None
    # Some exporters write an open size as 0 or -1.
    sizes = tuple(size.dim_value if size.dim_value > 0 else text(size.dim_param) or "?" for size in tensor.shape.dim)
    return Input(dtype, sizes if tensor.HasField("shape") else None)


def _body(graph: GraphProto, storage: TensorStore) -> Body:
    layers, outputs = (
        [read_layer(node, storage) for node in graph.node],
        tuple(text(entry.name) for entry in graph.output),
    )
    kept, needed = needed_layers(_running_order(layers), outputs)
    constants = {
        name: storage.constant(tensor) for tensor in graph.initializer if (name := text(tensor.name)) in needed
    }
    return Body(constants, kept, outputs, frozenset(needed - constants.keys()))


def needed_layers(layers: Sequence[OnnxNode], outputs: Sequence[str]) -> tuple[tuple[OnnxNode, ...], set[str]]:
    """The layers that lead to the outputs, and the names that those read from elsewhere."""
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if used := needed.intersection(layer.outputs):
            kept.append(layer)
            needed -= used
            needed |= layer.reads
    return tuple(reversed(kept)), needed


def _running_order(layers: list[OnnxNode]) -> list[OnnxNode]:
    """The nodes in topological order: the file's own if it is one. Some converters append their nodes at the end."""
    producers: dict[str, int] = {}
    for index, layer in enumerate(layers):
        for name in filter(None, layer.outputs):
            if producers.setdefault(name, index) != index:
                raise ModelError(f"it is damaged: two layers compute the value {shown(name)}")
    needs = {
        index: sorted(producers[name] for name in layer.reads if name in producers)
        for index, layer in enumerate(layers)
    }
    if all(earlier < index for index in needs for earlier in needs[index]):
        return layers
    try:
        return [layers[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as cycle:
        raise ModelError(f"it is damaged: layer {layers[cycle.args[1][0]].name} depends on its own output") from None


def read_layer(node: NodeProto, storage: TensorStore | None = None) -> OnnxNode:
    """`storage` is needed for attributes that hold tensors or graphs."""
    op = text(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"
    attributes = {text(entry.name): _attribute(entry, storage) for entry in node.attribute}
    attributes.pop("consumed_inputs", None)  # a hint to the first runtimes
    return OnnxNode(layer_name(node), op, tuple(map(text, node.input)), tuple(map(text, node.output)), attributes)


def _attribute(entry: AttributeProto, storage: TensorStore | None) -> Any:
    match entry.type:
        case AttributeProto.TENSOR if storage:
            return storage.constant(entry.t)
        case AttributeProto.GRAPH if storage:
            return _body(entry.g, storage)
        case AttributeProto.STRING:
            return text(entry.s)
        case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
            return None if entry.ref_attr_name else helper.get_attribute_value(entry)
    return None  # no op of ours takes another kind
