"""An input gradient that skips the elements which the preceding ReLU's mask will zero."""

from dataclasses import replace

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.direct import plan_direct_tasks
from resrun.engine.lowering.product import Convolution, allocate_packed, choose_grouping
from resrun.engine.lowering.sparse import max_density
from resrun.engine.lowering.winograd import winograd_cost
from resrun.kernels import layouts
from resrun.kernels.arguments import ConvArgs
from resrun.kernels.isa import MASK_BITS, InstructionSet
from resrun.kernels.pointer import ABSENT
from resrun.kernels.training_arguments import MaskedConvArgs, masked_span

TASK_TILES = 22  # keeps a task's vectors of sums in L2
LANE_COST = 1.25  # clearing and adding up a vector of sums takes as long as this many FMAs for each lane


def suits_mask(c: Context, p: Convolution) -> bool:
    """Whether the masked kernel can compute `p`. A gradient that has zeros of its own uses the sparse one instead."""
    fills_strips = p.window.channels % c.isa.plain.strip == p.outputs % MASK_BITS == 0
    is_masked = c.target.training and p.mask is not ABSENT and p.window.taps > 0
    return is_masked and p.weights.grouping.groups == 1 and fills_strips and not c.follows_relu(p.x)


def max_mask_density(isa: InstructionSet, p: Convolution, winograd: bool) -> float:
    """The fraction of unmasked elements up to which masking is faster. It is never tuned: the results would vary."""
    w = p.window
    products = w.taps * w.channels / isa.lanes
    useful = products / (products + LANE_COST * isa.lanes)
    return max_density(isa.plain, w) * useful * (winograd_cost(w) if winograd else 1)


def emit_masked(c: Context, p: Convolution) -> None:
    """Pack the weights transposed, and emit the kernel that computes only the unmasked input gradients."""
    isa, w, given, span = c.isa, p.window, p.weights, masked_span(c.isa.plain.strip)
    transposed = given._replace(
        scale=given.input_scale,
        input_scale=given.scale,
        grouping=choose_grouping(isa, 1, p.outputs, w.channels),
        output_stride=given.input_stride,
        input_stride=given.output_stride,
    )
    weights, tasks, _ = allocate_packed(c, replace(p, weights=transposed), w.taps)
    c.emit(weights, tasks, scratch=layouts.pack(0, isa.panel))
    buffers = p.x, weights.packed, ABSENT, p.residual, p.y, c.zeros(MASK_BITS)
    a = ConvArgs(*buffers, w, given.grouping, *p.y_strides, 0, 0, 0, 0, 0)
    a, rows = plan_direct_tasks(c, a, c.cores.fitted(TASK_TILES), span, c.wanted_tasks)
    scratch = layouts.masked_conv(rows, w.taps, span, isa.lanes)
    c.emit(MaskedConvArgs(a, p.mask), a.row_tasks * a.column_tasks, scratch=scratch)
