"""Handing each image's result, in input order, to all that act on it."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Generic, TypeVar

from resrun.models.results import Result
from resrun.runtime.observer import Observer
from resrun.system.progress import ProgressLog
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

R = TypeVar("R", bound=Result)


class Sink(Generic[R]):
    """Something that acts on results. An image's number is its place among the inputs, from 0."""

    def recall(self, number: int, result: Result) -> None:
        """Take the result of an image done before `--resume`, with only its best prediction. Precedes `take`."""

    def opened(self) -> AbstractContextManager[object]:
        """Entered once the first result has come, so that a run that cannot start replaces nothing."""
        return nullcontext()

    def take(self, number: int, result: R) -> None:
        raise NotImplementedError


class Delivery(Generic[R]):
    """Hands each image's result to the sinks in turn. A sink that cannot `recall` must precede the output's.

    `count` is 0 if it is unknown. `carry_on` says how to continue an interrupted output.
    """

    def __init__(
        self, sinks: Sequence[Sink[R]], count: int, observer: Observer, carry_on: str = "Give --resume"
    ) -> None:
        self._sinks, self._count, self._observer, self._carry_on = sinks, count, observer, carry_on
        self.done = self.failed = 0

    def recall(self, earlier: Iterable[Result]) -> None:
        """Replay the results from before `--resume` to the sinks, and count them as done."""
        for result in ProgressLog("checking what was done").over(earlier):
            for sink in self._sinks:
                sink.recall(self.done, result)
            self._tally(result)
        if self.done:
            log.info("Resuming after %s.", counted(self.done, "image"))

    def deliver(self, results: Iterator[R], did: str, output: Path | None) -> None:
        """Open the sinks, give them each remaining result, and log a summary that starts with the verb `did`."""
        start = time.perf_counter()
        first = list(islice(results, 1))
        try:
            with ExitStack() as stack:
                for sink in self._sinks:
                    stack.enter_context(sink.opened())
                advance = stack.enter_context(self._observer.working("", self._count, self.done))
                for result in chain(first, results):
                    for sink in self._sinks:
                        sink.take(self.done, result)
                    self._tally(result)
                    advance(1)
        except KeyboardInterrupt:
            advice = f" {self._carry_on} to carry on." if output and output.is_file() else ""
            share = f"{self.done:,} of {self._count:,} images" if self._count else counted(self.done, "image")
            log.warning("Interrupted after %s.%s", share, advice)
            raise
        summary = f"{did} {self.done - self.failed:,} of {self.done:,} in {time.perf_counter() - start:.1f} s"
        if self.done > 1 or output:
            log.info("%s%s.", summary, f", into {output}" if output else "")

    def _tally(self, result: Result) -> None:
        self.done += 1
        if result.error is not None:
            self.failed += 1
            log.error("%s", printable(f"{result.path}: {result.error}"))
