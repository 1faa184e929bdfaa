"""Timed events, and writing them in Chrome's trace format."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, TextIO


class Trace(Protocol):
    """Records when each piece of work starts and ends."""

    layers: bool  # whether to record each layer, too

    def span(self, name: str, category: str, **details: object) -> AbstractContextManager[None]: ...


class ChromeTrace:
    """For chrome://tracing or Perfetto. Writes each event as it ends, so that a long run holds none in memory."""

    def __init__(self, file: TextIO, *, layers: bool) -> None:
        self.layers = layers
        self._file, self._lock, self._closed = file, threading.Lock(), False
        process = {"name": "process_name", "ph": "M", "pid": os.getpid(), "args": {"name": "resrun"}}
        file.write("[" + json.dumps(process))

    @contextmanager
    def span(self, name: str, category: str, **details: object) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        times = {"ts": start / 1e3, "dur": (time.perf_counter_ns() - start) / 1e3}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        event = json.dumps({"name": name, "cat": category, "ph": "X", **times, **place, "args": details})
        with self._lock:
            if not self._closed:
                self._file.write(f",\n{event}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._file.write("]\n")


def span(trace: Trace | None, name: str, category: str, **details: object) -> AbstractContextManager[None]:
    return trace.span(name, category, **details) if trace else nullcontext()
