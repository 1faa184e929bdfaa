"""`Predictor`: images in, results out. Some threads decode while others compute."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import Any, Protocol, TypeVar

import numpy as np

from resrun.data.images import pixel_kernels
from resrun.data.images.loader import ImageSource, load_pixels, source_name
from resrun.data.images.pixel_kernels import Pixels
from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.backend import Array, Backend, Schedule, Unwritten, Workload
from resrun.engine.partitions import MemoryPlan
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.scheduling import BATCH, STREAMING_BATCHES
from resrun.engine.trace import Trace, span
from resrun.errors import BudgetError, ImageError, ModelError, UsageError
from resrun.graph.ops import Shape
from resrun.kernels.isa import current_isa
from resrun.runtime.session import PROBABILITIES, Session
from resrun.system.machine import format_bytes
from resrun.system.pool import ordered_map

LEAST_DECODE_BYTES = 24_000_000  # room for a camera's JPEG without unpacking the weights
USUAL_DECODE_BYTES = 4_000_000  # for each thread, with photos of about a megapixel
BATCHES_AHEAD = 2  # for each worker: one that runs and one that waits

Outcome = tuple[ImageSource, Array | ImageError]
T = TypeVar("T")


class Onlooker(Protocol):
    """Sees each batch that runs in this process, on the worker's thread, in no order."""

    @property
    def value(self) -> str | None:
        """A graph value that it wants to see too."""

    def see(self, images: Sequence[ImageSource], squares: Sequence[Pixels], scores: Array, value: Array | None) -> None:
        """The batch's readable images, their pixels, the predictor's output for them, and `value`."""


@dataclass(frozen=True)
class ImageOptions:
    preprocessing: Preprocessing
    exact_jpeg: bool = False
    batch_size: int | None = None
    most_workers: int | None = None
    trace: Trace | None = None
    result_bytes: int = 0  # the size of each image's result, if it is large enough to matter
    also: str | None = None  # a second graph value, concatenated after the first
    only: bool = False  # whether the process will run no other images
    onlooker: Onlooker | None = None


@dataclass(frozen=True)
class PredictOrder:
    """What rank 0 asks the other ranks to compute."""

    options: ImageOptions
    output: str

    def carry_out(self, session: Session, images: Iterable[ImageSource]) -> Iterator[Outcome]:
        return Predictor(session, self.options, self.output).map_here(images, _keep_value_only)


def with_helpers(session: Session, task: Callable[[], T]) -> T:
    """Run `task` on rank 0, while the other ranks run their share of its images through their own `session`."""
    return session.runtime.ranks.lead(task, lambda order, images: order.carry_out(session, images))


def load_pixel_kernels(session: Session) -> None:
    """Have this process resize and normalise in kernels. Without room to compile them, Pillow and NumPy do it."""
    if session.runtime.backend == "CPU" and not pixel_kernels.are_loaded():
        with suppress(BudgetError):
            pixel_kernels.use(session.budget.libraries(["pixels"], current_isa())[0].addresses)


class NotFiniteError(ModelError):
    """The model's outputs hold NaN or infinity."""


class Predictor:
    """Computes the graph value `output` for each image. The options default to the model's own."""

    def __init__(self, session: Session, options: ImageOptions | None = None, output: str = PROBABILITIES) -> None:
        self.session, self.options = session, options or ImageOptions(session.network.preprocessing)
        self._output, self._threads = output, session.runtime.threads

    def workload(self, count: int) -> Workload:
        if self._output == PROBABILITIES:
            self.session.network.require_classifier()
        size, options = self.options.preprocessing.size, self.options
        # Each image of a batch may be held as floats, and as bytes in this batch and those that wait.
        held = 3 * size * size * (4 + 1 + 2 * BATCHES_AHEAD)
        held += options.result_bytes * (BATCHES_AHEAD + 2)  # batches that wait, the caller's, and its last
        usual = min(count, self._threads) * USUAL_DECODE_BYTES
        limits = options.most_workers, options.batch_size
        spare = max(usual, LEAST_DECODE_BYTES), usual
        return Workload(options.preprocessing.shape, self._output, count, *limits, held, *spare, only=options.only)

    def schedule(self, count: int) -> Schedule:
        return self.session.backend.schedule(self.workload(count))

    def memory_plan(self, count: int) -> MemoryPlan | None:
        return self.session.backend.memory_plan(self.workload(count), self.schedule(count))

    def most_waiting_bytes(self) -> int:
        """An upper bound on the bytes that `map` reserves for queued and running images, for a job of any length."""
        best = self.session.backend.best_batch(self.options.preprocessing.shape)
        count = max(*STREAMING_BATCHES, self._threads * best)
        # Batches are halved until they fit, so a shorter job may stop at nearly twice a long one's.
        batch = min(best, max(BATCH, 2 * self.schedule(count).batch + 1))
        return max(*STREAMING_BATCHES, self._threads * batch) * self.workload(count).bytes_per_image

    def map(self, images: Iterable[ImageSource]) -> Generator[Outcome, None, None]:
        """Yield (image, value or ImageError) in order, in constant memory. Under `with_helpers`, all ranks share it."""
        session, order = self.session, PredictOrder(replace(self.options, trace=None, onlooker=None), self._output)
        backend, ranks = session.backend, session.runtime.ranks
        for image, value in ranks.map(
            lambda _, own: self.map_here(own, _keep_value_only), order, images, self._threads
        ):
            self._check(backend, value)
            yield image, value

    def map_or_raise(self, images: Iterable[ImageSource]) -> Generator[tuple[ImageSource, Array], None, None]:
        with closing(self.map(images)) as outcomes:  # or the error's traceback would hold their share of the budget
            for image, value in outcomes:
                if isinstance(value, ImageError):
                    raise value
                yield image, value

    def run(self, schedule: Schedule, images: Sequence[ImageSource]) -> list[Callable[[], Array]]:
        """One batch, decoded on this thread. For each image, a call that gives its value or raises its own error."""
        backend = self.session.backend
        load_pixel_kernels(self.session)
        with backend.reserve(len(images) * self.workload(1).bytes_per_image) as room:
            batch = [(image, self._decode(backend, room, image)) for image in images]
            outcomes = self._compute(backend, schedule, batch, _keep_value_only)

        def checked(value: Array | ImageError) -> Array:
            self._check(backend, value)
            if isinstance(value, ImageError):
                raise type(value)(value.name, value.cause)  # a copy, or it and its traceback would be a cycle
            return value

        return [partial(checked, value) for _, value in outcomes]

    def _check(self, backend: Backend, value: Array | ImageError) -> None:
        if not self.session.is_current(backend):
            raise UsageError("the model took a training step while it was classifying; start again after the step")
        if not isinstance(value, ImageError) and not np.isfinite(value).all():
            raise NotFiniteError(
                f"{self.session.name} gives outputs that are not finite: its weights are damaged or diverged"
            )

    def pixels(self, images: Iterable[ImageSource]) -> Generator[Pixels | ImageError, None, None]:
        """Yield each image as the uint8 square that the network would see, without running the network."""
        backend, held = self.session.backend, 3 * self.options.preprocessing.size**2 * (self._threads + 2)
        load_pixel_kernels(self.session)
        with backend.reserve(held) as room:
            decode = partial(self._decode, backend, room)
            if self._threads == 1 or length_hint(images) == 1:  # handing over to a thread would only add time
                yield from map(decode, images)
            else:
                yield from ordered_map(decode, images, self._threads, self._threads + 1)

    def inputs(self, images: Iterable[ImageSource]) -> Array:
        """The images as one normalised NCHW batch, fastest from a list. Raises the first ImageError."""
        preprocessing, count = self.options.preprocessing, 0
        x = np.empty((length_hint(images), *preprocessing.shape), np.float32)
        with closing(self.pixels(images)) as squares:
            for count, pixels in enumerate(squares, 1):
                if isinstance(pixels, ImageError):
                    raise pixels
                if count > len(x):
                    x.resize((count + count // 4, *preprocessing.shape), refcheck=False)
                preprocessing.normalize_into(x[count - 1 : count], [pixels])
        x.resize((count, *preprocessing.shape), refcheck=False)
        return x

    def map_here(
        self, images: Iterable[ImageSource], keep: Callable[[Pixels, Array], T]
    ) -> Iterator[tuple[ImageSource, T | ImageError]]:
        """As `map`, in this process only and unchecked, but each result is `keep(pixels, value)`."""
        backend, images = self.session.backend, iter(images)
        # Enough to tell a short job, whose threads must share each image, from a long one.
        batch = self.options.batch_size or backend.best_batch(self.options.preprocessing.shape)
        if not (first := list(islice(images, max(*STREAMING_BATCHES, self._threads * batch)))):
            return
        load = self.workload(len(first))
        schedule = backend.schedule(load)
        backend.prepare()
        load_pixel_kernels(self.session)
        ahead = BATCHES_AHEAD * schedule.workers
        with backend.reserve(schedule.workers * schedule.batch * load.bytes_per_image) as room:
            decode = partial(self._decode, backend, room)
            decoded = ordered_map(lambda i: (i, decode(i)), chain(first, images), self._threads, ahead * schedule.batch)
            batches = iter(lambda: list(islice(decoded, schedule.batch)), [])
            done = ordered_map(
                lambda batch: self._compute(backend, schedule, batch, keep), batches, schedule.workers, ahead
            )
            with closing(decoded), closing(done):
                yield from chain.from_iterable(done)

    def _decode(self, backend: Backend, room: float, image: ImageSource) -> Pixels | ImageError:
        def borrow(size: int) -> AbstractContextManager[object]:
            if size > room:
                raise BudgetError(f"the budget leaves {format_bytes(room)}")
            return backend.borrow(size)

        options = self.options
        with span(options.trace, "decode", "image", path=source_name(image)):
            try:
                return load_pixels(image, options.preprocessing, fast_jpeg=not options.exact_jpeg, reserve=borrow)
            except ImageError as error:
                return type(error)(error.name, error.cause)  # without the traceback, which holds the pixels

    def _input_batch(self, squares: list[Pixels]) -> Array | Unwritten:
        preprocessing = self.options.preprocessing
        preprocessing.require_pictures()
        return Unwritten((len(squares), *preprocessing.shape), partial(preprocessing.normalize_into, pixels=squares))

    def _compute(
        self,
        backend: Backend,
        schedule: Schedule,
        batch: list[tuple[ImageSource, Pixels | ImageError]],
        keep: Callable[[Pixels, Array], T],
    ) -> list[tuple[ImageSource, T | ImageError]]:
        good = [pixels for _, pixels in batch if not isinstance(pixels, ImageError)]
        rows: Iterator[Array] = iter(())
        if good:
            trace, also, onlooker = self.options.trace, self.options.also, self.options.onlooker
            with span(trace, "infer", "batch", images=len(good)):
                inputs = {self.session.network.graph.inputs[0]: self._input_batch(good)}
                outputs = [self._output, *filter(None, [also, onlooker.value if onlooker else None])]
                first, *more = backend.run(inputs, outputs, schedule, trace if trace and trace.layers else None)
                rows = iter(np.hstack([first, more[0].reshape(len(good), -1)]) if also else first)
            if onlooker:
                images = [image for image, pixels in batch if not isinstance(pixels, ImageError)]
                onlooker.see(images, good, first, more[-1] if onlooker.value else None)
        return [
            (image, pixels if isinstance(pixels, ImageError) else keep(pixels, next(rows))) for image, pixels in batch
        ]


class ArrayPredictor(Predictor):
    """A Predictor of logits for already normalised (C, H, W) arrays of one shape. Only `run` is supported."""

    def __init__(self, session: Session, shape: Shape) -> None:
        super().__init__(session, output=session.network.graph.outputs[0])
        self._shape = shape

    def workload(self, count: int) -> Workload:
        return Workload(self._shape, self._output, count, bytes_per_image=FLOAT_BYTES * math.prod(self._shape))

    def _decode(self, backend: Backend, room: float, image: Any) -> Any:
        return image

    def _input_batch(self, squares: list[Any]) -> Array:
        return np.stack(squares)


def _keep_value_only(pixels: Pixels, value: Array) -> Array:
    return value
