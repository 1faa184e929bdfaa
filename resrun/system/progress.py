"""Progress bars, and signs of life in the log for work that has none."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

log = logging.getLogger("resrun")

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30
# A bar spans the whole run, so that the time left is the run's.
_TASK_BAR = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"


@contextmanager
def progress_bar(task: str, images: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar on standard error. Yields `advance(images, loss=None)`. 0 `images` is an unknown number."""
    from tqdm import tqdm

    style: dict[str, Any] = {"bar_format": _TASK_BAR, "smoothing": 0.1} if task and images else {}
    style |= {"dynamic_ncols": True} if sys.stderr.isatty() else {"mininterval": 1}  # a notebook may keep each drawing
    with tqdm(desc=task, total=images or None, initial=done, unit=" images", leave=False, **style) as bar:

        def advance(images: int, loss: float | None = None) -> None:
            if loss is not None:
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update(images)

        yield advance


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
