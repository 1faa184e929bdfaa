"""Text for messages, terminals and tables."""

import re
import shutil
import sys
import textwrap
from collections.abc import Collection
from itertools import zip_longest

# Control characters, line separators, marks that reverse the text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROWEST = 12


def printable(text: str, keep: str = "") -> str:
    """`text` with anything that a terminal would act on written as an escape, except the characters to `keep`."""

    def escape(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        if "\udc80" <= match[0] <= "\udcff":
            return f"\\x{ord(match[0]) & 0xFF:02x}"
        return match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Collection[str], shown: int = 3) -> str:
    """The first few names, for a message."""
    listed = ", ".join(sorted(names)[:shown])
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def terminal_width() -> int | None:
    """None if standard output is no terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(line: str) -> str:
    """Wrap `line` to the terminal's width, only between words, so that no path or flag is cut in two."""
    width = shutil.get_terminal_size().columns
    return textwrap.fill(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _wrap_cell(cell: str, width: int) -> list[str]:
    """A cell's lines. A word that is too long loses its middle, since paths and names differ at their ends."""
    lines = [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_long_words=False, break_on_hyphens=False)
    start = (width - 3) // 2
    return [line if len(line) <= width else f"{line[:start]}...{line[start + 3 - width :]}" for line in lines]


def table(rows: list[tuple[str, ...]], right: tuple[int, ...] = (), to_file: bool = False) -> str:
    """Rows as aligned columns that fit the terminal. Those numbered in `right` are right-aligned."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths, most = [max(map(len, column)) for column in zip(*rows, strict=True)], None if to_file else terminal_width()
    prose = [at for at, column in enumerate(zip(*rows, strict=True)) if max(cell.count(" ") for cell in column) > 1]
    for columns in prose, range(len(widths)):  # wrapping loses nothing, so it comes before cutting
        while most and sum(widths) + 2 * (len(widths) - 1) > most and any(widths[at] > _NARROWEST for at in columns):
            widths[max(columns, key=widths.__getitem__)] -= 1
    rows = [line for row in rows for line in zip_longest(*map(_wrap_cell, row, widths), fillvalue="")]
    pads = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
