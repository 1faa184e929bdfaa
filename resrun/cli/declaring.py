"""Making a typer command of a function that takes a request."""

from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from resrun.cli import glow
from resrun.cli.help import GroupedHelp
from resrun.jobs.launching import on_one_rank
from resrun.jobs.options import PANELS, from_names, options_of
from resrun.version import __version__

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"resrun {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


@dataclass(frozen=True)
class Command:
    """`function` takes a request and a console, and has the options of both, less those that it is `without`."""

    function: Callable[..., None]
    examples: tuple[str, ...]
    without: str = ""
    launch: Callable[..., None] = on_one_rank

    def add_to(self, app: typer.Typer) -> None:
        kinds = [each.annotation for each in signature(self.function).parameters.values()]
        options = {option.name: option for kind in kinds for option in options_of(kind)}
        kept = sorted((each for name, each in options.items() if name not in self.without.split()), key=_panel_number)

        def run(context: typer.Context, **values: Any) -> None:
            values = glow.with_aliases_resolved(values) | {"whole_process": True, "has_one_dash": context.obj}
            arguments = [from_names(kind, values) for kind in kinds]
            if arguments:
                arguments[-1].set_level()
            self.launch(self.function, *arguments)

        parameters = [_parameter(each.name, each.type, each.default) for each in kept]
        parameters += _parameter("context", typer.Context), _parameter("version", Version, False)
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        examples = "\n".join(f"  resrun {each}" for each in self.examples)
        app.command(self.function.__name__, cls=GroupedHelp, help=self.function.__doc__, epilog=examples)(run)


def _parameter(name: str, annotation: Any, default: Any = MISSING) -> Parameter:
    default = Parameter.empty if default is MISSING else default
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _panel_number(option: Field[Any]) -> int:
    return (None, *PANELS).index(option.type.__metadata__[0].rich_help_panel)  # type: ignore[union-attr]
