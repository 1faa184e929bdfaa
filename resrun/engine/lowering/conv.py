"""Conv, ConvTranspose and Dense, and their input gradients. Each is a convolution or a transposed convolution."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from resrun.engine.lowering import depthwise
from resrun.engine.lowering.algorithms import AMX, FLOAT_ALGORITHMS, INT8_ALGORITHMS, WINOGRAD, choose_algorithm
from resrun.engine.lowering.context import Context, rule, window_geometry
from resrun.engine.lowering.masked import emit_masked, max_mask_density, suits_mask
from resrun.engine.lowering.product import Convolution, can_pair_channels, choose_grouping, float_grouping, one_group
from resrun.errors import ShapeError
from resrun.graph.int8_ops import FLOAT, QUAD, UINT8, Int8Conv, Int8GeluConv
from resrun.graph.layer_ops import GatedConv
from resrun.graph.ops import MAX_PHASES, Conv, ConvTranspose, Dense, Shape, Weighted, Window
from resrun.graph.training_ops import InputGrad
from resrun.kernels.arguments import Activation, ConvArgs, Geometry, PackArgs
from resrun.kernels.int8_arguments import Int8ConvArgs
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

FEW_PIXELS = 128
LARGE_GROUP = 256 * 256  # inputs times outputs


def geometry(op: Weighted, x: Shape, y: Shape) -> tuple[Geometry, int]:
    """The window and groups of the convolution that the op is, or is the transpose of. Dense is 1x1 on one pixel."""
    if isinstance(op, Dense):
        return window_geometry(Window((1, 1)), (*x, 1, 1)), 1
    if isinstance(op, Conv):
        return window_geometry(op.window, x), op.groups
    return window_geometry(op.window, y)._replace(out_height=x[2], out_width=x[3]), op.groups


@rule
def layer(op: Weighted | GatedConv, c: Context) -> None:
    w, groups = geometry(op, c.shape("x"), c.shapes[c.node.output])
    whole = _describe_convolution(c, op, c.input("x"), w, groups, c.input("scale"), ABSENT)
    whole = replace(whole, activation=Activation.named(op.activation))
    (_emit_adjoint if isinstance(op, ConvTranspose) else _emit)(c, whole)


@rule
def input_grad(op: InputGrad, c: Context) -> None:
    w, groups = geometry(op.forward, op.x, c.shape("dy"))
    whole = _describe_convolution(c, op.forward, c.input("dy"), w, groups, ABSENT, c.input("scale"))
    if not c.target.bfloat16:
        whole = replace(whole, mask=c.input("mask"))
    (_emit if isinstance(op.forward, ConvTranspose) else _emit_adjoint)(c, whole)


@rule
def int8_conv(op: Int8Conv | Int8GeluConv, c: Context) -> None:
    (outputs, group_inputs, *_), w = c.shape("weight"), window_geometry(op.window, c.shape("x"))
    w = w._replace(channels=w.channels // QUAD)
    g = choose_grouping(c.isa, op.groups, group_inputs // QUAD, outputs // op.groups)
    x, scale, bias, residual, residual_scale = map(c.input, ("x", "scale", "bias", "residual", "residual_scale"))
    y = c.output(overwriting=("residual",), dtype=c.output_dtype)
    buffers = x, ABSENT, bias, c.cast(residual, FLOAT), y, c.zeros(w.channels)
    activation = Activation.GELU if isinstance(op, Int8GeluConv) else op.result == "rectified"
    conv = ConvArgs(*buffers, w, g, *w.output_strides(outputs), activation, w.taps, g.depth, 0, 0)
    vectors = scale, residual_scale, c.input("output_scale"), c.input("output_bias")
    a = Int8ConvArgs(conv, *vectors, c.dtype("residual") == UINT8, c.output_dtype == UINT8, op.wide)
    choose_algorithm(INT8_ALGORITHMS, c, a).emit(c, a)


def _describe_convolution(
    c: Context, op: Weighted, x: Floats, w: Geometry, groups: int, scale: Floats, input_scale: Floats
) -> Convolution:
    """Describe the current node as a convolution of x, with its weight and epilogue, and allocate its output."""
    weight = c.view("weight")
    (outputs, group_inputs), (output_stride, input_stride, *tap_strides) = weight.shape[:2], weight.strides
    grouping = float_grouping(c, groups, group_inputs, outputs // groups)
    strides = outputs // groups * output_stride, output_stride, input_stride, *(tap_strides or (0, 0))
    weights = PackArgs(weight.start, scale, input_scale, ABSENT, grouping, w.kernel_height, w.kernel_width, *strides)
    bfloat16 = c.target.bfloat16 and not isinstance(op, Dense)  # a classifier's rounding would show in every logit
    writes_bfloat16 = can_pair_channels(w, grouping) or (grouping.is_depthwise and depthwise.fits(c, w))
    dtype = c.output_dtype if isinstance(op, Conv) and writes_bfloat16 else FLOAT
    bias, residual = c.input("bias"), c.cast(c.input("residual"), dtype)
    y, y_strides = c.output(overwriting=("residual",), dtype=dtype), w.output_strides(outputs)
    return Convolution(x, w, weights, y, y_strides, bias, residual, bfloat16=bfloat16, gates=c.input("gate"))


def _emit(c: Context, *products: Convolution) -> None:
    """Emit convolutions that share a grouping, such as the phases of one transposed convolution."""
    g, w = products[0].weights.grouping, products[0].window
    few_pixels = w.pixels <= FEW_PIXELS
    # Splitting by group depends on the batch size, so it must not change the order of summation.
    same_order = g.depth == g.group_inputs and AMX not in (choose_algorithm(FLOAT_ALGORITHMS, c, p) for p in products)
    is_large = g.group_inputs * g.group_outputs >= LARGE_GROUP
    if few_pixels and same_order and is_large and not c.is_constant("weight", "scale"):
        # Packing dominates. Taken a group at a time, packed weights are still in cache when they are used.
        products = tuple(one_group(c.isa, p, group) for group in range(g.groups) for p in products)
    for p in products:
        algorithm = choose_algorithm(FLOAT_ALGORITHMS, c, p)
        if suits_mask(c, p):
            limit = max_mask_density(c.isa, p, winograd=algorithm is WINOGRAD)
            masked, unmasked = partial(emit_masked, c, p), partial(algorithm.emit, c, p)
            c.branch_on_density(p.mask, p.window.images * p.y_strides[0] - p.mask.index, limit, masked, unmasked, FLOAT)
        else:
            algorithm.emit(c, p)


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution: the outputs start, start + stride, ... and the taps they use."""

    start: int
    size: int
    taps: int
    first_tap: int
    tap_stride: int
    dilation: int
    padding: int


def _phases(size: int, kernel: int, stride: int, dilation: int, padding: int) -> Iterator[_Phase]:
    """Split a transposed convolution into stride-1 convolutions with reversed taps, so no zeros are inserted."""
    spacing = stride // math.gcd(stride, dilation)
    for start in range(min(stride, size)):
        taps = [tap for tap in range(kernel) if (start + padding - tap * dilation) % stride == 0]
        last = max(taps, default=0)
        reach_back = (last * dilation - start - padding) // stride
        outputs = ceil_div(size - start, stride)
        yield _Phase(start, outputs, len(taps), last, -spacing, spacing * dilation // stride, reach_back)


def _emit_adjoint(c: Context, p: Convolution) -> None:
    """Emit the transpose of convolution `p`: p.x has the shape of its output, and p.y the shape of its input."""
    w, forward, g = p.window, p.weights, p.weights.grouping
    row_stride, phases = w.in_width * w.channels, []
    rows = list(_phases(w.in_height, w.kernel_height, w.stride_y, w.dilation_y, w.pad_top))
    columns = list(_phases(w.in_width, w.kernel_width, w.stride_x, w.dilation_x, w.pad_left))
    if p.residual == p.y and p.bias is ABSENT and not p.activation:  # then a phase with no taps has nothing to do
        rows, columns = ([phase for phase in axis if phase.taps] for axis in (rows, columns))
    if len(rows) * len(columns) > MAX_PHASES:
        raise ShapeError(f"layer {c.node.name}: for a gradient, the two strides' product must be at most {MAX_PHASES}")
    for down, across in product(rows, columns):
        weights = forward._replace(
            weight=forward.weight + (down.first_tap * forward.row_stride + across.first_tap * forward.column_stride),
            grouping=float_grouping(c, g.groups, g.group_outputs, g.group_inputs),
            kernel_height=down.taps,
            kernel_width=across.taps,
            output_stride=forward.input_stride,
            input_stride=forward.output_stride,
            row_stride=down.tap_stride * forward.row_stride,
            column_stride=across.tap_stride * forward.column_stride,
        )
        sizes = w.images, p.outputs, w.out_height, w.out_width, down.size, across.size, down.taps, across.taps
        window = Geometry(*sizes, 1, 1, down.dilation, across.dilation, down.padding, across.padding)
        corner = down.start * row_stride + across.start * w.channels
        strides = w.in_height * row_stride, w.stride_y * row_stride, w.stride_x * w.channels
        y, residual, mask = p.y + corner, p.residual + corner, p.mask + corner
        phases.append(replace(p, window=window, weights=weights, y=y, y_strides=strides, residual=residual, mask=mask))
    if phases:
        _emit(c, *phases)
