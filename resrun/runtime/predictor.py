"""Images through a network, in order: some threads decode while others compute."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.loader import ImageSource, load_pixels, source_name
from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.backend import Array, Backend, Schedule, Workload
from resrun.engine.partitions import MemoryPlan
from resrun.engine.scheduling import STREAMING_BATCHES
from resrun.engine.trace import Trace, span
from resrun.errors import BudgetError, ImageError
from resrun.system.machine import format_bytes
from resrun.system.pool import ordered_map

LEAST_DECODE_BYTES = 24_000_000  # room for a camera's JPEG without unpacking the weights
USUAL_DECODE_BYTES = 4_000_000  # for each thread, with photos of about a megapixel
BATCHES_AHEAD = 2  # for each worker: one that runs and one that waits

Pixels = NDArray[np.uint8]
Seen = tuple[Pixels, Array]  # the square that the network saw, and the value that it made of that
T = TypeVar("T")


@dataclass(frozen=True)
class ImageOptions:
    preprocessing: Preprocessing
    exact_jpeg: bool = False
    batch_size: int | None = None
    most_workers: int | None = None
    trace: Trace | None = None
    result_bytes: int = 0  # what the caller is given for an image, where that is too large to overlook


class Pipeline:
    """Computes one of a graph's values for each image."""

    def __init__(self, backend: Backend, threads: int, names: tuple[str, str], options: ImageOptions):
        self._backend, self._threads, self._options = backend, threads, options
        self._input, self._output = names

    def job(self, count: int) -> Workload:
        size, options = self._options.preprocessing.size, self._options
        # Each image of a batch is held as floats and stacked, and as bytes in this batch and those that wait.
        held = 3 * size * size * (4 + 1 + 2 * BATCHES_AHEAD)
        held += options.result_bytes * (BATCHES_AHEAD + 2)  # batches that wait, the caller's, and its last
        usual = min(count, self._threads) * USUAL_DECODE_BYTES
        limits = options.most_workers, options.batch_size
        return Workload(
            options.preprocessing.shape, self._output, count, *limits, held, max(usual, LEAST_DECODE_BYTES), usual
        )

    def memory_plan(self, count: int) -> MemoryPlan | None:
        job = self.job(count)
        return self._backend.memory_plan(job, self._backend.schedule(job))

    def run(self, images: Iterable[ImageSource]) -> Iterator[tuple[ImageSource, Array | ImageError]]:
        return self._run(images, lambda pixels, value: value)

    def run_with_pixels(self, images: Iterable[ImageSource]) -> Iterator[tuple[ImageSource, Seen | ImageError]]:
        return self._run(images, lambda pixels, value: (pixels, value))

    def pixels(self, images: Iterable[ImageSource]) -> Iterator[Pixels | ImageError]:
        """The squares that the network would see. It does not run."""
        held = 3 * self._options.preprocessing.size**2 * (self._threads + 2)
        with self._backend.setting_aside(held) as room:
            yield from ordered_map(lambda image: self._decode(image, room), images, self._threads, self._threads + 1)

    def _run(
        self, images: Iterable[ImageSource], keep: Callable[[Pixels, Array], T]
    ) -> Iterator[tuple[ImageSource, T | ImageError]]:
        images = iter(images)
        # Enough to tell a short job, whose threads must share each image, from a long one.
        batch = self._options.batch_size or self._backend.best_batch(self._options.preprocessing.shape)
        first = list(islice(images, max(*STREAMING_BATCHES, self._threads * batch)))
        if not first:
            return
        job = self.job(len(first))
        schedule = self._backend.schedule(job)
        self._backend.prepare()
        held = schedule.workers * schedule.batch * job.bytes_per_image
        with self._backend.setting_aside(held) as room:
            yield from self._overlapped(chain(first, images), schedule, room, keep)

    def _overlapped(
        self, images: Iterable[ImageSource], schedule: Schedule, room: float, keep: Callable[[Pixels, Array], T]
    ) -> Iterator[tuple[ImageSource, T | ImageError]]:
        ahead = BATCHES_AHEAD * schedule.workers
        decoded = ordered_map(lambda i: (i, self._decode(i, room)), images, self._threads, ahead * schedule.batch)
        batches = iter(lambda: list(islice(decoded, schedule.batch)), [])
        done = ordered_map(lambda batch: self._compute(batch, schedule, keep), batches, schedule.workers, ahead)
        with closing(decoded), closing(done):
            yield from chain.from_iterable(done)

    def _decode(self, image: ImageSource, room: float) -> Pixels | ImageError:
        def reserve(size: int) -> AbstractContextManager[object]:
            if size > room:
                raise BudgetError(f"the budget leaves {format_bytes(room)}")
            return self._backend.reserve(size)

        options = self._options
        with span(options.trace, "decode", "image", path=source_name(image)):
            try:
                return load_pixels(image, options.preprocessing, fast_jpeg=not options.exact_jpeg, reserve=reserve)
            except ImageError as error:
                return type(error)(error.name, error.cause)  # without the traceback, which holds the pixels

    def _compute(
        self,
        batch: list[tuple[ImageSource, Pixels | ImageError]],
        schedule: Schedule,
        keep: Callable[[Pixels, Array], T],
    ) -> list[tuple[ImageSource, T | ImageError]]:
        good = [pixels for _, pixels in batch if not isinstance(pixels, ImageError)]
        rows: Iterator[Array] = iter(())
        if good:
            trace = self._options.trace
            with span(trace, "infer", "batch", images=len(good)):
                inputs = {self._input: self._options.preprocessing.normalize(np.stack(good))}
                rows = iter(
                    self._backend.run(inputs, [self._output], schedule, trace if trace and trace.layers else None)[0]
                )
        return [
            (image, pixels if isinstance(pixels, ImageError) else keep(pixels, next(rows))) for image, pixels in batch
        ]
