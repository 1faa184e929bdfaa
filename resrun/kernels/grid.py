"""Index arithmetic on a `Grid`, for the kernels that run on AMX."""

from resrun.kernels.arguments import Geometry, Grid
from resrun.kernels.intrinsics.primitive import jit

Cell = tuple[int, int, int]  # its image, row and column


@jit
def cell_at(grid: Grid, number: int) -> Cell:
    line, column = divmod(number, grid.width)
    image, line = divmod(line, grid.height)
    return image, line, column


@jit
def next_cell(grid: Grid, cell: Cell) -> Cell:
    image, line, column = cell
    if column + 1 < grid.width:
        return image, line, column + 1
    return (image, line + 1, 0) if line + 1 < grid.height else (image + 1, 0, 0)


@jit
def is_pixel(w: Geometry, cell: Cell) -> bool:
    return (cell[0] < w.images) & (cell[1] < w.out_height) & (cell[2] < w.out_width)


@jit
def input_at(w: Geometry, grid: Grid, cell: Cell, phase_y: int, phase_x: int) -> int:
    """The offset in x of the pixel that this cell holds in this phase's plane, or -1 for padding."""
    image, line, column = cell
    y, x = line * w.stride_y + phase_y * grid.phase_rows - w.pad_top, column * w.stride_x + phase_x - w.pad_left
    inside = (image < w.images) & (y >= 0) & (y < w.in_height) & (x >= 0) & (x < w.in_width)
    return ((image * w.in_height + y) * w.in_width + x) * w.channels if inside else -1


@jit
def tap_at(w: Geometry, grid: Grid, tap: int) -> tuple[int, int]:
    """The plane that a tap reads, and its offset in cells from the output's cell."""
    tap_y, tap_x = divmod(tap, w.kernel_width)
    down, phase_y = divmod(tap_y * w.dilation_y // grid.phase_rows, grid.phases_y)
    across, phase_x = divmod(tap_x * w.dilation_x, w.stride_x)
    return phase_y * grid.phases_x + phase_x, down * grid.width + across
