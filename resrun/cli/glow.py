"""Glow's spelling of flags: one dash, and `-flag=false` for switches."""

import re
from collections.abc import Sequence

from resrun.errors import UsageError

SWITCHES = "auto-instrument", "log-partition", "dump-partition", "verbose"
_TRUTH = {"true": True, "1": True, "": True, "false": False, "0": False}


def normalised(arguments: Sequence[str]) -> list[str]:
    """The same call in the spelling that click reads."""
    result: list[str] = []
    for index, argument in enumerate(arguments):
        if argument == "--":
            return [*result, *arguments[index:]]
        match = re.fullmatch(r"--?([a-z][a-z0-9-]+)(=.*)?", argument, re.DOTALL)
        if match and match[1] in SWITCHES and match[2]:
            result.append(_switch(match[1], match[2][1:]))
        elif result and result[-1][2:] in SWITCHES and argument.lower() in ("true", "false"):
            result.append(_switch(result.pop()[2:], argument))
        else:
            result.append(f"--{match[1]}{match[2] or ''}" if match else argument)
    return result


def _switch(name: str, value: str) -> str:
    if value.lower() not in _TRUTH:
        raise UsageError(f"-{name} is a switch: it takes true or false, not {value!r}")
    return f"--{name}" if _TRUTH[value.lower()] else f"--no-{name}"
