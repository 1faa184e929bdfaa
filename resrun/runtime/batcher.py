"""`Batcher`: one image from each of many callers, run in shared batches."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from typing import Any, TypeVar

from resrun.engine.backend import Array, Schedule
from resrun.runtime.predictor import Predictor
from resrun.system.pool import Lane, PerProcess, settle

T = TypeVar("T")
Image = TypeVar("Image")


@dataclass(frozen=True)
class _Submission:
    predictor: Predictor
    image: Any  # what its predictor decodes
    finish: Callable[[Any, Array], Any]


Batch = dict[Future[Any], _Submission]


@dataclass
class _Queue:
    waiting: OrderedDict[Future[Any], _Submission] = field(default_factory=OrderedDict)
    images: int = 0  # in running batches
    threads: int = 0  # that those batches hold
    is_scheduled: bool = False  # a dispatch is already scheduled, and will see a new image
    lock: threading.Lock = field(default_factory=threading.Lock)  # over `waiting`, and never held for long
    dispatching: threading.Lock = field(default_factory=threading.Lock)  # over the counts, and held while planning

    def start(self, future: Future[Any]) -> bool:
        """Dequeue `future`, and return whether to run it. This also tells `wait` of a cancelled one."""
        with self.lock:
            was_waiting = self.waiting.pop(future, None) is not None
        return was_waiting and future.set_running_or_notify_cancel()


class Batcher:
    """Dynamic batching with no delay: a free thread takes the queued images, so a lone one starts at once."""

    def __init__(self, threads: int, on_batch: Callable[[int], object] | None = None) -> None:
        self._threads, self._on_batch = threads, on_batch
        self._queue, self._dispatcher, self._workers = PerProcess(_Queue), Lane(1), Lane(2 * threads)

    def submit(self, predictor: Predictor, image: Image, finish: Callable[[Image, Array], T]) -> Future[T]:
        """Queue one image; the future holds `finish(image, value)`. It can be cancelled until its batch starts."""
        queue, future = self._queue.get(), Future[T]()
        future.add_done_callback(queue.start)  # which finds it waiting only if it was cancelled
        with queue.lock:
            queue.waiting[future] = _Submission(predictor, image, finish)
            # With no thread free, the next batch to end will see this image, so the dispatcher can sleep.
            if not queue.is_scheduled and queue.threads < self._threads:
                self._dispatcher.submit(self._dispatch_scheduled, queue)
                queue.is_scheduled = True
        return future

    def _dispatch_scheduled(self, queue: _Queue) -> None:
        with queue.lock:
            queue.is_scheduled = False
        self._dispatch(queue)

    def _dispatch(self, queue: _Queue, ended_images: int = 0, ended_threads: int = 0) -> None:
        """Start batches while threads are free. Each batch calls this again when it ends, to return its threads."""
        with queue.dispatching:
            queue.images -= ended_images
            queue.threads -= ended_threads
            while queue.threads < self._threads:
                with queue.lock:
                    if not (count := len(queue.waiting)):
                        return
                    future, first = next(iter(queue.waiting.items()))
                try:
                    schedule = first.predictor.schedule(count + queue.images)
                    first.predictor.session.backend.prepare()
                except Exception as error:
                    if queue.start(future):
                        future.set_exception(error)
                    continue
                # Where memory allows fewer workers than threads, each still counts for its whole share.
                threads = self._threads // schedule.workers
                if queue.threads + threads > self._threads:
                    return
                if batch := _take_batch(queue, first.predictor, schedule.batch):
                    queue.images += len(batch)
                    queue.threads += threads
                    self._workers.submit(self._run, queue, first.predictor, schedule, batch, threads)

    def _run(self, queue: _Queue, predictor: Predictor, schedule: Schedule, batch: Batch, threads: int) -> None:
        try:
            if self._on_batch:
                self._on_batch(len(batch))
            values = predictor.run(schedule, [each.image for each in batch.values()])
        except Exception as error:
            self._dispatch(queue, len(batch), threads)
            for future in batch:
                future.set_exception(error)
        else:
            self._dispatch(queue, len(batch), threads)  # first, so that callers' callbacks hold up no one else
            for (future, each), value in zip(batch.items(), values, strict=True):
                settle(future, partial(_apply_finish_callback, each, value))
        batch.clear()  # an error's traceback holds this frame, which must not hold the futures in turn
        del future


def _take_batch(queue: _Queue, predictor: Predictor, most: int) -> Batch:
    with queue.lock:
        batch = dict(takewhile(lambda item: item[1].predictor is predictor, islice(queue.waiting.items(), most)))
    return {future: each for future, each in batch.items() if queue.start(future)}


def _apply_finish_callback(submission: _Submission, value: Callable[[], Array]) -> Any:
    return submission.finish(submission.image, value())
