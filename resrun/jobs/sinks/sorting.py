"""`--sort-into`: a copy of each image, in a folder named for its class."""

import hashlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from resrun.data import files
from resrun.errors import OutputError, UsageError, writing
from resrun.jobs.sinks.class_folders import LONGEST_NAME, clipped, file_name, folded, folder_names, storable, utf8
from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.formats import UNSURE
from resrun.jobs.sinks.manifest import Manifest, file_digest
from resrun.models.results import Result, reason_of
from resrun.system.locking import locked
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

DRAFT, LOCK = ".resrun-draft", ".resrun-lock"


def check_destination(folder: Path, inputs: Sequence[str]) -> None:
    """Fail before the model is loaded."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder, so nothing can be sorted into it")
    if len(inputs) == 1 and os.path.realpath(inputs[0]) == os.path.realpath(folder):
        raise UsageError(f"the copies would mix with the images in {folder}; try --sort-into {folder / 'sorted'}")


@contextmanager
def sorting_into(
    folder: Path,
    classes: Sequence[str],
    inputs: Iterable[str],
    multi_label: bool = False,
) -> Iterator["Sorter"]:
    """Lock and index `folder`, and yield the sink that copies each image into its class's subfolder, or classes'."""
    names = folder_names(classes)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    # With no name, SQLite keeps its tables in a temporary file, so memory does not grow with the images.
    with locked(folder / LOCK, f"another run is sorting into {folder}"), closing(sqlite3.connect("")) as tables:
        tables.execute("PRAGMA cache_size = -500")  # KiB
        tables.execute("CREATE TABLE claims (name PRIMARY KEY, source) WITHOUT ROWID")
        manifest = Manifest(folder, tables)
        class_folders = sorted({*names, UNSURE, *manifest.folders()})
        _check_class_folders(folder, class_folders, inputs)
        manifest.scan(class_folders)
        sorter = Sorter(folder, names, tables, manifest, multi_label)
        try:
            yield sorter
        finally:
            with suppress(OSError):
                (folder / DRAFT).unlink()
        if sorter.moved:
            log.info("Moved the earlier copies of %s to other class folders.", counted(sorter.moved, "image"))
        if sorter.left:
            log.warning(
                "Left %s in other class folders of %s, as the files there are not resrun's untouched copies. "
                "To sort every image by this model, give --sort-into a new folder.",
                counted(sorter.left, "image"),
                folder,
            )


def _check_class_folders(folder: Path, names: Sequence[str], inputs: Iterable[str]) -> None:
    searched = {os.path.realpath(path) for path in inputs if os.path.isdir(path)}
    for path in (folder / name for name in names if os.path.lexists(folder / name)):
        if path.is_symlink() or not path.is_dir():
            raise OutputError(f"cannot sort into {folder}: {path} is a class's name, but is a file or a link")
        if os.path.realpath(path) in searched:
            raise UsageError(f"the copies would mix with the images in {path}; give --sort-into another folder")


class Sorter(Sink[Result]):
    """Copies each image into its class's folder, under its own name or else one that says where it came from.

    A file that has one of those names and the image's bytes is its copy from an earlier run. `claims` holds the plain
    names that this run has given out, so that equal files from two folders still get a copy each.

    A copy that an earlier run put in another class folder is moved. If the user has placed or edited one, all stay.
    """

    def __init__(
        self,
        folder: Path,
        names: Sequence[str],
        claims: sqlite3.Connection,
        manifest: Manifest,
        multi_label: bool,
    ) -> None:
        self._most, self._manifest = None if multi_label else 1, manifest
        self._folder, self._names, self._claims = folder, names, claims
        self.moved = self.left = 0

    def recall(self, number: int, result: Result) -> None:
        self._sort(result, recalled=True)

    def take(self, number: int, result: Result) -> None:
        self._sort(result, recalled=False)

    def _sort(self, result: Result, recalled: bool) -> None:
        if result.path is None or result.error is not None:
            return
        names = [self._names[each.index] for each in result.predictions[: self._most]]
        names = [UNSURE] if reason_of(result) else names
        try:
            self._place(_Source(result.path), names, recalled)
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise OutputError(printable(f"cannot copy {result.path} into {self._folder}: {cause}")) from None

    def _place(self, image: "_Source", names: list[str], recalled: bool) -> None:
        """Put a copy of the image in each folder of `names`, moving earlier copies, unless the user touched one."""
        # Comparing bytes would read all that was done before `--resume`, twice.
        if recalled and all(os.path.lexists(self._target(image, name, trust_times=True)) for name in names):
            return
        stale, by_hand = self._manifest.elsewhere(image.digest, image.size, names)
        if by_hand or (not image.member and any(os.path.samefile(image.path, copy) for copy in stale)):
            self.left += 1
            return
        stale = [] if recalled else stale  # only its best class is known
        self.moved += bool(stale)
        emptied = {os.path.dirname(copy) for copy in stale}
        for name in names:
            while not os.path.isfile(target := self._target(image, name, trust_times=False)):
                whole = stale[-1] if stale else self._copy_to_draft(image)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if not os.path.lexists(target):  # a hard link would need no look, but exFAT drives have none
                    self._manifest.add(target, image.digest)
                    os.rename(whole, target)
                    del stale[-1:]
                    break
        for copy in stale:
            os.unlink(copy)
        if not recalled:
            self._manifest.forget(image.digest, but_in=names)
        for folder in emptied:
            with suppress(OSError):
                os.rmdir(folder)

    def _target(self, image: "_Source", class_folder: str, trust_times: bool) -> str:
        """The image's copy in that folder, or else a free name for one."""

        def suits(target: str) -> bool:
            return not os.path.lexists(target) or image.is_at(target, trust_times)

        parent, name = os.path.split(image.path)
        parent, folder = os.path.realpath(storable(parent)), os.path.join(self._folder, class_folder)
        source = _digest(os.path.join(parent, name))
        if image.member:
            parent, name = file_name(os.path.basename(parent)), file_name(name)
        stem, suffix = os.path.splitext(name)
        stem, suffix = clipped(f"{stem}-{os.path.basename(parent)}", LONGEST_NAME - 20), clipped(suffix, 10)
        plain, marked = os.path.join(folder, name), os.path.join(folder, f"{stem}-{source}")
        if image.is_at(marked + suffix, trust_times):
            return marked + suffix
        key = _digest(folded(plain))
        owner = self._claims.execute("SELECT source FROM claims WHERE name = ?", [key]).fetchone()
        if owner in (None, (source,)) and suits(plain):
            self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", [key, source])
            return plain
        # Past 1 only for an image that has been edited since it was last sorted.
        return next(filter(suits, (f"{marked}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))))

    def _copy_to_draft(self, image: "_Source") -> str:
        draft = self._folder / DRAFT
        if hasattr(os, "chflags") and draft.is_file() and not draft.is_symlink():
            os.chflags(draft, 0)  # an earlier release could leave one locked
        draft.unlink(missing_ok=True)
        if image.member:
            draft.write_bytes(image.member.unpacked().getbuffer())
            with suppress(OSError, OverflowError):
                os.utime(draft, (image.time,) * 2)
        else:
            shutil.copyfile(image.path, draft)
            # Not `copystat`: with the flags of a photo that macOS has locked, the draft could never be renamed.
            with suppress(OSError):  # some drives keep no permissions
                status = os.stat(image.path)
                os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
                shutil.copymode(image.path, draft)
        return str(draft)


class _Source:
    """An image to sort: a file, or a member of a zip."""

    def __init__(self, path: str) -> None:
        self.path, self.member = path, files.member(path)
        self.size = self.member.info.file_size if self.member else os.path.getsize(path)

    @property
    def time(self) -> float:
        return time.mktime((*self.member.info.date_time, 0, 0, -1)) if self.member else os.path.getmtime(self.path)

    @cached_property
    def digest(self) -> str:
        return file_digest(self.path)

    def is_at(self, target: str, trust_times: bool) -> bool:
        if not os.path.isfile(target) or os.path.getsize(target) != self.size:
            return False
        return (trust_times and os.path.getmtime(target) == self.time) or file_digest(target) == self.digest


def _digest(text: str) -> str:
    return hashlib.blake2b(utf8(text), digest_size=6).hexdigest()
