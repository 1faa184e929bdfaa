"""Weights laid out in the order that the register tile reads them."""

from resrun.kernels.arguments import PackArgs
from resrun.kernels.indexing import ceil_div, first_input, panel_floats, panel_width, share
from resrun.kernels.intrinsics.halves import paired
from resrun.kernels.intrinsics.primitive import as_ints, float32, jit, prefetch, present
from resrun.kernels.intrinsics.simd import LANES, load, load_spaced, splat, store
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.isa import LINE
from resrun.kernels.pointer import Floats

ROWS_AHEAD = 8
COLUMN_FLOATS = 5 * PANEL  # the scratch that `locate_columns` fills


@jit
def locate_columns(a: PackArgs, panel: int, scratch: Floats) -> None:
    """For each of the panel's outputs: its scale, its filter's offset, and the packed row of its first input."""
    g = a.grouping
    scales, filters, first_rows = scratch, as_ints(scratch + PANEL), as_ints(scratch + 3 * PANEL)
    for column in range(PANEL):
        output = panel * panel_width(g) + column
        first_rows[column] = g.depth  # past the last output, every row is zero
        if column < panel_width(g) and output < g.groups * g.group_outputs:
            group, member = divmod(output, g.group_outputs)
            scales[column] = a.scale[output] if present(a.scale) else 1
            filters[column] = group * a.group_step + member * a.output_step
            first_rows[column] = group * g.group_inputs - first_input(g, output)


@jit
def pack_row(a: PackArgs, panel: int, row: int, scratch: Floats, packed: Floats, tap_size: int) -> None:
    """One input's weights: PANEL for each tap."""
    scales, filters, first_rows = scratch, as_ints(scratch + PANEL), as_ints(scratch + 3 * PANEL)
    g = a.grouping
    if 0 < a.output_step < a.input_step:  # transposed: each row is a short run, far from the last
        later = a.weight + (filters[0] + (row + ROWS_AHEAD - first_rows[0]) * a.input_step)
        for at in range(-LINE, min(PANEL, g.group_outputs) * a.output_step + LINE, LINE):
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
                source = a.weight + (tap_y * a.row_step + tap_x * a.column_step)
                target = packed + (tap_y * a.kernel_width + tap_x) * tap_size
                if whole:
                    values = load_spaced(source + (filters[start] + member * a.input_step), a.output_step, LANES)
                    store(target + start, values * load(scales + start, LANES) * splat(scale), LANES)
                    continue
                store(target + start, splat(0), LANES)
                for column in range(start, start + LANES if first_rows[start] < g.depth else start):
                    own = row - first_rows[column]
                    if 0 <= own < g.group_inputs:
                        if g.span == 1:
                            own = (column & g.depth - 1) ^ row
                            scale = a.input_scale[panel * PANEL + column ^ row] if present(a.input_scale) else scale
                        target[column] = source[filters[column] + own * a.input_step] * scales[column] * scale


@jit
def pack(a: PackArgs, task: int, scratch: Floats) -> None:
    panel, part = divmod(task, a.row_tasks)
    first, end = share(a.grouping.depth, part, a.row_tasks)
    locate_columns(a, panel, scratch)
    tap_size = a.grouping.depth * PANEL
    packed = a.packed + panel * panel_floats(a.kernel_height * a.kernel_width, a.grouping.depth)
    for row in range(first, end):
        pack_row(a, panel, row, scratch, packed + row * PANEL, tap_size)


@jit
def pack_pairs(a: PackArgs, task: int, scratch: Floats) -> None:
    """Two inputs' weights in the place of one's, as bfloat16. With odd inputs, pairs run on along the window's row."""
    panel, part = divmod(task, a.row_tasks)
    locate_columns(a, panel, scratch)
    depth, low = a.grouping.depth, scratch + COLUMN_FLOATS
    inputs, line_words = depth if depth % 2 else 2, ceil_div(a.kernel_width * depth, 2)
    packed, length = a.packed + panel * panel_floats(a.kernel_height, line_words), a.kernel_width * inputs
    first, end = share(depth // inputs, part, a.row_tasks)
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
