"""Index arithmetic that several kernels share."""

from resrun.kernels.arguments import Grouping, Sliding
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.intrinsics.simd import LANES
from resrun.kernels.intrinsics.tile import PANEL
from resrun.kernels.isa import LINE


@jit
def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


@jit
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one of `parts` nearly equal runs of `total` items."""
    return total * part // parts, total * (part + 1) // parts


@jit
def first_input(g: Grouping, output: int) -> int:
    """Where the `depth` input channels that feed `output` begin."""
    group = (output - output % g.span) // g.group_outputs
    return min(group * g.group_inputs, g.groups * g.group_inputs - g.depth)


@jit
def panel_width(g: Grouping) -> int:
    """The outputs that a panel holds."""
    return g.span if g.span > LANES else PANEL


@jit
def pixel_at(w: Sliding, pixel: int) -> tuple[int, int, int]:
    """The image, row and column of an output pixel."""
    line, column = divmod(pixel, w.out_width)
    image, line = divmod(line, w.out_height)
    return image, line, column


@jit
def next_pixel(w: Sliding, image: int, line: int, column: int) -> tuple[int, int, int]:
    """As `pixel_at` for the following pixel, without the divisions."""
    if column + 1 < w.out_width:
        return image, line, column + 1
    return (image, line + 1, 0) if line + 1 < w.out_height else (image + 1, 0, 0)


@jit
def panel_floats(taps: int, depth: int) -> int:
    """From one panel of packed weights to the next. A spare line keeps a strip's panels off the same cache sets."""
    return taps * depth * PANEL + LINE
