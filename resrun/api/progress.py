"""A job's progress, as a Python caller sees it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from resrun.errors import UsageError
from resrun.runtime.epoch_table import EpochTable
from resrun.runtime.observer import Observer, ScoredEpoch
from resrun.system.progress import progress_bar
from resrun.training.history import Epoch


class Progress(Observer):
    """Bars and the table of epochs on standard error. They are text, which every notebook shows without widgets."""

    def __init__(self, progress: bool | None, on_epoch: Callable[[Epoch], object] | None = None) -> None:
        if not (on_epoch is None or callable(on_epoch)):
            raise UsageError(f"on_epoch must be a function that takes an Epoch, not {on_epoch!r}")
        is_watched = sys.stderr and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))
        self._shows, self._on_epoch = is_watched if progress is None else progress and sys.stderr, on_epoch
        self._table = EpochTable()

    def working(self, task: str, images: int, done: int = 0) -> AbstractContextManager[Callable[..., Any]]:  # type: ignore[override]
        return (progress_bar if self._shows else super().working)(task, images, done)

    def epoch_scored(self, epoch: ScoredEpoch) -> None:
        super().epoch_scored(epoch)
        for line in self._table.lines(epoch) if self._shows else ():
            print(line, file=sys.stderr, flush=True)
        if self._on_epoch:
            self._on_epoch(epoch.record)
