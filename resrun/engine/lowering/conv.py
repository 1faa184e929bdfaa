"""Convolution, dense and transposed layers, and their inputs' gradients. Each is a convolution or its adjoint."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from resrun.engine.lowering.context import Context, rule, sliding
from resrun.engine.lowering.direct import emit_direct, takes_matrices
from resrun.engine.lowering.masked import emit_masked, most_wanted, suits_mask
from resrun.engine.lowering.product import Convolution, float_grouping, one_group, takes_pairs
from resrun.engine.lowering.winograd import emit_winograd, suits_winograd
from resrun.errors import ShapeError
from resrun.graph.layer_ops import GatedConv
from resrun.graph.ops import MAX_PHASES, Conv, ConvTranspose, Dense, Shape, Weighted, Window
from resrun.graph.training_ops import InputGrad
from resrun.kernels.arguments import PackArgs, Sliding
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

FEW_PIXELS = 128
LARGE_GROUP = 256 * 256  # inputs times outputs


def geometry(op: Weighted, x: Shape, y: Shape) -> tuple[Sliding, int]:
    """The window and groups of the convolution that a layer is, or is the adjoint of. Dense layers have one pixel."""
    if isinstance(op, Dense):
        return sliding(Window((1, 1)), (*x, 1, 1)), 1
    if isinstance(op, Conv):
        return sliding(op.window, x), op.groups
    return sliding(op.window, y)._replace(out_height=x[2], out_width=x[3]), op.groups


@rule
def layer(op: Weighted | GatedConv, c: Context) -> None:
    w, groups = geometry(op, c.shape("x"), c.shapes[c.node.output])
    whole = _product(c, op, c.stored("x"), w, groups, c.input("scale"), ABSENT, op.relu)
    (_emit_adjoint if isinstance(op, ConvTranspose) else _emit)(c, whole)


@rule
def input_grad(op: InputGrad, c: Context) -> None:
    w, groups = geometry(op.forward, op.x, c.shape("dy"))
    whole = _product(c, op.forward, c.input("dy"), w, groups, ABSENT, c.input("scale"), relu=False)
    if not c.bfloat16:
        whole = replace(whole, mask=c.input("mask"))
    (_emit if isinstance(op.forward, ConvTranspose) else _emit_adjoint)(c, whole)


def _product(
    c: Context, op: Weighted, x: Floats, w: Sliding, groups: int, scale: Floats, input_scale: Floats, relu: bool
) -> Convolution:
    """The convolution with the node's weight, wherever that lies, and with the node's ending."""
    weight = c.view("weight")
    (outputs, group_inputs), (output_step, input_step, *tap_steps) = weight.shape[:2], weight.steps
    grouping = float_grouping(c, groups, group_inputs, outputs // groups)
    steps = outputs // groups * output_step, output_step, input_step, *(tap_steps or (0, 0))
    weights = PackArgs(weight.start, scale, input_scale, ABSENT, grouping, w.kernel_height, w.kernel_width, *steps)
    y_steps = w.out_height * w.out_width * outputs, w.out_width * outputs, outputs
    bfloat16 = c.bfloat16 and not isinstance(op, Dense)  # a classifier's rounding would show in every logit
    halves = c.node.output in c.halved and isinstance(op, Conv) and takes_pairs(w, grouping)
    bias, residual = c.input("bias"), c.activation("residual", halves)
    y = c.output(overwriting=("residual",), halves=halves)
    return Convolution(x, w, weights, y, y_steps, bias, residual, relu, bfloat16, gates=c.input("gate"))


def _emit(c: Context, *products: Convolution) -> None:
    """Products with one grouping, which may be parts of the same weights."""
    g, w = products[0].weights.grouping, products[0].window
    few_pixels = w.images * w.out_height * w.out_width <= FEW_PIXELS
    # Only where the sums keep their order, or else the batch would change an image's bits.
    same_sums = g.depth == g.group_inputs and not any(takes_matrices(c, p) for p in products)
    is_large = g.group_inputs * g.group_outputs >= LARGE_GROUP
    if few_pixels and same_sums and is_large and not c.is_constant("weight", "scale"):
        # Packing is most of the work. A group at a time, its weights stay in cache until they are used.
        products = tuple(one_group(c.isa, p, group) for group in range(g.groups) for p in products)
    for p in products:
        winograd = c.winograd and not takes_matrices(c, p) and suits_winograd(c, p)
        whole = partial(emit_winograd if winograd else emit_direct, c, p)
        if suits_mask(c, p):
            limit, floats = most_wanted(c.isa, p, winograd), p.window.images * p.y_steps[0] - p.mask.index
            c.choose(p.mask, floats, limit, partial(emit_masked, c, p), whole)
        else:
            whole()


class _Phase(NamedTuple):
    """Along one axis, the output positions start, start + stride, ... Only some taps reach them."""

    start: int
    size: int
    taps: int
    first_tap: int
    tap_step: int
    dilation: int
    padding: int


def _phases(size: int, kernel: int, stride: int, dilation: int, padding: int) -> Iterator[_Phase]:
    """Each phase is a stride-1 convolution of the input with its taps in reverse, so no work goes on inserted zeros."""
    spacing = stride // math.gcd(stride, dilation)
    for start in range(min(stride, size)):
        taps = [tap for tap in range(kernel) if (start + padding - tap * dilation) % stride == 0]
        last = max(taps, default=0)
        reach_back = (last * dilation - start - padding) // stride
        yield _Phase(
            start, ceil_div(size - start, stride), len(taps), last, -spacing, spacing * dilation // stride, reach_back
        )


def _emit_adjoint(c: Context, p: Convolution) -> None:
    """Run `p` backwards: its x has the shape of the convolution's result, and its y that of the input."""
    w, forward, g = p.window, p.weights, p.weights.grouping
    row_step, phases = w.in_width * w.channels, []
    rows = list(_phases(w.in_height, w.kernel_height, w.stride_y, w.dilation_y, w.pad_top))
    columns = list(_phases(w.in_width, w.kernel_width, w.stride_x, w.dilation_x, w.pad_left))
    if p.residual == p.y and p.bias is ABSENT and not p.relu:  # then a phase with no taps has nothing to do
        rows, columns = ([phase for phase in axis if phase.taps] for axis in (rows, columns))
    if len(rows) * len(columns) > MAX_PHASES:
        raise ShapeError(f"layer {c.node.name}: for a gradient, the two strides' product must be at most {MAX_PHASES}")
    for down, across in product(rows, columns):
        weights = forward._replace(
            weight=forward.weight + (down.first_tap * forward.row_step + across.first_tap * forward.column_step),
            grouping=float_grouping(c, g.groups, g.group_outputs, g.group_inputs),
            kernel_height=down.taps,
            kernel_width=across.taps,
            output_step=forward.input_step,
            input_step=forward.output_step,
            row_step=down.tap_step * forward.row_step,
            column_step=across.tap_step * forward.column_step,
        )
        sizes = w.images, p.outputs, w.out_height, w.out_width, down.size, across.size, down.taps, across.taps
        window = Sliding(*sizes, 1, 1, down.dilation, across.dilation, down.padding, across.padding)
        corner = down.start * row_step + across.start * w.channels
        steps = w.in_height * row_step, w.stride_y * row_step, w.stride_x * w.channels
        y, residual, mask = p.y + corner, p.residual + corner, p.mask + corner
        phases.append(replace(p, window=window, weights=weights, y=y, y_steps=steps, residual=residual, mask=mask))
    if phases:
        _emit(c, *phases)
