"""3x3 convolution at stride 1 by Winograd's F(4x4, 3x3): 36 products for a patch of 16 pixels, not 144.

Each 6x6 patch of input and each filter is transformed. At each of the 36 points, the sum over channels is then a matrix
product on the register tile. Lavin and Gray give the matrices (arXiv:1509.09308).
The same points serve F(3x3, 4x4). A 7x7 stem at stride 2 becomes such a 4x4 convolution after space-to-depth.
"""

from resrun.kernels import layouts
from resrun.kernels.activations import activated
from resrun.kernels.arguments import Activation, Geometry, WinogradArgs, WinogradPackArgs
from resrun.kernels.conv import accumulate, accumulate_grouped
from resrun.kernels.indexing import ceil_div, first_input, panel_width, task_range
from resrun.kernels.intrinsics import tile_ops
from resrun.kernels.intrinsics.bfloat16 import PER_FLOAT, activation_at, load_activations, plus, store_activations
from resrun.kernels.intrinsics.primitive import as_ints, carve, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, Vector, fma, load, relu, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL, ROWS, VECTORS
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.layouts import POINTS
from resrun.kernels.pack import locate_columns, pack_row
from resrun.kernels.pointer import Floats, Ints

Six = tuple[Vector, Vector, Vector, Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]
Pair = tuple[int, int]


@jit
def load_six(source: Floats, stride: int) -> Six:
    return (
        load(source, LANES),
        load(source + stride, LANES),
        load(source + 2 * stride, LANES),
        load(source + 3 * stride, LANES),
        load(source + 4 * stride, LANES),
        load(source + 5 * stride, LANES),
    )


@jit
def store_six(target: Floats, stride: int, values: Six) -> None:
    store(target, values[0], LANES)
    store(target + stride, values[1], LANES)
    store(target + 2 * stride, values[2], LANES)
    store(target + 3 * stride, values[3], LANES)
    store(target + 4 * stride, values[4], LANES)
    store(target + 5 * stride, values[5], LANES)


@jit
def store_four(target: Floats, stride: int, values: Four) -> None:
    store(target, values[0], LANES)
    store(target + stride, values[1], LANES)
    store(target + 2 * stride, values[2], LANES)
    store(target + 3 * stride, values[3], LANES)


@jit
def _filter_1d(source: Floats, stride: int, given: int, taps: int) -> Six:
    """The 1-D filter transform (G g) of `taps` values, of which those after the first `given` are zero."""
    g0, g1, g2 = load(source, LANES), load(source + stride, LANES), load(source + 2 * stride, LANES)
    g3 = load(source + 3 * stride, LANES) if given == 4 else splat(0)
    inner, inner_odd = splat(-1 / 6) * (g0 + g2), splat(-1 / 6) * (g1 + g3)
    outer, outer_odd = fma(splat(1 / 24), g0, splat(1 / 6) * g2), splat(1 / 12) * fma(splat(4), g3, g1)
    last = g3 if taps == 4 else g2
    return splat(1 / 4) * g0, inner + inner_odd, inner - inner_odd, outer + outer_odd, outer - outer_odd, last


@jit
def _input_1d(d: Six) -> Six:
    """The 1-D input transform (B^T d)."""
    inner, inner_odd = plus(d[4], -4, d[2]), plus(d[3], -4, d[1])
    outer, odd = plus(d[4], -1, d[2]), plus(d[3], -1, d[1])
    first, last = plus(outer, 4, plus(d[0], -1, d[2])), plus(plus(d[5], -1, d[3]), -4, odd)
    return first, plus(inner, 1, inner_odd), plus(inner, -1, inner_odd), plus(outer, 2, odd), plus(outer, -2, odd), last


@jit
def _output_1d(m: Six, side: int) -> Four:
    """The 1-D output transform (A^T m). If `side` is 3, the fourth result is meaningless."""
    inner, inner_odd, outer, outer_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    third, fourth = fma(splat(4), outer, inner), fma(splat(8), outer_odd, inner_odd) + m[5]
    return m[0] + inner + outer, fma(splat(2), outer_odd, inner_odd), third + m[5] if side == 3 else third, fourth


@jit
def pack_winograd(a: WinogradPackArgs, task: int, scratch: Floats) -> None:
    g, (panel, row_task) = a.layout.grouping, divmod(task, a.layout.row_tasks)
    first, end = task_range(g.depth, row_task, a.layout.row_tasks)
    _, _, _, taps, halfway = carve(scratch, layouts.pack_winograd(PANEL, LANES))
    point_size = a.depth * PANEL * ceil_div(g.groups * g.group_outputs, panel_width(g))
    height, width = a.layout.kernel_height, a.layout.kernel_width
    locate_columns(a.layout, panel, scratch)
    for row in range(first, end):
        pack_row(a.layout, panel, row, scratch, taps, PANEL)
        for lane in range(0, PANEL, LANES):
            target = a.layout.packed + ((panel * a.depth + row) * PANEL + lane)
            for j in range(width):
                column = _filter_1d(taps + (j * PANEL + lane), width * PANEL, height, a.taps)
                store_six(halfway + j * LANES, 4 * LANES, column)
            for i in range(6):
                line = _filter_1d(halfway + 4 * i * LANES, LANES, width, a.taps)
                store_six(target + 6 * i * point_size, point_size, line)


@jit
def patch_side(w: Geometry) -> int:
    return 3 if w.kernel_height == 4 else 4


@jit
def count_patches(w: Geometry) -> int:
    return w.images * ceil_div(w.out_height, patch_side(w)) * ceil_div(w.out_width, patch_side(w))


@jit
def corner(w: Geometry, patch: int) -> tuple[int, int, int]:
    """A patch's image, and the row and column of its first output."""
    side = patch_side(w)
    line, column = divmod(patch, ceil_div(w.out_width, side))
    image, line = divmod(line, ceil_div(w.out_height, side))
    return image, side * line, side * column


@jit
def _load_column(x: Floats, offsets: Ints) -> Six:
    """Load one column of a 6x6 patch: a vector of channels at each of six offsets in x."""
    return (
        load_activations(activation_at(x, offsets[0]), LANES),
        load_activations(activation_at(x, offsets[1]), LANES),
        load_activations(activation_at(x, offsets[2]), LANES),
        load_activations(activation_at(x, offsets[3]), LANES),
        load_activations(activation_at(x, offsets[4]), LANES),
        load_activations(activation_at(x, offsets[5]), LANES),
    )


@jit
def transform_input(
    x: Floats, zeros: Floats, w: Geometry, patch: int, channels: Pair, target: Floats, strides: Pair, scratch: Floats
) -> None:
    """Transform one 6x6 patch of x, for a range of `channels`. `strides` are between target's points and panels."""
    (table, work), (point_size, panel_size) = carve(scratch, layouts.patch_transform()), strides
    (image, top, left), padding = corner(w, patch), (zeros - x) * PER_FLOAT
    for j in range(6):
        for i in range(6):
            y, column = top + i - w.pad_top, left + j - w.pad_left
            inside = (y >= 0) & (y < w.in_height) & (column >= 0) & (column < w.in_width)
            table[6 * j + i] = ((image * w.in_height + y) * w.in_width + column) * w.channels if inside else padding
    for start in range(0, channels[1] - channels[0], LANES):
        c = max(0, min(start, channels[1] - channels[0] - LANES))  # a last vector overlaps the one before it
        place = target + (c // PANEL * panel_size + c % PANEL)
        source = activation_at(x, channels[0] + c)
        if c % (CACHE_LINE * PER_FLOAT) == 0:  # prefetch the next patch's new pixels: too many streams for hardware
            for point in range(12, POINTS):
                prefetch(activation_at(source, 4 * w.channels + table[point]))
        for j in range(6):
            store_six(work + j * LANES, 6 * LANES, _input_1d(_load_column(source, table + 6 * j)))
        for i in range(6):
            store_six(place + 6 * i * point_size, point_size, _input_1d(load_six(work + 6 * i * LANES, LANES)))


@jit
def _finish(a: WinogradArgs, at: int, y: Vector, count: int, ahead: int) -> None:
    """Add the residual, apply the ReLU, and store one vector of y. Prefetches `ahead` elements further on."""
    prefetch(activation_at(a.residual if present(a.residual) else a.y, at + ahead))
    if present(a.residual):
        y = y + load_activations(activation_at(a.residual, at), count)
    store_activations(activation_at(a.y, at), relu(y) if a.activation == Activation.RELU else y, count)


@jit
def _transform_output(
    a: WinogradArgs, patch: int, side: int, sums: Floats, point_size: int, first: int, end: int, work: Floats
) -> None:
    """Transform one patch's sums back to pixels, for the outputs from `first` to `end`, and apply the epilogue."""
    w, outputs = a.window, a.grouping.groups * a.grouping.group_outputs
    image, top, left = corner(w, patch)
    start, columns = ((image * w.out_height + top) * w.out_width + left) * outputs + first, w.out_width - left
    for c in range(0, end - first, LANES):
        for j in range(6):
            points = load_six(sums + (j * point_size + c), 6 * point_size)
            store_four(work + j * LANES, 6 * LANES, _output_1d(points, side))
        count = end - first - c
        bias = load(a.bias + (first + c), count)
        for i in range(min(side, w.out_height - top)):
            pixels = _output_1d(load_six(work + 6 * i * LANES, LANES), side)
            at = start + i * w.out_width * outputs + c
            _finish(a, at, pixels[0] + bias, count, side * outputs)
            if columns > 1:
                _finish(a, at + outputs, pixels[1] + bias, count, side * outputs)
            if columns > 2:
                _finish(a, at + 2 * outputs, pixels[2] + bias, count, side * outputs)
            if columns > 3 and side == 4:
                _finish(a, at + 3 * outputs, pixels[3] + bias, count, side * outputs)
            for j in range(min(side, columns) if a.activation > Activation.RELU else 0):
                y = activation_at(a.y, at + j * outputs)
                store_activations(y, activated(load_activations(y, count), a.activation), count)


@jit
def multiply_patches(a: WinogradArgs, task: int, scratch: Floats) -> tuple[Pair, Pair, Floats, int]:
    """Returns the task's ranges of patches and outputs, its sums[point, patch, output], and their point stride."""
    w, g = a.window, a.grouping
    total, outputs = count_patches(w), g.groups * g.group_outputs
    row_task, column_task = divmod(task, a.column_tasks)
    first_tile, end_tile = task_range(ceil_div(total, ROWS), row_task, a.row_tasks)
    held = panel_width(g)
    first_panel, end_panel = task_range(ceil_div(outputs, held), column_task, a.column_tasks)
    first, end = first_panel * held, min(end_panel * held, outputs)
    rows, columns = (end_tile - first_tile) * ROWS, end - first
    first_patch, patches = first_tile * ROWS, min(rows, total - first_tile * ROWS)
    channels = first_input(g, first), first_input(g, end - 1) + g.depth
    width = ceil_div(channels[1] - channels[0], LANES) * LANES
    layout, (input_size, sum_size) = layouts.winograd(rows, width, columns)
    work, inputs, sums = carve(scratch, layout)
    starts = as_ints(work)  # each vector's first input channel, written once the transforms are done with `work`

    for row in range(rows):  # rows past the end repeat the last patch, so that every tile is whole
        patch, target = first_patch + min(row, patches - 1), inputs + row * width
        transform_input(a.x, a.zeros, w, patch, channels, target, (input_size, PANEL), work)
    for vector in range((end_panel - first_panel) * VECTORS if g.groups > 1 else 0):
        output = min(first + vector // VECTORS * held + vector % VECTORS * LANES, end - 1)
        starts[vector] = first_input(g, output) - channels[0]
    block, pace, apart = g.depth * PANEL, ceil_div(PANEL, end_tile - first_tile), tile_ops.strided_rows(width)
    point_size = block * ceil_div(outputs, held)
    for point in range(POINTS):
        first_block = a.weights + (point * point_size + first_panel * block)
        for panel in range(end_panel - first_panel):
            weights, start = first_block + panel * block, starts[panel * VECTORS] if g.groups > 1 else 0
            ahead = weights + block if first_panel + panel + 1 < end_panel else first_block + point_size
            count = min(held, columns - panel * held)
            for row in range(0, rows, ROWS):
                x, tile = inputs + (point * input_size + row * width), tile_ops.zero_tile()
                if g.span > LANES or (g.span > 1 and start == starts[(panel + 1) * VECTORS - 1]):
                    tile = accumulate(tile, x + start, apart, weights, g.depth, count, ahead, pace)
                elif g.span == 1:
                    tile = tile_ops.add_lanewise_products(tile, x + start, apart, weights, g.depth, count)
                else:
                    offsets = tile_ops.read_columns(starts + panel * VECTORS)
                    tile = accumulate_grouped(tile, x, apart, offsets, weights, g.depth)
                target = sums + (point * sum_size + row * columns + panel * held)
                tile_ops.store_tile(target, tile_ops.strided_rows(columns), tile, count)
                ahead = ahead + g.depth * pace
    return (first_patch, first_patch + patches), (first, end), sums, sum_size


@jit
def winograd(a: WinogradArgs, task: int, scratch: Floats) -> None:
    (first_patch, end_patch), (first, end), sums, point_size = multiply_patches(a, task, scratch)
    for patch in range(first_patch, end_patch):
        own = sums + (patch - first_patch) * (end - first)
        if patch_side(a.window) == 3:  # separate calls, so that each compiles for a constant side
            _transform_output(a, patch, 3, own, point_size, first, end, scratch)
        else:
            _transform_output(a, patch, 4, own, point_size, first, end, scratch)
