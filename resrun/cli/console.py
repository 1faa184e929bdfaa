"""The terminal: logs, errors and progress bars, all on standard error."""

import io
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from resrun.system.text import printable

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("resrun")


def write(line: str, *, results: bool = False) -> None:
    """Print a line above any progress bar."""
    from tqdm import tqdm

    stream = sys.stdout if results else sys.stderr
    tqdm.write(f"{line}\n", stream, end="")  # in one piece, since a launcher merges streams as their bytes come
    stream.flush()


def _write_if_possible(line: str, *, results: bool = False) -> None:
    """A reader that has gone, or a full log, is no reason to stop hours of work."""
    try:
        write(line, results=results)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stdout if results else sys.stderr).fileno())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _write_if_possible(prefix + printable(record.getMessage(), keep="\n"))


def start() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell is no failure
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def set_quiet(quiet: bool, verbose: bool = False) -> None:
    log.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)


def announce(line: str) -> None:
    _write_if_possible(line, results=True)


def error(message: str) -> None:
    log.error("%s", message)


def progress(total: int, unit: str, **settings: Any) -> "tqdm[NoReturn]":
    """A bar, shown on a terminal only."""
    from tqdm import tqdm

    hidden = not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO))
    return tqdm(total=total, unit=f" {unit}", leave=False, dynamic_ncols=True, disable=hidden, **settings)
