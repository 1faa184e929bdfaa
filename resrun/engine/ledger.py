"""Sharing one model's memory between the threads that call it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from resrun.engine.plan import Plan
from resrun.engine.workspace import Workspace


class Ledger:
    """Lends memory out of `total` bytes. Idle workspaces are cached for later runs until their memory is needed."""

    def __init__(self, total: int, max_idle: int) -> None:
        self.total = total
        self.kept = 0  # bytes that stay between runs
        self._lent = 0
        self._idle: list[Workspace] = []
        self._most_idle = max_idle
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self, size: int, plan: Plan | None = None) -> Iterator[list[Workspace]]:
        """Wait until `size` bytes are free, or until nothing else is lent, and hold them.

        Yields a list with an idle workspace of `plan`, if there is one. Workspaces left in the list are cached.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._lent or self.kept + self._lent + size <= self.total)
            held = [workspace for workspace in self._idle if workspace.plan is plan][-1:]
            self._idle = [workspace for workspace in self._idle if workspace not in held][-self._most_idle :]
            self._lent += size
            while self._idle and self.kept + self._lent + sum(w.plan.arena_bytes for w in self._idle) > self.total:
                del self._idle[0]
        try:
            yield held
        finally:
            with self._changed:
                self._lent -= size
                self._idle += held
                self._changed.notify_all()

    @contextmanager
    def reserve(self, size: int) -> Iterator[int]:
        """Reduce `total` by `size` bytes during this block. Yields the reduced total."""
        with self._changed:
            self.total -= size
        try:
            yield self.total
        finally:
            with self._changed:
                self.total += size
                self._changed.notify_all()

    def drop_idle(self) -> None:
        with self._changed:
            self._idle.clear()
