"""Index arithmetic that several kernels share."""

from resrun.kernels.arguments import Geometry, Grouping
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile_ops import PANEL


@jit
def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


@jit
def task_range(total: int, index: int, count: int) -> tuple[int, int]:
    """The start and end of range number `index`, when `total` items are divided into `count` nearly equal ranges."""
    return total * index // count, total * (index + 1) // count


@jit
def first_input(g: Grouping, output: int) -> int:
    """The first of the `g.depth` input channels that `output` reads."""
    group = (output - output % g.span) // g.group_outputs
    return min(group * g.group_inputs, g.groups * g.group_inputs - g.depth)


@jit
def panel_width(g: Grouping) -> int:
    """How many outputs each panel of packed weights holds."""
    return g.span if g.span > LANES else PANEL


@jit
def pixel_at(w: Geometry, pixel: int) -> tuple[int, int, int]:
    """The image, row and column of an output pixel."""
    line, column = divmod(pixel, w.out_width)
    image, line = divmod(line, w.out_height)
    return image, line, column


@jit
def next_pixel(w: Geometry, image: int, line: int, column: int) -> tuple[int, int, int]:
    """As `pixel_at` for the following pixel, without the divisions."""
    if column + 1 < w.out_width:
        return image, line, column + 1
    return (image, line + 1, 0) if line + 1 < w.out_height else (image + 1, 0, 0)
