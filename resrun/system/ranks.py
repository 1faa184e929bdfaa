"""The collective operations of a multi-process job, with their trivial forms for a single process.

Rank 0 is the leader: it alone reads lists, logs and writes files. All ranks must make the same calls in one order.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from resrun.system.counting import ceil_div

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
R = TypeVar("R")

# Takes an order from the leader and a stream of files, and gives a result for each file, in turn.
Work = Callable[[Any, Iterable[Any]], Iterable[R]]


class Ranks:
    """The single-process implementation. `cluster.team.Team` overrides it with MPI."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `count` things. Parts differ by one at most, and none is larger than the leader's."""
        return range(ceil_div(count * self.rank, self.size), ceil_div(count * (self.rank + 1), self.size))

    def together(self) -> AbstractContextManager[None]:
        """A block that all ranks leave in the same way: an error or an interrupt on one is raised on all."""
        return nullcontext()

    def gather(self, value: T) -> list[T]:
        """All-gather: every rank's value, on every rank."""
        return [value]

    def unlike_the_leader(self, value: Callable[[], object]) -> str | None:
        """The name of the first rank whose value is not the leader's. A single process never computes it."""
        return None

    def lead(self, task: Callable[[], T], work: Work[Any] | None = None) -> T:
        """Run `task` on the leader, and give every rank its result. The others do `work` for its calls of `map`."""
        return task()

    def map(self, work: Work[R], order: object, files: Iterable[Any], threads: int) -> Iterable[R]:
        """`work(order, files)`, in order. Inside a `lead` that was given `work`, the ranks split the files."""
        return work(order, files)

    def max_buffered_results(self, threads: int) -> int:
        """About how many of the other ranks' results `map` may buffer to keep them in order."""
        return 0

    def all_reducing(self, buckets: Sequence["NDArray[Any]"]) -> AbstractContextManager[Callable[[int], None]]:
        """All-reduce: when the block ends, each bucket holds its sum over the ranks. It starts on all ranks or on none.

        It yields `send(count)`, which starts reducing the first `count` buckets in the background.
        """
        return nullcontext(lambda count: None)

    def align(self, tensors: Mapping[str, "NDArray[Any]"]) -> int:
        """Broadcast rank 0's tensors, in place. Returns how many of them differed between ranks."""
        return 0


ALONE = Ranks()
OTHER_MODEL = "every rank must have the same model, but the weights are not those of rank 0"
