"""Giving a Python function the options of a command, from the one place where they are declared."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, cleandoc, signature
from typing import Any, ParamSpec, TypeVar

from resrun.jobs.options import options_of

P = ParamSpec("P")
R = TypeVar("R")


def taking_options(*groups: Any, without: str = "") -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The function's `**options` are those of the `groups`. Its signature and docstring list them, and others fail."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        *own, _ = signature(function).parameters.values()
        taken = {*(each.name for each in own), *without.split()}
        options = [each for group in groups for each in options_of(group) if each.name not in taken]
        added = [Parameter(each.name, Parameter.KEYWORD_ONLY, default=each.default) for each in options]
        whole = signature(function).replace(parameters=[*own, *added])

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
            whole.bind(*arguments, **keywords)
            return function(*arguments, **keywords)

        lines = (f"{each.name}: {each.type.__metadata__[0].help}" for each in options)  # type: ignore[union-attr]
        checked.__doc__ = "\n".join([cleandoc(function.__doc__ or ""), "", *lines])
        checked.__signature__ = whole  # type: ignore[attr-defined]
        return checked

    return decorate
