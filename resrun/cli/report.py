"""`--report`: the option, and the check that its file may be written."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Option

from resrun.errors import OutputError, UsageError
from resrun.jobs.sinks.lines import check_writable

ReportOption = Annotated[Path | None, Option("--report", metavar="FILE.html", help="Also write a page to look at.")]

_SIGNATURE = b'<meta name="generator" content="resrun '


def check_report(
    path: Path | None,
    overwrite: bool,
    inputs: Iterable[str | None],
    *,
    outputs: Iterable[Path | None] = (),
    resume: bool = False,
) -> None:
    """Fail before the work. A resumed run may replace a report, as its earlier part may have written one."""
    if path is None:
        return
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report's name must end in .html, unlike {path}")
    if os.path.realpath(path) in (os.path.realpath(output) for output in outputs if output):
        raise UsageError(f"{path} is another of this run's outputs; give the report a name of its own")
    check_writable(path, overwrite or (resume and _is_report(path)), inputs)
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file")
    if not os.access(folder := os.path.dirname(os.path.realpath(path)), os.W_OK):  # the draft is made there
        raise OutputError(f"cannot write {path}: {folder} is missing or read-only")
    import_module("resrun.jobs.sinks.reporters")  # before the model is opened, so that its budget counts this code


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(200)
