"""An input gradient that leaves out what a ReLU's mask will throw away, and where that pays."""

from dataclasses import replace

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.direct import cut_direct, most_nonzero
from resrun.engine.lowering.product import Convolution, choose_grouping, packed
from resrun.engine.lowering.winograd import winograd_cost
from resrun.kernels.arguments import ConvArgs
from resrun.kernels.isa import WORD, InstructionSet
from resrun.kernels.pointer import ABSENT
from resrun.kernels.training_arguments import MaskedConvArgs, masked_span

TASK_TILES = 22  # their vectors of sums stay in the second-level cache
LANE_COST = 1.25  # clearing and adding up a vector of sums takes as long as this many FMAs for each lane


def suits_mask(c: Context, p: Convolution) -> bool:
    """A gradient that has zeros of its own skips those instead."""
    w, taps = p.window, p.window.kernel_height * p.window.kernel_width
    fills = w.channels % c.isa.plain.strip == p.outputs % WORD == 0
    return (
        c.training
        and p.mask is not ABSENT
        and p.weights.grouping.groups == 1
        and taps > 0
        and fills
        and not c.is_rectified(p.x)
    )


def most_wanted(isa: InstructionSet, p: Convolution, winograd: bool) -> float:
    """The share of the mask up to which it pays. The two ways round differently, so nothing measured chooses."""
    w = p.window
    products = w.kernel_height * w.kernel_width * w.channels / isa.lanes
    useful = products / (products + LANE_COST * isa.lanes)
    return most_nonzero(isa.plain, w) * useful * (winograd_cost(w) if winograd else 1)


def emit_masked(c: Context, p: Convolution) -> None:
    isa, w, given, span = c.isa, p.window, p.weights, masked_span(c.isa.plain.strip)
    transposed = given._replace(
        scale=given.input_scale,
        input_scale=given.scale,
        grouping=choose_grouping(isa, 1, p.outputs, w.channels),
        output_step=given.input_step,
        input_step=given.output_step,
    )
    weights, tasks, _ = packed(c, replace(p, weights=transposed), w.kernel_height * w.kernel_width)
    c.emit(weights, tasks, scratch_bytes=20 * isa.panel)
    a = ConvArgs(
        p.x, weights.packed, ABSENT, p.residual, p.y, c.zeros(WORD), w, given.grouping, *p.y_steps, 0, 0, 0, 0, 0
    )
    a, rows, taps = cut_direct(c, a, c.cores.fitted(TASK_TILES), span, c.wanted_tasks)
    scratch_bytes = 4 * rows * span * isa.lanes + 8 * rows * (taps + 3)
    c.emit(MaskedConvArgs(a, p.mask), a.row_tasks * a.column_tasks, scratch_bytes=scratch_bytes)
