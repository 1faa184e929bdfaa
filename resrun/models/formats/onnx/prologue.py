"""What a graph does to its input before the first layer with weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.engine.reference import compute
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import UINT8_MAX
from resrun.graph.layer_ops import LayerNorm
from resrun.graph.ops import Add, BatchNorm, Conv, Pool, Relu, Shape
from resrun.graph.tensor_ops import Binary, Reduce, TensorOp, Transpose, Unary
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.values import Constant

Vector = NDArray[np.float64]


class ChannelMap(NamedTuple):
    """The per-channel affine transform, gain * x + offset, between the graph's input x and its first layer."""

    gain: Vector
    offset: Vector
    swaps: bool = False  # the last channel comes first
    is_measured: bool = False  # it comes from a BatchNorm's running statistics of the training images

    @property
    def is_identity(self) -> bool:
        return bool(np.allclose(self.gain, 1, atol=1e-3) and np.allclose(self.offset, 0, atol=1e-3))


class Prologue(NamedTuple):
    """The ops before the first weighted layer. An ensemble has one entry in `maps` for each member."""

    maps: list[ChannelMap]
    bounds: tuple[float, float] | None  # that the input is clipped or quantized to
    reduces: bool  # whether it uses each image's own mean or extremes
    stem_norm: float | None  # of the first convolution's larger filters, unless a later layer rescales their outputs


def prologue_of(graph: Graph, constants: Mapping[str, Constant], image: Shape, allowance: Allowance) -> Prologue:
    """Find the prologue. Its ops may come in any order and layout, so it is measured by running solid colours."""
    affine, ends, bounds, reduces = set(graph.inputs), dict[str, bool](), None, False
    for node in graph.nodes:
        computed = [value for value in node.inputs.values() if value not in constants]
        if not (reached := [value for value in computed if value in affine]):
            continue
        if reached == computed and _is_affine(node, constants):
            affine.add(node.output)
            bounds = bounds or _clip_range(node)
        elif isinstance(node.op, BatchNorm) and constants[node.inputs["mean"]].size <= 3:
            ends[node.output] = True
        else:
            ends |= dict.fromkeys(reached, False)
            reduces |= isinstance(node.op, Reduce | LayerNorm)
    maps = (_fit_map(graph.with_outputs([end]), constants, image, is_norm, allowance) for end, is_norm in ends.items())
    return Prologue(list(filter(None, maps)), bounds, reduces, _stem_norm(graph, constants))


def _stem_norm(graph: Graph, constants: Mapping[str, Constant]) -> float | None:
    """The 90th percentile of the first convolution's filter norms. None unless its output reaches a ReLU unscaled."""
    stem = next((node for node in graph.nodes if isinstance(node.op, Conv)), None)
    if not stem or stem.inputs["weight"] not in constants:
        return None
    value = stem.output
    for node in graph.nodes:
        if node.inputs.get("x") == value:
            if isinstance(node.op, Relu):
                filters = constants[stem.inputs["weight"]].read()
                return float(np.quantile(np.linalg.norm(filters.reshape(len(filters), -1), axis=1), 0.9))
            if not (node.op == Binary("add") or isinstance(node.op, Transpose) or _clip_range(node)):
                return None
            value = node.output
    return None


def _clip_range(node: Node) -> tuple[float, float] | None:
    """The (low, high) that a clip or 8-bit quantize node limits its output to. None if there is no finite range."""
    match node.op:
        case Unary("round", scale, lowest):
            return scale * lowest, scale * (lowest + UINT8_MAX)
        case Unary("clip", low, high) if math.isfinite(high - low):
            return low, high
    return None


def _is_affine(node: Node, constants: Mapping[str, Constant]) -> bool:
    """Whether `node` is affine in a solid-colour image, ignoring clipping and rounding."""
    stored = {role: constants[value] for role, value in node.inputs.items() if value in constants}
    match node.op:
        case Unary(function):
            return function == "linear" or bool(_clip_range(node))
        case Binary(function):
            return function in ("add", "subtract") or (function in ("multiply", "divide") and "other" in stored)
        case BatchNorm():  # some converters write a plain scale and shift as a BatchNorm
            return not stored["mean"].read().any() and bool(np.allclose(stored["variance"].read(), 1, atol=2e-3))
        case Conv():  # others write it as a 1x1 convolution that mixes no colours
            is_small = "weight" in stored and stored["weight"].shape in ((3, 3, 1, 1), (3, 1, 1, 1))
            is_small = is_small and stored["weight"].shape[1] * node.op.groups == 3
            return is_small and np.count_nonzero(stored["weight"].read()) == 3
    return isinstance(node.op, TensorOp | Add | Pool) and not isinstance(node.op, Reduce)


def _fit_map(
    graph: Graph, constants: Mapping[str, Constant], image: Shape, is_norm: bool, allowance: Allowance
) -> ChannelMap | None:
    """The graph's affine transform, found by running black and each pure colour. None if colour has no effect."""
    channels = image[0]
    if not graph.nodes:
        return ChannelMap(np.ones(channels), np.zeros(channels))
    sizes = {name: math.prod(shape) for name, shape in graph.shapes_for(image).items()}
    allowance.spend(0, 8 * (sum(sizes.values()) + 2 * channels * sizes[graph.outputs[0]]))
    stored: dict[str, NDArray[Any]] = {name: constants[name].read() for name in graph.parameters}
    if is_norm:  # its own weight and bias are learned, and say nothing of the pixels
        stored[graph.nodes[-1].inputs["weight"]].fill(1)
        stored[graph.nodes[-1].inputs["bias"]].fill(0)

    def result(colour: Vector) -> Vector:
        values = {**stored, graph.inputs[0]: np.broadcast_to(colour[:, None, None], (1, *image))}
        for node in graph.nodes:
            values |= {node.output: values[node.inputs["x"]]} if _clip_range(node) else compute(node, values)
        return values[graph.outputs[0]].ravel()

    with np.errstate(all="ignore"):
        offsets = result(np.zeros(channels))
        gains = np.stack([result(colour) - offsets for colour in np.eye(channels)])
        is_pixel = gains.any(0)  # and not padding
        if not is_pixel.any():
            return None
        sources, totals = np.abs(gains).argmax(0), gains.sum(0)
        own = [is_pixel & (sources == channel) for channel in range(channels)]
        own = [each if each.any() else is_pixel for each in own]  # as where colours are mixed to grey
        gain, offset = (np.array([np.median(values[each]) for each in own]) for values in (totals, offsets))
    return ChannelMap(gain, offset, channels == 3 and sources[is_pixel.argmax()] == 2, is_norm)
