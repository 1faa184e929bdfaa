"""The ops of ResNet's relatives: gates, normalisation layers, standardised filters and dropout."""

import math
from dataclasses import dataclass

from resrun.graph.graph import Graph
from resrun.graph.ops import Conv, Fusable, GlobalAvgPool, Op, Shape, Shapes, require, require_channels


def _require_per_image(x: Shape, *vectors: Shape | None) -> None:
    require(len(x) == 4, "the input must be (N, C, H, W)")
    require(all(vector in (None, x[:2]) for vector in vectors), f"each image must have {x[1]} values, as (N, C)")


@dataclass(frozen=True)
class Gate(Fusable):
    """An epilogue whose scale and bias are (N, C), as in squeeze-and-excitation."""

    def shapes(
        self, x: Shape, scale: Shape | None = None, bias: Shape | None = None, residual: Shape | None = None
    ) -> Shapes:
        _require_per_image(x, scale, bias)
        return self._finish(x, None, None, residual)


@dataclass(frozen=True)
class GatedConv(Conv):
    """Each image's result is multiplied by its `gate`, of (N, C), just before the residual is added."""

    def shapes(self, gate: Shape, **others: Shape) -> Shapes:  # type: ignore[override]
        (y,) = super().shapes(**others)
        _require_per_image(y, gate)
        require(self.window.kernel == (1, 1) and self.groups == 1, "only a plain 1x1 convolution takes a gate")
        return (y,)


@dataclass(frozen=True)
class PooledProduct(Op):
    """The mean of x * other over each image's pixels."""

    def shapes(self, x: Shape, other: Shape) -> Shapes:
        require(x == other, "both inputs must have one shape")
        return GlobalAvgPool().shapes(x)


@dataclass(frozen=True)
class PooledSpread(Op):
    """The mean of (x - centre) ** 2 over each image's pixels. The centre is a mean, so it gets no gradient."""

    def shapes(self, x: Shape, centre: Shape) -> Shapes:
        _require_per_image(x, centre)
        return (centre,)


@dataclass(frozen=True)
class PooledSquares(Op):
    """The sum of x ** 2 over each image's pixels."""

    def shapes(self, x: Shape) -> Shapes:
        return GlobalAvgPool().shapes(x)


def _require_channel_values(x: Shape, *parameters: Shape) -> None:
    are_vectors = all(math.prod(shape) == max(shape, default=1) == x[1] for shape in parameters)
    require(are_vectors, f"each parameter must have {x[1]} values")


@dataclass(frozen=True)
class LayerNorm(Op):
    """Normalises the channels of each pixel of (N, C, H, W), or of each row of (N, C)."""

    eps: float = 1e-5

    def shapes(self, x: Shape, weight: Shape, bias: Shape) -> Shapes:
        require_channels(x)
        require(weight == bias == x[1:2], f"each parameter must have {x[1]} values")
        return (x,)


@dataclass(frozen=True)
class LayerScale(Op):
    """Multiplies each channel by a learned value. The weight may have extra axes of size 1."""

    def shapes(self, x: Shape, weight: Shape) -> Shapes:
        require_channels(x)
        _require_channel_values(x, weight)
        return (x,)


@dataclass(frozen=True)
class GlobalResponseNorm(Op):
    """ConvNeXt V2's x + bias + weight * x * n / (mean(n) + eps), where n is each channel's L2 norm in an image."""

    eps: float = 1e-6

    def shapes(self, x: Shape, weight: Shape, bias: Shape) -> Shapes:
        _require_per_image(x)
        _require_channel_values(x, weight, bias)
        return (x,)


@dataclass(frozen=True)
class GroupNorm(Op):
    groups: int
    eps: float = 1e-5

    def shapes(self, x: Shape, weight: Shape, bias: Shape) -> Shapes:
        _require_per_image(x)
        require(weight == bias == x[1:2], f"each parameter must have {x[1]} values")
        require(self.groups >= 1 and x[1] % self.groups == 0, f"the channels must divide into {self.groups} groups")
        return (x,)


@dataclass(frozen=True)
class ChannelConv(Op):
    """ECA's 1-D convolution along the channels of (N, C), padded so that the output is (N, C) too."""

    def shapes(self, x: Shape, weight: Shape) -> Shapes:
        require(len(x) == 2, "the input must be (N, C)")
        require(len(weight) == 3 and weight[:2] == (1, 1) and weight[2] % 2 == 1, "the weight must be (1, 1, odd)")
        return (x,)


@dataclass(frozen=True)
class Standardise(Op):
    """Weight standardisation: each filter of a convolution's weight gets a mean of 0 and a variance of 1."""

    eps: float

    def shapes(self, weight: Shape) -> Shapes:
        require(len(weight) == 4, "the weight must have 4 axes")
        return (weight,)


@dataclass(frozen=True)
class Dropout(Op):
    """Zeroes the fraction `share`, only if given `keys`: a seed for each image. `salt` varies the mask by layer."""

    share: float
    salt: int = 0

    @property
    def threshold(self) -> int:
        """A value is dropped if its 32 random bits are below this."""
        return round(self.share * 2**32)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.share) if self.share < 1 else 0.0

    def shapes(self, x: Shape, keys: Shape | None = None) -> Shapes:
        require(len(x) >= 1 and keys in (None, x[:1]), "there must be a key for each image")
        return (x,)


def stored_filters(graph: Graph) -> dict[str, str]:
    """For each convolution by name, its weight before any standardising."""
    raw = {node.output: node.inputs["weight"] for node in graph.nodes if isinstance(node.op, Standardise)}
    weights = {node.name: node.inputs["weight"] for node in graph.nodes if isinstance(node.op, Conv)}
    return {name: raw.get(weight, weight) for name, weight in weights.items()}


def inside_gates(graph: Graph) -> set[str]:
    """The nodes that compute a gate's scale from pooled features. They run on a single pixel, so they cost little."""
    inside = set[str]()
    waiting = [node.inputs["scale"] for node in graph.nodes if isinstance(node.op, Gate) and "scale" in node.inputs]
    while waiting:
        node = graph.producers.get(waiting.pop())
        if node and node.name not in inside and not isinstance(node.op, GlobalAvgPool):
            inside.add(node.name)
            waiting += node.inputs.values()
    return inside
