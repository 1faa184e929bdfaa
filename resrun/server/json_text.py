"""Parsing a request's JSON, in known memory, and without stalling the other threads."""

import json
from typing import Any

from resrun.errors import UsageError


def parsing_bytes(text: bytes) -> int:
    """An upper bound on the memory that parsing this JSON takes, which can be thirty times its size.

    It includes decoding the strings from base64, one at a time.
    """
    copies = 3 if text.isascii() and b"\\u" not in text and b"\0" not in text else 9  # one wide character widens all
    return copies * len(text) + 60 * text.count(b",") + 200 * sum(map(text.count, (b"[", b"{", b":")))


def parsed(text: bytes) -> Any:
    try:  # calls into Python release the GIL, which the C parser alone would hold until it ends
        return json.loads(text, parse_float=lambda digits: float(digits), parse_int=lambda digits: int(digits))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request is not valid JSON: {error}") from None
