"""Two 1x1 convolutions in one kernel, so that the wide tensor between them stays in each task's cache."""

from resrun.kernels import layouts
from resrun.kernels.activations import with_activation
from resrun.kernels.arguments import ExpansionArgs, ProjectionArgs
from resrun.kernels.conv import accumulate, convolve, store_activated
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import tile_ops
from resrun.kernels.intrinsics.bfloat16 import PER_FLOAT, activation_at
from resrun.kernels.intrinsics.primitive import carve, jit
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS
from resrun.kernels.pointer import Floats, Ints


@jit
def expand(
    p: ExpansionArgs,
    x: Floats,
    sources: Ints,
    pixels: int,
    panel: int,
    count: int,
    y: Floats,
    targets: Ints,
    stride: int,
    rounds: bool,
) -> None:
    """Compute `count` outputs of one panel of `p`, and store them as `store_activated` does."""
    size, tiles = layouts.packed_panel(p.taps * p.depth, PANEL), ceil_div(pixels, ROWS)
    weights, pace = p.weights + panel * size, ceil_div(PANEL, max(1, tiles))
    for tile in range(tiles):
        sums = tile_ops.load_tile(p.bias + panel * PANEL, tile_ops.strided_rows(0), count)
        rows, ahead = tile_ops.read_rows(sources + tile * ROWS), weights + (size + tile * p.depth * pace)
        for tap in range(p.taps):
            own = weights + tap * p.depth * PANEL
            sums = accumulate(sums, x + tap * p.tap_stride, rows, own, p.depth, count, ahead, pace)
        values = tile_ops.spilled(sums)
        with_activation(p.activation, store_activated, values, y, targets + tile * ROWS, stride, count, rounds)


@jit
def projection(a: ProjectionArgs, task: int, scratch: Floats) -> None:
    w = a.conv.window
    pixels, channels = w.images * w.in_height * w.in_width, w.channels * PER_FLOAT
    first_tile, end_tile = task_range(ceil_div(pixels, ROWS), task, a.conv.row_tasks)
    first, end, rows = first_tile * ROWS, min(pixels, end_tile * ROWS), (end_tile - first_tile) * ROWS
    staged, sources, targets, rest = carve(scratch, layouts.projection(rows, w.channels))
    for row in range(rows):
        sources[row], targets[row] = min(first + row, end - 1) * a.expansion.depth, row * channels
    for panel in range(ceil_div(channels, PANEL)):
        count, y = min(PANEL, channels - panel * PANEL), activation_at(staged, panel * PANEL)
        expand(a.expansion, a.conv.x, sources, rows, panel, count, y, targets, LANES, PER_FLOAT > 1)
    convolve(a.conv, staged + -first * w.channels, task, rest)
