"""Packing weights into the order in which the register tile reads them."""

from resrun.kernels import layouts
from resrun.kernels.arguments import PackArgs
from resrun.kernels.indexing import ceil_div, first_input, panel_width, task_range
from resrun.kernels.intrinsics.bfloat16 import paired
from resrun.kernels.intrinsics.primitive import carve, float32, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, load, load_strided, splat, store
from resrun.kernels.intrinsics.tile_ops import PANEL
from resrun.kernels.isa import CACHE_LINE
from resrun.kernels.pointer import Floats

ROWS_AHEAD = 8


@jit
def locate_columns(a: PackArgs, panel: int, scratch: Floats) -> None:
    """Write to scratch, for each of the panel's outputs: its scale, its filter's offset, and its first packed row."""
    g = a.grouping
    scales, filters, first_rows, _ = carve(scratch, layouts.pack(0, PANEL))
    for column in range(PANEL):
        output = panel * panel_width(g) + column
        first_rows[column] = g.depth  # past the last output, every row is zero
        if column < panel_width(g) and output < g.groups * g.group_outputs:
            group, member = divmod(output, g.group_outputs)
            scales[column] = a.scale[output] if present(a.scale) else 1
            filters[column] = group * a.group_stride + member * a.output_stride
            first_rows[column] = group * g.group_inputs - first_input(g, output)


@jit
def pack_row(a: PackArgs, panel: int, row: int, scratch: Floats, packed: Floats, tap_size: int) -> None:
    """Pack and scale one input channel's weights: PANEL values for each tap, `tap_size` apart."""
    scales, filters, first_rows, _ = carve(scratch, layouts.pack(0, PANEL))
    g = a.grouping
    if 0 < a.output_stride < a.input_stride:  # transposed weights: each row is short and far from the last, so prefetch
        later = a.weight + (filters[0] + (row + ROWS_AHEAD - first_rows[0]) * a.input_stride)
        for at in range(-CACHE_LINE, min(PANEL, g.group_outputs) * a.output_stride + CACHE_LINE, CACHE_LINE):
            prefetch(later + at)
    for start in range(0, PANEL, LANES):
        scale, output = float32(1), panel * panel_width(g) + start
        # Where a vector's filters are all in one group, they are evenly spaced.
        member = row - first_rows[start]
        whole = 0 <= member < g.group_inputs and first_rows[start] == first_rows[start + LANES - 1] and g.span > 1
        if present(a.input_scale) and first_rows[start] < g.depth:
            scale = a.input_scale[(first_input(g, output) if g.groups > 1 else 0) + row]
        for tap_y in range(a.kernel_height):
            for tap_x in range(a.kernel_width):
                source = a.weight + (tap_y * a.row_stride + tap_x * a.column_stride)
                target = packed + (tap_y * a.kernel_width + tap_x) * tap_size
                if whole:
                    values = load_strided(source + (filters[start] + member * a.input_stride), a.output_stride, LANES)
                    store(target + start, values * load(scales + start, LANES) * splat(scale), LANES)
                    continue
                store(target + start, splat(0), LANES)
                for column in range(start, start + LANES if first_rows[start] < g.depth else start):
                    own = row - first_rows[column]
                    if 0 <= own < g.group_inputs:
                        if g.span == 1:
                            own = (column & g.depth - 1) ^ row
                            scale = a.input_scale[panel * PANEL + column ^ row] if present(a.input_scale) else scale
                        target[column] = source[filters[column] + own * a.input_stride] * scales[column] * scale


@jit
def pack(a: PackArgs, task: int, scratch: Floats) -> None:
    panel, row_task = divmod(task, a.row_tasks)
    first, end = task_range(a.grouping.depth, row_task, a.row_tasks)
    locate_columns(a, panel, scratch)
    tap_size = a.grouping.depth * PANEL
    packed = a.packed + panel * layouts.packed_panel(a.kernel_height * a.kernel_width * a.grouping.depth, PANEL)
    for row in range(first, end):
        pack_row(a, panel, row, scratch, packed + row * PANEL, tap_size)


@jit
def pack_pairs(a: PackArgs, task: int, scratch: Floats) -> None:
    """As `pack`, with two inputs' bfloat16 weights in each word. If the depth is odd, pairs continue across taps."""
    panel, row_task = divmod(task, a.row_tasks)
    locate_columns(a, panel, scratch)
    depth = a.grouping.depth
    inputs, line_words = depth if depth % 2 else 2, ceil_div(a.kernel_width * depth, 2)
    packed = a.packed + panel * layouts.packed_panel(a.kernel_height * line_words, PANEL)
    length = a.kernel_width * inputs
    low = carve(scratch, layouts.pack(a.kernel_height * length, PANEL))[3]
    first, end = task_range(depth // inputs, row_task, a.row_tasks)
    for block in range(first, end):
        for row in range(inputs):
            pack_row(a, panel, block * inputs + row, scratch, low + row * PANEL, inputs * PANEL)
        for line in range(a.kernel_height):
            for k in range(0, length, 2):
                own = low + (line * length + k) * PANEL
                word = line * line_words + block + (k // 2 if depth % 2 else k * depth // 4)
                for at in range(0, PANEL, LANES):
                    high = load(own + (PANEL + at), LANES) if k + 1 < length else splat(0)
                    store(packed + (word * PANEL + at), paired(load(own + at, LANES), high), LANES)
