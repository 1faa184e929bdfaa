"""What a name in an ONNX graph stands for while the graph is translated."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resrun.errors import ModelError
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Shape

MOST_VALUES = 1 << 34  # in one tensor: 69 GB of floats
MOST_AXES = 32

_PYTORCH_NAME = re.compile(r"(\w{1,50}\.){1,12}[A-Za-z]\w{0,50}")


def checked_shape(shape: Shape) -> Shape:
    if len(shape) > MOST_AXES or min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > MOST_VALUES:
        raise ModelError(f"a tensor of shape {shape[:MOST_AXES]} is beyond all reason")
    return shape


@dataclass(frozen=True)
class Quantization:
    """Per-tensor quantization: the file's integers are value / scale + zero."""

    scale: float
    zero: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Activation:
    """A value that is computed in each run.

    `unshaped` is its source if it is only a reshape, and `channels_first` its NCHW source if it is a transpose to NHWC.
    """

    name: str
    shape: Shape
    unshaped: "Activation | None" = None
    channels_first: "Activation | None" = None
    quantization: Quantization | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.quantization.dtype if self.quantization else FLOAT

    @property
    def is_row(self) -> bool:
        """Whether it is (N, features) with more axes of size 1."""
        return bool(self.unshaped and self.unshaped.shape == (*self.shape[:1], max(self.shape[1:], default=0)))


@dataclass(frozen=True, eq=False)
class Levels:
    """A quantized constant is (integers - zero) * scale."""

    integers: "Constant"
    zero: NDArray[Any]
    scale: NDArray[Any]


class Stored(NamedTuple):
    """A PyTorch tensor's name and shape in the file."""

    name: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that is known at import. It need not be in memory: `fill` writes it into an array of any strides."""

    shape: Shape
    dtype: np.dtype[Any]
    fill: Callable[[NDArray[Any]], None] = field(repr=False)
    levels: Levels | None = None
    stored: Stored | None = None  # the tensor that has these values in this order

    def __post_init__(self) -> None:
        checked_shape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values themselves, since their file may be gone, changed or on another machine."""
        return Constant.of, (self.read(),)

    @classmethod
    def of(cls, values: ArrayLike, shape: Shape | None = None) -> "Constant":
        """`values`, broadcast to `shape`. Floats of any width become float32."""
        array = np.asarray(values)
        dtype = FLOAT if array.dtype.kind == "f" else array.dtype
        return cls(array.shape if shape is None else shape, dtype, lambda out: np.copyto(out, array, "unsafe"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        """A new C-contiguous array."""
        out = np.empty(self.shape, self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            self.fill(out)
        return out

    def reshaped(self, shape: Shape) -> "Constant":
        def fill(out: NDArray[Any]) -> None:
            view = out.reshape(self.shape)
            self.fill(view)
            if not np.may_share_memory(view, out):
                out[...] = view.reshape(shape)

        return Constant(shape, self.dtype, fill, stored=self.stored)

    def as_stored(self) -> "Constant":
        """A value for each channel, in the shape that the file stores it in, or else as a vector."""
        is_vector = self.stored and max(self.stored.shape, default=0) == self.size
        return self.reshaped(self.stored.shape if self.stored and is_vector else (self.size,))

    def named(self, name: str) -> "Constant":
        """This constant, noting `name` if it is one of PyTorch's, such as blocks.0.gamma."""
        return replace(self, stored=Stored(name, self.shape)) if _PYTORCH_NAME.fullmatch(name) else self

    def transposed(self, order: tuple[int, ...]) -> "Constant":
        """A lazy transpose, which is filled in place, so that a large dense layer is never in memory twice."""
        shape = tuple(self.shape[axis] for axis in order)
        stored, back = self.stored if self.size in shape else None, np.argsort(order).tolist()
        return Constant(shape, self.dtype, lambda out: self.fill(out.transpose(back)), stored=stored)


Value = Activation | Constant
