"""Bounds on users' text."""

from resrun.system.text import printable

LONGEST_NAME = 80
LONGEST_PATH = 200


def shown_text(text: str, most: int = LONGEST_PATH) -> str:
    return _clipped(printable(_clipped(text, most)), most)


def shown_class(name: str, index: int) -> str:
    """A name that has to be cut gets its index, since what told it from another may be gone."""
    shown = shown_text(name, LONGEST_NAME)
    return shown if shown == printable(name) else f"{shown} #{index}"


def _clipped(text: str, most: int) -> str:
    """`text` cut to `most` characters by dropping its middle, since similar names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"
