"""One product of an image with weights, and what its kernels share: grouping, packing and cutting into tasks."""

from dataclasses import dataclass, replace

from resrun.engine.lowering.context import Context
from resrun.kernels.arguments import (
    Grouping,
    PackArgs,
    PadArgs,
    Sliding,
)
from resrun.kernels.isa import LINE, InstructionSet
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

FEW_CHANNELS = 8  # with fewer, changing taps costs more than one tap's arithmetic
BY_VECTOR_COST, LANEWISE_COST = 1.3, 2  # of an FMA that needs a broadcast, or a shuffle, of its own
TASK_PRODUCTS = 1 << 28  # some milliseconds, so that Ctrl-C is heard
LEAST_HALVED_PIXELS = 128


@dataclass(frozen=True)
class Convolution:
    """y = relu(conv(x, weights) + bias + residual), where `weights` says how they lie before packing."""

    x: Floats
    window: Sliding
    weights: PackArgs
    y: Floats
    y_steps: tuple[int, int, int]  # between images, rows and pixels
    bias: Floats = ABSENT
    residual: Floats = ABSENT
    relu: bool = False
    bfloat16: bool = False  # whether it may multiply in that. `x` may be of either type, and the residual is of y's
    mask: Floats = ABSENT  # laid out as y. Where it is zero, the convolution may be left out
    gates: Floats = ABSENT  # for each image and output, a factor of all but the residual

    @property
    def outputs(self) -> int:
        return self.weights.grouping.groups * self.weights.grouping.group_outputs


def spanning(groups: int, group_inputs: int, group_outputs: int, span: int) -> Grouping:
    outputs = groups * group_outputs
    ends = ((first, min(first + span, outputs) - 1) for first in range(0, outputs, span))
    widest = max(last // group_outputs - first // group_outputs + 1 for first, last in ends)
    return Grouping(groups, group_inputs, group_outputs, span, widest * group_inputs)


def choose_grouping(isa: InstructionSet, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """Let a whole panel share its inputs, unless vectors that each read their own would do less work."""
    ways = (spanning(groups, group_inputs, group_outputs, span) for span in (isa.panel, isa.lanes))
    return min(ways, key=lambda grouping: grouping.depth)


def float_grouping(c: Context, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """The same, among more ways: a panel for each group, or lanes that each read their own group's inputs."""
    isa, shape = c.isa, (groups, group_inputs, group_outputs)
    usual = choose_grouping(isa, *shape)
    costs = {usual: usual.depth * (BY_VECTOR_COST if usual.span == isa.lanes else 1)}
    width, left = divmod(group_outputs, ceil_div(group_outputs, isa.panel))
    if groups > 1 and not left and width > isa.lanes >= LINE:  # narrower vectors have no quick masked stores
        costs.setdefault(
            Grouping(*shape, width, group_inputs), group_inputs * isa.panel / (1 + (2 * width <= isa.panel)) / width
        )
    is_narrow = group_inputs == group_outputs < isa.lanes and isa.lanes % group_inputs == 0
    if groups > 1 and is_narrow and (group_inputs == 1 or not c.bfloat16):
        costs[Grouping(*shape, 1, group_inputs)] = group_inputs * LANEWISE_COST
    return min(costs, key=costs.__getitem__)


def panel_width(isa: InstructionSet, g: Grouping) -> int:
    """The outputs that a panel holds."""
    return g.span if g.span > isa.lanes else isa.panel


def merges_rows(w: Sliding, groups: int) -> bool:
    return groups == 1 and w.channels < FEW_CHANNELS and w.kernel_width > 1 and w.dilation_x == 1 and w.pad_left >= 0


def takes_pairs(w: Sliding, g: Grouping) -> bool:
    """Whether every window's inputs begin on a pair, so that they can be multiplied in bfloat16."""
    return w.stride_x * w.channels % 2 == 0 if merges_rows(w, g.groups) else g.group_inputs % 2 == 0


def merge_window_rows(c: Context, x: Floats, w: Sliding, pairs: bool = False) -> tuple[Floats, Sliding]:
    """Make each row of the window one tap. Its pixels are adjacent in memory, once the padding is really there."""
    reach = (w.out_width - 1) * w.stride_x + w.kernel_width
    width = max(w.pad_left + w.in_width, reach)
    width += pairs * width * w.channels % 2  # then the value that completes a window's last pair is there too
    if width > w.in_width:
        rows, after = w.images * w.in_height, width - w.pad_left - w.in_width
        padded = c.temporary("padded", rows * width * w.channels)
        tasks = c.tasks(rows, width * w.channels)
        lengths = w.pad_left * w.channels, w.in_width * w.channels, after * w.channels
        c.emit(PadArgs(x, padded, rows, *lengths, tasks), tasks)
        x = padded
    return x, w._replace(in_width=width, kernel_width=1, pad_left=0)


def one_group(isa: InstructionSet, p: Convolution, group: int) -> Convolution:
    whole, g = p.weights, p.weights.grouping
    first_input, first_output = group * g.group_inputs, group * g.group_outputs
    weights = whole._replace(
        weight=whole.weight + group * whole.group_step,
        scale=whole.scale + first_output,
        input_scale=whole.input_scale + first_input,
        grouping=choose_grouping(isa, 1, g.group_inputs, g.group_outputs),
    )
    y, bias, residual = p.y + first_output, p.bias + first_output, p.residual + first_output
    return replace(p, x=p.x + first_input, weights=weights, y=y, bias=bias, residual=residual, mask=ABSENT)


def packed(c: Context, p: Convolution, points: int, pairs: bool = False) -> tuple[PackArgs, int, bool]:
    """A place for the packed weights, how many tasks fill it, and whether they do so once or in every run."""
    panels, constant = ceil_div(p.outputs, panel_width(c.isa, p.weights.grouping)), c.is_constant("weight", "scale")
    depth, w = p.weights.grouping.depth, p.window
    rows = w.kernel_height * ceil_div(w.kernel_width * depth, 2) if pairs else points * depth
    floats = panels * (rows * c.isa.panel + LINE)
    layout = f"packed {points}{' pairs' * pairs} in {p.weights.grouping.span}s from {p.weights.weight.index}"
    layout += f" by {c.node.inputs.get('scale')}"
    row_tasks = ceil_div(c.tasks(panels * depth, points * c.isa.panel + 1), panels)
    place = c.temporary(layout, floats, constant=constant)
    return p.weights._replace(packed=place, row_tasks=row_tasks), panels * row_tasks, constant


def bands(c: Context, w: Sliding) -> int:
    """Two threads each keep to half of the pixels, unless those are so few that fetching the weights costs more."""
    return 2 if c.threads == 2 and w.images * w.out_height * w.out_width >= LEAST_HALVED_PIXELS else 1


def split(tiles: int, most_tiles: int, panels: int, wanted: int, bands: int = 1) -> tuple[int, int]:
    """Tasks along rows and along columns. Within a band of rows, columns go first, since they share no weights."""
    row_tasks = bands * ceil_div(tiles, bands * most_tiles)
    column_tasks = min(panels, ceil_div(wanted, row_tasks))
    return min(tiles, max(row_tasks, ceil_div(wanted, column_tasks))), column_tasks
