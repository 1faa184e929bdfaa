"""Messages between ranks. MPI's blocking calls spin, so these poll, and sleep in between."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

T = TypeVar("T")

SPIN_SECONDS = 1e-4
SLEEP_SHARE = 1 / 16  # of the wait so far, so that sleeping lengthens no wait by more than this
LONGEST_SLEEP = 0.01


def wait(poll: Callable[[], T | None], longest_sleep: float = LONGEST_SLEEP) -> T:
    """Call `poll` until its result is true, and return that result."""
    start = time.monotonic()
    while not (result := poll()):
        if (waited := time.monotonic() - start) > SPIN_SECONDS:
            time.sleep(min(longest_sleep, SLEEP_SHARE * waited))
    return result


class Mailbox:
    """Non-blocking send and receive, for one thread. Each rank's messages arrive in the order that it sent them."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._sending: list[MPI.Request] = []
        self._arriving: list[tuple[int, MPI.Request]] = []

    def send(self, rank: int, message: object) -> None:
        self._sending.append(self._comm.isend(message, rank))

    def all_sends_done(self) -> bool:
        self._sending = [request for request in self._sending if not request.Test()]
        return not self._sending

    def receive(self) -> tuple[int, Any] | None:
        """(sender, message), or None if no message has arrived."""
        self.all_sends_done()
        status = MPI.Status()
        while message := self._comm.improbe(status=status):
            self._arriving.append((status.source, message.irecv()))
        behind = set()
        for index, (rank, request) in enumerate(self._arriving):
            if rank not in behind:
                has_arrived, content = request.test()
                if has_arrived:
                    del self._arriving[index]
                    return rank, content
                behind.add(rank)
        return None
