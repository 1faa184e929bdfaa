"""Direct convolution that skips the zeros in its input. Each run falls back on the dense kernel if zeros are few."""

import math
from functools import partial

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.direct import emit_dense, plan_direct_tasks, prepare_operands
from resrun.engine.lowering.product import Convolution
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.kernels import layouts
from resrun.kernels.arguments import Activation, ConvArgs, Geometry, SparseConvArgs
from resrun.kernels.isa import MASK_BITS, InstructionSet

TASK_TILES = 33  # keeps a task's inputs in L2, beside their partial sums
TASKS_PER_THREAD = 2  # few, since each task builds its own masks and reads its own weights


def suits(c: Context, p: Convolution) -> bool:
    """Whether the sparse kernel applies: an ungrouped layer after a ReLU, with enough input and output channels."""
    w, g = p.window, p.weights.grouping
    words = w.channels // 2 if p.compute_dtype == BFLOAT16 else w.channels
    fills_masks = words % MASK_BITS == 0 or words > 2 * MASK_BITS  # two full masks pay for a last, partial one
    is_ungrouped = g.groups == 1 and g.depth == w.channels
    fits = w.taps > 0 and is_ungrouped and fills_masks and p.outputs >= c.isa.strip
    return fits and p.activation <= Activation.RELU and c.follows_relu(p.x)


def max_density(isa: InstructionSet, w: Geometry) -> float:
    """The fraction of nonzero inputs up to which skipping is faster. Padding is skipped too, which raises the limit."""
    padded = w.kernel_height // 2 / w.in_height + w.kernel_width // 2 / w.in_width if w.pad_top and w.pad_left else 0
    return isa.max_density * (1 + padded / 2)


def emit(c: Context, p: Convolution) -> None:
    a, dtype = prepare_operands(c, p), p.compute_dtype
    sparse, dense = partial(_emit_sparse, c, a, dtype), partial(emit_dense, c, a, dtype)
    c.branch_on_density(a.x, math.prod(a.window[:4]), max_density(c.isa, a.window), sparse, dense, dtype)


def _emit_sparse(c: Context, a: ConvArgs, dtype: DType) -> None:
    isa, g, taps = c.isa, a.grouping, a.window.taps
    remainder = g.group_outputs % isa.strip
    in_strips = g.group_outputs - remainder
    a = a._replace(grouping=g._replace(group_outputs=in_strips))
    a, rows = plan_direct_tasks(c, a, c.cores.fitted(TASK_TILES), isa.strip, c.tasks_for_all(TASKS_PER_THREAD))
    scratch = layouts.sparse_conv(a, rows, taps, isa.strip)
    c.emit(SparseConvArgs(a), a.row_tasks * a.column_tasks, scratch=scratch, dtype=dtype)
    if remainder:  # the dense kernel computes the outputs that do not fill a strip
        weights = a.weights + in_strips // isa.panel * layouts.packed_panel(taps * g.depth, isa.panel)
        moved = {name: getattr(a, name) + in_strips for name in ("bias", "residual", "y", "y_bfloat16", "gates")}
        emit_dense(c, a._replace(weights=weights, grouping=g._replace(group_outputs=remainder), **moved), dtype)
