"""The ops that a network is made of, with their shape rules.

Shapes are PyTorch's: (N, C, H, W) for images. An op's roles are the names of its inputs, which are the parameters of
its `shapes` method. Kernels check no bounds, so these rules are what keeps them safe.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from resrun.errors import ShapeError

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]
Pair = tuple[int, int]
ActivationName = Literal["relu", "relu6", "hardswish", "silu", "gelu"]

MAX_WINDOW = 1 << 16  # far above any real layer, and keeps offsets inside 64 bits
MAX_PHASES = 4096  # of a transposed convolution's stride; each is planned as a convolution of its own


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ShapeError(rule)


@dataclass(frozen=True)
class Window:
    """How a filter slides over an image. Pairs are (height, width); padding is (top, left, bottom, right).

    `same` replaces the padding by what gives ceil(size / stride) outputs, with an odd pixel at the upper or the
    lower end. `ceil` is PyTorch's ceil_mode: a last window may hang over the padding, if it starts in the image.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    same: Literal["upper", "lower"] | None = None
    ceil: bool = False

    def __post_init__(self) -> None:
        require(self.same in (None, "upper", "lower"), f"same must be 'upper' or 'lower', not {self.same!r}")
        for name, count, least in ("kernel", 2, 1), ("stride", 2, 1), ("padding", 4, 0), ("dilation", 2, 1):
            values = getattr(self, name)
            require(
                len(values) == count and all(type(value) is int and least <= value <= MAX_WINDOW for value in values),
                f"{name} must be {count} integers from {least} to {MAX_WINDOW}, not {values}",
            )

    @classmethod
    def square(cls, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1) -> "Window":
        return cls((kernel, kernel), (stride, stride), (padding, padding, padding, padding), (dilation, dilation))

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def sides(self, x: Shape) -> tuple[int, int, int, int]:
        """The padding that an input of this shape gets."""
        if self.same is None:
            return self.padding
        down, across = (max(0, self.reach(axis) - 1 - (x[2 + axis] - 1) % self.stride[axis]) for axis in (0, 1))
        top, left = ((total + (self.same == "lower")) // 2 for total in (down, across))
        return top, left, down - top, across - left

    def output_size(self, x: Shape) -> Pair:
        require(len(x) == 4, "the input must be (N, C, H, W)")
        sizes, sides = [], self.sides(x)
        for axis, stride in enumerate(self.stride):
            padded, reach = x[2 + axis] + sides[axis] + sides[2 + axis], self.reach(axis)
            last = (padded - reach + self.ceil * (stride - 1)) // stride
            require(last >= 0, f"the kernel reaches over {reach} pixels, but the padded input has {padded}")
            sizes.append(last + (not self.ceil or last * stride < x[2 + axis] + sides[axis]))
        return sizes[0], sizes[1]


@dataclass(frozen=True)
class Op:
    """One kind of computation and its settings. It holds no tensors."""

    shapes: ClassVar[Callable[..., Shapes]]
    """Input shapes by role -> output shapes. Raises ShapeError with the rule that was broken."""


@dataclass(frozen=True, kw_only=True)
class Fusable(Op):
    """An op with an epilogue, `activation(result * scale + bias + residual)`, of which each term is optional."""

    activation: ActivationName | None = None

    @staticmethod
    def _finish(y: Shape, scale: Shape | None, bias: Shape | None, residual: Shape | None) -> Shapes:
        require(scale in (None, y[1:2]), f"the scale must have one value for each of the {y[1]} channels")
        require(bias in (None, y[1:2]), f"the bias must have one value for each of the {y[1]} channels")
        require(residual in (None, y), f"the residual must have the result's shape, {y}")
        return (y,)


class Product:
    """Marks an op whose work is to multiply its input by a weight."""


@dataclass(frozen=True)
class Conv(Fusable, Product):
    """A 1x1 convolution's weight may be a matrix, as that of a linear layer on each pixel is."""

    window: Window
    groups: int = 1

    def shapes(
        self,
        x: Shape,
        weight: Shape,
        scale: Shape | None = None,
        bias: Shape | None = None,
        residual: Shape | None = None,
    ) -> Shapes:
        size = self.window.output_size(x)
        require(not self.window.ceil, "only pooling has a ceil mode")
        require(type(self.groups) is int and self.groups >= 1, "groups must be a positive integer")
        kernel = (1, 1) if len(weight) == 2 and self.groups == 1 else weight[2:]
        require(kernel == self.window.kernel, f"the weight must be (out, in / groups, *{self.window.kernel})")
        require(weight[0] % self.groups == 0, f"the {weight[0]} filters must divide into {self.groups} groups")
        require(x[1] == weight[1] * self.groups, f"the input must have {weight[1] * self.groups} channels")
        return self._finish((x[0], weight[0], *size), scale, bias, residual)


@dataclass(frozen=True)
class ConvTranspose(Fusable, Product):
    """The adjoint of the convolution with this window. `output_padding` adds rows and columns at the far ends."""

    window: Window
    groups: int = 1
    output_padding: Pair = (0, 0)

    def shapes(self, x: Shape, weight: Shape, bias: Shape | None = None, residual: Shape | None = None) -> Shapes:
        w, extra = self.window, self.output_padding
        require(len(x) == 4, "the input must be (N, C, H, W)")
        require(not (w.same or w.ceil), "the padding must be given in pixels")
        require(w.stride[0] * w.stride[1] <= MAX_PHASES, f"the two strides' product must be at most {MAX_PHASES}")
        require(len(extra) == 2 and 0 <= min(extra) <= max(extra) <= MAX_WINDOW, "output_padding must be 2 counts")
        require(type(self.groups) is int and self.groups >= 1, "groups must be a positive integer")
        require(weight[2:] == w.kernel, f"the weight must be (in, out / groups, *{w.kernel})")
        require(x[1] == weight[0], f"the input must have {weight[0]} channels")
        require(x[1] % self.groups == 0, f"the {x[1]} input channels must divide into {self.groups} groups")
        size = [(x[2 + a] - 1) * w.stride[a] + w.reach(a) + extra[a] - w.padding[a] - w.padding[2 + a] for a in (0, 1)]
        require(min(size) > 0, f"the padding leaves an output of {size[0]}x{size[1]} pixels")
        return self._finish((x[0], weight[1] * self.groups, *size), None, bias, residual)


@dataclass(frozen=True)
class Dense(Fusable, Product):
    as_filters: bool = False  # the weight is stored as a 1x1 convolution's, (out, features, 1, 1)

    def weight_shape(self, outputs: int, features: int) -> Shape:
        return (outputs, features, 1, 1) if self.as_filters else (outputs, features)

    def shapes(
        self,
        x: Shape,
        weight: Shape,
        scale: Shape | None = None,
        bias: Shape | None = None,
        residual: Shape | None = None,
    ) -> Shapes:
        is_matrix = len(weight) >= 2 and weight == self.weight_shape(*weight[:2])
        require(len(x) == 2 and is_matrix, "the input must be (N, features) and the weight (out, features)")
        require(x[1] == weight[1], f"the input must have {weight[1]} features")
        return self._finish((x[0], weight[0]), scale, bias, residual)


Weighted = Conv | ConvTranspose | Dense


@dataclass(frozen=True)
class Affine(Fusable):
    """The epilogue alone. BatchNorm, LayerScale, Add and Relu all become this."""

    def shapes(
        self, x: Shape, scale: Shape | None = None, bias: Shape | None = None, residual: Shape | None = None
    ) -> Shapes:
        require_channels(x)
        return self._finish(x, scale, bias, residual)


@dataclass(frozen=True)
class BatchNorm(Op):
    eps: float = 1e-5
    momentum: float = 0.1

    def shapes(self, x: Shape, weight: Shape, bias: Shape, mean: Shape, variance: Shape) -> Shapes:
        require_channels(x)
        require(weight == bias == mean == variance == x[1:2], f"each parameter must have {x[1]} values")
        return (x,)


@dataclass(frozen=True)
class FoldBatchNorm(Op):
    """BatchNorm's parameters as one (scale, bias) per channel. `offset` is a bias that the BatchNorm's input had.

    With only a weight, it folds a LayerScale.
    """

    eps: float

    def shapes(self, weight: Shape, **others: Shape) -> Shapes:
        vector = (math.prod(weight),)
        require(all(shape == vector for shape in others.values()), "the parameters must be vectors of one length")
        return vector, vector


@dataclass(frozen=True)
class Relu(Op):
    def shapes(self, x: Shape) -> Shapes:
        require_channels(x)
        return (x,)


@dataclass(frozen=True)
class Add(Op):
    def shapes(self, x: Shape, other: Shape) -> Shapes:
        require_channels(x)
        require(x == other, "both inputs must have one shape")
        return (x,)


@dataclass(frozen=True)
class Pool(Op):
    window: Window

    def shapes(self, x: Shape) -> Shapes:
        size = self.window.output_size(x)
        require(
            all(pad < self.window.reach(side % 2) for side, pad in enumerate(self.window.padding)),
            "the padding must be smaller than the kernel",
        )
        return ((*x[:2], *size),)


@dataclass(frozen=True)
class MaxPool(Pool):
    pass


@dataclass(frozen=True)
class AvgPool(Pool):
    count_padding: bool = True


@dataclass(frozen=True)
class GlobalAvgPool(Op):
    """(N, C, H, W) -> (N, C)."""

    def shapes(self, x: Shape) -> Shapes:
        require(len(x) == 4, "the input must be (N, C, H, W)")
        return (x[:2],)


@dataclass(frozen=True)
class Softmax(Op):
    def shapes(self, x: Shape) -> Shapes:
        require(len(x) == 2, "the input must be (N, classes)")
        return (x,)


def require_channels(x: Shape) -> None:
    require(len(x) in (2, 4), "the input must be (N, C, H, W) or (N, features)")
