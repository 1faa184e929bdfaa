"""An option's annotation, as a parameter for click."""

import math
from collections.abc import Callable
from dataclasses import MISSING
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click


class Option:
    """What a type does not tell. With no `spellings`, the flag is spelled as its name. `parse` converts its text."""

    def __init__(
        self,
        *spellings: str,
        help: str,
        metavar: str | None = None,
        min: float | None = None,
        max: float | None = None,
        parse: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.spellings, self.help, self.metavar, self.limits, self.parse = spellings, help, metavar, (min, max), parse


class Argument(Option):
    """One that is given by its position."""


class _Integer(click.IntRange):
    name = "integer"  # click's "integer range" reads as if one could be given


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(super().convert(value, param, ctx))
        if math.isnan(number):  # it is neither below nor above a limit
            self.fail(f"{value!r} is not a valid number.", param, ctx)
        return number


def parameter(name: str, annotation: Any, default: Any = MISSING) -> click.Parameter:
    """From `Annotated[type, Option]`. With no `default`, it is required, unless its type allows None."""
    kind, option = get_args(annotation)
    if NoneType in get_args(kind):
        kind, default = get_args(kind)[0], None if default is MISSING else default
    repeats = get_origin(kind) is list
    settings: dict[str, Any] = {"required": True} if default is MISSING else {"required": False, "default": default}
    settings |= {"help": option.help, "type": _value_type(get_args(kind)[0] if repeats else kind, option.limits)}
    settings["callback"] = lambda _, __, value: (list(value) or None) if repeats else option.parse(value)
    if isinstance(option, Argument):
        return click.Argument([name], nargs=-1 if repeats else 1, metavar=option.metavar, **settings)
    spellings = option.spellings or ["--" + name.replace("_", "-")]
    settings |= {"is_flag": True} if kind is bool else {"multiple": repeats, "show_default": True}
    return click.Option([*spellings, name], metavar=option.metavar, **settings)


def _value_type(kind: Any, limits: tuple[Any, Any]) -> Any:
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind))
    if limits != (None, None):
        return _Integer(*limits) if kind is int else _Number(*limits)
    return click.Path(readable=False, path_type=Path) if kind is Path else kind
