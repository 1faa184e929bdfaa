"""Sharing one model's memory between the threads that call it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from resrun.engine.plan import Plan
from resrun.engine.workspace import Workspace


class Ledger:
    """Lends bytes out of `total`. Idle workspaces are kept for the next run, until their room is wanted."""

    def __init__(self, total: int, most_idle: int) -> None:
        self.total = total
        self.kept = 0  # bytes that stay between runs
        self._lent = 0
        self._idle: list[Workspace] = []
        self._most_idle = most_idle
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self, size: int, plan: Plan | None = None) -> Iterator[list[Workspace]]:
        """Wait until `size` fits, or else until nothing else is lent.

        The list holds an idle workspace of `plan`, if there is one. What is left in it is kept for later.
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
        """Lend `size` bytes fewer during this block. Yields what is left to lend."""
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
