"""Weights laid out in the order that the register tile reads them."""

from resrun.kernels.arguments import PackArgs
from resrun.kernels.indexing import first_input
from resrun.kernels.intrinsics.primitive import as_ints, float32, jit, present
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.pointer import Floats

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
    for start in range(0, PANEL, LANES):
        scale = float32(1)
        if present(a.input_scale):
            scale = a.input_scale[first_input(a.grouping, panel * PANEL + start) + row]
        for tap_y in range(a.kernel_height):
            for tap_x in range(a.kernel_width):
                source = a.weight + (tap_y * a.row_step + tap_x * a.column_step)
                target = packed + (tap_y * a.kernel_width + tap_x) * tap_size
                for column in range(start, start + LANES):
                    member = row - first_rows[column]
                    if 0 <= member < a.grouping.group_inputs:
                        target[column] = source[filters[column] + member * a.input_step] * scales[column] * scale
                    else:
                        target[column] = 0


@jit
def pack(a: PackArgs, panel: int, scratch: Floats) -> None:
    locate_columns(a, panel, scratch)
    tap_size = a.grouping.depth * PANEL
    packed = a.packed + panel * a.kernel_height * a.kernel_width * tap_size
    for row in range(a.grouping.depth):
        pack_row(a, panel, row, scratch, packed + row * PANEL, tap_size)
