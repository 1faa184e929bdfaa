"""Ending the job when a rank falls silent. Not every launcher notices a death, and none a host that has frozen."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from mpi4py import MPI

from resrun.cluster.mailbox import Mailbox, wait

BEAT_SECONDS = 0.5


def abort(reason: str) -> NoReturn:
    """Print the error and abort the MPI job. It writes to stderr directly, since only rank 0 has a log."""
    os.write(2, f"error: {reason}. The same command with --resume carries on from what was saved.\n".encode())
    time.sleep(BEAT_SECONDS)  # the launcher drops output that it has not yet passed on
    MPI.COMM_WORLD.Abort(1)


@contextmanager
def watching(comm: MPI.Intracomm, names: Sequence[str], seconds: float) -> Iterator[None]:
    """Heartbeats in a ring: a thread on each rank signals the next rank, and aborts if the previous one is silent."""
    mailbox, stopping = Mailbox(comm), threading.Event()
    following, watched = (comm.rank + 1) % comm.size, names[comm.rank - 1]

    def watch() -> None:
        silent_beats, has_left = 0, False  # counted and not timed, so that a job can be suspended

        def listen() -> bool:
            nonlocal silent_beats, has_left
            while received := mailbox.receive():
                silent_beats, has_left = 0, received[1]
            return has_left

        while not stopping.wait(BEAT_SECONDS):
            mailbox.send(following, False)
            silent_beats += 1
            if not listen() and silent_beats * BEAT_SECONDS > seconds:
                abort(f"{watched} has not been heard from for {seconds:g} s")
        mailbox.send(following, True)
        deadline = time.monotonic() + seconds
        wait(lambda: (listen() and mailbox.all_sends_done()) or time.monotonic() > deadline)
        if not has_left:
            abort(f"{watched} did not end with the others")

    def guarded() -> None:
        try:
            watch()
        except MPI.Exception as error:
            abort(f"{names[comm.rank]} has lost touch with another rank: {error}")

    thread = threading.Thread(target=guarded, name="resrun-watchdog", daemon=True)
    thread.start()
    try:
        yield
    except MPI.Exception as error:
        abort(f"{names[comm.rank]} has lost touch with another rank: {error}")
    finally:
        stopping.set()
        thread.join()
