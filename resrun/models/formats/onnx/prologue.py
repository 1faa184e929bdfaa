"""What a graph does to its input before the first layer with weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.engine.reference import compute
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import UINT8_MAX
from resrun.graph.ops import Add, BatchNorm, Conv, Pool, Relu, Shape
from resrun.graph.tensor_ops import Binary, Reduce, TensorOp, Transpose, Unary
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.values import Constant

Vector = NDArray[np.float64]


class ChannelMap(NamedTuple):
    """A layer gets gain * x + offset, with a number for each channel of the input x."""

    gain: Vector
    offset: Vector
    swaps: bool = False  # the last channel comes first
    is_measured: bool = False  # by a BatchNorm's running statistics, which are those of the training images

    @property
    def is_identity(self) -> bool:
        return bool(np.allclose(self.gain, 1, atol=1e-3) and np.allclose(self.offset, 0, atol=1e-3))


class Prologue(NamedTuple):
    """An ensemble has an affine map for each member."""

    maps: list[ChannelMap]
    bounds: tuple[float, float] | None  # that the input is clipped or quantized to
    reduces: bool  # it takes each image's own mean or extremes
    stem_norm: float | None  # of the first convolution's larger filters, unless a later layer rescales their outputs


def prologue_of(graph: Graph, constants: Mapping[str, Constant], image: Shape, allowance: Allowance) -> Prologue:
    """The ops may come in any order and layout, so their effect is measured, on images of one colour."""
    affine, ends, bounds, reduces = set(graph.inputs), dict[str, bool](), None, False
    for node in graph.nodes:
        computed = [value for value in node.inputs.values() if value not in constants]
        if not (reached := [value for value in computed if value in affine]):
            continue
        if reached == computed and _is_affine(node, constants):
            affine.add(node.output)
            bounds = bounds or _bounds(node)
        elif isinstance(node.op, BatchNorm) and constants[node.inputs["mean"]].size <= 3:
            ends[node.output] = True
        else:
            ends |= dict.fromkeys(reached, False)
            reduces |= isinstance(node.op, Reduce)
    maps = (_measured(graph.with_outputs([end]), constants, image, is_norm, allowance) for end, is_norm in ends.items())
    return Prologue(list(filter(None, maps)), bounds, reduces, _stem_norm(graph, constants))


def _stem_norm(graph: Graph, constants: Mapping[str, Constant]) -> float | None:
    stem = next((node for node in graph.nodes if isinstance(node.op, Conv)), None)
    if not stem or stem.inputs["weight"] not in constants:
        return None
    value = stem.output
    for node in graph.nodes:
        if node.inputs.get("x") == value:
            if isinstance(node.op, Relu):
                filters = constants[stem.inputs["weight"]].read()
                return float(np.quantile(np.linalg.norm(filters.reshape(len(filters), -1), axis=1), 0.9))
            if not (node.op == Binary("add") or isinstance(node.op, Transpose) or _bounds(node)):
                return None
            value = node.output
    return None


def _bounds(node: Node) -> tuple[float, float] | None:
    match node.op:
        case Unary("round", scale, lowest):
            return scale * lowest, scale * (lowest + UINT8_MAX)
        case Unary("clip", low, high) if math.isfinite(high - low):
            return low, high
    return None


def _is_affine(node: Node, constants: Mapping[str, Constant]) -> bool:
    """For an image of one colour, and apart from clipping and rounding."""
    stored = {role: constants[value] for role, value in node.inputs.items() if value in constants}
    match node.op:
        case Unary(function):
            return function == "linear" or bool(_bounds(node))
        case Binary(function):
            return function in ("add", "subtract") or (function in ("multiply", "divide") and "other" in stored)
        case BatchNorm():  # converters write a plain scale and shift so
            return not stored["mean"].read().any() and bool(np.allclose(stored["variance"].read(), 1, atol=2e-3))
        case Conv():  # and so, as a 1x1 convolution that mixes no colours
            is_small = "weight" in stored and stored["weight"].shape in ((3, 3, 1, 1), (3, 1, 1, 1))
            is_small = is_small and stored["weight"].shape[1] * node.op.groups == 3
            return is_small and np.count_nonzero(stored["weight"].read()) == 3
    return isinstance(node.op, TensorOp | Add | Pool) and not isinstance(node.op, Reduce)


def _measured(
    graph: Graph, constants: Mapping[str, Constant], image: Shape, is_norm: bool, allowance: Allowance
) -> ChannelMap | None:
    """None if the graph's output does not depend on the colour."""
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
            values |= {node.output: values[node.inputs["x"]]} if _bounds(node) else compute(node, values)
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
