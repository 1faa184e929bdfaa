"""Fusing the two 1x1 convolutions of an MLP, such as ConvNeXt's. The separate kernels give the same bits."""

from dataclasses import replace

from resrun.engine.lowering.context import Context, window_geometry
from resrun.engine.lowering.depthwise import expansion_of
from resrun.engine.lowering.direct import TASK_TILES, prepare_operands
from resrun.engine.lowering.product import Convolution
from resrun.graph.ops import Window
from resrun.kernels import layouts
from resrun.kernels.arguments import DepthwiseArgs, Geometry, ProjectionArgs
from resrun.system.counting import ceil_div

STAGED_FLOATS = 60_000  # stays in L2 beside the weights
MIN_TILES = 20  # in a task; with fewer, reading the weights again costs more than fusing saves
BLOCK_STEPS = 4  # the most steps from a block's depthwise layer to its projection


def _row_tasks(c: Context, p: Convolution) -> tuple[int, int]:
    """The number of tasks, and the most tiles in one."""
    tiles, words = ceil_div(p.window.pixels, c.isa.tile_rows), p.window.channels * p.compute_dtype.itemsize // 4
    most = max(1, min(TASK_TILES, c.cores.fitted(STAGED_FLOATS) // (words * c.isa.tile_rows)))
    tasks = min(tiles, max(c.tasks_for_all(2), ceil_div(tiles, most)))
    return tasks, ceil_div(tiles, tasks)


def _is_pointwise(w: Geometry) -> bool:
    return w == window_geometry(Window((1, 1)), w[:4])


def suits(c: Context, p: Convolution) -> bool:
    follows_depthwise = any(isinstance(step.arguments, DepthwiseArgs) for step in c.steps[-BLOCK_STEPS:])
    reads_all = p.weights.grouping.group_inputs == p.window.channels  # unlike `one_group`, whose other groups need x
    if not (follows_depthwise and reads_all and (fused := expansion_of(c, p, p.compute_dtype))):
        return False
    return _is_pointwise(p.window) and _is_pointwise(fused[0].window) and _row_tasks(c, p)[1] >= MIN_TILES


def emit(c: Context, p: Convolution) -> None:
    fused, (tasks, tiles) = expansion_of(c, p, p.compute_dtype), _row_tasks(c, p)
    assert fused
    c.steps.pop()
    conv = prepare_operands(c, replace(p, x=fused[0].x))._replace(row_tasks=tasks, column_tasks=1)
    rows = tiles * c.isa.tile_rows
    scratch = layouts.projection(rows, conv.window.channels) + layouts.conv(rows, 1, c.isa.tile_vectors)
    c.emit(ProjectionArgs(conv, fused[1]), tasks, scratch=scratch, dtype=p.compute_dtype)
