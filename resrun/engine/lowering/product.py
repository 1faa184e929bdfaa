"""`Convolution`, and what all its algorithms share: grouping channels, packing weights, and dividing into tasks."""

from dataclasses import dataclass, replace

from resrun.engine.lowering.context import Context
from resrun.graph.int8_ops import FLOAT
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.kernels import layouts
from resrun.kernels.arguments import Activation, Geometry, Grouping, PackArgs, PadArgs
from resrun.kernels.isa import CACHE_LINE, InstructionSet
from resrun.kernels.pointer import ABSENT, Floats
from resrun.system.counting import ceil_div

FEW_CHANNELS = 8  # with fewer input channels, moving to the next tap costs more than a tap's arithmetic
BY_VECTOR_COST, LANEWISE_COST = 1.3, 2  # relative cost of an FMA that needs its own broadcast, or shuffle
TASK_PRODUCTS = 1 << 28  # a few milliseconds of work, so that Ctrl-C takes effect quickly
MIN_BANDED_PIXELS = 128


@dataclass(frozen=True)
class Convolution:
    """y = activation(conv(x, weights) + bias + residual). `weights` gives their strides before packing."""

    x: Floats
    window: Geometry
    weights: PackArgs
    y: Floats
    y_strides: tuple[int, int, int]  # between images, rows and pixels
    bias: Floats = ABSENT
    residual: Floats = ABSENT
    activation: Activation = Activation.NONE
    bfloat16: bool = False  # whether it may multiply in bfloat16. The residual has y's dtype
    mask: Floats = ABSENT  # laid out as y. Where it is zero, the convolution may be left out
    gates: Floats = ABSENT  # a scale for each image and output, applied before the residual

    @property
    def outputs(self) -> int:
        return self.weights.grouping.outputs

    @property
    def compute_dtype(self) -> DType:
        """The dtype in which a direct kernel multiplies."""
        return BFLOAT16 if self.bfloat16 and can_pair_channels(self.window, self.weights.grouping) else FLOAT


def spanning(groups: int, group_inputs: int, group_outputs: int, span: int) -> Grouping:
    """The grouping in which each `span` consecutive outputs read one range of inputs that covers all their groups."""
    outputs = groups * group_outputs
    ends = ((first, min(first + span, outputs) - 1) for first in range(0, outputs, span))
    widest = max(last // group_outputs - first // group_outputs + 1 for first, last in ends)
    return Grouping(groups, group_inputs, group_outputs, span, widest * group_inputs)


def choose_grouping(isa: InstructionSet, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """The grouping with less depth: a whole panel shares its inputs, or each vector reads its own."""
    candidates = (spanning(groups, group_inputs, group_outputs, span) for span in (isa.panel, isa.lanes))
    return min(candidates, key=lambda grouping: grouping.depth)


def float_grouping(c: Context, groups: int, group_inputs: int, group_outputs: int) -> Grouping:
    """As `choose_grouping`, also considering a panel for each group, and a separate input for each lane."""
    isa, shape = c.isa, (groups, group_inputs, group_outputs)
    usual = choose_grouping(isa, *shape)
    costs = {usual: usual.depth * (BY_VECTOR_COST if usual.span == isa.lanes else 1)}
    width, left = divmod(group_outputs, ceil_div(group_outputs, isa.panel))
    if groups > 1 and not left and width > isa.lanes >= CACHE_LINE:  # narrower vectors have no quick masked stores
        cost = group_inputs * isa.panel / (1 + (2 * width <= isa.panel)) / width
        costs.setdefault(Grouping(*shape, width, group_inputs), cost)
    is_narrow = group_inputs == group_outputs < isa.lanes and isa.lanes % group_inputs == 0
    if groups > 1 and is_narrow and (group_inputs == 1 or not c.target.bfloat16):
        costs[Grouping(*shape, 1, group_inputs)] = group_inputs * LANEWISE_COST
    return min(costs, key=costs.__getitem__)


def panel_width(isa: InstructionSet, g: Grouping) -> int:
    """How many outputs each panel of packed weights holds."""
    return g.span if g.span > isa.lanes else isa.panel


def merges_rows(w: Geometry, groups: int) -> bool:
    """Whether the layer has so few input channels that `merge_window_rows` should be applied."""
    return groups == 1 and w.channels < FEW_CHANNELS and w.kernel_width > 1 and w.dilation_x == 1 and w.pad_left >= 0


def can_pair_channels(w: Geometry, g: Grouping) -> bool:
    """Whether every window's inputs begin at an even offset, as multiplying bfloat16 pairs requires."""
    return w.stride_x * w.channels % 2 == 0 if merges_rows(w, g.groups) else g.group_inputs % 2 == 0


def merge_window_rows(c: Context, x: Floats, w: Geometry, pairs: bool = False) -> tuple[Floats, Geometry]:
    """Treat each row of the window as one tap with more channels. x is padded in memory if that needs it."""
    reach = (w.out_width - 1) * w.stride_x + w.kernel_width
    width = max(w.pad_left + w.in_width, reach)
    width += pairs * width * w.channels % 2  # an even row length leaves room for a window's last pair
    if width > w.in_width:
        bottom = (w.out_height - 1) * w.stride_y + (w.kernel_height - 1) * w.dilation_y + 1 - w.pad_top - w.in_height
        top, bottom = (side if 0 < side < w.kernel_height else 0 for side in (w.pad_top, bottom))
        rows, after = w.images * (top + w.in_height + bottom), width - w.pad_left - w.in_width
        padded = c.temporary("padded", rows * width * w.channels)
        tasks = c.tasks(rows, width * w.channels)
        lengths = w.pad_left * w.channels, w.in_width * w.channels, after * w.channels
        c.emit(PadArgs(x, padded, w.images, top, w.in_height, bottom, *lengths, tasks), tasks)
        x, w = padded, w._replace(in_height=rows // w.images, pad_top=w.pad_top - top)
    return x, w._replace(in_width=width, kernel_width=1, pad_left=0)


def one_group(isa: InstructionSet, p: Convolution, group: int) -> Convolution:
    """Group number `group` of a grouped convolution, as an ungrouped convolution on the same buffers."""
    whole, g = p.weights, p.weights.grouping
    first_input, first_output = group * g.group_inputs, group * g.group_outputs
    weights = whole._replace(
        weight=whole.weight + group * whole.group_stride,
        scale=whole.scale + first_output,
        input_scale=whole.input_scale + first_input,
        grouping=choose_grouping(isa, 1, g.group_inputs, g.group_outputs),
    )
    y, bias, residual = p.y + first_output, p.bias + first_output, p.residual + first_output
    return replace(p, x=p.x + first_input, weights=weights, y=y, bias=bias, residual=residual, mask=ABSENT)


def allocate_packed(c: Context, p: Convolution, points: int, pairs: bool = False) -> tuple[PackArgs, int, bool]:
    """Allocate the packed weights. Returns the packing kernel's arguments, its tasks, and whether it runs once."""
    panels, constant = ceil_div(p.outputs, panel_width(c.isa, p.weights.grouping)), c.is_constant("weight", "scale")
    depth, w = p.weights.grouping.depth, p.window
    rows = w.kernel_height * ceil_div(w.kernel_width * depth, 2) if pairs else points * depth
    floats = panels * layouts.packed_panel(rows, c.isa.panel)
    layout = f"packed {points}{' pairs' * pairs} in {p.weights.grouping.span}s from {p.weights.weight.index}"
    layout += f" by {c.node.inputs.get('scale')}"
    row_tasks = ceil_div(c.tasks(panels * depth, points * c.isa.panel + 1), panels)
    place = c.temporary(layout, floats, constant=constant)
    return p.weights._replace(packed=place, row_tasks=row_tasks), panels * row_tasks, constant


def bands(c: Context, w: Geometry) -> int:
    """How many bands to split the output pixels into: 2 for two threads and many pixels, otherwise 1."""
    return 2 if c.threads == 2 and w.pixels >= MIN_BANDED_PIXELS else 1


def split(tiles: int, max_tiles: int, panels: int, wanted: int, bands: int = 1) -> tuple[int, int]:
    """Choose (row tasks, column tasks), about `wanted` in all. Columns split first, as they share no weights."""
    row_tasks = bands * ceil_div(tiles, bands * max_tiles)
    column_tasks = min(panels, ceil_div(wanted, row_tasks))
    return min(tiles, max(row_tasks, ceil_div(wanted, column_tasks))), column_tasks
