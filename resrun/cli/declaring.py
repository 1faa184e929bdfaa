"""Turning a function of a request into a command that click can parse."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from inspect import Parameter, signature
from typing import Any, get_type_hints

import click

from resrun.cli.console import Console
from resrun.cli.flags import Flags
from resrun.cli.parameters import parameter
from resrun.jobs.launching import Command, on_one_rank
from resrun.jobs.requests import from_names, options_of
from resrun.version import __version__

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
with_version = click.version_option(__version__, message="resrun %(version)s", default=False)


def command(
    flags: type[Flags], *, without: str = "", launch: Callable[..., None] = on_one_rank
) -> Callable[[Command], click.Command]:
    """A parameter that is a request or a group stands for its options that `flags` has, less those `without`."""
    hints = {
        name: hint for name, hint in get_type_hints(flags, include_extras=True).items() if name not in without.split()
    }

    def parameters_for(own: Parameter) -> Iterator[click.Parameter]:
        if not is_dataclass(own.annotation):
            yield parameter(own.name, own.annotation, own.default)
            return
        for option in options_of(own.annotation):
            if hint := hints.get(option.name):
                yield parameter(option.name, hint, getattr(flags, option.name, option.default))

    def declare(function: Command) -> click.Command:
        own = signature(function).parameters.values()

        def run(**values: Any) -> None:
            from_names(Console, values).set_level()
            values["whole_process"] = True
            try:
                launch(function, *(_argument(each.name, each.annotation, values) for each in own))
            except KeyboardInterrupt:  # click would print a line, and give status 1
                raise click.exceptions.Exit(INTERRUPTED) from None

        named = {each.name: each for group in own for each in parameters_for(group)}  # groups may share one
        return with_version(click.Command(function.__name__, SETTINGS, run, list(named.values()), function.__doc__))

    return declare


def _argument(name: str, kind: type, values: dict[str, Any]) -> Any:
    return from_names(kind, values) if is_dataclass(kind) else values[name]
