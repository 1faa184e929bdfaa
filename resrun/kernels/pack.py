"""Weights laid out in the order that the register tile reads them."""

from resrun.kernels.arguments import PackArgs
from resrun.kernels.indexing import first_input, panel_floats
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
        output = panel * PANEL + column
        first_rows[column] = g.depth  # past the last output, every row is zero
        if output < g.groups * g.group_outputs:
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
        scale, output = float32(1), panel * PANEL + start
        # Where a vector's filters are all in one group, they are evenly spaced.
        member = row - first_rows[start]
        whole = 0 <= member < g.group_inputs and first_rows[start] == first_rows[start + LANES - 1]
        if present(a.input_scale):
            scale = a.input_scale[(first_input(g, output) if g.groups > 1 else 0) + row]
        for tap_y in range(a.kernel_height):
            for tap_x in range(a.kernel_width):
                source = a.weight + (tap_y * a.row_step + tap_x * a.column_step)
                target = packed + (tap_y * a.kernel_width + tap_x) * tap_size
                if whole:
                    values = load_spaced(source + (filters[start] + member * a.input_step), a.output_step, LANES)
                    store(target + start, values * load(scales + start, LANES) * splat(scale), LANES)
                    continue
                for column in range(start, start + LANES):
                    own = row - first_rows[column]
                    if 0 <= own < g.group_inputs:
                        target[column] = source[filters[column] + own * a.input_step] * scales[column] * scale
                    else:
                        target[column] = 0


@jit
def pack(a: PackArgs, panel: int, scratch: Floats) -> None:
    locate_columns(a, panel, scratch)
    tap_size = a.grouping.depth * PANEL
    packed = a.packed + panel * panel_floats(a.kernel_height * a.kernel_width, a.grouping.depth)
    for row in range(a.grouping.depth):
        pack_row(a, panel, row, scratch, packed + row * PANEL, tap_size)


@jit
def pack_pairs(a: PackArgs, panel: int, scratch: Floats) -> None:
    """Two inputs' weights in the place of one's, as bfloat16."""
    locate_columns(a, panel, scratch)
    taps, depth = a.kernel_height * a.kernel_width, a.grouping.depth // 2
    packed, low = a.packed + panel * panel_floats(taps, depth), scratch + COLUMN_FLOATS
    for row in range(depth):
        for half in range(2):
            pack_row(a, panel, 2 * row + half, scratch, low + half * PANEL, 2 * PANEL)
        for tap in range(taps):
            for at in range(0, PANEL, LANES):
                own = low + (2 * tap * PANEL + at)
                words = paired(load(own, LANES), load(own + PANEL, LANES))
                store(packed + ((tap * depth + row) * PANEL + at), words, LANES)
