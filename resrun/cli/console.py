"""The terminal: logs, errors and progress bars, all on standard error."""

import io
import logging
import os
import re
import sys
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("resrun")

# Control characters, line separators, marks that reverse the text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with anything that a terminal would act on written as an escape, except the characters to `keep`."""

    def escape(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        if "\udc80" <= match[0] <= "\udcff":
            return f"\\x{ord(match[0]) & 0xFF:02x}"
        return match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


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


def table(rows: list[tuple[str, ...]], right: tuple[int, ...] = ()) -> str:
    """Rows as aligned columns. Those numbered in `right` are right-aligned."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
