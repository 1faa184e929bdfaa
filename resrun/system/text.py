"""Text for messages, terminals and tables."""

import re
from collections.abc import Collection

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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Collection[str], shown: int = 3) -> str:
    """The first few names, for a message."""
    listed = ", ".join(sorted(names)[:shown])
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def table(rows: list[tuple[str, ...]], right: tuple[int, ...] = ()) -> str:
    """Rows as aligned columns. Those numbered in `right` are right-aligned."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
