"""An ordered map over MPI ranks. Rank 0 hands out chunks of files on request, so a faster rank takes more."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from resrun.cluster.channel import Channel
from resrun.cluster.mailbox import wait
from resrun.data.files import stamp
from resrun.errors import DataError

R = TypeVar("R")

FILES_PER_THREAD = 4  # in a chunk
CHUNKS_AHEAD = 2  # prefetched by each rank. Rank 0 works too, and answers only between its own results
CHUNKS_WAITING = 8  # per rank: finished, but behind an unfinished one. Past this, only the slowest rank gets more
CHUNKS_IN_FLIGHT = 4  # about how many chunks a rank's predictor has in flight

_ASK = "ask"


def max_buffered_results(ranks: int, threads: int) -> int:
    return ranks * threads * FILES_PER_THREAD * (CHUNKS_AHEAD + CHUNKS_WAITING + CHUNKS_IN_FLIGHT)


@dataclass
class _Chunk(Generic[R]):
    rank: int
    files: list[Any]
    results: list[R] | None = None


class Dispatcher(Generic[R]):
    """Rank 0's side of the map: it assigns chunks to the ranks, and yields their results in input order."""

    def __init__(self, channel: Channel, files: Iterable[Any], threads: int) -> None:
        self._channel, self._files, self._chunk_size = channel, iter(files), FILES_PER_THREAD * threads
        ranks = [0, *channel.peers]
        self._asking = deque(ranks * CHUNKS_AHEAD)
        self._chunks = deque[_Chunk[R]]()  # assigned and not yet yielded, in order
        self._unfinished = {rank: deque[_Chunk[R]]() for rank in ranks}
        self._own = deque[_Chunk[R]]()  # not yet begun
        self._buffered_chunks, self._max_buffered_chunks = 0, CHUNKS_WAITING * len(ranks)
        self._all_assigned = False

    def results(self, work: Callable[[Iterable[Any]], Iterable[R]]) -> Iterator[R]:
        own, done = iter(work(self._own_files())), list[R]()
        self._serve()
        while self._chunks or not self._all_assigned:
            if self._chunks and (results := self._chunks[0].results) is not None:
                self._chunks.popleft()
                self._buffered_chunks -= 1
                yield from results
            elif self._unfinished[0] and self._may_take_more(0):
                done.append(next(own))
                if len(done) == len(self._unfinished[0][0].files):
                    self._store_results(0, done)
                    done = []
            else:
                wait(self._serve)
            self._serve()
        deque(own, 0)  # exhaust the generator, so that it releases its resources

    def abandon(self) -> None:
        """Assign no more chunks, and wait for those that the other ranks have in flight."""
        self._files = iter(())
        self._assign_chunk(0)
        while any(self._unfinished[rank] for rank in self._channel.peers):
            wait(self._serve)

    @property
    def is_done(self) -> bool:
        return self._all_assigned and not self._chunks

    def _own_files(self) -> Iterator[Any]:
        while self._own or self._assign_chunk(0):  # the work reads ahead by a bounded amount, and must never wait here
            if self._asking.count(0) < CHUNKS_AHEAD:
                self._asking.append(0)
            yield from self._own.popleft().files
            self._serve()

    def _may_take_more(self, rank: int) -> bool:
        """Whether `rank` may take more work. The oldest chunk's rank always may, as it may need files to finish it."""
        has_room = self._buffered_chunks < self._max_buffered_chunks
        return has_room or (self._chunks[0].rank == rank and self._chunks[0].results is None)

    def _serve(self) -> bool:
        """Receive results and requests, and assign chunks to the ranks that ask. Returns whether anything happened."""
        self._channel.signals.check()
        happened = False
        while received := self._channel.poll():
            happened, (rank, message) = True, received
            if isinstance(message, str):
                self._asking.append(rank)
            else:
                self._store_results(rank, message)
        for _ in range(len(self._asking)):
            rank = self._asking.popleft()
            if not self._may_take_more(rank):
                self._asking.append(rank)
            elif not self._all_assigned and (rank or len(self._own) < CHUNKS_AHEAD):
                self._assign_chunk(rank)
                happened = True
        return happened

    def _assign_chunk(self, rank: int) -> bool:
        """Give `rank` the next chunk of files. If none is left, tell the other ranks so, and return False."""
        if self._all_assigned:
            return False
        if not (files := list(islice(self._files, self._chunk_size))):
            self._all_assigned = True
            self._channel.send_to_peers([])
            return False
        chunk = _Chunk[R](rank, files)
        self._chunks.append(chunk)
        self._unfinished[rank].append(chunk)
        if rank:
            self._channel.send(rank, [(file, _file_size(file)) for file in files])
        else:
            self._own.append(chunk)
        return True

    def _store_results(self, rank: int, results: list[R]) -> None:
        self._unfinished[rank].popleft().results = results
        self._buffered_chunks += 1


def serve(channel: Channel, work: Callable[[Iterable[Any]], Iterable[object]]) -> None:
    """A worker rank's side of the map: ask rank 0 for chunks, run `work` on them, and send back the results."""
    lengths = deque[int]()

    def files() -> Iterator[Any]:
        while chunk := channel.receive()[1]:
            channel.signals.check()
            channel.send(0, _ASK)
            lengths.append(len(chunk))
            for file, size in chunk:
                if (own := _file_size(file)) != size:
                    seen = f"{_describe_size(size)} for rank 0, but {_describe_size(own)} here"
                    raise DataError(f"every rank must see the same files at the same paths. {file} is {seen}")
                yield file

    done = []
    for result in work(files()):
        done.append(result)
        if len(done) == lengths[0]:
            channel.send(0, done)
            lengths.popleft()
            done = []


def _file_size(file: object) -> int | None:
    try:
        return stamp(os.fspath(file))[0] if isinstance(file, str | os.PathLike) else None
    except (OSError, ValueError, DataError):
        return None


def _describe_size(size: int | None) -> str:
    return "missing" if size is None else f"{size:,} bytes"
