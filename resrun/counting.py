"""Counting things, and saying how many."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
