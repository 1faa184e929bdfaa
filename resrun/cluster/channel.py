"""Messages between rank 0 (the leader) and the other ranks, and how a failure on one rank reaches all.

A rank that fails sends a `_Failure` in place of its next message: the leader to everyone, any other to the leader. Its
receivers fail too. Each rank then drops messages up to its peers' `_Failure`, which leaves none in flight.
"""

import copy
import traceback
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

from resrun.cluster.mailbox import Mailbox, wait
from resrun.errors import Error
from resrun.system.machine import OUT_OF_MEMORY
from resrun.system.signals import NotedSignals


@dataclass(frozen=True)
class _Failure:
    error: BaseException


class Channel:
    def __init__(self, comm: MPI.Intracomm, signals: NotedSignals, name: str) -> None:
        self._mailbox, self.signals, self._name, self._is_leader = Mailbox(comm), signals, name, comm.rank == 0
        self.peers = range(1, comm.size) if self._is_leader else range(1)
        self._failed: dict[int, BaseException] = {}

    def send(self, rank: int, message: object) -> None:
        with self.signals.raising(False):
            self._mailbox.send(rank, message)

    def send_to_peers(self, message: object) -> None:
        for rank in self.peers:
            self.send(rank, message)

    def flush(self) -> None:
        """Wait for all sends. Call it before long work: MPI moves a large message only while its sender polls."""
        with self.signals.raising(False):
            wait(self._mailbox.all_sends_done)

    def poll(self) -> tuple[int, Any] | None:
        """(sender, message), or None if no message has arrived. Raises the error of a rank that has failed."""
        received = None if self._failed else self._poll_noting_failures()
        for error in self._failed.values():
            raise error
        return received

    def receive(self) -> tuple[int, Any]:
        """Wait for a message from any peer, and return (sender's rank, message)."""
        return wait(self.poll)

    def _poll_noting_failures(self) -> tuple[int, Any] | None:
        with self.signals.raising(False):
            received = self._mailbox.receive()
            if received and isinstance(received[1], _Failure):
                self._failed[received[0]] = received[1].error
        return received

    def agree_on(self, error: BaseException) -> BaseException:
        """Fail together with the other ranks. Returns the error that the leader met first."""
        self.send_to_peers(_Failure(self._picklable(error)))
        while len(self._failed) < len(self.peers):
            wait(self._poll_noting_failures)
        if self._is_leader:  # no rank may speak again until the leader has stopped dropping messages
            self.send_to_peers(None)
        else:
            wait(self._poll_noting_failures)
        self.flush()
        failed, self._failed = self._failed, {}
        return error if self._is_leader else failed[0]

    def _picklable(self, error: BaseException) -> BaseException:
        """A picklable copy of `error`, whose message names this rank."""
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        where = f" ({self._name})"
        if isinstance(error, Error):
            kind = type(copy.copy(error))  # as it is pickled, for one that holds an open file
            return kind(*error.args[:-1], f"{error.args[-1]}{where}")
        if isinstance(error, MemoryError | OSError):
            return Error((OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error)) + where)
        return Error(f"{self._name} failed:\n{''.join(traceback.format_exception(error))}")
