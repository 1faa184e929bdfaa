"""The process's one pool of threads. Each user takes a lane of it, which bounds how many it keeps busy."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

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


# It starts a thread only when none is idle. It has no limit of its own, since work in one lane waits on another's.
_POOL = PerProcess(partial(ThreadPoolExecutor, sys.maxsize, "resrun"))


@dataclass
class _Queue:
    calls: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)
    workers: set[object] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Lane(Executor):
    """Starts calls in order, on at most `width` of the pool's threads. It holds none while it is idle."""

    def __init__(self, width: int) -> None:
        self._width, self._queue = width, PerProcess(_Queue)

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        queue, future = self._queue.get(), Future[R]()
        with queue.lock:
            queue.calls.append((future, partial(function, *arguments, **keywords)))
            if len(queue.workers) < self._width:
                _POOL.get().submit(_work, queue, worker := object())
                queue.workers.add(worker)  # last, so that Ctrl-C cannot leave a place taken by no thread
        return future


def _work(queue: _Queue, worker: object) -> None:
    while True:
        with queue.lock:
            if not queue.calls:
                queue.workers.discard(worker)
                return
            future, call = queue.calls.popleft()
        if future.set_running_or_notify_cancel():
            settle(future, call)
        del future, call  # an error's traceback holds these frames, which must not hold the error in turn


def settle(future: Future[R], call: Callable[[], R]) -> None:
    """Give a running future the call's result, or its error."""
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
        del future


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int, ahead: int) -> Generator[R, None, None]:
    """`map` on threads. At most `ahead` items are taken before their results are, so memory stays flat."""
    lane, pending = Lane(workers), deque[Future[R]]()
    try:
        for item in items:
            pending.append(lane.submit(function, item))
            while pending and (len(pending) >= ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
