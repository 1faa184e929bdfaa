"""--help, with the options under headings. typer's own panels leave too little room for the text in 80 columns."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

_METAVARS = {int: "N", float: "X", Path: "FILE"}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        parameter: Any
        for parameter in self.get_params(ctx):
            heading = parameter.rich_help_panel or f"{parameter.param_type_name.title()}s"
            default = f" Default: {parameter.default}." if parameter.default else ""
            sections.setdefault(heading, []).append((_spelling(parameter), parameter.help + default))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=24)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            formatter.write(f"\nExamples:\n{self.epilog}\n")


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar)
    names = ", ".join(parameter.opts).replace("--", "--[no-]" if parameter.secondary_opts else "--")
    value = parameter.metavar or _METAVARS.get(parameter.type_descriptor.item_type, "NAME")
    return names if parameter.is_flag else f"{names} {value}"
