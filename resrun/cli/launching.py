"""What each command does when a launcher such as mpiexec has started it as several ranks."""

import io
import os
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from resrun.cli import console, options
from resrun.cluster.launch import launched
from resrun.errors import UsageError
from resrun.system.ranks import Ranks

Command = Callable[..., None]

_OWN_OPTIONS = "threads", "memory", "cpu_memory"  # hosts differ, so these may too


class _Piped(io.TextIOWrapper):
    def isatty(self) -> bool:
        return False


def prepare_output() -> None:
    """Only the leader prints, and as to a pipe: Open MPI gives it a terminal even when the user's output is a file."""
    if (launch := launched()).rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    elif launch.size > 1 and isinstance(out := sys.stdout, io.TextIOWrapper):
        encoding = out.encoding
        sys.stdout = _Piped(out.detach(), encoding, line_buffering=True)


def on_one_rank(command: Command) -> Command:
    @wraps(command)
    def run(**arguments: Any) -> None:
        if not launched().rank:
            command(**arguments)

    return run


def on_every_rank(command: Command) -> Command:
    return _joining(command, lambda arguments, ranks: command(**arguments))


def sharing_images(command: Command) -> Command:
    """The leader runs the command. The other ranks run images for the model that it opens."""

    def run(arguments: Mapping[str, Any], ranks: Ranks) -> None:
        from resrun.models.shared import Assistant

        ranks.lead(lambda: command(**arguments), Assistant(lambda: options.runtime(arguments)))

    return _joining(command, run)


def _joining(command: Command, with_others: Callable[[Mapping[str, Any], Ranks], None]) -> Command:
    @wraps(command)
    def run(**arguments: Any) -> None:
        if (launch := launched()).size == 1:
            command(**arguments)
            return
        from resrun.cluster.joining import SEPARATE_JOBS, joined

        with joined(launch) as ranks:
            if not ranks.leads:  # not before: the leader could not have spoken for this rank
                sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            common = {option: value for option, value in arguments.items() if option not in _OWN_OPTIONS}
            if other := ranks.unlike_the_leader((command.__name__, common)):
                raise UsageError(f"ranks share one job, but {other} has other arguments than rank 0. {SEPARATE_JOBS}")
            console.set_quiet(arguments["quiet"])
            console.log.info("Working with %d ranks.", ranks.size)
            with_others(arguments, ranks)

    return run
