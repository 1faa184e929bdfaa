"""Depthwise convolution, fused with the expansion before it and the pooling after it; and its weight gradient."""

from resrun.engine.lowering.context import Context
from resrun.engine.lowering.product import TASK_PRODUCTS, Convolution, allocate_packed
from resrun.engine.lowering.views import View, row_major
from resrun.engine.plan import dtype_of
from resrun.graph.ops import Conv
from resrun.graph.passes.bfloat16 import DType
from resrun.kernels import layouts
from resrun.kernels.arguments import (
    Bands,
    ConvArgs,
    DepthwiseArgs,
    ExpansionArgs,
    Function,
    Geometry,
    ReduceArgs,
    Strides,
)
from resrun.kernels.isa import CACHE_LINE, SEGMENT
from resrun.kernels.pointer import ABSENT, Floats
from resrun.kernels.training_arguments import DepthwiseWeightGradArgs
from resrun.system.counting import ceil_div

BAND_FLOATS = 90_000  # keeps a staged band in L2
MAX_BAND_FLOATS = 1 << 20  # for a single output row. Wider images and dilations take the direct kernel
MIN_EXPANDED_PIXELS = 100  # a smaller map stays in cache anyway, and needs a batch to amortise reading the weights
CHANNELWISE_COST = 16  # of one multiply-add, with its share of the staging, relative to one in a matrix product


def _bands(c: Context, w: Geometry) -> Bands:
    """Bands of equal height. They depend on the layer alone, so pooled sums do not vary with the batch or threads."""
    lanes, reach = c.isa.lanes, (w.kernel_height - 1) * w.dilation_y + 1
    planes = min(c.isa.tile_vectors, ceil_div(w.channels, lanes))
    width = ceil_div(w.out_width, SEGMENT) * SEGMENT + max(0, w.kernel_width - 1) * w.dilation_x // w.stride_x
    row_floats = w.stride_x * width * lanes
    most = max(1, (c.cores.fitted(BAND_FLOATS) // (planes * row_floats) - reach) // w.stride_y + 1)
    rows = ceil_div(w.out_height, ceil_div(w.out_height, most))
    height = (rows - 1) * w.stride_y + reach
    plane = ceil_div(height * row_floats, CACHE_LINE) | 1  # an odd number of lines, so that planes share no cache sets
    return Bands(rows, ceil_div(w.out_height, rows), height, width, planes, plane * CACHE_LINE)


def fits(c: Context, w: Geometry) -> bool:
    bands = _bands(c, w)
    return w.taps > 0 and bands.planes * bands.plane <= MAX_BAND_FLOATS


def suits(c: Context, p: Convolution) -> bool:
    return p.weights.grouping.is_depthwise and fits(c, p.window)


def _column_tasks(c: Context, w: Geometry, row_tasks: int) -> int:
    wanted = max(c.wanted_tasks, CHANNELWISE_COST * w.pixels * w.channels * w.taps // TASK_PRODUCTS)
    return min(ceil_div(w.channels, c.isa.panel), ceil_div(wanted, row_tasks))


def _input_strides(w: Geometry, stride_y: int = 1, stride_x: int = 1) -> Strides:
    row = w.in_width * w.channels
    return Strides(w.in_height * row, stride_y * row, stride_x * w.channels)


def expansion_of(c: Context, p: Convolution, dtype: DType) -> tuple[ConvArgs, ExpansionArgs] | None:
    """The last step, if it is a 1x1 convolution or a stem that widens its input for `p` alone; and its fused form."""
    step = c.private_producer("x") if isinstance(c.node.op, Conv) and not c.target.training else None
    if not (step and isinstance(a := step.arguments, ConvArgs) and step.dtype == dtype):
        return None
    w, g = a.window, a.grouping
    bottom = (w.out_height - 1) * w.stride_y + (w.kernel_height - 1) * w.dilation_y
    is_unpadded = w.pad_top == w.pad_left == 0 and bottom < w.in_height and (w.out_width - 1) * w.stride_x < w.in_width
    is_column = w.kernel_width == 1 and is_unpadded and (w.out_height, w.out_width) == p.window[2:4]
    is_plain = g.groups == 1 and g.outputs == p.window.channels and a.residual == a.gates == ABSENT
    is_apart = p.x in (a.y, a.y_bfloat16) and dtype_of(p.x) == dtype and a.x.buffer != p.y.buffer
    is_shallow = w.taps <= a.block_taps and g.depth <= min(g.outputs, a.block_depth)
    expansion = ExpansionArgs(a.weights, a.bias, g.depth, w.taps, w.dilation_y * _input_strides(w).row, a.activation)
    return (a, expansion) if is_column and is_plain and is_apart and is_shallow else None


def emit(c: Context, p: Convolution) -> None:
    w, bands, dtype = p.window, _bands(c, p.window), dtype_of(p.y)
    x, x_strides, expansion = p.x, _input_strides(w), ExpansionArgs(ABSENT, ABSENT, 0, 0, 0, 0)
    if w.in_height * w.in_width >= MIN_EXPANDED_PIXELS and (fused := expansion_of(c, p, dtype)):
        first, expansion = fused
        x, x_strides = first.x, _input_strides(first.window, first.window.stride_y, first.window.stride_x)
        c.steps.pop()
    weights, tasks, constant = allocate_packed(c, p, w.taps)
    c.emit(weights, tasks, scratch=layouts.pack(0, c.isa.panel), constant=constant)
    band_sums = c.partial_sums_for_pool(bands.per_image) if isinstance(c.node.op, Conv) else ABSENT
    bias, row_tasks = c.zeros(w.channels) if p.bias is ABSENT else p.bias, w.images * bands.per_image
    buffers = x, weights.packed, bias, p.residual, p.y, band_sums
    a = DepthwiseArgs(
        *buffers, w, bands, x_strides, Strides(*p.y_strides), p.activation, expansion, _column_tasks(c, w, row_tasks)
    )
    scratch = layouts.depthwise(w, bands, c.isa.panel, c.isa.panel, c.isa.tile_rows)
    c.emit(a, row_tasks * a.column_tasks, scratch=scratch, dtype=dtype)


def emit_weight_grad(c: Context, x: Floats, dy: Floats, w: Geometry, result: Floats) -> None:
    """Sum each split of the bands as [tap, channel], add up the splits, and transpose to PyTorch's layout."""
    bands, size = _bands(c, w), w.taps * w.channels
    wanted = max(c.wanted_tasks, CHANNELWISE_COST * w.pixels * size // TASK_PRODUCTS)
    splits = min(w.images * bands.per_image, wanted)
    sums, total = c.temporary("sums", splits * size), c.temporary("total", size)
    a = DepthwiseWeightGradArgs(x, dy, sums, w, bands, _input_strides(w), splits, _column_tasks(c, w, splits))
    scratch = layouts.depthwise(w, bands, c.isa.panel, w.taps * c.isa.panel, c.isa.tile_rows)
    c.emit(a, splits * a.column_tasks, scratch=scratch, dtype=dtype_of(x))
    c.emit(ReduceArgs(sums, total, Function.ADD, 1, 1, splits, size, 1), 1, scratch=(c.isa.lanes,))
    shape = w.channels, w.taps
    c.apply(Function.COPY, View.dense(result, shape, row_major(shape)), View.dense(total, shape, (1, 0)))
