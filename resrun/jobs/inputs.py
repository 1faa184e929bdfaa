"""The images that a command is given: files, folders and a list."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from resrun.data import files
from resrun.data.images.discovery import Skipped, find_images
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError, UsageError
from resrun.jobs.options import Inputs
from resrun.system.progress import ProgressLog
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

LIST_SUFFIXES = ".txt", ".csv", ".tsv", ".lst"


class Survey(NamedTuple):
    images: int
    widest: int  # the length of the longest path


@dataclass(frozen=True)
class Images:
    """The image paths that a command was given. Each iteration searches the folders again, in the same order."""

    verb: str  # what the command does to them
    paths: Sequence[str]
    listed: Sequence[str] = ()
    most: int | None = None
    copies: Path | None = None  # a folder that the run fills, and so must not search

    @classmethod
    def given(cls, verb: str, inputs: Inputs) -> "Images":
        paths, list_file = inputs.paths or [], inputs.list_file
        if "-" in paths:
            if list_file is not None:
                raise UsageError("give one list: either - or --list")
            paths, list_file = [path for path in paths if path != "-"], "-"
        if not paths and list_file is None:
            raise UsageError(f"give the images to {verb}: files, folders, or --list FILE. See --help")
        if len(paths) == 1 and files.is_file(paths[0]) and paths[0].lower().endswith(LIST_SUFFIXES):
            raise UsageError(f"to {verb} the images that a list names, give --list {paths[0]}")
        if list_file is not None:
            from resrun.data.lists.reading import read_paths

            return cls(
                verb, paths, read_paths(list_file, ListOptions(root=inputs.root, path_column=inputs.path_column))
            )
        if not any(map(files.exists, paths)):
            raise DataError(f"no such file or folder: {', '.join(map(printable, paths[:5]))}")
        return cls(verb, paths)

    def after(self, done: int, skipped: Skipped | None = None) -> Iterator[str]:
        """The image paths, skipping the first `done`."""
        return islice(find_images(chain(self.paths, self.listed), skipped, self.copies), done, self.most)

    def __iter__(self) -> Iterator[str]:
        return self.after(0)

    def survey(self) -> Survey:
        """Count them, and log what the search passed over."""
        skipped, count, widest = Skipped(), 0, 0
        for path in ProgressLog("searching").over(self.after(0, skipped)):
            count, widest = count + 1, max(widest, len(path))
        note = skipped.summary()
        if count > 1 or note:
            log.info("%s to %s%s.", counted(count, "image"), self.verb, f"; {note}" if note else "")
        return Survey(count, widest)
