"""The terminal: logs, errors and progress bars, all on standard error."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from resrun.cli import tables
from resrun.jobs.options import glow
from resrun.jobs.sinks.lines import lines_to, write_line
from resrun.runtime.observer import Observer
from resrun.system.progress import ProgressLog, progress_bar
from resrun.system.text import printable, wrapped

if TYPE_CHECKING:
    from resrun.engine.partitions import MemoryPlan

log = logging.getLogger("resrun")

GRAPHVIZ_FILE = Path("partitions.dot")


def write_if_possible(line: str, *, results: bool = False) -> None:
    """A reader that has gone, or a full log, is no reason to stop hours of work."""
    try:
        write_line(line, results=results)
    except OSError:
        _discard(sys.stdout if results else sys.stderr)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _ClosedOutput(io.TextIOWrapper):
    def write(self, text: str) -> int:
        raise OSError("cannot write the results: standard output is closed")


def replace_closed_streams() -> None:
    """Python makes each of them None. They are opened in order, so that no later file gets a stream's descriptor."""
    if sys.stdin is None:
        sys.stdin = os.fdopen(os.open(os.devnull, os.O_WRONLY))  # reading fails, and is not taken for an empty list
    if sys.stdout is None:
        sys.stdout = _ClosedOutput(io.FileIO(os.devnull, "w"), "utf-8")
    if sys.stderr is None:
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="backslashreplace")


def flush_results() -> None:
    """Python's own flush, at exit, would report a failure as an ignored exception."""
    try:
        sys.stdout.flush()
    except OSError:
        _discard(sys.stdout)
        raise


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        text = prefix + printable(record.getMessage(), keep="\n")
        if sys.stderr.isatty():
            text = "\n".join(map(wrapped, text.split("\n")))
            if prefix and not os.environ.get("NO_COLOR"):
                colour = "yellow" if record.levelno == logging.WARNING else "red"
                text = typer.style(prefix, fg=colour, bold=True) + text.removeprefix(prefix)
        write_if_possible(text)


def start() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell is no failure
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


@dataclass(frozen=True)
class Console(Observer):
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Log only warnings and errors.")] = False

    def set_level(self) -> None:
        log.setLevel(logging.WARNING if self.quiet else logging.INFO)

    @contextmanager
    def working(self, task: str, images: int, done: int = 0) -> Iterator[Callable[..., Any]]:
        """A bar on a terminal, and elsewhere a line now and then."""
        lines = ProgressLog(task or "working", total=images, done=done)
        has_bar = images > 1 and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        with progress_bar(task, images, done) if has_bar else nullcontext() as bar:

            def advance(images: int, loss: float | None = None) -> None:
                if loss is not None:
                    log.debug("%s: loss so far %.4f", task, loss)
                bar(images, loss) if bar else lines.advance(images)

            yield advance


@dataclass(frozen=True)
class PlanningConsole(Console):
    """For the commands that split their work into partitions, as Glow's do."""

    log_partition: Annotated[
        bool | None, glow("--log-partition/--no-log-partition", help="Log each partition. Default: one line.")
    ] = None
    dump_partition: Annotated[
        bool | None, glow("--dump-partition/--no-dump-partition", help="Write them to partitions.dot.")
    ] = None

    def planned(self, plan: "MemoryPlan") -> None:
        if self.log_partition:
            log.info("%s", tables.plan_table(plan))
        # On a terminal, a plan that is far from its limit is not worth a line.
        elif self.log_partition is None and (
            len(plan.partitions) > 1 or 2 * plan.peak > plan.limit or not sys.stderr.isatty()
        ):
            log.info("%s", tables.plan_line(plan))
        if self.dump_partition:
            with lines_to(GRAPHVIZ_FILE) as write:
                write(tables.plan_graphviz(plan))
            log.info("Wrote the partitions to %s", GRAPHVIZ_FILE)
