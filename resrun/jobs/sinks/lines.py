"""Where results go: standard output, or a file that is never replaced unasked."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from resrun.cli import console
from resrun.data.images.discovery import is_image_name
from resrun.errors import OutputError, UsageError, writing


def check_writable(path: Path | None, overwrite: bool, inputs: Iterable[str | None] = ()) -> None:
    """Fail before the work, not after it."""
    if path is None:
        return
    if not path.is_dir() and (path.suffix.lower() == ".safetensors" or is_image_name(path.name)):
        raise UsageError(f"{path} is the name of a model or an image, but this output is text")
    _check_place(path, overwrite, inputs)


def check_model_writable(
    path: Path, suffixes: tuple[str, ...], overwrite: bool, inputs: Iterable[str | None] = ()
) -> None:
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"the suffix of --output gives the format, so it must be {' or '.join(suffixes)}: {path}")
    _check_place(path, overwrite, inputs)


def _check_place(path: Path, overwrite: bool, inputs: Iterable[str | None]) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; the output must be a file")
    if path.is_file() and any(source and os.path.exists(source) and path.samefile(source) for source in inputs):
        raise UsageError(f"{path} is one of this run's inputs; write the results to another file")
    if path.is_file() and not overwrite:
        raise UsageError(f"{path} exists; give --overwrite to replace it")
    if not path.parent.is_dir():
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OutputError(f"cannot write {path}: permission denied")


@contextmanager
def lines_to(path: Path | None) -> Iterator[Callable[[str], None]]:
    """A function that writes a line at once, so that an interrupted run keeps what it has done."""
    if path is None:
        yield partial(console.write, results=True) if sys.stdout.isatty() else partial(print, flush=True)
        return
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        yield partial(print, file=file, flush=True)
