"""Bounds on users' text."""

LONGEST_NAME = 80
LONGEST_PATH = 200


def clipped(text: str, most: int) -> str:
    """`text` cut to `most` characters by dropping its middle, since similar names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"
