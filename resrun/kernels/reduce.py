"""Per-channel sums over all pixels.

Each task sums its own pixels, and a second kernel adds the tasks' results in float64 and in a fixed order. So the
result does not depend on which thread ran which task.
"""

from resrun.kernels import layouts
from resrun.kernels.activations import derivative
from resrun.kernels.arguments import GlobalPoolArgs
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations
from resrun.kernels.intrinsics.primitive import carve, jit, present
from resrun.kernels.intrinsics.simd import LANES, Vector, fma, load, splat, store, where_positive
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import AddPartialsArgs, ChannelSumsArgs, MergeMomentsArgs, MomentsArgs

SUM_BLOCK = 64  # pixels that are summed separately before joining the task's total, to limit rounding error
POOLED_ROWS = 4  # pixels summed in a register; more would be too many streams for the hardware prefetcher


@jit
def flush_sums(totals: Floats, recent: Floats, length: int) -> None:
    """Add `recent` to `totals`, and reset `recent` to zero."""
    for at in range(0, length, LANES):
        left = length - at
        store(totals + at, load(totals + at, left) + load(recent + at, left), left)
        store(recent + at, splat(0), left)


@jit
def _pooled_term(a: GlobalPoolArgs, at: int, centre: Vector, left: int) -> Vector:
    value = load_activations(activation_at(a.x, at), left)
    if present(a.other):
        return value * load(a.other + at, left)
    return (value - centre) * (value - centre) if present(a.centre) else value


@jit
def global_pool(a: GlobalPoolArgs, task: int, scratch: Floats) -> None:
    """Global average pooling. Each channel is summed in the same order, however the tasks are divided."""
    image, split = divmod(task, a.splits)
    first, end = task_range(ceil_div(a.channels, CACHE_LINE), split, a.splits)
    first, count = first * CACHE_LINE, min(end * CACHE_LINE, a.channels) - first * CACHE_LINE
    own = image * a.channels + first
    fill_zeros(a.y + own, count)
    fill_zeros(scratch, count)
    for start in range(0, a.pixels, POOLED_ROWS):
        corner, rows = (image * a.pixels + start) * a.channels + first, min(POOLED_ROWS, a.pixels - start)
        for c in range(0, count, LANES):
            left, total = count - c, splat(0)
            centre = load(a.centre + (own + c), left) if present(a.centre) else total
            for row in range(rows):
                total = total + _pooled_term(a, corner + row * a.channels + c, centre, left)
            store(scratch + c, load(scratch + c, left) + total, left)
        if (start + rows) % (POOLED_ROWS * SUM_BLOCK) == 0 or start + rows == a.pixels:
            flush_sums(a.y + own, scratch, count)
    for c in range(0, count, LANES):
        store(a.y + (own + c), load(a.y + (own + c), count - c) * splat(a.scale), count - c)


@jit
def channel_sums(a: ChannelSumsArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    partials, (totals, dots) = a.partials + 2 * task * a.channels, carve(scratch, layouts.two_rows(a.channels))
    fill_zeros(partials, 2 * a.channels)
    fill_zeros(scratch, 2 * a.channels)
    for start in range(first, end, SUM_BLOCK):
        for pixel in range(start, min(end, start + SUM_BLOCK)):
            for c in range(0, a.channels, LANES):
                at, left = pixel * a.channels + c, a.channels - c
                g = load(a.dy + at, left)
                if present(a.y):
                    g = where_positive(load_activations(activation_at(a.y, at), left), g)
                x = load_activations(activation_at(a.x, at), left) if present(a.x) else g
                if a.activation:
                    scale = load(a.scale + c, left) if present(a.scale) else splat(1)
                    g = g * derivative(fma(x, scale, load(a.bias + c, left)), a.activation)
                if present(a.g):
                    store(a.g + at, g, left)
                store(totals + c, load(totals + c, left) + g, left)
                if present(a.x):
                    store(dots + c, fma(g, x - load(a.centre + c, left), load(dots + c, left)), left)
        flush_sums(partials, scratch, 2 * a.channels)


@jit
def add_partials(a: AddPartialsArgs, task: int, scratch: Floats) -> None:
    first, last = task_range(a.channels, task, a.tasks)
    for c in range(first, last):
        total = dot = 0.0
        for split in range(a.splits):
            total += a.partials[2 * split * a.channels + c]
            dot += a.partials[(2 * split + 1) * a.channels + c]
        a.total[c] = total
        if present(a.dot):
            a.dot[c] = dot


@jit
def moments(a: MomentsArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    partials, (sums, squares, centre) = a.partials + 2 * task * a.channels, carve(scratch, layouts.moments(a.channels))
    for c in range(0, a.channels, LANES):  # summing about one pixel's values avoids cancellation if the mean is large
        middle = activation_at(a.x, (first + end) // 2 * a.channels + c)
        store(centre + c, load_activations(middle, a.channels - c), a.channels - c)
    fill_zeros(partials, 2 * a.channels)
    fill_zeros(scratch, 2 * a.channels)
    for start in range(first, end, SUM_BLOCK):
        for pixel in range(start, min(end, start + SUM_BLOCK)):
            for c in range(0, a.channels, LANES):
                left = a.channels - c
                centred = load_activations(activation_at(a.x, pixel * a.channels + c), left) - load(centre + c, left)
                store(sums + c, load(sums + c, left) + centred, left)
                store(squares + c, fma(centred, centred, load(squares + c, left)), left)
        flush_sums(partials, scratch, 2 * a.channels)
    for c in range(a.channels):
        shift = partials[c] / (end - first)
        partials[a.channels + c] -= shift * partials[c]
        partials[c] = centre[c] + shift


@jit
def merge_moments(a: MergeMomentsArgs, task: int, scratch: Floats) -> None:
    """Combine the tasks' means and squared deviations into the batch's mean and variance, by Chan's formula."""
    first, last = task_range(a.channels, task, a.tasks)
    for c in range(first, last):
        mean = squares = 0.0
        for split in range(a.splits):
            seen, end = task_range(a.pixels, split, a.splits)
            gap, weight = a.partials[2 * split * a.channels + c] - mean, (end - seen) / end
            mean += gap * weight
            squares += a.partials[(2 * split + 1) * a.channels + c] + gap * gap * seen * weight
        a.mean[c] = mean
        a.variance[c] = 0.0 if squares < 0 else squares / a.pixels
