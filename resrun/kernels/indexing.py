"""Index arithmetic that several kernels share."""

from resrun.kernels.arguments import Grouping
from resrun.kernels.intrinsics.primitive import jit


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
