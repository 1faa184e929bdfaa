"""A tensor as PyTorch stores it: an offset, a shape and strides over a storage."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.graph.ops import Shape
from resrun.models.formats.open_file import Damaged
from resrun.models.formats.torch.layouts import Storage
from resrun.models.formats.torch.pickles import TooLarge
from resrun.models.formats.torch.records import CHUNK


@dataclass(frozen=True)
class StorageView:
    """A strided tensor over a storage, with its bounds checked. The offset and strides count elements."""

    storage: Storage
    dtype: np.dtype[Any]
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or min(self.offset, 0, *self.shape, *self.strides) < 0:
            raise Damaged(f"it has the impossible {self._geometry}")
        items = self.storage.size // self.dtype.itemsize
        if 0 not in self.shape and self.offset + self._reach(self.shape) > items:
            raise Damaged(f"its {self._geometry} point outside its storage of {items} values")
        if self.cost > CHUNK and self._overlaps():
            raise TooLarge(f"its {self._geometry} repeat its values over more than {CHUNK:,} bytes")

    @property
    def _geometry(self) -> str:
        return f"shape {self.shape}, strides {self.strides} and offset {self.offset}"

    @property
    def cost(self) -> int:
        """The bytes that reading takes: the tensor's size or its span in the storage, whichever is larger."""
        shape = tuple(max(size, 1) for size in self.shape)  # NumPy refuses huge sizes even beside a 0
        return max(math.prod(shape), self._reach(shape)) * self.dtype.itemsize

    def _reach(self, shape: Shape) -> int:
        """The span in elements, from the first to the last, of a block of this shape."""
        return 1 + sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))

    def _overlaps(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += max(size - 1, 0) * stride
        return False

    def read(self) -> NDArray[Any]:
        tensor = np.empty(self.shape, self.dtype)
        if tensor.size:
            self._fill(tensor, self.offset)
        return tensor.byteswap(inplace=True) if self.storage.big_endian != (sys.byteorder == "big") else tensor

    def _fill(self, out: NDArray[Any], offset: int) -> None:
        """Scattered values are gathered a chunk at a time, so that a slice of a large storage costs little memory."""
        item, record = self.dtype.itemsize, self.storage.record
        start, reach = self.storage.start + offset * item, self._reach(out.shape) * item
        strides = [stride * item if size > 1 else 0 for size, stride in zip(out.shape, self.strides, strict=True)]
        in_order = all(size == 1 or a == b for size, a, b in zip(out.shape, strides, out.strides, strict=True))
        if in_order and out.flags.c_contiguous:
            record.read_into(out.reshape(-1).view(np.uint8).data, start)
        elif reach <= CHUNK:
            record.read_into(memoryview(scattered := bytearray(reach)), start)
            out[...] = np.ndarray(out.shape, self.dtype, scattered, strides=strides)
        else:
            axis = strides.index(max(strides))
            first, second = np.array_split(out, 2, axis)
            self._fill(first, offset)
            self._fill(second, offset + first.shape[axis] * self.strides[axis])
