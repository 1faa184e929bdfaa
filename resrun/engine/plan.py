"""A plan: kernel calls in order, over buffers that have offsets but no addresses yet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Shape
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.kernels.arguments import Arguments
from resrun.kernels.isa import InstructionSet
from resrun.kernels.pointer import ABSENT, Floats, Pointer
from resrun.kernels.sets import KERNEL_SETS, set_of
from resrun.system.counting import ceil_div

FLOAT_BYTES = 4
ALIGNMENT = 64


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


class Storage(Enum):
    """Where a buffer lives."""

    ARENA = "arena"  # from its first use to its last, within one run
    PARAMETER = "parameter"  # one of the model's arrays, found by name
    STREAMED = "streamed"  # looked up each time a step needs it: a parameter in its file, or a caller's array
    CONSTANT = "constant"  # starts as zeros, is written once by set-up, and is shared by every plan of the model


@dataclass(frozen=True)
class Buffer:
    name: str
    count: int
    storage: Storage
    dtype: DType = FLOAT

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size in bytes, padded so that the next buffer is aligned."""
        return aligned(self.size)

    def at(self, block: NDArray[np.uint8], offset: int = 0) -> NDArray[Any]:
        return block[offset : offset + self.size].view(self.dtype)


@dataclass(frozen=True)
class Step:
    """One kernel call. The type of `arguments` names the kernel."""

    layer: str
    arguments: Arguments
    tasks: int
    scratch_bytes: int = 0
    condition: Floats = ABSENT  # a flag that an earlier step writes; this step is skipped if it is 0
    written: frozenset[Buffer] = frozenset()  # those of its buffers that it may change
    dtype: DType = FLOAT  # of the `Activations` arguments; it selects the kernel's float32 or bfloat16 build

    @property
    def kernel_set(self) -> str:
        return set_of(type(self.arguments), self.dtype == BFLOAT16)

    @property
    def kernel(self) -> str:
        return type(self.arguments).__name__.removesuffix("Args") + ("Bf16" if self.dtype == BFLOAT16 else "")

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(buffers_in((self.arguments, self.condition)))

    def bytes_in(self, storage: Storage) -> int:
        return sum(buffer.nbytes for buffer in self.buffers if buffer.storage is storage)


def dtype_of(x: Floats) -> DType:
    return x.buffer.dtype if isinstance(x.buffer, Buffer) else FLOAT


def buffers_in(arguments: Arguments) -> Iterator[Buffer]:
    for field in arguments:
        if isinstance(field, tuple):
            yield from buffers_in(field)
        elif isinstance(field, Pointer) and isinstance(field.buffer, Buffer):
            yield field.buffer


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a plan."""

    buffer: Buffer
    shape: Shape
    channels_last: bool

    def indexed(self, memory: NDArray[Any]) -> NDArray[Any]:
        """A view of the buffer's memory with the tensor's shape, in NCHW index order."""
        if not self.channels_last:
            return memory.reshape(self.shape)
        images, channels, height, width = self.shape
        return memory.reshape(images, height, width, channels).transpose(0, 3, 1, 2)


class PlanSizes(NamedTuple):
    """All that choosing between plans needs to keep of each."""

    kept_bytes: int
    arena_bytes: int
    read_bytes: int
    streamed_bytes: int


@dataclass(frozen=True)
class Plan:
    setup: tuple[Step, ...]  # these write the constants
    steps: tuple[Step, ...]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    offsets: Mapping[Buffer, int]  # in the arena, in bytes
    activation_bytes: int
    threads: int
    isa: InstructionSet

    @cached_property
    def scratch_bytes(self) -> int:
        """The scratch memory of each thread, which follows the activations in the arena."""
        return aligned(max((step.scratch_bytes for step in self.steps), default=0))

    @property
    def arena_bytes(self) -> int:
        return self.activation_bytes + self.threads * self.scratch_bytes

    @cached_property
    def kernel_sets(self) -> list[str]:
        used = {step.kernel_set for step in (*self.setup, *self.steps)}
        return [name for name in KERNEL_SETS if name in used]

    @cached_property
    def kept(self) -> frozenset[Buffer]:
        """What stays in memory between runs: the constants, and parameters that the kernels read as they are."""
        constants = (buffer for step in self.setup for buffer in step.buffers if buffer.storage is Storage.CONSTANT)
        used = (buffer for step in self.steps for buffer in step.buffers)
        return frozenset({*constants, *(b for b in used if b.storage in (Storage.CONSTANT, Storage.PARAMETER))})

    @cached_property
    def kept_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.kept)

    @cached_property
    def read_bytes(self) -> int:
        return self.read_bytes_without(frozenset())

    def read_bytes_without(self, in_place: frozenset[str]) -> int:
        """The most bytes of weights that any one step reads and then drops, not counting those in `in_place`."""
        once = [step.bytes_in(Storage.PARAMETER) for step in self.setup]
        buffers = ([b for b in step.buffers if b.storage is Storage.STREAMED] for step in self.steps)
        streamed = [sum(b.nbytes for b in each if b.name not in in_place) for each in buffers]
        return max([0, *once, *streamed])

    @property
    def sizes(self) -> PlanSizes:
        return PlanSizes(self.kept_bytes, self.arena_bytes, self.read_bytes, self.streamed_bytes)

    @cached_property
    def streamed_bytes(self) -> int:
        return max((step.bytes_in(Storage.STREAMED) for step in self.steps), default=0)
