"""Convolution that skips the zeros in its input, and the kernel that says when that pays.

A pixel's channels are taken a word at a time. A bit mask marks those that are not zero, and each adds its row of
weights to a strip of sums. The weights and the order of the sums are those of `conv`, so the results are the same bits.
"""

from resrun.kernels.arguments import VISITS_AHEAD, CountZerosArgs, SparseConvArgs
from resrun.kernels.conv import fill_tables, locate_gates
from resrun.kernels.indexing import ceil_div, panel_floats, share
from resrun.kernels.intrinsics.halves import PER_FLOAT, activation_at
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch, present
from resrun.kernels.intrinsics.strip import (
    STRIP,
    Strip,
    add_multiple,
    count_bits,
    load_rounded_strip,
    load_strip,
    lowest_bit,
    nonzero_bits,
    prefetch_rounded_strip,
    prefetch_strip,
    prefetch_word,
    relu_strip,
    store_rounded_strip,
    store_strip,
)
from resrun.kernels.intrinsics.tile import PANEL, ROWS, UNROLL
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats, Ints

SAMPLES = 48  # words; enough to tell the share of zeros within a few percent
SAMPLE_STEP = 1_000_003  # a prime, so that the samples fall on all channels and places


@jit
def count_zeros(a: CountZerosArgs, task: int, scratch: Floats) -> None:
    samples, nonzero = min(SAMPLES, a.words), 0
    for sample in range(samples):
        nonzero += count_bits(nonzero_bits(a.x + sample * SAMPLE_STEP % a.words * WORD))
    skips = nonzero <= a.most_nonzero * samples * WORD
    a.choices[0] = skips
    a.choices[1] = not skips


@jit
def add_terms(sums: Strip, bits: int, x: Floats, step: int, weights: Floats, row_step: int, panel_step: int) -> Strip:
    """For each set bit k, add x[k * step] times row k of the weights."""
    for _ in range(count_bits(bits) // UNROLL):  # worth 3% of a ResNet-50
        for _ in range(UNROLL):
            k = lowest_bit(bits)
            sums, bits = add_multiple(sums, x[k * step], weights + k * row_step, panel_step), bits & bits - 1
    while bits:
        k = lowest_bit(bits)
        sums, bits = add_multiple(sums, x[k * step], weights + k * row_step, panel_step), bits & bits - 1
    return sums


@jit
def _list_visits(sources: Ints, rows: int, taps: int, block: tuple[int, int, int, int], places: Ints) -> int:
    """places[word, row] is where in x a word of the block begins. Returns the number of words."""
    first_tap, end_tap, first_k, end_k = block
    visit, start = 0, min(first_k, end_k - WORD)
    for tap in range(first_tap, end_tap):
        for row in range(rows):
            places[visit + row] = sources[(row // ROWS * taps + tap) * ROWS + row % ROWS] + start
        visit += rows
        for k in range(first_k + WORD, end_k, WORD):
            for row in range(visit, visit + rows):
                places[row] = places[row - rows] + min(WORD, end_k - k)
            visit += rows
    for extra in range(VISITS_AHEAD):
        places[visit + extra] = places[0]
    return visit // rows


@jit
def _word_at(block: tuple[int, int, int, int], channels: int, word: int) -> tuple[int, int]:
    """Where a word's weights begin in a panel, and its new bits: a tap's last word may overlap the one before it."""
    first_tap, _, first_k, end_k = block
    tap, place = divmod(word, ceil_div(end_k - first_k, WORD))
    overlap = max(0, first_k + (place + 1) * WORD - end_k)
    return ((first_tap + tap) * channels + first_k + place * WORD - overlap) * PANEL, -1 << overlap


@jit
def _make_masks(x: Floats, places: Ints, rows: int, new: int, masks: Ints) -> None:
    for row in range(rows):
        prefetch_word(x + places[row + VISITS_AHEAD])
        masks[row] = nonzero_bits(x + places[row]) & new


@jit
def fetch_weights(ahead: Floats, lines: int, panel_size: int) -> Floats:
    for _ in range(lines):
        for panel in range(STRIP // PANEL):
            prefetch(ahead + panel * panel_size)
        ahead = ahead + LINE
    return ahead


@jit
def sparse_conv(arguments: SparseConvArgs, task: int, scratch: Floats) -> None:
    """The CPU mispredicts the end of each mask, so the next row's mask and place are loaded before it."""
    a, w = arguments.conv, arguments.conv.window
    taps, pixels = w.kernel_height * w.kernel_width, w.images * w.out_height * w.out_width
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = share(ceil_div(pixels, ROWS), row_task, a.row_tasks)
    first_strip, end_strip = share(a.grouping.group_outputs // STRIP, column_task, a.column_tasks)
    most_rows, rows = (end_tile - first_tile) * ROWS, min(end_tile * ROWS, pixels) - first_tile * ROWS
    partial, targets = scratch, as_ints(scratch + most_rows * STRIP)
    sources = targets + most_rows  # so reading past the last target is safe
    gates, places = sources + most_rows * taps, sources + most_rows * (taps + 1)
    masks = places + (a.block_taps * a.block_depth // WORD * rows + VISITS_AHEAD)
    fill_tables(a, first_tile, end_tile - first_tile, targets, sources)
    locate_gates(a, targets, rows, gates)

    depth_blocks = ceil_div(w.channels, a.block_depth)
    blocks, panel_size = ceil_div(taps, a.block_taps) * depth_blocks, panel_floats(taps, w.channels)
    is_rounded = PER_FLOAT > 1 and present(a.rounded)
    strip_size, word_size = panel_size * (STRIP // PANEL), WORD * PANEL
    unfetched = max(0, word_size // LINE - rows)  # each row fetches one line of the next word's weights
    for block in range(blocks):
        first_tap, first_k = block // depth_blocks * a.block_taps, block % depth_blocks * a.block_depth
        span = first_tap, min(taps, first_tap + a.block_taps), first_k, min(w.channels, first_k + a.block_depth)
        words = _list_visits(sources, rows, taps, span, places)
        block_weights = a.weights + (first_tap * w.channels + first_k) * PANEL
        adds, relu = block > 0 or present(a.residual), a.relu != 0 and block == blocks - 1
        adds_rounded, rounds = is_rounded and adds and block == 0, is_rounded and block == blocks - 1
        for strip in range(first_strip, end_strip):
            own, start, step = a.weights + strip * strip_size, a.zeros if block else a.bias + strip * STRIP, 0
            for word in range(words - 1):
                offset, new = _word_at(span, w.channels, word)
                word_places, word_masks = places + word * rows, masks + word * rows
                soon = word_places + VISITS_AHEAD
                if strip == first_strip:
                    _make_masks(a.x, word_places, rows, new, word_masks)
                    soon = word_places + rows  # the next word is not in any near cache yet
                weights, ahead = own + offset, fetch_weights(own + (offset + word_size), unfetched, panel_size)
                bits, x, kept = word_masks[0], a.x + word_places[0], partial
                for row in range(rows):
                    sums = load_strip(start)
                    next_bits, next_x = word_masks[row + 1], a.x + word_places[row + 1]
                    ahead = fetch_weights(ahead, 1, panel_size)
                    prefetch_word(a.x + soon[row])
                    store_strip(kept, add_terms(sums, bits, x, 1, weights, PANEL, panel_size))
                    start, kept, bits, x = start + step, kept + STRIP, next_bits, next_x
                start, step = partial, STRIP

            offset, new = _word_at(span, w.channels, words - 1)
            word_places, word_masks = places + (words - 1) * rows, masks + (words - 1) * rows
            if strip == first_strip:
                _make_masks(a.x, word_places, rows, new, word_masks)
            weights, earlier = own + offset, a.residual if adds and block == 0 else a.y
            ahead = block_weights + (strip + 1) * strip_size
            if strip == end_strip - 1:
                ahead = a.weights + (first_strip * strip_size + offset + word_size)
            ahead, bits, x = fetch_weights(ahead, unfetched, panel_size), word_masks[0], a.x + word_places[0]
            for row in range(rows):
                sums = load_strip(start)
                next_bits, next_x = word_masks[row + 1], a.x + word_places[row + 1]
                ahead = fetch_weights(ahead, 1, panel_size)
                prefetch_word(a.x + word_places[row + VISITS_AHEAD])
                at, later = strip * STRIP + targets[row], strip * STRIP + targets[row + VISITS_AHEAD]
                if adds_rounded or rounds:
                    prefetch_rounded_strip(activation_at(a.residual if adds_rounded else a.rounded, later))
                if not is_rounded or blocks > 1:
                    prefetch_strip((a.y if is_rounded else earlier) + later)
                sums = add_terms(sums, bits, x, 1, weights, PANEL, panel_size)
                start, bits, x = start + step, next_bits, next_x
                if present(a.gates):
                    sums = sums * load_strip(a.gates + (gates[row] + strip * STRIP))
                if adds_rounded:
                    sums = sums + load_rounded_strip(activation_at(a.residual, at))
                elif adds:
                    sums = sums + load_strip(earlier + at)
                sums = relu_strip(sums) if relu else sums
                if rounds:
                    store_rounded_strip(activation_at(a.rounded, at), sums)
                else:
                    store_strip(a.y + at, sums)
