"""Weights laid out in the order that the register tile reads them."""

from resrun.kernels.arguments import PackArgs
from resrun.kernels.indexing import first_input
from resrun.kernels.intrinsics.primitive import as_ints, jit, present
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.pointer import Floats


@jit
def pack(a: PackArgs, panel: int, scratch: Floats) -> None:
    g = a.grouping
    # For each of the panel's outputs: its scale, its filter's offset, and the packed row of its first input.
    scales, filters = scratch, as_ints(scratch + PANEL)
    first_rows = filters + PANEL
    for column in range(PANEL):
        output = panel * PANEL + column
        first_rows[column] = g.depth  # past the last output, every row is zero
        if output < g.groups * g.group_outputs:
            group, member = divmod(output, g.group_outputs)
            scales[column] = a.scale[output] if present(a.scale) else 1
            filters[column] = group * a.group_step + member * a.output_step
            first_rows[column] = group * g.group_inputs - first_input(g, output)

    tap_size = g.depth * PANEL
    packed = a.packed + panel * a.kernel_height * a.kernel_width * tap_size
    for row in range(g.depth):
        for tap_y in range(a.kernel_height):
            for tap_x in range(a.kernel_width):
                source = a.weight + (tap_y * a.row_step + tap_x * a.column_step)
                target = packed + ((tap_y * a.kernel_width + tap_x) * tap_size + row * PANEL)
                for column in range(PANEL):
                    member = row - first_rows[column]
                    if 0 <= member < g.group_inputs:
                        target[column] = source[filters[column] + member * a.input_step] * scales[column]
                    else:
                        target[column] = 0
