"""Progress bars and Glow's epoch line, for the commands that train and score."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from resrun.cli import console, partitions
from resrun.engine.partitions import MemoryPlan
from resrun.runtime.observer import Observer

# The bar spans the whole run, so that the time left is the run's.
_BAR = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"


@dataclass
class Watcher(Observer):
    log_partition: bool | None = None
    dump_partition: bool | None = None

    def planned(self, plan: MemoryPlan) -> None:
        partitions.report(plan, self.log_partition, self.dump_partition)

    def epoch_started(self, epoch: int, epochs: int) -> None:
        console.announce(f"Training - epoch #{epoch} from total {epochs}")

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        with console.progress(images, "images", desc=task, initial=done, bar_format=_BAR, smoothing=0.1) as bar:

            def advance(images: int, loss: float | None = None) -> None:
                if loss is not None:
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    console.log.debug("%s: loss so far %.4f", task, loss)
                bar.update(images)

            yield advance
