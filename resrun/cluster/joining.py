"""Starting and ending MPI."""

import faulthandler
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from resrun.cluster.launch import SWITCH, Launch
from resrun.errors import Error, UsageError
from resrun.system import machine
from resrun.system.ranks import Ranks
from resrun.system.signals import noting_signals

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

TIMEOUT, DEFAULT_SECONDS = "RESRUN_MPI_TIMEOUT", "300"
SEPARATE_JOBS = f"To run each process as a job of its own, set {SWITCH}=off"


@contextmanager
def joined(launch: Launch) -> Iterator[Ranks]:
    """Start MPI and yield the ranks. Ranks on one host split its cores and memory. Only rank 0 raises errors."""
    seconds = os.environ.get(TIMEOUT, DEFAULT_SECONDS)
    if not (seconds.isdecimal() and 0 < int(seconds) <= 10**6):
        raise UsageError(f"{TIMEOUT} must be a whole number of seconds from 1 to 1000000, not {seconds!r}")
    with noting_signals() as signals, _world(launch, int(seconds)) as comm:
        from resrun.cluster.team import Team
        from resrun.cluster.watchdog import watching

        hosts, claims = zip(*comm.allgather((socket.gethostname(), machine.claims())), strict=True)
        machine.share_with(
            claims[rank] for rank, host in enumerate(hosts) if host == hosts[comm.rank] and rank != comm.rank
        )
        team, beats = Team(comm, hosts, signals), comm.Dup()
        try:
            with watching(beats, team.names, int(seconds)), team.together():
                yield team
        except BaseException:
            if team.leads:
                signals.check()  # an interrupt that killed a child process shows first as that child's failure
                raise
        finally:
            beats.Free()


@contextmanager
def _world(launch: Launch, seconds: int) -> Iterator["Intracomm"]:
    """Initialise MPI within `seconds`, check that it matches the launcher, yield COMM_WORLD, then finalise."""
    started = f"this is one of {launch.size} ranks ({launch.evidence}), but"
    if _lacks_launcher_socket():
        raise UsageError(f"{started} the program that started it has closed its link to the launcher. {SEPARATE_JOBS}")
    try:
        import mpi4py
    except ImportError:
        raise UsageError(f"{started} mpi4py is missing. Install resrun with its extra [mpi]. {SEPARATE_JOBS}") from None
    mpi4py.rc(initialize=False, finalize=False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = "Load the launcher's MPI, or `pip install mpich` and use its mpiexec"
        raise UsageError(f"{started} mpi4py finds no MPI library. {advice}.\n{error}") from None
    # MPI waits for ever for a rank that failed before it came here, and holds the GIL meanwhile.
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    threads = MPI.Init_thread(MPI.THREAD_MULTIPLE)
    faulthandler.cancel_dump_traceback_later()
    try:
        library = MPI.get_vendor()[0]
        if (size := MPI.COMM_WORLD.size) != launch.size:
            advice = "Use the mpiexec of that library, or give srun the --mpi that suits it"
            raise UsageError(f"{started} mpi4py's {library} sees {size}. {advice}. {SEPARATE_JOBS}")
        if threads < MPI.THREAD_MULTIPLE:
            raise Error(f"resrun needs MPI_THREAD_MULTIPLE, which this build of {library} lacks")
        yield MPI.COMM_WORLD
    finally:
        MPI.Finalize()


def _lacks_launcher_socket() -> bool:
    """Whether PMI_FD is not an open socket. A subprocess inherits the launcher's variables, but not its socket."""
    try:
        return "PMI_FD" in os.environ and not stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (OSError, ValueError):
        return True
