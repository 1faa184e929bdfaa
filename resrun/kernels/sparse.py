"""Convolution that skips the zeros in its input, and the kernel that decides whether that is faster.

A pixel's channels are taken 64 (a "word") at a time. A bit mask marks the nonzero ones, and each of those adds its row
of weights to a strip of sums. The weights and the order of summation are `conv`'s, so the results are identical.
"""

from resrun.kernels import layouts
from resrun.kernels.arguments import CountZerosArgs, SparseConvArgs
from resrun.kernels.conv import fill_tables, locate_gates
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import strip_ops
from resrun.kernels.intrinsics.bfloat16 import PER_FLOAT, activation_at
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch, present
from resrun.kernels.intrinsics.strip_ops import STRIP, Strip
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, UNROLL
from resrun.kernels.isa import CACHE_LINE, MASK_BITS
from resrun.kernels.layouts import VISITS_AHEAD
from resrun.kernels.pointer import Floats, Ints

SAMPLES = 48  # words of 64 values; enough to estimate the density within a few percent
SAMPLE_STEP = 1_000_003  # a prime, so that the samples fall on all channels and places


@jit
def count_zeros(a: CountZerosArgs, task: int, scratch: Floats) -> None:
    samples, nonzero = min(SAMPLES, a.words), 0
    for sample in range(samples):
        nonzero += strip_ops.count_bits(strip_ops.nonzero_bits(a.x + sample * SAMPLE_STEP % a.words * MASK_BITS))
    skips = nonzero <= a.max_density * samples * MASK_BITS
    a.flags[0] = skips
    a.flags[1] = not skips


@jit
def add_terms(
    sums: Strip, bits: int, x: Floats, stride: int, weights: Floats, row_stride: int, panel_stride: int
) -> Strip:
    """For each set bit k, add x[k * step] times row k of the weights."""
    for _ in range(strip_ops.count_bits(bits) // UNROLL):  # worth 3% of a ResNet-50
        for _ in range(UNROLL):
            k = strip_ops.lowest_bit(bits)
            sums = strip_ops.add_multiple(sums, x[k * stride], weights + k * row_stride, panel_stride)
            bits &= bits - 1
    while bits:
        k = strip_ops.lowest_bit(bits)
        sums = strip_ops.add_multiple(sums, x[k * stride], weights + k * row_stride, panel_stride)
        bits &= bits - 1
    return sums


@jit
def _list_visits(sources: Ints, rows: int, taps: int, block: tuple[int, int, int, int], places: Ints) -> int:
    """Set places[word, row] to the offset in x of each 64 channels of a cache block. Returns the number of words."""
    first_tap, end_tap, first_k, end_k = block
    visit, start = 0, min(first_k, end_k - MASK_BITS)
    for tap in range(first_tap, end_tap):
        for row in range(rows):
            places[visit + row] = sources[(row // ROWS * taps + tap) * ROWS + row % ROWS] + start
        visit += rows
        for k in range(first_k + MASK_BITS, end_k, MASK_BITS):
            for row in range(visit, visit + rows):
                places[row] = places[row - rows] + min(MASK_BITS, end_k - k)
            visit += rows
    for extra in range(VISITS_AHEAD):
        places[visit + extra] = places[0]
    return visit // rows


@jit
def _word_at(block: tuple[int, int, int, int], channels: int, word: int) -> tuple[int, int]:
    """A word's offset in a weight panel, and a mask of its bits that the word before it has not already covered."""
    first_tap, _, first_k, end_k = block
    tap, place = divmod(word, ceil_div(end_k - first_k, MASK_BITS))
    overlap = max(0, first_k + (place + 1) * MASK_BITS - end_k)
    return ((first_tap + tap) * channels + first_k + place * MASK_BITS - overlap) * PANEL, -1 << overlap


@jit
def _make_masks(x: Floats, places: Ints, rows: int, new: int, masks: Ints) -> None:
    """Set masks[row] to the nonzero bits of x at places[row], keeping only the bits in `new`."""
    for row in range(rows):
        strip_ops.prefetch_word(x + places[row + VISITS_AHEAD])
        masks[row] = strip_ops.nonzero_bits(x + places[row]) & new


@jit
def prefetch_weights(ahead: Floats, lines: int, panel_size: int) -> Floats:
    """Prefetch `lines` cache lines of each of a strip's panels from `ahead`, and return the position after them."""
    for _ in range(lines):
        for panel in range(STRIP // PANEL):
            prefetch(ahead + panel * panel_size)
        ahead = ahead + CACHE_LINE
    return ahead


@jit
def sparse_conv(arguments: SparseConvArgs, task: int, scratch: Floats) -> None:
    """The loop over a mask's bits ends in a branch miss, so the next row's mask and address are loaded before it."""
    a, w = arguments.conv, arguments.conv.window
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = task_range(ceil_div(pixels, ROWS), row_task, a.row_tasks)
    first_strip, end_strip = task_range(a.grouping.group_outputs // STRIP, column_task, a.column_tasks)
    max_rows, rows = (end_tile - first_tile) * ROWS, min(end_tile * ROWS, pixels) - first_tile * ROWS
    # Prefetching reads a few entries past the end of `targets`. That is safe, since `sources` follows it.
    partial, targets, sources, gates, places, masks = carve(scratch, layouts.sparse_conv(a, max_rows, taps, STRIP))
    fill_tables(a, first_tile, end_tile - first_tile, targets, sources)
    locate_gates(a, targets, rows, gates)

    depth_blocks = ceil_div(w.channels, a.block_depth)
    blocks, panel_size = ceil_div(taps, a.block_taps) * depth_blocks, layouts.packed_panel(taps * w.channels, PANEL)
    is_bfloat16 = PER_FLOAT > 1 and present(a.y_bfloat16)
    strip_size, word_size = panel_size * (STRIP // PANEL), MASK_BITS * PANEL
    unfetched = max(0, word_size // CACHE_LINE - rows)  # each row fetches one line of the next word's weights
    for block in range(blocks):
        first_tap, first_k = block // depth_blocks * a.block_taps, block % depth_blocks * a.block_depth
        span = first_tap, min(taps, first_tap + a.block_taps), first_k, min(w.channels, first_k + a.block_depth)
        words = _list_visits(sources, rows, taps, span, places)
        block_weights = a.weights + (first_tap * w.channels + first_k) * PANEL
        adds, relu = block > 0 or present(a.residual), a.activation != 0 and block == blocks - 1
        adds_bfloat16, rounds = is_bfloat16 and adds and block == 0, is_bfloat16 and block == blocks - 1
        for strip in range(first_strip, end_strip):
            own, start, stride = a.weights + strip * strip_size, a.zeros if block else a.bias + strip * STRIP, 0
            for word in range(words - 1):
                offset, new = _word_at(span, w.channels, word)
                word_places, word_masks = places + word * rows, masks + word * rows
                soon = word_places + VISITS_AHEAD
                if strip == first_strip:
                    _make_masks(a.x, word_places, rows, new, word_masks)
                    soon = word_places + rows  # the next word is not in any near cache yet
                weights, ahead = own + offset, prefetch_weights(own + (offset + word_size), unfetched, panel_size)
                bits, x, kept = word_masks[0], a.x + word_places[0], partial
                for row in range(rows):
                    sums = strip_ops.load_strip(start)
                    next_bits, next_x = word_masks[row + 1], a.x + word_places[row + 1]
                    ahead = prefetch_weights(ahead, 1, panel_size)
                    strip_ops.prefetch_word(a.x + soon[row])
                    strip_ops.store_strip(kept, add_terms(sums, bits, x, 1, weights, PANEL, panel_size))
                    start, kept, bits, x = start + stride, kept + STRIP, next_bits, next_x
                start, stride = partial, STRIP

            offset, new = _word_at(span, w.channels, words - 1)
            word_places, word_masks = places + (words - 1) * rows, masks + (words - 1) * rows
            if strip == first_strip:
                _make_masks(a.x, word_places, rows, new, word_masks)
            weights, earlier = own + offset, a.residual if adds and block == 0 else a.y
            ahead = block_weights + (strip + 1) * strip_size
            if strip == end_strip - 1:
                ahead = a.weights + (first_strip * strip_size + offset + word_size)
            ahead, bits, x = prefetch_weights(ahead, unfetched, panel_size), word_masks[0], a.x + word_places[0]
            for row in range(rows):
                sums = strip_ops.load_strip(start)
                next_bits, next_x = word_masks[row + 1], a.x + word_places[row + 1]
                ahead = prefetch_weights(ahead, 1, panel_size)
                strip_ops.prefetch_word(a.x + word_places[row + VISITS_AHEAD])
                at, later = strip * STRIP + targets[row], strip * STRIP + targets[row + VISITS_AHEAD]
                if adds_bfloat16 or rounds:
                    touched = a.residual if adds_bfloat16 else a.y_bfloat16
                    strip_ops.prefetch_bfloat16_strip(activation_at(touched, later))
                if not is_bfloat16 or blocks > 1:
                    strip_ops.prefetch_strip((a.y if is_bfloat16 else earlier) + later)
                sums = add_terms(sums, bits, x, 1, weights, PANEL, panel_size)
                start, bits, x = start + stride, next_bits, next_x
                if present(a.gates):
                    sums = sums * strip_ops.load_strip(a.gates + (gates[row] + strip * STRIP))
                if adds_bfloat16:
                    sums = sums + strip_ops.load_bfloat16_strip(activation_at(a.residual, at))
                elif adds:
                    sums = sums + strip_ops.load_strip(earlier + at)
                sums = strip_ops.relu_strip(sums) if relu else sums
                if rounds:
                    strip_ops.store_bfloat16_strip(activation_at(a.y_bfloat16, at), sums)
                else:
                    strip_ops.store_strip(a.y + at, sums)
