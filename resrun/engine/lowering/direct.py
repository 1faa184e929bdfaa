"""Direct convolution on the register tile. The sparse and AMX algorithms share its packed weights and arguments."""

from typing import cast

from resrun.engine.lowering import product
from resrun.engine.lowering.context import Context
from resrun.engine.lowering.product import TASK_PRODUCTS, Convolution, bands, choose_grouping, panel_width, split
from resrun.engine.plan import Buffer, dtype_of
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.kernels import layouts
from resrun.kernels.arguments import ConvArgs
from resrun.kernels.isa import MASK_BITS
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div

TASK_TILES = 36  # with a cache block's depth, this keeps a task's inputs in L2
GROUPED_TASK_TILES = 8  # each panel reads one cache line of each pixel, and those lines compete for few cache sets
TABLE_ENTRIES = 1 << 14  # bounds a task's table of input offsets when the window is large


def emit(c: Context, p: Convolution) -> None:
    emit_dense(c, prepare_operands(c, p), p.compute_dtype)


def prepare_operands(c: Context, p: Convolution, *, cache_blocks: bool = True) -> ConvArgs:
    """Emit the steps that pack the weights and pad the input. Returns the kernel's arguments, without task counts."""
    isa, x, w, g = c.isa, p.x, p.window, p.weights.grouping
    in_pairs, merges = p.compute_dtype == BFLOAT16, product.merges_rows(w, g.groups)
    weights, tasks, constant = product.allocate_packed(c, p, w.taps, in_pairs)
    staged_rows = w.taps * (g.depth if g.depth % 2 else 2) if in_pairs else 0
    c.emit(weights, tasks, scratch=layouts.pack(staged_rows, isa.panel), constant=constant, dtype=p.compute_dtype)
    if merges:
        g = choose_grouping(isa, 1, w.kernel_width * w.channels, p.outputs)
        x, w = product.merge_window_rows(c, x, w, in_pairs)
    if in_pairs:  # the bfloat16 kernels count input channels in pairs
        g = g._replace(group_inputs=ceil_div(g.group_inputs, 2), depth=ceil_div(g.depth, 2))
        if merges:  # a pair may straddle two pixels, so each pair is treated as a pixel of one channel
            w = w._replace(channels=1, in_width=w.in_width * w.channels // 2, stride_x=w.stride_x * w.channels // 2)
        else:
            w = w._replace(channels=w.channels // 2)

    # Cache blocks depend on the layer alone, so the order of summation is the same for any batch size or thread count.
    block_depth = MASK_BITS * ceil_div(ceil_div(g.depth, MASK_BITS), ceil_div(g.depth, isa.block_depth))
    block_taps = max(1, ceil_div(w.taps, max(1, round(w.taps * g.depth / isa.block_depth))))
    zeros = c.zeros(max(w.channels, g.depth, p.outputs, isa.strip))
    buffers = x, weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    a = ConvArgs(*buffers, w, g, *p.y_strides, p.activation, block_taps, block_depth, 0, 0, gates=p.gates)
    if dtype_of(p.y) != BFLOAT16:
        return a
    has_partial_sums = cache_blocks and (block_taps < w.taps or block_depth < g.depth)
    sums = c.temporary("sums", cast(Buffer, p.y.buffer).count) + p.y.index if has_partial_sums else ABSENT
    return a._replace(y=sums, y_bfloat16=p.y)


def plan_direct_tasks(c: Context, a: ConvArgs, max_tiles: int, width: int, min_tasks: int) -> tuple[ConvArgs, int]:
    """Fill in the task counts, for a kernel that takes `width` outputs at a time. Also returns a task's most pixels."""
    w, g, tile_rows = a.window, a.grouping, c.isa.tile_rows
    tiles, outputs = ceil_div(w.pixels, tile_rows), g.outputs
    wanted = max(min_tasks, tiles * tile_rows * outputs * w.taps * g.depth // TASK_PRODUCTS)
    max_tiles = max(1, min(max_tiles, TABLE_ENTRIES // (tile_rows * (w.taps + 1))))
    row_tasks, column_tasks = split(tiles, max_tiles, ceil_div(outputs, width), wanted, bands(c, w))
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), ceil_div(tiles, row_tasks) * tile_rows


def emit_dense(c: Context, a: ConvArgs, dtype: DType) -> None:
    max_tiles = GROUPED_TASK_TILES if a.grouping.groups > 1 else c.cores.fitted(TASK_TILES)
    a, rows = plan_direct_tasks(c, a, max_tiles, panel_width(c.isa, a.grouping), c.wanted_tasks)
    c.emit(a, a.row_tasks * a.column_tasks, scratch=layouts.conv(rows, a.window.taps, c.isa.tile_vectors), dtype=dtype)
