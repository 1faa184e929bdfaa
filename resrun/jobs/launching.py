"""What each command does when a launcher such as mpiexec has started it as several ranks."""

import io
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from resrun.cluster.launch import launched
from resrun.errors import UsageError

log = logging.getLogger("resrun")

Command = Callable[..., None]  # takes a request, and then how to show its results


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


def on_one_rank(command: Command, *arguments: Any) -> None:
    if not launched().rank:
        command(*arguments)


def on_every_rank(command: Command, request: Any, *display: Any) -> None:
    """Run `command` on all ranks, after checking that their arguments agree. Sets `request.resources.ranks`."""
    if (launch := launched()).size == 1:
        command(request, *display)
        return
    from resrun.cluster.joining import SEPARATE_JOBS, joined

    with joined(launch) as ranks:
        if not ranks.leads:  # not before: the leader could not have spoken for this rank
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        if other := ranks.unlike_the_leader(lambda: (request, display)):
            raise UsageError(f"ranks share one job, but {other} has other arguments than rank 0. {SEPARATE_JOBS}")
        log.info("Working with %d ranks.", ranks.size)
        command(replace(request, resources=replace(request.resources, ranks=ranks)), *display)


def sharing_images(command: Command, *arguments: Any) -> None:
    """The leader runs the command. The other ranks run images for the model that it opens."""
    from resrun.data.files import read_indexes
    from resrun.jobs.opening import Assistant, auto_precision

    def lead(request: Any, *display: Any) -> None:
        if request.resources.precision == "auto" and request.resources.ranks.size > 1:
            request = replace(
                request, resources=replace(request.resources, precision=auto_precision(request.resources))
            )
        if not request.resources.ranks.leads:
            read_indexes(getattr(request.inputs, "named", None) or [getattr(request.inputs, "data", "")])
        request.resources.ranks.lead(lambda: command(request, *display), Assistant(request.resources))

    on_every_rank(lead, *arguments)
