"""Steps bound to real addresses, and the threads that run them."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import cache
from itertools import accumulate, product
from typing import Any, cast, get_type_hints

import numpy as np
from numpy.typing import NDArray

from resrun.engine.plan import ALIGNMENT, Buffer, Step
from resrun.engine.trace import Trace
from resrun.kernels.library import Library
from resrun.kernels.pointer import ABSENT, Pointer
from resrun.kernels.tickets import COUNTER_WORDS, STEP_WORDS, STOPPED

Memory = NDArray[Any]

# ctypes releases the GIL during a call.
_Runner = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 7)
if sys.platform == "win32":
    _WAITS, _SLEEP_UNIT = (ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep), 1000
else:
    _WAITS, _SLEEP_UNIT = (ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep), 1
_SHARED = 0, *(ctypes.cast(function, ctypes.c_void_p).value for function in _WAITS), _SLEEP_UNIT
TASKS_BETWEEN_SIGNALS = 32
ALL_TASKS = 1 << 62
MAX_OVERLAPPED = 12  # steps that may run at once


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` bytes of zeros that start on a cache line. NumPy asks for huge pages for large arrays."""
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class Program:
    """Steps whose buffers have addresses. It keeps their memory alive. Only one caller at a time may run it."""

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
        kernels = {library.name: library.addresses for library in libraries}
        self._words = [np.fromiter(_encode(step.arguments, addresses), np.int64) for step in steps]
        afters = prerequisites(steps, addresses) if len(scratch) > 1 else range(len(steps))
        self._table = np.zeros((len(steps), STEP_WORDS), np.int64)
        for index, (step, words, after) in enumerate(zip(steps, self._words, afters, strict=True)):
            kernel, condition = kernels[step.kernel_set][type(step.arguments)], _address(step.condition, addresses)
            self._table[index] = kernel, words.ctypes.data, step.tasks, after, condition
        self._tasks_before = list(accumulate((step.tasks for step in steps), initial=0))
        self._runner = _Runner(libraries[0].runner)

    def run(self, helpers: Executor, trace: Trace | None = None) -> None:
        """Run the steps on this thread, and on one thread of `helpers` for each extra scratch area."""
        if trace is None:
            self._run_steps(helpers, 0, len(self._steps))
            return
        for index, step in enumerate(self._steps):
            if step.condition is ABSENT or self._memory[cast(Buffer, step.condition.buffer)][step.condition.index]:
                with trace.span(step.layer, "layer", kernel=step.kernel):
                    self._run_steps(helpers, index, index + 1)

    def _run_steps(self, helpers: Executor, first: int, end: int) -> None:
        """Run steps `first` to `end`. The main thread returns to Python now and then, so that it sees Ctrl-C."""
        counters, shared = allocate(8 * COUNTER_WORDS * end), np.array(_SHARED, np.int64)
        # A cancelled job stays queued until its thread wakes. This list is cleared, so the job holds no weights.
        in_use = [(self._runner, self._table, self._scratch)]

        def work(thread: int, max_tasks: int) -> None:
            ((runner, table, scratch),), place = in_use, np.array([first, first, thread % 2], np.int64)
            pointers = [array.ctypes.data for array in (counters, shared, place, scratch[thread])]
            while runner(table.ctypes.data, end, *pointers, max_tasks):
                pass

        joined = []
        try:
            for thread in range(1, min(len(self._scratch), self._tasks_before[end] - self._tasks_before[first])):
                joined.append(helpers.submit(work, thread, ALL_TASKS))
            work(0, TASKS_BETWEEN_SIGNALS if threading.current_thread() is threading.main_thread() else ALL_TASKS)
        finally:
            shared[STOPPED] = 1  # after an interrupt, helpers finish their current task and take no more
            for helper in joined:
                if not helper.cancel():
                    helper.result()
            in_use.clear()


def prerequisites(steps: Sequence[Step], addresses: Mapping[Buffer, int]) -> Iterator[int]:
    """For each step, how many leading steps must finish first: all up to the last whose memory conflicts with it."""
    spans = [[(addresses[b], addresses[b] + b.size, b in step.written) for b in step.buffers] for step in steps]

    def clash(one: int, other: int) -> bool:
        pairs = product(spans[one], spans[other])
        return any((a[2] or b[2]) and a[0] < b[1] and b[0] < a[1] for a, b in pairs)

    for index in range(len(steps)):
        least = max(0, index - MAX_OVERLAPPED)
        yield next((after for after in range(index, least, -1) if clash(index, after - 1)), least)


@cache
def _field_types(arguments: type) -> tuple[object, ...]:
    return tuple(get_type_hints(arguments).values())


def _address(pointer: Pointer[Any], addresses: dict[Any, int]) -> int:
    buffer = cast(Buffer | None, pointer.buffer)
    return 0 if buffer is None else addresses[buffer] + pointer.index * buffer.dtype.itemsize


def _encode(arguments: Any, addresses: dict[Any, int]) -> Iterator[int]:
    """Flatten a kernel's arguments to one 64-bit word per field, as `kernels.intrinsics.entry` decodes them."""
    for value, declared in zip(arguments, _field_types(type(arguments)), strict=True):  # type: ignore[arg-type]
        if isinstance(value, Pointer):
            yield _address(value, addresses)
        elif isinstance(value, tuple):
            yield from _encode(value, addresses)
        elif declared is float:
            yield struct.unpack("q", struct.pack("d", value))[0]
        else:
            yield value
