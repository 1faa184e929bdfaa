"""What a long job tells whoever is watching. The commands draw progress bars from it."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from resrun.engine.partitions import MemoryPlan

log = logging.getLogger("resrun")

T = TypeVar("T")


class ScoredEpoch(NamedTuple):
    """A row of the table of epochs. Epoch 0 is before fine-tuning, and has no training loss."""

    number: float
    epochs: int
    size: int  # of the images that it trained on
    loss: float | None
    images_per_second: float | None
    measure: str  # "top-1" or "mAP"
    score: tuple[float, float] | None  # the loss and the accuracy, unless they would be of training images, unasked
    kept: bool
    record: Any = None  # the history's `Epoch`


class Observer:
    """Receives a job's progress. This base class only logs each epoch."""

    def planned(self, plan: "MemoryPlan") -> None:
        pass

    def epoch_began(self, number: int, epochs: int) -> None:
        """`number` counts from 0."""

    def epoch_scored(self, epoch: ScoredEpoch) -> None:
        facts = [f"loss {epoch.loss:.3f}, {epoch.images_per_second:.1f} images/s"] if epoch.number else []
        if epoch.score:
            facts += [
                f"scored: loss {epoch.score[0]:.3f}, {epoch.measure} {epoch.score[1]:.1%}{' (kept)' * epoch.kept}"
            ]
        if facts:
            log.info("Epochs done: %.4g; %s", epoch.number, "; ".join(facts))

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        """Yields `advance(images, loss=None)`. A job's only task needs no name."""
        yield lambda images, loss=None: None

    def over(self, task: str, items: Iterable[T], images: int) -> Generator[T, None, None]:
        """Yield `items`, advancing the task's progress by one image for each.

        Loop over the call itself: if a variable held it, a traceback would keep the progress bar open.
        """
        with self.working(task, images) as advance:
            for item in items:
                yield item
                advance(1)
