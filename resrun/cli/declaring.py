"""Turning a function of a request into a command that typer can parse."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, is_dataclass
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Any, get_args, get_type_hints

from resrun.cli.console import Console
from resrun.cli.flags import Flags, Version
from resrun.jobs.launching import Command, on_one_rank
from resrun.jobs.requests import from_names, options_of


def command(
    flags: type[Flags], *, without: str = "", launch: Callable[..., None] = on_one_rank
) -> Callable[[Command], Command]:
    """A parameter that is a request or a group stands for its options that `flags` has, less those `without`."""
    hints = {
        name: hint for name, hint in get_type_hints(flags, include_extras=True).items() if name not in without.split()
    }

    def parameters_for(own: Parameter) -> Iterator[Parameter]:
        if not is_dataclass(own.annotation):
            yield own.replace(kind=Parameter.KEYWORD_ONLY)
            return
        for option in options_of(own.annotation):
            if hint := hints.get(option.name):
                otherwise = None if NoneType in get_args(get_args(hint)[0]) else Parameter.empty
                default = getattr(flags, option.name, otherwise if option.default is MISSING else option.default)
                yield Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)

    def declare(function: Command) -> Command:
        own = signature(function).parameters.values()

        def run(**values: Any) -> None:
            from_names(Console, values).set_level()
            values["whole_process"] = True
            launch(function, *(_argument(each.name, each.annotation, values) for each in own))

        named = {each.name: each for parameter in own for each in parameters_for(parameter)}  # groups may share one
        parameters = list(named.values())
        parameters.append(Parameter("version", Parameter.KEYWORD_ONLY, default=False, annotation=Version))
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return declare


def _argument(name: str, kind: type, values: dict[str, Any]) -> Any:
    return from_names(kind, values) if is_dataclass(kind) else values[name]
