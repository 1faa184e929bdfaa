"""Threads that survive a fork, ordered parallel work with bounded memory, and signals at safe moments."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class PerProcess(Generic[T]):
    """A value that a forked child makes afresh: it inherits no threads, and perhaps a held lock."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        process = os.getpid()
        return self._values[process] if process in self._values else self._values.setdefault(process, self._make())


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int, ahead: int) -> Generator[R, None, None]:
    """`map` on threads. At most `ahead` items are taken before their results are, so memory stays flat."""
    pool = ThreadPoolExecutor(workers, "resrun")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) >= ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
