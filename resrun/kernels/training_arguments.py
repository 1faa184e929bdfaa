"""What each training kernel is told. See `arguments` for the conventions."""

from typing import NamedTuple

from resrun.kernels.arguments import ConvArgs, Counted, Grid, Sliding
from resrun.kernels.isa import LINE, WORD
from resrun.kernels.pointer import Floats


class Columns(NamedTuple):
    """How a weight gradient is laid out while it is summed: sums[part, run, row, column].

    A run is `run_groups` groups, taken together so that narrow ones fill a vector. Its rows are its outputs.
    Its columns are its inputs for each tap, in `tap_vectors` whole vectors. A part is a share of the pixels.
    """

    groups: int
    group_inputs: int
    group_outputs: int
    run_groups: int
    runs: int
    tap_vectors: int
    tiles: int  # along a run's rows
    panels: int  # along its columns
    parts: int


class WeightGradArgs(NamedTuple):
    x: Floats
    dy: Floats
    sums: Floats
    zeros: Floats
    window: Sliding
    layout: Columns
    block_pixels: int
    row_tasks: int
    column_tasks: int


CELLS_AHEAD = 16  # how far `matrix_weight_grad` prefetches


class MatrixWeightGradArgs(NamedTuple):
    """A run's rows, and its columns for each tap, have room for whole squares."""

    x: Floats
    dy: Floats
    sums: Floats
    window: Sliding
    layout: Columns
    grid: Grid
    chunk_words: int  # the most pairs of cells that are copied at once
    plane: int  # from one plane of a square's inputs to the next
    row_tasks: int
    column_tasks: int


class UnpackArgs(NamedTuple):
    """Adds the parts' sums into PyTorch's layout. Each tap of the sums may hold `merged_taps` of the kernel's."""

    sums: Floats
    gradient: Floats
    layout: Columns
    taps: int
    merged_taps: int
    tasks: int


class WinogradWeightGradArgs(NamedTuple):
    """Writes the sums that `unpack` reads. A run's inputs fill whole panels, and its outputs whole vectors.

    A task takes either several runs, or some rows and columns of one.
    """

    x: Floats
    dy: Floats
    sums: Floats
    zeros: Floats
    window: Sliding
    outputs: int
    layout: Columns
    block_patches: int
    run_tasks: int
    row_tasks: int
    column_tasks: int


class StemWeightGradArgs(NamedTuple):
    """x is the phases of a 7x7 window's input. A row of the sums is one filter, with its 49 taps merged."""

    phases: WinogradWeightGradArgs


SPARSE_SIDE = 256  # the most inputs and outputs of a task, whose sums then stay in the second-level cache
SPARSE_PITCH = SPARSE_SIDE + LINE  # of its copied rows, which then do not compete for the same cache sets


class SparseWeightGradArgs(NamedTuple):
    """Writes sums[part, tap, strip, input, output in strip]. Channels fill whole words, and outputs whole strips."""

    x: Floats
    dy: Floats
    sums: Floats
    window: Sliding
    outputs: int
    parts: int
    input_tasks: int
    output_tasks: int


class SparseUnpackArgs(NamedTuple):
    sums: Floats
    gradient: Floats
    inputs: int
    outputs: int
    taps: int
    parts: int
    tasks: int


class ScaleGradArgs(NamedTuple):
    gradient: Floats
    weight: Floats
    scale: Floats
    out_gradient: Floats
    out_dot: Floats
    filters: int
    length: int
    tasks: int


class ChannelSumsArgs(NamedTuple):
    """partials[task] = sum(g), sum(g * (x - centre)), where g is dy at each y > 0. y, x and g are optional."""

    dy: Floats
    y: Floats
    x: Floats
    centre: Floats
    g: Floats
    partials: Floats
    pixels: int
    channels: int
    tasks: int


class AddPartialsArgs(NamedTuple):
    partials: Floats
    total: Floats
    dot: Floats  # optional
    channels: int
    parts: int
    tasks: int


class MomentsArgs(NamedTuple):
    """partials[task] = the mean of the task's pixels, and their sum of squares about it."""

    x: Floats
    partials: Floats
    pixels: int
    channels: int
    tasks: int


class MergeMomentsArgs(NamedTuple):
    partials: Floats
    mean: Floats
    variance: Floats
    pixels: int
    channels: int
    parts: int
    tasks: int


class BatchNormGradArgs(NamedTuple):
    dy: Floats
    x: Floats
    mean: Floats
    variance: Floats
    scale: Floats
    total: Floats
    dot: Floats
    dx: Floats
    eps: float
    pixels: int
    channels: int
    tasks: int


class FoldGradArgs(NamedTuple):
    dot: Floats
    total: Floats
    variance: Floats
    mean: Floats  # optional
    gradient: Floats
    eps: float
    channels: int


class StatisticsUpdateArgs(NamedTuple):
    running_mean: Floats
    running_variance: Floats
    mean: Floats
    variance: Floats
    loss: Floats
    momentum: float
    correction: float
    channels: int


class PoolGradArgs(NamedTuple):
    """Max pooling if x and y are present, else average pooling."""

    dy: Floats
    x: Floats
    y: Floats
    dx: Floats
    window: Sliding
    counted: Counted
    bands: int  # tasks for each image


MIXERS = 0x21F0AAAD, 0x735A2D97  # the odd factors of a hash of 32 bits


class DropoutArgs(NamedTuple):
    """y = x * gain, or 0 where a hash of the image's key, the salt and the value's place is below the threshold."""

    x: Floats
    keys: Floats
    y: Floats
    size: int  # of an image
    salt: int
    threshold: int
    gain: float
    parts: int  # tasks for each image


class CrossEntropyArgs(NamedTuple):
    x: Floats
    targets: Floats
    loss: Floats
    dx: Floats
    rows: int
    classes: int
    sigmoids: int  # as in the op


LEAST_GRADIENT = 1e-12  # a smaller one is not scaled up in full


class SgdArgs(NamedTuple):
    parameter: Floats
    gradient: Floats  # optional
    velocity: Floats
    accumulated: Floats  # optional
    settings: Floats  # learning rate, momentum, weight decay, Nesterov, apply
    squares: Floats  # optional, as `square_sums` writes them. The gradient is then scaled to a mean square of 1
    loss: Floats
    rate: float
    size: int
    tasks: int


class SquareSumsArgs(NamedTuple):
    """squares[task] = the sum over its share of (gradient + accumulated) ** 2."""

    update: SgdArgs


class MaskedConvArgs(NamedTuple):
    """y = residual + the convolution where `mask`, which is laid out as y, is not zero.

    There is one group, whose inputs fill whole strips, and outputs whole words. The weights are packed as if the
    inputs were the outputs.
    """

    conv: ConvArgs
    mask: Floats


def masked_span(strip: int) -> int:
    """The outputs that are taken together. Their weights for one strip, 16 KiB at most, stay in the first cache."""
    return min(WORD, 4096 // strip)
