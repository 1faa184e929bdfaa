"""An input gradient, only where the layer's input is not zero. Elsewhere the ReLU before the layer throws it away.

A strip of one pixel's gradient stays in registers. Each wanted channel multiplies it by its own row of weights, and
adds that to a vector of sums, whose lanes are added up at the end.
"""

from resrun.kernels.arguments import VISITS_AHEAD
from resrun.kernels.conv import fill_tables
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, panel_floats, share
from resrun.kernels.intrinsics.primitive import as_ints, jit, present
from resrun.kernels.intrinsics.simd import ISA, LANES, add_lanes, load, store
from resrun.kernels.intrinsics.strip import (
    STRIP,
    add_strip_product,
    count_bits,
    load_strip,
    lowest_bit,
    nonzero_bits,
    prefetch_strip,
)
from resrun.kernels.intrinsics.tile import PANEL, ROWS
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.sparse import fetch_weights
from resrun.kernels.training_arguments import MaskedConvArgs, masked_span

SPAN = masked_span(ISA.strip)
SPAN_BITS = (1 << SPAN) - 1 if SPAN < WORD else -1


@jit
def _find_wanted(mask: Floats, first: int, targets: Ints, rows: int, wanted: Ints) -> int:
    """wanted[row] has a bit for each channel of the span from `first`. Returns how many bits there are."""
    total = 0
    for row in range(rows):
        word = mask + (first - first % WORD)
        prefetch_strip(word + (targets[row] + WORD))
        wanted[row] = nonzero_bits(word + targets[row]) >> first % WORD & SPAN_BITS
        total += count_bits(wanted[row])
    return total


@jit
def _write_span(y: Floats, residual: Floats, bits: int, sums: Floats) -> Floats:
    for at in range(0, SPAN, LANES):
        store(y + at, load(residual + at, LANES), LANES)
    while bits:
        y[lowest_bit(bits)] += add_lanes(load(sums, LANES))
        bits, sums = bits & bits - 1, sums + LANES
    return sums


@jit
def masked_conv(arguments: MaskedConvArgs, task: int, scratch: Floats) -> None:
    a, w, outputs = arguments.conv, arguments.conv.window, arguments.conv.grouping.group_outputs
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = share(ceil_div(pixels, ROWS), row_task, a.row_tasks)
    first_span, end_span = share(outputs // SPAN, column_task, a.column_tasks)
    most_rows, rows = (end_tile - first_tile) * ROWS, min(end_tile * ROWS, pixels) - first_tile * ROWS
    targets = as_ints(scratch + most_rows * SPAN * LANES)
    wanted, places = targets + most_rows, targets + 2 * most_rows
    sources = places + most_rows  # so reading past the last place is safe
    fill_tables(a, first_tile, end_tile - first_tile, targets, sources)

    panel_size, unfetched = panel_floats(taps, outputs), max(0, SPAN * PANEL // LINE - rows)
    strip_size, earlier = panel_size * (STRIP // PANEL), a.residual if present(a.residual) else a.y
    for span in range(first_span, end_span):
        first = span * SPAN
        fill_zeros(scratch, LANES * _find_wanted(arguments.mask, first, targets, rows, wanted))
        for tap in range(taps):
            for row in range(rows):
                places[row] = sources[(row // ROWS * taps + tap) * ROWS + row % ROWS]
            start = a.weights + (tap * outputs + first) * PANEL
            for strip in range(w.channels // STRIP):
                x, weights, sums = a.x + strip * STRIP, start + strip * strip_size, scratch
                is_last, ahead = (strip + 1) * STRIP == w.channels, weights + strip_size
                if is_last:
                    ahead = start + (outputs if tap + 1 < taps else SPAN - tap * outputs) * PANEL
                ahead, next_bits, next_x = fetch_weights(ahead, unfetched, panel_size), wanted[0], x + places[0]
                padding = x + (a.zeros - a.x)
                for row in range(rows):
                    bits, own_x = next_bits, next_x
                    next_bits, next_x = wanted[row + 1], x + places[row + 1]
                    ahead = fetch_weights(ahead, 1, panel_size)
                    prefetch_strip(x + places[row + VISITS_AHEAD])
                    if is_last:
                        prefetch_strip(earlier + (targets[row] + first))
                    if own_x - padding == 0:
                        sums = sums + LANES * count_bits(bits)
                        continue
                    gradient = load_strip(own_x)
                    while bits:
                        own = weights + lowest_bit(bits) * PANEL
                        store(sums, add_strip_product(load(sums, LANES), gradient, own, panel_size), LANES)
                        bits, sums = bits & bits - 1, sums + LANES
        sums = scratch
        for row in range(rows):
            at = targets[row] + first
            sums = _write_span(a.y + at, a.residual + at if present(a.residual) else a.zeros, wanted[row], sums)
