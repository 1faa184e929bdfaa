"""A weight gradient that skips the zeros in x: sums[input, output] = the sum over pixels of x * dy, for each tap.

It is `sparse.sparse_conv` turned around: a word is 64 pixels of one input channel, and dy takes the weights' place.
"""

from resrun.kernels.arguments import Sliding
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.indexing import ceil_div, next_pixel, pixel_at, share
from resrun.kernels.intrinsics.primitive import as_ints, jit, prefetch
from resrun.kernels.intrinsics.simd import LANES, load, load_spaced, splat, store
from resrun.kernels.intrinsics.strip import (
    STRIP,
    join_bits,
    load_strip,
    prefetch_strip,
    shift_in_nonzero,
    store_strip,
    zero_strip,
)
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.sparse import add_terms
from resrun.kernels.training_arguments import SPARSE_PITCH, SparseUnpackArgs, SparseWeightGradArgs

PADDING = -1


@jit
def _locate(w: Sliding, tap: int, first: int, end: int, sources: Ints) -> None:
    """Where in x each of a word of output pixels meets this tap."""
    tap_y, tap_x = divmod(tap, w.kernel_width)
    image, line, column = pixel_at(w, first)
    for pixel in range(WORD):
        y = line * w.stride_y + tap_y * w.dilation_y - w.pad_top
        x = column * w.stride_x + tap_x * w.dilation_x - w.pad_left
        inside = (first + pixel < end) & (y >= 0) & (y < w.in_height) & (x >= 0) & (x < w.in_width)
        sources[pixel] = ((image * w.in_height + y) * w.in_width + x) * w.channels if inside else PADDING
        image, line, column = next_pixel(w, image, line, column)


@jit
def _mask_columns(inputs: Floats, pitch: int, channels: int, low: Floats, high: Floats) -> None:
    for c in range(0, channels, LANES):
        first = second = splat(0)
        for pixel in range(WORD // 2 - 1, -1, -1):
            first = shift_in_nonzero(first, load(inputs + (pixel * pitch + c), LANES))
            second = shift_in_nonzero(second, load(inputs + ((WORD // 2 + pixel) * pitch + c), LANES))
        store(low + c, first, LANES)
        store(high + c, second, LANES)


@jit
def sparse_weight_grad(a: SparseWeightGradArgs, task: int, scratch: Floats) -> None:
    w = a.window
    taps, strips = w.kernel_height * w.kernel_width, a.outputs // STRIP
    rest, tap = divmod(task, taps)
    rest, output_task = divmod(rest, a.output_tasks)
    part, input_task = divmod(rest, a.input_tasks)
    first_word, end_word = share(w.channels // WORD, input_task, a.input_tasks)
    first_strip, end_strip = share(strips, output_task, a.output_tasks)
    first, end = share(w.images * w.out_height * w.out_width, part, a.parts)
    channels, outputs = (end_word - first_word) * WORD, (end_strip - first_strip) * STRIP
    x, dy = a.x + first_word * WORD, a.dy + first_strip * STRIP
    sums = a.sums + (((part * taps + tap) * strips + first_strip) * w.channels + first_word * WORD) * STRIP

    inputs, gradients = scratch, scratch + WORD * SPARSE_PITCH
    low = gradients + WORD * SPARSE_PITCH
    high, sources = low + channels, as_ints(low + 2 * channels)
    wanted = sources + WORD
    pace = ceil_div(WORD * (channels + outputs) // LINE, channels * (end_strip - first_strip))
    _locate(w, tap, first, end, sources)
    for start in range(first, end, WORD):
        for pixel in range(WORD):
            if sources[pixel] == PADDING:
                fill_zeros(inputs + pixel * SPARSE_PITCH, channels)
            else:
                copy(x + sources[pixel], inputs + pixel * SPARSE_PITCH, channels)
                copy(dy + (start + pixel) * a.outputs, gradients + pixel * SPARSE_PITCH, outputs)
        _mask_columns(inputs, SPARSE_PITCH, channels, low, high)

        # The next block's lines are fetched a few at a time, between this block's sums.
        _locate(w, tap, start + WORD, end, sources)
        lines = fetched = 0
        for pixel in range(WORD):
            if sources[pixel] != PADDING:
                for line in range(0, channels, LINE):
                    wanted[lines] = sources[pixel] + line
                    lines += 1
                for line in range(0, outputs, LINE):
                    wanted[lines] = dy - x + (start + WORD + pixel) * a.outputs + line
                    lines += 1
        for strip in range(end_strip - first_strip):
            own, target = gradients + strip * STRIP, sums + strip * w.channels * STRIP
            bits = join_bits(low, high)
            for c in range(channels):
                next_bits = join_bits(low + (c + 1), high + (c + 1))
                for _ in range(min(pace, lines - fetched)):
                    prefetch(x + wanted[fetched])
                    fetched += 1
                prefetch_strip(target + 2 * STRIP)
                terms = add_terms(zero_strip(), bits, inputs + c, SPARSE_PITCH, own, SPARSE_PITCH, PANEL)
                store_strip(target, terms if start == first else terms + load_strip(target))
                bits, target = next_bits, target + STRIP


@jit
def sparse_unpack(a: SparseUnpackArgs, task: int, scratch: Floats) -> None:
    size, length = a.inputs * a.outputs, LINE * a.taps
    first, end = share(size // (STRIP * LINE), task, a.tasks)
    for block in range(first, end):
        for tap in range(a.taps):
            for at in range(0, LINE * STRIP, LANES):
                source, total = a.sums + (tap * size + block * LINE * STRIP + at), splat(0)
                for part in range(a.parts):
                    total = total + load(source + part * a.taps * size, LANES)
                store(scratch + ((at // STRIP * a.taps + tap) * STRIP + at % STRIP), total, LANES)
        strip, line = divmod(block, a.inputs // LINE)
        for column in range(STRIP):
            target = a.gradient + ((strip * STRIP + column) * a.inputs * a.taps + line * length)
            for at in range(0, length, LANES):
                store(target + at, load_spaced(scratch + (at * STRIP + column), STRIP, LANES), LANES)
