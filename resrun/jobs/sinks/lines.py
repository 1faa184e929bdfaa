"""Lines of text, to standard output or to a file."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from resrun.data.images.discovery import is_image_name
from resrun.errors import UsageError, writing
from resrun.system.outputs import OutputFile


def check_text_output(file: OutputFile, inputs: Iterable[str | None]) -> None:
    path = file.path
    if not path.is_dir() and (path.suffix.lower() == ".safetensors" or is_image_name(path.name)):
        raise UsageError(f"{path} is the name of a model or an image, but this output is text")
    file.check(inputs)


def _write_whole(stream: TextIO, line: str) -> None:
    """`print` writes the newline apart, so Ctrl-C, or a launcher that merges streams, could come between."""
    stream.write(f"{line}\n")
    stream.flush()


def write_line(line: str, *, results: bool = False) -> None:
    """Print a line above any progress bar."""
    stream = sys.stdout if results else sys.stderr
    if stream.isatty():
        from tqdm import tqdm

        tqdm.write(f"{line}\n", stream, end="")
    else:
        _write_whole(stream, line)


@contextmanager
def lines_to(path: Path | None) -> Iterator[Callable[[str], None]]:
    """A function that writes a line at once, so that an interrupted run keeps what it has done."""
    if path is None:
        yield partial(write_line, results=True)
        return
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        yield partial(_write_whole, file)
