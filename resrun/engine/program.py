"""Steps bound to real addresses, and the threads that run them."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import cache
from itertools import accumulate
from typing import Any, cast, get_type_hints

import numpy as np
from numpy.typing import NDArray

from resrun.engine.plan import ALIGNMENT, Buffer, Step
from resrun.engine.trace import Trace
from resrun.kernels.library import Library
from resrun.kernels.pointer import ABSENT, Pointer
from resrun.kernels.tickets import COUNTER_WORDS, FINISHED, NEXT_TICKET, STEP_WORDS

Memory = NDArray[Any]

# ctypes releases the GIL during a call.
_Runner = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)
if sys.platform == "win32":
    _YIELD_CORE = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD_CORE = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD_CORE, ctypes.c_void_p).value
TASKS_BETWEEN_SIGNALS = 32


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` bytes of zeros that start on a cache line. NumPy asks for huge pages for large arrays."""
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class Program:
    """One caller at a time may run a program. It keeps alive all the memory that it points into."""

    def __init__(
        self,
        steps: Sequence[Step],
        memory: Callable[[Buffer], Memory],
        scratch: Sequence[Memory],
        libraries: Sequence[Library],
    ) -> None:
        self._steps, self._scratch = steps, scratch
        self._memory = {buffer: memory(buffer) for step in steps for buffer in step.buffers}
        for buffer, array in self._memory.items():
            if array.size != buffer.count or array.dtype != buffer.dtype or not array.flags.c_contiguous:
                raise AssertionError(f"{buffer} is bound to {array.dtype} {array.shape}")
        addresses = {buffer: array.ctypes.data for buffer, array in self._memory.items()}
        kernels = {kernel: address for library in libraries for kernel, address in library.addresses.items()}
        self._words = [np.fromiter(_encode(step.arguments, addresses), np.int64) for step in steps]
        self._tickets = [0, *accumulate(step.tasks for step in steps)]
        self._table = np.zeros((len(steps), STEP_WORDS), np.int64)
        for index, (step, words) in enumerate(zip(steps, self._words, strict=True)):
            tickets, gate = self._tickets[index : index + 2], _address(step.gate, addresses)
            self._table[index] = kernels[type(step.arguments)], words.ctypes.data, *tickets, gate
        self._runner = _Runner(libraries[0].runner)

    def run(self, helpers: Executor, trace: Trace | None = None) -> None:
        """Run the steps on this thread, joined by one of `helpers` for each further scratch area."""
        if trace is None:
            self._run_tickets(helpers, 0, self._tickets[-1])
            return
        for index, step in enumerate(self._steps):
            if step.gate is ABSENT or self._memory[cast(Buffer, step.gate.buffer)][step.gate.index]:
                with trace.span(step.layer, "layer", kernel=step.kernel):
                    self._run_tickets(helpers, *self._tickets[index : index + 2])

    def _run_tickets(self, helpers: Executor, first: int, end: int) -> None:
        counters = np.zeros(COUNTER_WORDS, np.int64)
        counters[[NEXT_TICKET, FINISHED]] = first

        # A cancelled helper waits in its queue until that thread next runs, and must not hold streamed weights so long.
        in_use = [self._take_tasks]

        def work(thread: int, most_tasks: int) -> bool:
            (take_tasks,) = in_use
            return take_tasks(counters, end, thread, most_tasks)

        joined = []
        try:
            for thread in range(1, min(len(self._scratch), end - first)):
                joined.append(helpers.submit(work, thread, end))
            while work(0, TASKS_BETWEEN_SIGNALS):
                pass
        finally:
            counters[NEXT_TICKET] = end  # after an interrupt, helpers finish the task in hand and take no more
            for helper in joined:
                if not helper.cancel():
                    helper.result()
            in_use.clear()

    def _take_tasks(self, counters: NDArray[np.int64], end: int, thread: int, most_tasks: int) -> bool:
        table, scratch = self._table.ctypes.data, self._scratch[thread].ctypes.data
        return bool(self._runner(table, counters.ctypes.data, end, scratch, most_tasks, _YIELD_ADDRESS))


@cache
def _field_types(arguments: type) -> tuple[object, ...]:
    return tuple(get_type_hints(arguments).values())


def _address(pointer: Pointer[Any], addresses: dict[Any, int]) -> int:
    buffer = cast(Buffer | None, pointer.buffer)
    return 0 if buffer is None else addresses[buffer] + pointer.index * buffer.dtype.itemsize


def _encode(arguments: Any, addresses: dict[Any, int]) -> Iterator[int]:
    """One 64-bit word per field, as `kernels.intrinsics.entry` reads them."""
    for value, declared in zip(arguments, _field_types(type(arguments)), strict=True):  # type: ignore[arg-type]
        if isinstance(value, Pointer):
            yield _address(value, addresses)
        elif isinstance(value, tuple):
            yield from _encode(value, addresses)
        elif declared is float:
            yield struct.unpack("q", struct.pack("d", value))[0]
        else:
            yield value
