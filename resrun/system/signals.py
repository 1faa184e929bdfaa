"""Ctrl-C, SIGTERM and SIGHUP, taken at safe moments."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def _temporary_handler(
    signals: Iterable[int], handler: Callable[[int, Any], object], even_if_ignored: bool = False
) -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread()  # no other thread receives signals
    before = {number: signal.getsignal(number) for number in signals if ours}
    kept = [None] if even_if_ignored else [None, signal.SIG_IGN]
    before = {number: earlier for number, earlier in before.items() if earlier not in kept}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block ends."""
    received: list[int] = []
    with _temporary_handler((signal.SIGINT, signal.SIGTERM), lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


def terminate_as_interrupt() -> AbstractContextManager[None]:
    """Let SIGTERM raise KeyboardInterrupt, so that one piece of code saves the work for both."""
    is_noted = isinstance(signal.getsignal(signal.SIGTERM), NotedSignals)
    return _temporary_handler([] if is_noted else [signal.SIGTERM], signal.default_int_handler)


def terminate_as_success() -> AbstractContextManager[None]:
    """Exit with status 0 on SIGTERM, which is how a service normally ends."""
    return _temporary_handler([signal.SIGTERM], lambda *_: sys.exit(0))


@contextmanager
def noting_hangups() -> Iterator[set[int]]:
    """Yield a set that each SIGHUP adds to, under nohup too. Windows has no such signal."""
    received = set[int]()
    signals = [] if sys.platform == "win32" else [signal.SIGHUP]
    with _temporary_handler(signals, lambda number, _: received.add(number), even_if_ignored=True):
        yield received


class NotedSignals:
    """A signal handler that defers KeyboardInterrupt until `check`, and raises it once however many signals come."""

    def __init__(self) -> None:
        self._received = self._answered = self._at_once = False

    def __call__(self, number: int, frame: object) -> None:
        self._received = True
        if self._at_once:
            self.check()

    def check(self) -> None:
        if self._received and not self._answered:
            self.answered()
            raise KeyboardInterrupt

    def answered(self) -> None:
        """Mark the interrupt as handled, so that `check` raises no KeyboardInterrupt from now on."""
        self._answered = True

    @contextmanager
    def raising(self, at_once: bool) -> Iterator[None]:
        """Within the block, a signal raises KeyboardInterrupt immediately if `at_once`, or else waits for `check`."""
        before = self._at_once
        try:
            self._at_once = at_once
            yield
        finally:
            self._at_once = before


@contextmanager
def noting_signals() -> Iterator[NotedSignals]:
    with _temporary_handler((signal.SIGINT, signal.SIGTERM), noted := NotedSignals()):
        yield noted
