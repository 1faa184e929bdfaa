"""The training kernels' arguments. See `arguments` for the conventions."""

from typing import NamedTuple

from resrun.kernels.arguments import Bands, ConvArgs, CountedPadding, Geometry, Grid, Strides
from resrun.kernels.isa import MASK_BITS
from resrun.kernels.pointer import Activations, Floats


class GradientLayout(NamedTuple):
    """The layout of a weight gradient while it is being summed: sums[split, run, row, column].

    A split is a range of pixels. A run is `run_groups` convolution groups, merged so that narrow groups fill a vector.
    Its rows are its outputs, and its columns are its inputs for each tap, padded to `tap_vectors` vectors.
    """

    groups: int
    group_inputs: int
    group_outputs: int
    run_groups: int
    runs: int
    tap_vectors: int
    tiles: int  # along a run's rows
    panels: int  # along its columns
    splits: int


class WeightGradArgs(NamedTuple):
    x: Activations
    dy: Floats
    sums: Floats
    zeros: Floats
    window: Geometry
    layout: GradientLayout
    block_pixels: int
    row_tasks: int
    column_tasks: int


class DepthwiseWeightGradArgs(NamedTuple):
    """Writes sums[split, tap, channel]. A split is a range of bands."""

    x: Activations
    dy: Floats
    sums: Floats
    window: Geometry
    bands: Bands
    x_strides: Strides
    splits: int
    column_tasks: int


class MatrixWeightGradArgs(NamedTuple):
    """In `layout`, a run's rows, and its columns for each tap, are padded to multiples of SQUARE."""

    x: Activations
    dy: Floats
    sums: Floats
    window: Geometry
    layout: GradientLayout
    grid: Grid
    chunk_words: int  # the most pairs of cells that are copied at once
    plane: int  # from one plane of a square's inputs to the next
    row_tasks: int
    column_tasks: int


class UnpackArgs(NamedTuple):
    """Adds up the splits, into PyTorch's weight layout. Each tap of the sums holds `merged_taps` filter taps."""

    sums: Floats
    gradient: Floats
    layout: GradientLayout
    taps: int
    merged_taps: int
    tasks: int


class WinogradWeightGradArgs(NamedTuple):
    """Writes the sums that `unpack` reads. A run's inputs must fill whole panels, and its outputs whole vectors."""

    x: Floats
    dy: Floats
    sums: Floats
    zeros: Floats
    window: Geometry
    outputs: int
    layout: GradientLayout
    block_patches: int
    run_tasks: int
    row_tasks: int
    column_tasks: int


class StemWeightGradArgs(NamedTuple):
    """For a 7x7 stride-2 stem. x is its input after `split_phases`, and each row of the sums is one whole filter."""

    phases: WinogradWeightGradArgs


class SparseWeightGradArgs(NamedTuple):
    """Writes sums[split, tap, strip, input, output in strip]. Requires multiples of 64 inputs, and whole strips."""

    x: Floats
    dy: Floats
    sums: Floats
    window: Geometry
    outputs: int
    splits: int
    input_tasks: int
    output_tasks: int


class SparseUnpackArgs(NamedTuple):
    sums: Floats
    gradient: Floats
    inputs: int
    outputs: int
    taps: int
    splits: int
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
    """partials[task] = sum(g), sum(g * (x - centre)) per channel. y, x and g are optional.

    g is dy * (y > 0), or with an `activation`, dy times its derivative at x * scale + bias.
    """

    dy: Floats
    y: Activations
    x: Activations
    centre: Floats
    scale: Floats  # optional
    bias: Floats
    g: Floats
    partials: Floats
    pixels: int
    channels: int
    activation: int
    tasks: int


class LayerNormGradArgs(NamedTuple):
    """Writes dx, and partials[task] = the task's share of the gradients of the bias and the weight."""

    dy: Floats
    x: Activations
    weight: Floats
    dx: Floats
    partials: Floats
    eps: float
    pixels: int
    channels: int
    tasks: int


class AddPartialsArgs(NamedTuple):
    partials: Floats
    total: Floats
    dot: Floats  # optional
    channels: int
    splits: int
    tasks: int


class MomentsArgs(NamedTuple):
    """partials[task] = per channel, the mean of the task's pixels and the sum of their squared deviations."""

    x: Activations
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
    splits: int
    tasks: int


class BatchNormGradArgs(NamedTuple):
    dy: Floats
    x: Activations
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
    x: Activations
    y: Activations
    dx: Floats
    window: Geometry
    counted: CountedPadding
    bands: int  # tasks for each image


MIXERS = 0x21F0AAAD, 0x735A2D97  # the multipliers of a 32-bit integer hash


class DropoutArgs(NamedTuple):
    """y = x * gain, or 0 where a hash of the image's key, the salt and the element's index is below the threshold."""

    x: Floats
    keys: Floats
    y: Floats
    size: int  # of an image
    salt: int
    threshold: int
    gain: float
    splits: int  # tasks for each image


class CrossEntropyArgs(NamedTuple):
    x: Floats
    targets: Floats
    loss: Floats
    dx: Floats
    rows: int
    classes: int
    sigmoids: int  # 1 for binary cross-entropy on each logit, 0 for softmax cross-entropy


NORM_EPSILON = 1e-12  # added to a gradient's root mean square before dividing by it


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
    """squares[task] = the sum of (gradient + accumulated) ** 2 over the task's elements."""

    update: SgdArgs


class MaskedConvArgs(NamedTuple):
    """y = residual + the convolution, computed only where `mask` (laid out as y) is nonzero.

    Requires one group, whole strips of inputs, and a multiple of 64 outputs. The weights are packed transposed.
    """

    conv: ConvArgs
    mask: Floats


def masked_span(strip: int) -> int:
    """How many outputs `masked_conv` takes together, so that their weights for one strip (16 KiB) stay in L1."""
    return min(MASK_BITS, 4096 // strip)
