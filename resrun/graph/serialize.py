"""A graph as JSON values, for the model file.

Files outlive the code, so the stored names are listed here and never taken from class names.
Files are also untrusted, so reading admits nothing that is not listed.
"""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from resrun.errors import ModelError, ShapeError
from resrun.graph import int8_ops, layer_ops, ops, tensor_ops
from resrun.graph.graph import Graph, Node

T = TypeVar("T")

_JSON_TYPES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    str: "text",
    list: "a list",
    dict: "an object",
}


def typed(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:  # not isinstance, to which True is an integer
        raise ModelError(f"{what} must be {_JSON_TYPES[kind]}, not {reprlib.repr(value)}")
    return value


def listed(value: object, kind: type[T], what: str) -> tuple[T, ...]:
    return tuple(typed(item, kind, f"each of {what}") for item in typed(value, list, what))


def number(value: Any, what: str, least: float = -1e30, most: float = 1e30) -> float:
    """A real number. The default bounds keep it finite in float32."""
    if type(value) not in (int, float) or not least <= value <= most:
        raise ModelError(f"{what} must be a number from {least:g} to {most:g}, not {reprlib.repr(value)}")
    return float(value)


def record(value: object, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    """Check that `value` is a JSON object with every `required` key, and no others but `optional` ones."""
    entries = typed(value, dict, what)
    if missing := [key for key in required if key not in entries]:
        raise ModelError(f"{what} lacks {missing[0]!r}")
    if unknown := [key for key in entries if key not in required and key not in optional]:
        raise ModelError(f"{what} has the unknown entry {reprlib.repr(unknown[0])}")
    return entries


_WINDOW_FIELDS = ("kernel", "stride", "padding", "dilation")


def _window(value: object, what: str) -> ops.Window:
    entries = record(value, what, _WINDOW_FIELDS, ("same", "ceil"))
    sizes: dict[str, Any] = {name: listed(entries[name], int, f"the {name} in {what}") for name in _WINDOW_FIELDS}
    try:
        return ops.Window(**sizes, same=entries.get("same"), ceil=typed(entries.get("ceil", False), bool, what))
    except ShapeError as error:
        raise ModelError(f"in {what}, {error}") from None


def _integer(value: object, what: str) -> int:
    return typed(value, int, what)


def _integers(value: object, what: str) -> tuple[int, ...]:
    return listed(value, int, what)


def _bound(value: object, what: str) -> int | None:
    return None if value is None else typed(value, int, what)


def _real(value: Any, what: str) -> float:
    """Read a float. JSON has no infinities, so those are stored as "inf" and "-inf"."""
    return float(value) if value in ("inf", "-inf") else number(value, what, -1e39, 1e39)


def _eps(value: object, what: str) -> float:
    return number(value, what, 1e-30, 1)


def _share(value: object, what: str) -> float:
    return number(value, what, 0, 1)


def _one_of(names: tuple[str, ...]) -> Callable[[object, str], object]:
    def read(value: object, what: str) -> object:
        if value not in names:
            raise ModelError(f"{what} must be one of {', '.join(names)}, not {reprlib.repr(value)}")
        return value

    return read


def _setting_to_json(value: object) -> object:
    if isinstance(value, ops.Window):
        rare = {name: getattr(value, name) for name in ("same", "ceil") if getattr(value, name)}
        return {name: list(getattr(value, name)) for name in _WINDOW_FIELDS} | rare
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class _Stored:
    """The stored form of one op: a reader for each setting, and which inputs are parameters or activations."""

    op: type[ops.Op]
    settings: Mapping[str, Callable[[object, str], object]] = field(default_factory=dict)
    parameters: tuple[str, ...] = ()
    optional_parameters: tuple[str, ...] = ()
    activations: tuple[str, ...] = ("x",)
    optional_activations: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()  # activations or parameters
    flags: tuple[str, ...] = ()  # settings that are written only where they are true


# Fused float ops are absent on purpose: they are one engine's choice, made again on every load.
_OPS = {
    "add": _Stored(ops.Add, activations=("x", "other")),
    "avg_pool": _Stored(
        ops.AvgPool, {"window": _window, "count_padding": lambda value, what: typed(value, bool, what)}
    ),
    "batch_norm": _Stored(ops.BatchNorm, {"eps": _eps, "momentum": _share}, ("weight", "bias", "mean", "variance")),
    "conv": _Stored(ops.Conv, {"window": _window, "groups": _integer}, ("weight",), ("bias",)),
    "conv_transpose": _Stored(
        ops.ConvTranspose, {"window": _window, "groups": _integer, "output_padding": _integers}, ("weight",), ("bias",)
    ),
    "dense": _Stored(ops.Dense, {}, ("weight",), ("bias",), flags=("as_filters",)),
    "global_avg_pool": _Stored(ops.GlobalAvgPool),
    "max_pool": _Stored(ops.MaxPool, {"window": _window}),
    "relu": _Stored(ops.Relu),
    "softmax": _Stored(ops.Softmax),
    "channel_conv": _Stored(layer_ops.ChannelConv, parameters=("weight",)),
    "dropout": _Stored(layer_ops.Dropout, {"share": _share}),
    "gate": _Stored(layer_ops.Gate, activations=("x", "scale")),
    "group_norm": _Stored(layer_ops.GroupNorm, {"groups": _integer, "eps": _eps}, ("weight", "bias")),
    "layer_norm": _Stored(layer_ops.LayerNorm, {"eps": _eps}, ("weight", "bias")),
    "layer_scale": _Stored(layer_ops.LayerScale, parameters=("weight",)),
    "global_response_norm": _Stored(layer_ops.GlobalResponseNorm, {"eps": _eps}, ("weight", "bias")),
    "standardise": _Stored(layer_ops.Standardise, {"eps": _eps}, ("weight",), activations=()),
    "quantize": _Stored(int8_ops.Quantize, parameters=("scale",)),
    "unfold": _Stored(int8_ops.Unfold, {"window": _window}, ("scale",)),
    "int8_conv": _Stored(
        int8_ops.Int8Conv,
        {"window": _window, "groups": _integer, "result": _one_of(int8_ops.RESULTS)},
        ("weight", "scale", "bias"),
        ("residual_scale",),
        optional_activations=("residual",),
        flags=("wide",),
    ),
    "recode": _Stored(
        int8_ops.Requantize,
        {"result": _one_of(("floats", "codes"))},
        ("scale", "bias"),
        ("residual_scale",),
        optional_activations=("residual",),
    ),
    "binary": _Stored(
        tensor_ops.Binary, {"function": _one_of(tensor_ops.BINARY)}, activations=(), operands=("x", "other")
    ),
    "concat": _Stored(tensor_ops.Concat, {"axis": _integer}, activations=()),
    "expand": _Stored(tensor_ops.Expand, {"sizes": _integers}),
    "pad": _Stored(tensor_ops.Pad, {"before": _integers, "after": _integers, "value": _real}),
    "reduce": _Stored(tensor_ops.Reduce, {"function": _one_of(tensor_ops.REDUCTIONS), "axes": _integers}),
    "reshape": _Stored(tensor_ops.Reshape, {"sizes": _integers}),
    "slice": _Stored(tensor_ops.Slice, {"axis": _integer, "start": _bound, "stop": _bound, "step": _integer}),
    "take": _Stored(tensor_ops.Take, {"axis": _integer, "length": _integer, "indices": _integers}),
    "transpose": _Stored(tensor_ops.Transpose, {"order": _integers}),
    "unary": _Stored(
        tensor_ops.Unary,
        {
            "function": _one_of(tuple(name for name in tensor_ops.UNARY if name != "step")),
            "alpha": _real,
            "beta": _real,
        },
    ),
}
_OP_NAMES = {stored.op: name for name, stored in _OPS.items()}


def graph_to_json(graph: Graph) -> dict[str, Any]:
    """Raises ModelError for a graph that would not read back the same."""
    document = {
        "inputs": list(graph.inputs),
        "parameters": {name: list(shape) for name, shape in graph.parameters.items()},
        "nodes": [_node_to_json(node) for node in graph.nodes],
        "outputs": list(graph.outputs),
    }
    for node, read_back in zip(graph.nodes, graph_from_json(document).nodes, strict=True):
        if node != read_back:
            raise ModelError(f"layer {node.name} has a setting or an output that a model file cannot hold")
    return document


def _node_to_json(node: Node) -> dict[str, Any]:
    if (op_name := _OP_NAMES.get(type(node.op))) is None:
        raise ModelError(f"layer {node.name} is a {type(node.op).__name__}, which a model file cannot hold")
    entry: dict[str, Any] = {"name": node.name, "op": op_name, "inputs": dict(node.inputs)}
    entry |= {flag: True for flag in _OPS[op_name].flags if getattr(node.op, flag)}
    return entry | {setting: _setting_to_json(getattr(node.op, setting)) for setting in _OPS[op_name].settings}


def graph_from_json(value: object) -> Graph:
    """Checks types and wiring, and raises ModelError. Shapes depend on the input: `Graph.shapes` checks those."""
    document = record(value, "the graph", ("inputs", "parameters", "nodes", "outputs"))
    inputs = listed(document["inputs"], str, "the graph's inputs")
    outputs = listed(document["outputs"], str, "the graph's outputs")
    parameters = {
        name: listed(shape, int, f"the sizes of {name}")
        for name, shape in typed(document["parameters"], dict, "the graph's parameters").items()
    }
    activations: set[str] = set()

    def define(name: str) -> None:
        if name in activations or name in parameters:
            raise ModelError(f"two values are named {name!r}")
        activations.add(name)

    for name in inputs:
        define(name)
    nodes, standardised = [], set[str]()
    for entry in listed(document["nodes"], dict, "the graph's nodes"):
        nodes.append(node := _node_from_json(entry, activations, parameters, standardised))
        define(node.output)
        standardised.update(node.outputs if isinstance(node.op, layer_ops.Standardise) else ())
    if not outputs:
        raise ModelError("the graph has no output")
    for name in outputs:
        if name not in activations or name in inputs:
            raise ModelError(f"no layer computes the output {name!r}")
    return Graph(inputs, parameters, tuple(nodes), outputs)


def _node_from_json(
    entry: dict[str, Any], activations: Collection[str], parameters: Collection[str], standardised: Collection[str]
) -> Node:
    name = typed(entry.get("name"), str, "a layer's name")
    layer = f"layer {name!r}"
    op_name = typed(entry.get("op"), str, f"the op of {layer}")
    if (stored := _OPS.get(op_name)) is None:
        raise ModelError(f"{layer} has the unknown op {reprlib.repr(op_name)}")
    record(entry, layer, ("name", "op", "inputs", *stored.settings), stored.flags)
    what, operands = f"the input list of {layer}", stored.operands
    if stored.op is tensor_ops.Concat:
        operands = tuple(tensor_ops.Concat.roles(len(typed(entry["inputs"], dict, what))))
    optional = stored.optional_activations + stored.optional_parameters
    inputs = record(entry["inputs"], what, stored.activations + operands + stored.parameters, optional)
    for role, source in inputs.items():
        is_activation = role in stored.activations + stored.optional_activations or (
            role in operands and typed(source, str, what) not in parameters
        )
        known, kind = (activations, "an earlier value") if is_activation else (parameters, "a parameter")
        is_filter = (op_name, role) == ("conv", "weight")
        if typed(source, str, f"the {role} of {layer}") not in known and not (is_filter and source in standardised):
            raise ModelError(f"the {role} of {layer} is {source!r}, which is not {kind}")
    settings = {key: read(entry[key], f"the {key} of {layer}") for key, read in stored.settings.items()}
    settings |= {flag: typed(entry.get(flag, False), bool, f"{flag} in {layer}") for flag in stored.flags}
    return Node(name, stored.op(**settings), dict(inputs), (name,))
