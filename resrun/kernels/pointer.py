"""Addresses, as the planner and the kernels both write them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Pointer(Generic[T]):
    """In a plan, a place in a buffer that has no address yet. In a kernel, a bare machine pointer."""

    buffer: Hashable
    index: int = 0

    def __add__(self, elements: int) -> "Pointer[T]":
        return self if self.buffer is None else Pointer(self.buffer, self.index + elements)  # absent stays absent

    if TYPE_CHECKING:  # these exist in compiled code only

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __sub__(self, other: "Pointer[T]") -> int: ...


Floats = Pointer[float]  # float32
Ints = Pointer[int]  # int64

ABSENT: Floats = Pointer(None)
