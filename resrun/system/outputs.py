"""The one policy for an output: never replaced unasked, written by one run at a time, and resumed if unfinished."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from resrun.errors import OutputError, UsageError
from resrun.system.locking import locked


@dataclass(frozen=True)
class OutputFile:
    """An output path and the rules for writing it. `--resume` starts anew if there is no unfinished run."""

    path: Path
    overwrite: bool
    resume: bool = False
    progress: tuple[Path, ...] = ()  # the files that a run needs to carry on. The first goes when it finishes

    @property
    def is_unfinished(self) -> bool:
        return bool(self.progress) and all(map(os.path.isfile, self.progress))

    def check(self, inputs: Iterable[str | None] = ()) -> None:
        """Raise now, before the work, if the output cannot or must not be written."""
        path = self.path
        if path.is_dir():
            raise UsageError(f"{path} is a folder; the output must be a file")
        if path.is_file() and any(source and os.path.exists(source) and path.samefile(source) for source in inputs):
            raise UsageError(f"{path} is one of this run's inputs; write the results to another file")
        self._refuse_to_clobber()
        self.require_folder()
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OutputError(f"cannot write {path}: permission denied")

    def require_folder(self) -> None:
        if not self.path.parent.is_dir():
            raise OutputError(f"cannot write {self.path}: there is no folder {self.path.parent}")

    @contextmanager
    def claimed(self, lock: Path) -> Iterator[bool]:
        """Lock the output against other runs. Yields whether there is an unfinished run to resume."""
        with locked(lock, f"another run is writing {self.path}"):
            self._refuse_to_clobber()  # such a run may have ended since the first look
            yield self.resume and self.is_unfinished

    def _refuse_to_clobber(self) -> None:
        if self.overwrite or (self.resume and self.is_unfinished):
            return
        if self.is_unfinished:
            raise UsageError(
                f"{self.path} is an unfinished run: give --resume to carry on, or --overwrite to start anew"
            )
        if self.path.is_file():
            finished = f", and has no {self.progress[0].name} beside it, so its run finished" if self.resume else ""
            raise UsageError(f"{self.path} exists{finished}; give --overwrite to replace it")
