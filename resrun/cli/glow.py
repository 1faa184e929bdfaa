"""Glow's spelling of flags: one dash, `-flag=false` for switches, and its own names for four of our options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from resrun.errors import UsageError
from resrun.jobs.options import glow

SWITCHES = "auto-instrument", "log-partition", "dump-partition", "verbose"
_TRUTH = {"true": True, "1": True, "": True, "false": False, "0": False}


@dataclass(frozen=True)
class Aliases:
    mini_batch: Annotated[int | None, glow(help="--batch-size.")] = None
    learning_rate: Annotated[float | None, glow(help="--lr.")] = None
    l2_decay: Annotated[float | None, glow(help="--weight-decay.")] = None
    resnet50: Annotated[str | None, glow(metavar="MODEL", help="--model.")] = None


def with_aliases_resolved(values: dict[str, Any]) -> dict[str, Any]:
    names = {"mini_batch": "batch_size", "learning_rate": "lr", "l2_decay": "weight_decay", "resnet50": "model"}
    return values | {ours: values[theirs] for theirs, ours in names.items() if values.get(theirs) is not None}


def has_one_dash(arguments: Sequence[str]) -> bool:
    return any(re.match(r"-[a-z][a-z0-9]", argument) for argument in arguments)


def normalised(arguments: Sequence[str]) -> list[str]:
    """The same call in the spelling that typer reads."""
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
