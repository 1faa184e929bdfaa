"""The process's one thread pool. Each user takes a `Lane` of it, which limits how many threads it keeps busy."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from queue import Queue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_PARTS = 16


class PerProcess(Generic[T]):
    """A lazy value that is made again after a fork, since a child inherits no threads, and perhaps a held lock."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        process = os.getpid()
        return self._values[process] if process in self._values else self._values.setdefault(process, self._make())


class _Pool:
    """A thread pool that grows when no thread is idle. It has no limit, since one task may wait for another.

    ThreadPoolExecutor would not do: Ctrl-C can make it count a thread that is not there, and it takes no work at exit.
    """

    def __init__(self) -> None:
        self._idle: list[Queue[Callable[[], None]]] = []
        self._inboxes: list[Queue[Callable[[], None]]] = []

    def start(self, call: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            self._inboxes.append(inbox := Queue())
            threading.Thread(target=self._serve, args=[inbox], name="resrun", daemon=True).start()
        inbox.put(call)

    def _serve(self, inbox: Queue[Callable[[], None]]) -> None:
        while True:
            try:
                inbox.get()()
            finally:
                inbox.task_done()
            self._idle.append(inbox)

    def finish(self) -> None:
        while busy := [inbox for inbox in self._inboxes if inbox.unfinished_tasks]:
            busy[0].join()


_POOL = PerProcess(_Pool)
atexit.register(lambda: _POOL.get().finish())


@dataclass
class _Backlog:
    calls: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)
    workers: set[object] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Lane(Executor):
    """An executor that starts calls in order, on at most `width` of the pool's threads, and holds none when idle."""

    def __init__(self, width: int) -> None:
        self._width, self._backlog = width, PerProcess(_Backlog)

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        backlog, future = self._backlog.get(), Future[R]()
        with backlog.lock:
            backlog.calls.append((future, partial(function, *arguments, **keywords)))
            if len(backlog.workers) < self._width:
                _POOL.get().start(partial(_drain_backlog, backlog, worker := object()))
                backlog.workers.add(worker)  # last, so that Ctrl-C cannot leave a place taken by no thread
        return future


def _drain_backlog(backlog: _Backlog, worker: object) -> None:
    while True:
        with backlog.lock:
            if not backlog.calls:
                backlog.workers.discard(worker)
                return
            future, call = backlog.calls.popleft()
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


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int | Lane, ahead: int
) -> Generator[R, None, None]:
    """`map` on threads, in order. At most `ahead` items are in flight, so memory stays constant."""
    lane, pending = Lane(workers) if isinstance(workers, int) else workers, deque[Future[R]]()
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


def in_parts(function: Callable[[slice], object], count: int, threads: int) -> None:
    """Call `function` on slices of `count` rows, in parallel. The work is memory-bound, so few threads are used."""
    parts = max(1, min(count, threads, MOST_PARTS))
    rows = [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    deque(ordered_map(function, rows, parts, parts) if parts > 1 else map(function, rows), maxlen=0)
