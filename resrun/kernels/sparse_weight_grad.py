"""A weight gradient that skips the zeros in x: sums[input, output] = the sum over pixels of x * dy, for each tap.

It is `sparse.sparse_conv` transposed: a bit mask covers 64 pixels of one input channel, and dy replaces the weights.
"""

from resrun.kernels import layouts
from resrun.kernels.arguments import Geometry
from resrun.kernels.elementwise import copy, fill_zeros
from resrun.kernels.indexing import ceil_div, next_pixel, pixel_at, task_range
from resrun.kernels.intrinsics import strip_ops
from resrun.kernels.intrinsics.primitive import carve, jit, prefetch
from resrun.kernels.intrinsics.simd import LANES, load, load_strided, splat, store
from resrun.kernels.intrinsics.strip_ops import STRIP
from resrun.kernels.intrinsics.tile_ops import PANEL
from resrun.kernels.isa import CACHE_LINE, MASK_BITS
from resrun.kernels.layouts import SPARSE_PITCH
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.sparse import add_terms
from resrun.kernels.training_arguments import SparseUnpackArgs, SparseWeightGradArgs

PADDING = -1


@jit
def _locate(w: Geometry, tap: int, first: int, end: int, sources: Ints) -> None:
    """Set `sources` to the offset in x that `tap` reads for each of 64 output pixels from `first`, or to PADDING."""
    tap_y, tap_x = divmod(tap, w.kernel_width)
    image, line, column = pixel_at(w, first)
    for pixel in range(MASK_BITS):
        y = line * w.stride_y + tap_y * w.dilation_y - w.pad_top
        x = column * w.stride_x + tap_x * w.dilation_x - w.pad_left
        inside = (first + pixel < end) & (y >= 0) & (y < w.in_height) & (x >= 0) & (x < w.in_width)
        sources[pixel] = ((image * w.in_height + y) * w.in_width + x) * w.channels if inside else PADDING
        image, line, column = next_pixel(w, image, line, column)


@jit
def _mask_columns(inputs: Floats, pitch: int, channels: int, low: Floats, high: Floats) -> None:
    """Build each channel's bit mask of nonzero values over 64 pixels: the first 32 in `low`, the rest in `high`."""
    for c in range(0, channels, LANES):
        first = second = splat(0)
        for pixel in range(MASK_BITS // 2 - 1, -1, -1):
            first = strip_ops.shift_in_nonzero(first, load(inputs + (pixel * pitch + c), LANES))
            second = strip_ops.shift_in_nonzero(second, load(inputs + ((MASK_BITS // 2 + pixel) * pitch + c), LANES))
        store(low + c, first, LANES)
        store(high + c, second, LANES)


@jit
def sparse_weight_grad(a: SparseWeightGradArgs, task: int, scratch: Floats) -> None:
    """One task, for one tap: for each 64 pixels, copy x and dy, then add dy's rows wherever x is nonzero."""
    w = a.window
    taps, strips = w.kernel_height * w.kernel_width, a.outputs // STRIP
    rest, tap = divmod(task, taps)
    rest, output_task = divmod(rest, a.output_tasks)
    split, input_task = divmod(rest, a.input_tasks)
    first_word, end_word = task_range(w.channels // MASK_BITS, input_task, a.input_tasks)
    first_strip, end_strip = task_range(strips, output_task, a.output_tasks)
    first, end = task_range(w.images * w.out_height * w.out_width, split, a.splits)
    channels, outputs = (end_word - first_word) * MASK_BITS, (end_strip - first_strip) * STRIP
    x, dy = a.x + first_word * MASK_BITS, a.dy + first_strip * STRIP
    sums = a.sums + (((split * taps + tap) * strips + first_strip) * w.channels + first_word * MASK_BITS) * STRIP

    inputs, gradients, low, high, sources, wanted = carve(scratch, layouts.sparse_weight_grad(channels, outputs))
    pace = ceil_div(MASK_BITS * (channels + outputs) // CACHE_LINE, channels * (end_strip - first_strip))
    _locate(w, tap, first, end, sources)
    for start in range(first, end, MASK_BITS):
        for pixel in range(MASK_BITS):
            if sources[pixel] == PADDING:
                fill_zeros(inputs + pixel * SPARSE_PITCH, channels)
            else:
                copy(x + sources[pixel], inputs + pixel * SPARSE_PITCH, channels)
                copy(dy + (start + pixel) * a.outputs, gradients + pixel * SPARSE_PITCH, outputs)
        _mask_columns(inputs, SPARSE_PITCH, channels, low, high)

        # The next block's lines are fetched a few at a time, between this block's sums.
        _locate(w, tap, start + MASK_BITS, end, sources)
        lines = fetched = 0
        for pixel in range(MASK_BITS):
            if sources[pixel] != PADDING:
                for line in range(0, channels, CACHE_LINE):
                    wanted[lines] = sources[pixel] + line
                    lines += 1
                for line in range(0, outputs, CACHE_LINE):
                    wanted[lines] = dy - x + (start + MASK_BITS + pixel) * a.outputs + line
                    lines += 1
        for strip in range(end_strip - first_strip):
            own, target = gradients + strip * STRIP, sums + strip * w.channels * STRIP
            bits = strip_ops.join_bits(low, high)
            for c in range(channels):
                next_bits = strip_ops.join_bits(low + (c + 1), high + (c + 1))
                for _ in range(min(pace, lines - fetched)):
                    prefetch(x + wanted[fetched])
                    fetched += 1
                strip_ops.prefetch_strip(target + 2 * STRIP)
                terms = add_terms(strip_ops.zero_strip(), bits, inputs + c, SPARSE_PITCH, own, SPARSE_PITCH, PANEL)
                strip_ops.store_strip(target, terms if start == first else terms + strip_ops.load_strip(target))
                bits, target = next_bits, target + STRIP


@jit
def sparse_unpack(a: SparseUnpackArgs, task: int, scratch: Floats) -> None:
    """Add up the splits of `sparse_weight_grad`'s sums, and transpose them into PyTorch's weight layout."""
    size, length = a.inputs * a.outputs, CACHE_LINE * a.taps
    first, end = task_range(size // (STRIP * CACHE_LINE), task, a.tasks)
    for block in range(first, end):
        for tap in range(a.taps):
            for at in range(0, CACHE_LINE * STRIP, LANES):
                source, total = a.sums + (tap * size + block * CACHE_LINE * STRIP + at), splat(0)
                for split in range(a.splits):
                    total = total + load(source + split * a.taps * size, LANES)
                store(scratch + ((at // STRIP * a.taps + tap) * STRIP + at % STRIP), total, LANES)
        strip, line = divmod(block, a.inputs // CACHE_LINE)
        for column in range(STRIP):
            target = a.gradient + ((strip * STRIP + column) * a.inputs * a.taps + line * length)
            for at in range(0, length, LANES):
                store(target + at, load_strided(scratch + (at * STRIP + column), STRIP, LANES), LANES)
