"""What a long job tells whoever is watching. The command draws progress bars from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from resrun.engine.partitions import MemoryPlan


class Observer:
    """This one shows nothing."""

    def planned(self, plan: MemoryPlan) -> None:
        pass

    def epoch_started(self, epoch: int, epochs: int) -> None:
        """`epoch` counts from 0."""

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        """Yields `advance(images, loss=None)`."""
        yield lambda images, loss=None: None
