"""The ops of an int8 model, and the limits that keep its integer sums from overflowing.

Activations are uint8, which stored files call "codes". A convolution pads with 0, the zero point after a ReLU.
One with no padding may read any zero point, which is folded into its bias.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ShapeError, UsageError
from resrun.graph.graph import Graph
from resrun.graph.ops import Conv, MaxPool, Op, Product, Shape, Shapes, Window, require
from resrun.graph.tensor_ops import Unary

FLOAT, UINT8, INT8 = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(np.int8)
UINT8_MAX = 255
SIGNED_ZERO_POINT = 128  # the zero point of uint8 activations that may stand for negative values
QUAD = 4  # the 8-bit activations or weights in one 32-bit lane
# Without VNNI, a CPU is fast only while it accumulates in 16 bits. So a filter's input channels go in runs of RUN, with
# two 16-bit sums each: one of the first two channels of every quad, and one of the last two.
RUN = 32
MOST_RUN_SUM = 128  # of the positive weights in one sum, or of the negative ones; times 255, it fits in 16 bits
MOST_FILTER_SIZE = RUN << 15  # then all of a filter's sums fit in 32 bits
MOST_WIDE_FILTER_SIZE = 1 << 16  # the same, for weights of any size
MOST_UNFOLDED = 64  # channels


@dataclass(frozen=True)
class Quantize(Op):
    """To uint8: x * scale, rounded to the nearest even and clipped."""

    def shapes(self, x: Shape, scale: Shape) -> Shapes:
        require(len(x) == 4 and x[1] % QUAD == 0, f"the input must be (N, C, H, W), with C a multiple of {QUAD}")
        require(scale == x[1:2], f"the scale must have one value for each of the {x[1]} channels")
        return (x,)


@dataclass(frozen=True)
class Unfold(Op):
    """Quantize x * scale + SIGNED_ZERO_POINT to uint8, and stack the pixels of a one-row window as channels.

    This is im2col for the stem: an image has too few channels to fill a quad, and its zero point is not 0. Channels
    past the last whole quad are dropped.
    """

    window: Window

    def shapes(self, x: Shape, scale: Shape) -> Shapes:
        w, (height, width) = self.window, self.window.output_size(x)
        require(w == Window((1, w.kernel[1]), (1, w.stride[1]), w.padding), "the window must be one plain row")
        require(scale == x[1:2] and QUAD <= x[1] * w.kernel[1] <= MOST_UNFOLDED, "the channels do not fit")
        return ((x[0], x[1] * w.kernel[1] // QUAD * QUAD, height, width),)

    def picks(self, channels: int) -> NDArray[np.float32]:
        """One-hot weights with which an ordinary convolution does this unfolding."""
        size = channels * self.window.kernel[1]
        ones = np.eye(size // QUAD * QUAD, size, dtype=np.float32)
        return ones.reshape(len(ones), 1, -1, channels).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class Requantize(Op):
    """x * scale + bias + residual * residual_scale, as float32 or uint8. x and the residual may be of either type."""

    result: str = "floats"

    def shapes(
        self, x: Shape, scale: Shape, bias: Shape, residual: Shape | None = None, residual_scale: Shape | None = None
    ) -> Shapes:
        require(bias == scale and residual in (None, x), "the bias must fit the scale, and the residual the input")
        require(residual_scale == (residual and scale), "a residual must come with a scale for each channel")
        return Quantize().shapes(x, scale)


@dataclass(frozen=True)
class Int8Conv(Op, Product):
    """conv(uint8, int8 weights) * scale + bias + residual * residual_scale, as float32 (with or without ReLU) or uint8.

    The residual may be float32 or uint8. `wide` weights may exceed MOST_RUN_SUM, and are slower without VNNI.
    """

    window: Window
    groups: int = 1
    result: str = "floats"
    wide: bool = False

    def shapes(
        self,
        x: Shape,
        weight: Shape,
        scale: Shape,
        bias: Shape,
        residual: Shape | None = None,
        residual_scale: Shape | None = None,
    ) -> Shapes:
        y = Conv(self.window, self.groups).shapes(x, weight, scale, bias, residual)
        require(fits_int8(weight, self.groups, self.wide), "the int8 kernels do not take filters of this shape")
        require(residual_scale == (residual and scale), "a residual must come with a scale for each channel")
        return y


@dataclass(frozen=True)
class Int8GeluConv(Int8Conv):
    """gelu(conv(uint8, int8 weights) * scale + bias) * output_scale + output_bias. The last two terms are optional."""

    def shapes(  # type: ignore[override]
        self, output_scale: Shape | None = None, output_bias: Shape | None = None, **others: Shape
    ) -> Shapes:
        require(
            output_scale == output_bias in (None, others["scale"]), "the output needs a scale and a bias per channel"
        )
        require("residual" not in others, "a GELU cannot follow a residual")
        return super().shapes(**others)


RESULTS = "floats", "rectified", "codes"
_EITHER = {Int8Conv: ("residual",), Requantize: ("x", "residual"), MaxPool: ("x",)}  # roles that take float32 or uint8


def fits_int8(weight: Shape, groups: int, wide: bool = False) -> bool:
    """Whether the int8 kernels take this weight shape: channels in whole quads, and no group across two runs."""
    outputs, inputs = weight[:2]
    aligned = groups == 1 or RUN % inputs == 0 or inputs % RUN == 0
    size = math.prod(weight[2:]) * (inputs + -inputs % RUN)
    return (
        outputs % QUAD == inputs % QUAD == 0
        and aligned
        and size <= (MOST_WIDE_FILTER_SIZE if wide else MOST_FILTER_SIZE)
    )


def run_sums(weight: NDArray[Any]) -> NDArray[Any]:
    """For each filter, the largest sum of same-sign weights that go into one 16-bit accumulator."""
    dtype = np.int16 if weight.dtype == np.int8 else weight.dtype
    most = np.zeros(len(weight), dtype)
    for start in range(0, weight.shape[1], RUN):  # a run at a time, which holds no second copy of a large layer
        run = np.ascontiguousarray(weight[:, start : start + RUN].swapaxes(0, 1), dtype)
        quads = run.reshape(-1, 2, 2, len(weight), math.prod(weight.shape[2:]))
        positive, total = np.maximum(quads, 0).sum((0, 2), dtype), quads.sum((0, 2), dtype)
        most = np.maximum(most, np.maximum(positive, positive - total).max((0, 2)))
    return most


def bounded_weights(graph: Graph) -> set[str]:
    """The names of the int8 weights that must not exceed MOST_RUN_SUM."""
    return {node.inputs["weight"] for node in graph.nodes if isinstance(node.op, Int8Conv) and not node.op.wide}


def is_rounding(op: Op) -> TypeGuard[Unary]:
    return isinstance(op, Unary) and op.function == "round"


def is_int8(graph: Graph) -> bool:
    return any(
        isinstance(node.op, Int8Conv | Quantize | Requantize | Unfold) or is_rounding(node.op) for node in graph.nodes
    )


def require_trainable(graph: Graph) -> None:
    if is_int8(graph):
        raise UsageError(
            "an int8 model cannot be trained. Train the float32 model that it came from, then quantize that"
        )


def value_types(graph: Graph) -> defaultdict[str, np.dtype[Any]]:
    """Each value's dtype. Raises ShapeError if a layer gets 8-bit values where it needs floats, or the reverse."""
    types = defaultdict[str, np.dtype[Any]](lambda: FLOAT)
    types |= {node.inputs["weight"]: INT8 for node in graph.nodes if isinstance(node.op, Int8Conv)}
    for node in graph.nodes:
        op = node.op
        for role, value in node.inputs.items():
            wanted = isinstance(op, Int8Conv) and role in ("x", "weight")
            either = role in _EITHER.get(type(op), ())
            if wanted != (types[value] != FLOAT) and not (either and types[value] == UINT8):
                raise ShapeError(f"the {role} of layer {node.name} must be {'8-bit' if wanted else 'floats'}")
        if isinstance(op, Quantize | Unfold) or (isinstance(op, Int8Conv | Requantize) and op.result == "codes"):
            types[node.output] = UINT8
        elif isinstance(op, MaxPool):
            types[node.output] = types[node.inputs["x"]]
    return types


def value_bytes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    types = value_types(graph)
    return {name: math.prod(shape) * types[name].itemsize for name, shape in shapes.items()}


def parameter_bytes(graph: Graph) -> int:
    return sum(value_bytes(graph, graph.parameters).values())
