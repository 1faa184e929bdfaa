"""The images that a command is given: files, folders and a list."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from resrun.data import files
from resrun.data.images.discovery import Skipped, find_images
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError, UsageError
from resrun.jobs.options import Inputs
from resrun.system.progress import ProgressLog
from resrun.system.text import counted, printable

if TYPE_CHECKING:
    from resrun.jobs.piped import LiveList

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
    live: "LiveList | None" = None  # the part of standard input that is still to come. Only `bursts` gives it
    is_wanted: Callable[[str], bool] = lambda _: True

    @classmethod
    def given(cls, verb: str, inputs: Inputs, may_be_live: bool = False) -> "Images":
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
            from resrun.jobs.piped import read_piped

            options = ListOptions(root=inputs.root, path_column=inputs.path_column)
            listed, live = (
                read_piped(options) if may_be_live and list_file == "-" else (read_paths(list_file, options), None)
            )
            return cls(verb, paths, listed, live=live)
        if not any(map(files.exists, paths)):
            raise DataError(f"no such file or folder: {', '.join(map(printable, paths[:5]))}")
        return cls(verb, paths)

    def after(self, done: int, skipped: Skipped | None = None) -> Iterator[str]:
        """The image paths, skipping the first `done`."""
        found = find_images(chain(self.paths, self.listed), skipped, self.copies)
        return islice(filter(self.is_wanted, found), done, self.most)

    def bursts(self, done: int) -> Iterator[Iterator[str]]:
        """`after(done)`, and then each run of paths that standard input gives without a pause. Use each up in turn."""
        taken = done

        def counting(paths: Iterator[str]) -> Iterator[str]:
            nonlocal taken
            for path in islice(paths, None if self.most is None else self.most - taken):
                taken += 1
                yield path

        def arrived(live: "LiveList") -> Iterator[str]:
            for path in live.arrived():
                with suppress(DataError):  # a folder with no images
                    yield from filter(self.is_wanted, find_images([path], None, self.copies))

        yield counting(self.after(done))
        while self.live and taken != self.most and self.live.wait():
            yield counting(arrived(self.live))

    def __iter__(self) -> Iterator[str]:
        return self.after(0)

    def survey(self) -> Survey:
        """Count them, and log what the search passed over."""
        skipped, count, widest = Skipped(), 0, 0
        for path in ProgressLog("searching").over(self.after(0, skipped)):
            count, widest = count + 1, max(widest, len(path))
        note = skipped.summary()
        if self.live:
            log.info("Images to %s are taken as standard input names them.", self.verb)
        elif count > 1 or note:
            log.info("%s to %s%s.", counted(count, "image"), self.verb, f"; {note}" if note else "")
        return Survey(count, widest)
