"""An input gradient, computed only where the layer's input is nonzero. The preceding ReLU discards the rest.

A strip of one pixel's output gradient stays in registers. For each unmasked channel, the strip is multiplied by that
channel's row of weights and added to a vector of sums. Each vector's lanes are added up at the end.
"""

from resrun.kernels import layouts
from resrun.kernels.conv import fill_tables
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import strip_ops
from resrun.kernels.intrinsics.primitive import carve, jit, present
from resrun.kernels.intrinsics.simd import ISA, LANES, add_lanes, load, store
from resrun.kernels.intrinsics.strip_ops import STRIP
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS
from resrun.kernels.isa import CACHE_LINE, MASK_BITS
from resrun.kernels.layouts import VISITS_AHEAD
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.sparse import prefetch_weights
from resrun.kernels.training_arguments import MaskedConvArgs, masked_span

SPAN = masked_span(ISA.strip)
SPAN_BITS = (1 << SPAN) - 1 if SPAN < MASK_BITS else -1


@jit
def _read_masks(mask: Floats, first: int, targets: Ints, rows: int, wanted: Ints) -> int:
    """Set wanted[row] to a bit mask of the nonzero channels in the span from `first`. Returns the total bits set."""
    total = 0
    for row in range(rows):
        word = mask + (first - first % MASK_BITS)
        strip_ops.prefetch_strip(word + (targets[row] + MASK_BITS))
        wanted[row] = strip_ops.nonzero_bits(word + targets[row]) >> first % MASK_BITS & SPAN_BITS
        total += strip_ops.count_bits(wanted[row])
    return total


@jit
def _write_span(y: Floats, residual: Floats, bits: int, sums: Floats) -> Floats:
    """y = residual, plus a summed vector of `sums` at each channel in `bits`. Returns the next unread vector."""
    for at in range(0, SPAN, LANES):
        store(y + at, load(residual + at, LANES), LANES)
    while bits:
        y[strip_ops.lowest_bit(bits)] += add_lanes(load(sums, LANES))
        bits, sums = bits & bits - 1, sums + LANES
    return sums


@jit
def masked_conv(arguments: MaskedConvArgs, task: int, scratch: Floats) -> None:
    """One task: for each span of outputs, read the masks, then sum the unmasked outputs over all taps and strips."""
    a, w, outputs = arguments.conv, arguments.conv.window, arguments.conv.grouping.group_outputs
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = task_range(ceil_div(pixels, ROWS), row_task, a.row_tasks)
    first_span, end_span = task_range(outputs // SPAN, column_task, a.column_tasks)
    max_rows, rows = (end_tile - first_tile) * ROWS, min(end_tile * ROWS, pixels) - first_tile * ROWS
    # Prefetching reads a few entries past the end of `places`. That is safe, since `sources` follows it.
    all_sums, targets, wanted, places, sources = carve(scratch, layouts.masked_conv(max_rows, taps, SPAN, LANES))
    fill_tables(a, first_tile, end_tile - first_tile, targets, sources)

    panel_size, unfetched = layouts.packed_panel(taps * outputs, PANEL), max(0, SPAN * PANEL // CACHE_LINE - rows)
    strip_size, earlier = panel_size * (STRIP // PANEL), a.residual if present(a.residual) else a.y
    for span in range(first_span, end_span):
        first = span * SPAN
        fill_zeros(all_sums, LANES * _read_masks(arguments.mask, first, targets, rows, wanted))
        for tap in range(taps):
            for row in range(rows):
                places[row] = sources[(row // ROWS * taps + tap) * ROWS + row % ROWS]
            start = a.weights + (tap * outputs + first) * PANEL
            for strip in range(w.channels // STRIP):
                x, weights, sums = a.x + strip * STRIP, start + strip * strip_size, all_sums
                is_last, ahead = (strip + 1) * STRIP == w.channels, weights + strip_size
                if is_last:
                    ahead = start + (outputs if tap + 1 < taps else SPAN - tap * outputs) * PANEL
                ahead, next_bits, next_x = prefetch_weights(ahead, unfetched, panel_size), wanted[0], x + places[0]
                padding = x + (a.zeros - a.x)
                for row in range(rows):
                    bits, own_x = next_bits, next_x
                    next_bits, next_x = wanted[row + 1], x + places[row + 1]
                    ahead = prefetch_weights(ahead, 1, panel_size)
                    strip_ops.prefetch_strip(x + places[row + VISITS_AHEAD])
                    if is_last:
                        strip_ops.prefetch_strip(earlier + (targets[row] + first))
                    if own_x - padding == 0:
                        sums = sums + LANES * strip_ops.count_bits(bits)
                        continue
                    gradient = strip_ops.load_strip(own_x)
                    while bits:
                        own = weights + strip_ops.lowest_bit(bits) * PANEL
                        store(sums, strip_ops.add_strip_product(load(sums, LANES), gradient, own, panel_size), LANES)
                        bits, sums = bits & bits - 1, sums + LANES
        sums = all_sums
        for row in range(rows):
            at = targets[row] + first
            sums = _write_span(a.y + at, a.residual + at if present(a.residual) else a.zeros, wanted[row], sums)
