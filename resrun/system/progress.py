"""Signs of life in the log, for work that has no progress bar."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

log = logging.getLogger("resrun")

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30


class ProgressLog:
    """Logs a task's progress every SECONDS_BETWEEN_LINES, so a short task logs nothing."""

    def __init__(self, task: str, unit: str = "images", total: int | None = None, done: int = 0) -> None:
        self._task, self._unit, self._total, self._first, self._done = task, unit, total, done, done
        self._started = self._logged = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        if (now := time.monotonic()) - self._logged >= SECONDS_BETWEEN_LINES:
            self._logged, share = now, f"{self._done:,} {self._unit} so far"
            if self._total and self._done > self._first:
                left = (now - self._started) * (self._total - self._done) / (self._done - self._first)
                share = f"{self._done:,} of {self._total:,} {self._unit}, {timedelta(seconds=round(left))} left"
            log.info("%s: %s", self._task, share)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()
