"""A product summed term by term: on the register tile, or skipping the zeros of its input."""

import math
from dataclasses import replace
from functools import partial
from typing import cast

from resrun.engine.lowering.context import Context, is_half
from resrun.engine.lowering.matrix import cut_matrices, pairs_grouping, suits_matrices
from resrun.engine.lowering.product import (
    TASK_PRODUCTS,
    Convolution,
    bands,
    choose_grouping,
    merge_window_rows,
    merges_rows,
    packed,
    panel_width,
    split,
    takes_pairs,
)
from resrun.engine.plan import Buffer
from resrun.kernels.arguments import (
    VISITS_AHEAD,
    ConvArgs,
    MatrixConvArgs,
    Sliding,
    SparseConvArgs,
)
from resrun.kernels.isa import LINE, WORD, InstructionSet
from resrun.kernels.pointer import ABSENT
from resrun.system.counting import ceil_div

TASK_TILES = 36  # with a block's depth, this keeps a task's inputs in the second-level cache
SPARSE_TASK_TILES = 33  # likewise, beside their sums
SPARSE_TASKS_PER_THREAD = 2  # each task makes its own masks, and reads its own weights
GROUPED_TASK_TILES = 8  # each panel reads a line of each pixel, and those compete for few cache sets
TABLE_ENTRIES = 1 << 14  # bounds a task's table of offsets when the window is large


def takes_matrices(c: Context, p: Convolution) -> bool:
    return p.bfloat16 and takes_pairs(p.window, p.weights.grouping) and suits_matrices(c.isa.half_dot, p.window)


def emit_direct(c: Context, p: Convolution) -> None:
    if matrices := takes_matrices(c, p):
        p = replace(p, weights=p.weights._replace(grouping=pairs_grouping(c.isa, p.weights.grouping)))
    isa, w, g = c.isa, p.window, p.weights.grouping
    taps = w.kernel_height * w.kernel_width
    halves, merges = p.bfloat16 and takes_pairs(w, g), merges_rows(w, g.groups)
    weights, tasks, constant = packed(c, p, taps, halves)
    unpaired = halves * taps * (g.depth if g.depth % 2 else 2)
    c.emit(weights, tasks, scratch_bytes=(20 + 4 * unpaired) * isa.panel, constant=constant, halves=halves)
    x = p.x
    if merges:
        g = choose_grouping(isa, 1, w.kernel_width * w.channels, p.outputs)
        x, w = merge_window_rows(c, c.typed(x, halves=False), w, halves)
    x = c.typed(x, halves)
    if halves and merges:  # a row is then one of pairs, in which a pixel may end
        w = w._replace(channels=1, in_width=w.in_width * w.channels // 2, stride_x=w.stride_x * w.channels // 2)
    elif halves:
        w = w._replace(channels=w.channels // 2)
    if halves:
        g = g._replace(group_inputs=ceil_div(g.group_inputs, 2), depth=ceil_div(g.depth, 2))

    # Blocks depend on the layer alone, so a sum's order and its rounding are the same for any batch or threads.
    taps = w.kernel_height * w.kernel_width
    block_depth = WORD * ceil_div(ceil_div(g.depth, WORD), ceil_div(g.depth, isa.block_depth))
    block_taps = max(1, ceil_div(taps, max(1, round(taps * g.depth / isa.block_depth))))
    zeros = c.zeros(max(w.channels, g.depth, p.outputs, isa.strip))
    buffers = x, weights.packed, zeros if p.bias is ABSENT else p.bias, p.residual, p.y, zeros
    a = ConvArgs(*buffers, w, g, *p.y_steps, p.relu, block_taps, block_depth, 0, 0, gates=p.gates)
    if is_half(p.y):
        has_blocks = not matrices and (block_taps < taps or block_depth < g.depth)
        sums = c.temporary("sums", cast(Buffer, p.y.buffer).count) + p.y.index if has_blocks else ABSENT
        a = a._replace(y=sums, rounded=p.y)
    fills_words = w.channels % WORD == 0 or w.channels > 2 * WORD  # or enough of them to pay for a last, short one
    if matrices:
        a, blocking, scratch_bytes = cut_matrices(c, a, taps * g.depth * isa.panel + LINE)
        c.emit(MatrixConvArgs(a, blocking), a.row_tasks * a.column_tasks, scratch_bytes=scratch_bytes, halves=True)
    elif (
        taps
        and g.depth == w.channels
        and g.groups == 1
        and fills_words
        and p.outputs >= isa.strip
        and c.is_rectified(p.x)
    ):
        c.choose(x, math.prod(w[:4]), most_nonzero(isa, w), partial(_emit_sparse, c, a), partial(_emit_dense, c, a))
    else:
        _emit_dense(c, a)


def most_nonzero(isa: InstructionSet, w: Sliding) -> float:
    """Padding is skipped too, so the more of it there is, the fewer zeros the input needs."""
    lost = w.kernel_height // 2 / w.in_height + w.kernel_width // 2 / w.in_width if w.pad_top and w.pad_left else 0
    return isa.most_nonzero * (1 + lost / 2)


def cut_direct(c: Context, a: ConvArgs, most_tiles: int, width: int, least_tasks: int) -> tuple[ConvArgs, int, int]:
    """The arguments with their tasks, for columns that go `width` at a time. Also a task's most rows, and the taps."""
    w, g, tile_rows = a.window, a.grouping, c.isa.tile_rows
    taps, outputs = w.kernel_height * w.kernel_width, g.groups * g.group_outputs
    tiles = ceil_div(w.images * w.out_height * w.out_width, tile_rows)
    wanted = max(least_tasks, tiles * tile_rows * outputs * taps * g.depth // TASK_PRODUCTS)
    most_tiles = max(1, min(most_tiles, TABLE_ENTRIES // (tile_rows * (taps + 1))))
    row_tasks, column_tasks = split(tiles, most_tiles, ceil_div(outputs, width), wanted, bands(c, w))
    return a._replace(row_tasks=row_tasks, column_tasks=column_tasks), ceil_div(tiles, row_tasks) * tile_rows, taps


def _emit_dense(c: Context, a: ConvArgs) -> None:
    most_tiles = GROUPED_TASK_TILES if a.grouping.groups > 1 else c.cores.fitted(TASK_TILES)
    a, rows, taps = cut_direct(c, a, most_tiles, panel_width(c.isa, a.grouping), c.wanted_tasks)
    c.emit(
        a, a.row_tasks * a.column_tasks, scratch_bytes=8 * (c.isa.tile_vectors + rows * (taps + 2)), halves=is_half(a.x)
    )


def _emit_sparse(c: Context, a: ConvArgs) -> None:
    most_tiles, least_tasks = c.cores.fitted(SPARSE_TASK_TILES), c.tasks_for_all(SPARSE_TASKS_PER_THREAD)
    g, left = a.grouping, a.grouping.group_outputs % c.isa.strip
    first = g.group_outputs - left
    a, rows, taps = cut_direct(
        c, a._replace(grouping=g._replace(group_outputs=first)), most_tiles, c.isa.strip, least_tasks
    )
    visits = a.block_taps * a.block_depth // WORD * rows + VISITS_AHEAD
    scratch_bytes = 4 * rows * c.isa.strip + 8 * (rows * (taps + 2) + 2 * visits)
    c.emit(SparseConvArgs(a), a.row_tasks * a.column_tasks, scratch_bytes=scratch_bytes, halves=is_half(a.x))
    if left:  # the outputs that fill no strip
        weights = a.weights + first // c.isa.panel * (taps * g.depth * c.isa.panel + LINE)
        moved = {name: getattr(a, name) + first for name in ("bias", "residual", "y", "rounded", "gates")}
        a = a._replace(weights=weights, **moved)
        _emit_dense(c, a._replace(grouping=g._replace(group_outputs=left)))
