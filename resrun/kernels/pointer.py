"""Pointers, which both the planner and the kernels use."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Pointer(Generic[T]):
    """In a plan, an index into a buffer that has no address yet. In a compiled kernel, a raw pointer."""

    buffer: Hashable
    index: int = 0

    def __add__(self, elements: int) -> "Pointer[T]":
        return self if self.buffer is None else Pointer(self.buffer, self.index + elements)  # absent stays absent

    if TYPE_CHECKING:  # these exist in compiled code only

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __sub__(self, other: "Pointer[T]") -> int: ...


Floats = Pointer[float]  # float32, or 32-bit words of packed int8 or bfloat16 values
Activations = Annotated[Floats, "activations"]  # float32 or bfloat16, whichever the kernel was built for
AnyFloats = Annotated[Floats, "any"]  # float32 or bfloat16, as another argument says; never cast automatically
Ints = Pointer[int]  # int64

ABSENT: Floats = Pointer(None)
