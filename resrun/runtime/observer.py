"""What a long job tells whoever is watching. The commands draw progress bars from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resrun.engine.partitions import MemoryPlan


class Observer:
    """This one shows nothing."""

    def planned(self, plan: "MemoryPlan") -> None:
        pass

    def announce(self, line: str) -> None:
        """A result that is not in a file."""

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        """Yields `advance(images, loss=None)`. A job's only task needs no name."""
        yield lambda images, loss=None: None
