"""Counting whole pieces."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
