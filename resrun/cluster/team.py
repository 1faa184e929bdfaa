"""The collective operations of `Ranks` (all-gather, all-reduce, broadcast and a distributed map) over MPI."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from mpi4py import MPI
from numpy.typing import NDArray

from resrun.cluster import work_queue
from resrun.cluster.channel import Channel
from resrun.cluster.mailbox import wait
from resrun.system.checksums import checksums
from resrun.system.pool import Lane
from resrun.system.ranks import Ranks, Work
from resrun.system.signals import NotedSignals

T = TypeVar("T")
R = TypeVar("R")

# MPI advances a transfer only while it is polled, and a transfer needs several polls.
TRANSFER_SLEEP = 0.001


@dataclass(frozen=True)
class _Order:
    content: object


class Team(Ranks):
    """MPI's collectives cannot be cancelled, so each follows a `gather`, which raises on all ranks or on none."""

    def __init__(self, comm: MPI.Intracomm, hosts: Sequence[str], signals: NotedSignals) -> None:
        self.rank, self.size, self._comm, self._signals = comm.rank, comm.size, comm, signals
        self.names = [f"rank {rank} on {host}" for rank, host in enumerate(hosts)]
        self._channel = Channel(comm, signals, self.names[self.rank])
        self._transfers = Lane(1)
        self._has_helpers = False
        self._dispatcher: work_queue.Dispatcher[Any] | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        self._gather(None)
        try:
            yield
            self.gather(None)
        except MPI.Exception:
            raise
        except BaseException as error:
            agreed = self._channel.agree_on(error)
            if isinstance(agreed, KeyboardInterrupt):
                self._signals.answered()
            raise agreed from agreed.__cause__

    def gather(self, value: T) -> list[T]:
        self._signals.check()
        return self._gather(value)

    def _gather(self, value: T) -> list[T]:
        if not self.leads:
            self._channel.send(0, value)
            return cast(list[T], self._channel.receive()[1])
        others = dict(self._channel.receive() for _ in self._channel.peers)
        return self._broadcast([value, *(others[rank] for rank in self._channel.peers)])

    def _broadcast(self, value: T) -> T:
        self._channel.send_to_peers(value)
        self._channel.flush()
        return value

    def unlike_the_leader(self, value: Callable[[], object]) -> str | None:
        values = self.gather(value())
        return next((name for name, each in zip(self.names, values, strict=True) if each != values[0]), None)

    def lead(self, task: Callable[[], T], work: Work[Any] | None = None) -> T:
        """Run `task` on rank 0 and broadcast its result. Meanwhile the other ranks run `work` for its `map` calls."""
        self._signals.check()
        if not self.leads:
            while isinstance(message := self._channel.receive()[1], _Order):
                assert work
                work_queue.serve(self._channel, partial(work, message.content))
            return cast(T, message)
        self._has_helpers = work is not None
        try:
            with self._signals.raising(True):
                result = task()
            if self._dispatcher:
                self._dispatcher.abandon()
        finally:
            self._has_helpers, self._dispatcher = False, None
        return self._broadcast(result)

    def map(self, work: Work[R], order: object, files: Iterable[Any], threads: int) -> Iterator[R]:
        if not self._has_helpers or (self._dispatcher and not self._dispatcher.is_done):
            yield from work(order, files)
            return
        self._channel.send_to_peers(_Order(order))
        self._dispatcher = work_queue.Dispatcher(self._channel, files, threads)
        yield from self._dispatcher.results(partial(work, order))

    def max_buffered_results(self, threads: int) -> int:
        """About how many images' results rank 0 may hold in `map`, so as to yield them in input order."""
        return work_queue.max_buffered_results(self.size, threads) if self.leads else 0

    @contextmanager
    def all_reducing(self, buckets: Sequence[NDArray[Any]]) -> Iterator[Callable[[int], None]]:
        sums: list[Future[bool]] = []

        def add_up(bucket: NDArray[Any]) -> bool:
            return wait(self._comm.Iallreduce(MPI.IN_PLACE, bucket).Test, TRANSFER_SLEEP)

        def send(count: int) -> None:
            sums.extend([self._transfers.submit(add_up, bucket) for bucket in buckets[len(sums) : count]])

        self.gather(None)
        try:
            yield send
        finally:  # after an error too, as the other ranks are waiting for these
            send(len(buckets))
            for each in sums:
                each.result()

    def align(self, tensors: Mapping[str, NDArray[Any]]) -> int:
        """Broadcast, in place, those of rank 0's tensors whose checksums differ on any rank. Returns their number."""
        own = checksums(tensors)
        leaders = self.lead(lambda: own)
        differing = sorted(set().union(*self.gather({name for name in own if own[name] != leaders[name]})))
        for name in differing:
            wait(self._comm.Ibcast(tensors[name].reshape(-1)).Test, TRANSFER_SLEEP)
        return len(differing)
