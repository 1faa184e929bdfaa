"""What a long job tells whoever is watching. The command draws progress bars from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from resrun.engine.backend import Array
from resrun.engine.partitions import MemoryPlan
from resrun.errors import ImageError
from resrun.evaluation.samples import Samples
from resrun.training.recipe import Recipe


class Observer:
    """This one shows nothing."""

    def planned(self, plan: MemoryPlan) -> None:
        pass

    def unreadable(self, error: ImageError) -> None:
        """An image that training or scoring leaves out."""

    def prepared(self, recipe: Recipe, validation: Samples) -> None:
        """Training is about to start, and will be scored on `validation`."""

    def scored(self, path: str, label: int, logits: Array) -> None:
        pass

    def epoch_started(self, epoch: int, epochs: int) -> None:
        """`epoch` counts from 0."""

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        """Yields `advance(images, loss=None)`."""
        yield lambda images, loss=None: None
