"""What the fast backend and the reference backend have in common."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from resrun.engine.partitions import MemoryPlan
from resrun.engine.trace import Trace
from resrun.errors import UsageError
from resrun.graph.ops import Shape
from resrun.system.pool import Lane

Array = NDArray[np.float32]
NamedTensors = Mapping[str, NDArray[Any]]

BACKENDS = "CPU", "Interpreter"
PRECISIONS = "float32", "bfloat16"


@dataclass(frozen=True)
class Unwritten:
    """An input that `write` puts straight into the backend's own array, in whatever layout that has."""

    shape: Shape
    write: Callable[[Array], None]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        self.write(x := np.empty(self.shape, np.float32))
        return x


Inputs = Mapping[str, Array | Unwritten]


@dataclass(frozen=True)
class Workload:
    """A job of images to run, and the caller's limits on how they are run."""

    image: Shape  # (C, H, W)
    output: str
    count: int
    most_workers: int | None = None
    batch: int | None = None
    bytes_per_image: int = 0  # memory that the caller holds for each image of a running batch
    spare_bytes: int = 0  # the most memory that the caller may need besides
    usual_bytes: int = 0  # how much of `spare_bytes` the caller is likely to use
    work: str = "running this model"  # `work` and `advice` go into a BudgetError's message
    advice: str = "A smaller model, image size or batch size needs less."
    in_memory: bool = False  # whether all the images are in memory already, and the caller waits for the last
    only: bool = False  # whether the process will run no other images


@dataclass(frozen=True)
class Schedule:
    """How a workload shares the cores: `workers` run a batch each, and each splits its layers over `threads`."""

    workers: int = 1
    threads: int = 1
    batch: int = 1
    winograd: bool = True  # faster, but its copies of the weights are four times the size
    streamed: frozenset[str] = frozenset()  # weights that are read from the file for each batch; inputs read in place
    once: bool = False  # there is only one batch, so weights are streamed because caching them gains nothing


@dataclass(frozen=True)
class Footprint:
    """A schedule, and the memory that it needs in bytes."""

    schedule: Schedule = Schedule()
    held: int = 0  # between runs
    passing: int = 0  # in addition, during a run


class Backend(Protocol):
    def best_batch(self, image: Shape) -> int:
        """The batch size that one worker would use, given enough images and enough memory."""

    def schedule(self, load: Workload) -> Schedule:
        """The fastest schedule that fits in memory. Raises BudgetError if none does."""

    def schedule_whole(self, shapes: Mapping[str, Shape], in_place: frozenset[str]) -> Footprint:
        """As `schedule`, for inputs that cannot be split into batches. Inputs in `in_place` are not copied."""

    def memory_plan(self, load: Workload, schedule: Schedule) -> MemoryPlan | None:
        """A description of the schedule's memory use, or None if the backend does not plan memory."""

    def reserve(self, size: int) -> AbstractContextManager[float]:
        """Set `size` bytes aside for the caller during a whole job. Yields the most that `borrow` can then hold."""

    def borrow(self, size: int) -> AbstractContextManager[object]:
        """Hold `size` bytes of the budget for the caller's own use, waiting until they are free."""

    def prepare(self) -> None:
        """Compile and tune the kernels now, on this thread, where Ctrl-C can interrupt it."""

    def lane(self, schedule: Schedule) -> Lane:
        """The thread pool on which the schedule's workers run."""

    def run(
        self, inputs: Inputs, outputs: Sequence[str], schedule: Schedule, trace: Trace | None = None
    ) -> list[Array]:
        """Compute the named values, in PyTorch's layouts. With `trace`, record an event for each layer."""


def backend_name(name: str) -> str:
    for known in BACKENDS:
        if str(name).lower() == known.lower():
            return known
    raise UsageError(f"there is no backend {name!r}: use CPU (the fast kernels) or Interpreter (the NumPy reference)")
