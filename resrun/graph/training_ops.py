"""The ops that only training uses. `dy` is the gradient of the loss with respect to a forward op's result."""

from dataclasses import dataclass
from typing import ClassVar

from resrun.graph.ops import (
    ActivationName,
    AvgPool,
    GlobalAvgPool,
    MaxPool,
    Op,
    Shape,
    Shapes,
    Weighted,
    require,
    require_channels,
)

# What SgdUpdate reads from its `settings` input, in order.
SGD_SETTINGS = "lr", "momentum", "weight_decay", "nesterov", "apply"


def _require_per_channel(x: Shape, *vectors: Shape | None) -> None:
    require_channels(x)
    require(all(vector in (None, x[1:2]) for vector in vectors), f"each vector must have {x[1]} values")


@dataclass(frozen=True)
class BatchStatistics(Op):
    """The mean and the biased variance of each channel."""

    def shapes(self, x: Shape) -> Shapes:
        require_channels(x)
        return x[1:2], x[1:2]


@dataclass(frozen=True)
class CrossEntropy(Op):
    """loss = -sum(targets * log softmax(x)), and its gradient. The targets carry all weighting and averaging.

    With `sigmoids` it is binary cross-entropy, and the targets are (N, 2 * classes): the positives, then the negatives.
    """

    sigmoids: bool = False

    def targets_for(self, x: Shape) -> Shape:
        return x[0], x[-1] * (1 + self.sigmoids)

    def shapes(self, x: Shape, targets: Shape) -> Shapes:
        require(len(x) == 2 and targets == self.targets_for(x), "the logits and the targets must be (N, classes)")
        return (1,), x


@dataclass(frozen=True)
class EpilogueGrad(Op):
    """The backward of an epilogue. Its outputs are g, sum(g), and with `x` also sum(g * (x - mean)).

    g is `dy` where the ReLU's result `y` is positive, and 0 elsewhere. With another `activation`, g is `dy` times its
    derivative at x * scale + bias. The sums are per channel.
    """

    activation: ActivationName | None = None

    def shapes(self, dy: Shape, y: Shape | None = None, x: Shape | None = None, **vectors: Shape) -> Shapes:
        _require_per_channel(dy, *vectors.values())
        require(y in (None, dy) and x in (None, dy), "y and x must have dy's shape")
        require(x is not None or not (vectors or self.activation), "the mean and the activation need x")
        return (dy, dy[1:2], dy[1:2]) if x else (dy, dy[1:2])


@dataclass(frozen=True)
class LayerNormGrad(Op):
    """The gradients of a LayerNorm's input, bias and weight."""

    eps: float

    def shapes(self, dy: Shape, x: Shape, weight: Shape) -> Shapes:
        _require_per_channel(x, weight)
        require(dy == x, "dy must have x's shape")
        return x, weight, weight


@dataclass(frozen=True)
class BatchNormGrad(Op):
    """The gradient of x through a BatchNorm with batch statistics. `total` and `dot` are EpilogueGrad's sums."""

    eps: float

    def shapes(
        self, dy: Shape, x: Shape, mean: Shape, variance: Shape, scale: Shape, total: Shape, dot: Shape
    ) -> Shapes:
        _require_per_channel(x, mean, variance, scale, total, dot)
        require(dy == x, "dy must have x's shape")
        return (x,)


@dataclass(frozen=True)
class FoldGrad(Op):
    """The gradient of a BatchNorm's weight: (dot - mean * total) / sqrt(variance + eps).

    Without `mean`, `dot` is already centred.
    """

    eps: float

    def shapes(self, dot: Shape, total: Shape, variance: Shape, mean: Shape | None = None) -> Shapes:
        require(len(dot) == 1 and dot == total == variance == (mean or dot), "the inputs must be equal vectors")
        return (dot,)


@dataclass(frozen=True)
class InputGrad(Op):
    """The gradient of a layer's input, of shape `x`, plus `residual`.

    Where `mask` is zero, the gradient is of no use, and the layer's part of it may be left out.
    """

    forward: Weighted
    x: Shape

    def shapes(
        self,
        dy: Shape,
        weight: Shape,
        scale: Shape | None = None,
        residual: Shape | None = None,
        mask: Shape | None = None,
    ) -> Shapes:
        require(self.forward.shapes(self.x, weight) == (dy,), "dy must have the shape of the layer's result")
        _require_per_channel(dy, scale)
        require({residual, mask} <= {None, self.x}, "the residual and the mask must have x's shape")
        return (self.x,)


@dataclass(frozen=True)
class WeightGrad(Op):
    """The gradient of a layer's weight, of shape `weight`, as if the layer had no scale."""

    forward: Weighted
    weight: Shape

    def shapes(self, dy: Shape, x: Shape) -> Shapes:
        require(self.forward.shapes(x, self.weight) == (dy,), "dy must have the shape of the layer's result")
        return (self.weight,)


@dataclass(frozen=True)
class ScaleGrad(Op):
    """From WeightGrad's result to the gradients of the weight and of the scale, for a layer that has one.

    The scale's gradient comes from the weights, so the unscaled activations need never exist.
    """

    def shapes(self, gradient: Shape, weight: Shape, scale: Shape) -> Shapes:
        require(gradient == weight and scale == weight[:1], "the scale must have a value for each filter")
        return weight, scale


@dataclass(frozen=True)
class StandardiseGrad(Op):
    eps: float

    def shapes(self, dy: Shape, weight: Shape) -> Shapes:
        require(dy == weight, "dy must have the weight's shape")
        return (weight,)


@dataclass(frozen=True)
class MaxPoolGrad(Op):
    """As in PyTorch, the first of equal maxima takes the gradient."""

    forward: MaxPool

    def shapes(self, dy: Shape, x: Shape, y: Shape) -> Shapes:
        require(self.forward.shapes(x) == (y,) == (dy,), "dy and y must have the shape of the layer's result")
        return (x,)


@dataclass(frozen=True)
class AvgPoolGrad(Op):
    forward: AvgPool | GlobalAvgPool
    x: Shape

    def shapes(self, dy: Shape) -> Shapes:
        require(self.forward.shapes(self.x) == (dy,), "dy must have the shape of the layer's result")
        return (self.x,)


@dataclass(frozen=True)
class Update(Op):
    """An op that changes the parameters in the roles `updates`, and does nothing if `loss` is not finite."""

    updates: ClassVar[tuple[str, ...]]


@dataclass(frozen=True)
class StatisticsUpdate(Update):
    """Moves a BatchNorm's running statistics towards those of a batch of `count` values per channel."""

    updates = "running_mean", "running_variance"
    momentum: float
    count: int

    @property
    def correction(self) -> float:
        """Bessel's correction: the factor from the biased variance to the unbiased one."""
        return self.count / max(1, self.count - 1)

    def shapes(self, running_mean: Shape, running_variance: Shape, mean: Shape, variance: Shape, loss: Shape) -> Shapes:
        require(len(mean) == 1 and running_mean == running_variance == mean == variance, "the vectors must be equal")
        return ()


@dataclass(frozen=True)
class SgdUpdate(Update):
    """torch.optim.SGD's step, at `rate` times the learning rate.

    With `accumulated`, each gradient is added to that tensor, and the parameter changes only when `apply` is set.
    Without `gradient`, the whole gradient is in `accumulated` already.
    """

    updates = "parameter", "velocity", "accumulated"
    rate: float = 1.0
    normalised: bool = False  # whether the whole gradient is first scaled to a mean square of 1

    def shapes(
        self,
        parameter: Shape,
        velocity: Shape,
        settings: Shape,
        loss: Shape,
        gradient: Shape | None = None,
        accumulated: Shape | None = None,
    ) -> Shapes:
        require({velocity, gradient, accumulated} <= {parameter, None}, "the tensors must have one shape")
        require(settings == (len(SGD_SETTINGS),), f"the settings are {SGD_SETTINGS}")
        return ()
