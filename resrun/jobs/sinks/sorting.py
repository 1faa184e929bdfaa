"""`--sort-into`: a copy of each image, in a folder named for its class."""

import filecmp
import hashlib
import os
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from resrun.data import files
from resrun.data.zips import Member
from resrun.errors import OutputError, UsageError, writing
from resrun.jobs.sinks.class_folders import LONGEST_NAME, clipped, file_name, folded, folder_names
from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.formats import UNSURE, is_unsure
from resrun.models.results import Result
from resrun.system.locking import locked
from resrun.system.text import printable

DRAFT, LOCK = ".resrun-draft", ".resrun-lock"


def check_destination(folder: Path, inputs: Sequence[str]) -> None:
    """Fail before the model is loaded."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder, so nothing can be sorted into it")
    if len(inputs) == 1 and os.path.realpath(inputs[0]) == os.path.realpath(folder):
        raise UsageError(f"the copies would mix with the images in {folder}; try --sort-into {folder / 'sorted'}")


@contextmanager
def sorting_into(
    folder: Path, classes: Sequence[str], min_probability: float | None, inputs: Iterable[str], several: bool = False
) -> Iterator["Sorter"]:
    """With `several`, an image goes into the folder of each of its predictions."""
    names = folder_names(classes)
    _check_class_folders(folder, [*names, UNSURE], inputs)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    # With no name, SQLite keeps its table in a temporary file, so memory does not grow with the images.
    with locked(folder / LOCK, f"another run is sorting into {folder}"), closing(sqlite3.connect("")) as claims:
        claims.execute("PRAGMA cache_size = -500")  # KiB
        claims.execute("CREATE TABLE claims (name PRIMARY KEY, source) WITHOUT ROWID")
        try:
            yield Sorter(folder, names, min_probability, claims, several)
        finally:
            with suppress(OSError):
                (folder / DRAFT).unlink()


def _check_class_folders(folder: Path, names: Sequence[str], inputs: Iterable[str]) -> None:
    searched = {os.path.realpath(path) for path in inputs if os.path.isdir(path)}
    for path in (folder / name for name in names if os.path.lexists(folder / name)):
        if path.is_symlink() or not path.is_dir():
            raise OutputError(f"cannot sort into {folder}: {path} is a class's name, but is a file or a link")
        if os.path.realpath(path) in searched:
            raise UsageError(f"the copies would mix with the images in {path}; give --sort-into another folder")


class Sorter(Sink[Result]):
    """A copy keeps its name if it can. Otherwise its name says where it came from, so no search for a free one is long.

    A file that has one of those names and the image's bytes is its copy from an earlier run. `claims` holds the plain
    names that this run has given out, so that equal files from two folders still get a copy each.
    """

    def __init__(
        self,
        folder: Path,
        names: Sequence[str],
        min_probability: float | None,
        claims: sqlite3.Connection,
        several: bool,
    ) -> None:
        self._most = None if several else 1
        self._folder, self._names, self._min_probability, self._claims = folder, names, min_probability, claims

    def recall(self, number: int, result: Result) -> None:
        self._sort(result, trust_times=True)  # comparing their bytes would read all that was done, twice

    def take(self, number: int, result: Result) -> None:
        self._sort(result, trust_times=False)

    def _sort(self, result: Result, trust_times: bool) -> None:
        if result.path is None or result.error is not None:
            return
        names = [self._names[each.index] for each in result.predictions[: self._most]]
        for name in [UNSURE] if is_unsure(result, self._min_probability) else names:
            folder = os.path.join(self._folder, name)
            try:
                self._place(result.path, folder, trust_times)
            except (OSError, sqlite3.Error) as error:
                cause = getattr(error, "strerror", None) or error
                raise OutputError(printable(f"cannot copy {result.path} into {folder}: {cause}")) from None

    def _place(self, path: str, folder: str, trust_times: bool) -> None:
        member = files.member(path)

        def holds_it(target: str) -> bool:
            if not os.path.isfile(target):
                return False
            return _is_copy(member, target, trust_times) if member else filecmp.cmp(path, target, shallow=trust_times)

        def settles_at(target: str) -> bool:
            return holds_it(target) if os.path.lexists(target) else self._copy(path, target)

        parent, name = os.path.split(path)
        parent = os.path.realpath(parent)
        source = _digest(os.path.join(parent, name))
        if member:
            parent, name = file_name(os.path.basename(parent)), file_name(name)
        stem, suffix = os.path.splitext(name)
        stem, suffix = clipped(f"{stem}-{os.path.basename(parent)}", LONGEST_NAME - 20), clipped(suffix, 10)
        plain, marked = os.path.join(folder, name), os.path.join(folder, f"{stem}-{source}")
        if holds_it(marked + suffix):
            return
        key = _digest(folded(plain))
        owner = self._claims.execute("SELECT source FROM claims WHERE name = ?", [key]).fetchone()
        if owner in (None, (source,)) and settles_at(plain):
            self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", [key, source])
            return
        for version in count(1):  # past 1 only for an image that has been edited since it was last sorted
            if settles_at(f"{marked}{f'-{version}' if version > 1 else ''}{suffix}"):
                return

    def _copy(self, path: str, target: str) -> bool:
        """False if something took the name meanwhile. A hard link would need no look, but exFAT drives have none."""
        draft = self._folder / DRAFT
        if hasattr(os, "chflags") and draft.is_file() and not draft.is_symlink():
            os.chflags(draft, 0)  # an earlier release could leave one locked
        draft.unlink(missing_ok=True)
        if member := files.member(path):
            draft.write_bytes(member.unpacked().getbuffer())
            with suppress(OSError, OverflowError):
                os.utime(draft, (_time_of(member),) * 2)
        else:
            shutil.copyfile(path, draft)
            # Not `copystat`: with the flags of a photo that macOS has locked, the draft could never be renamed.
            with suppress(OSError):  # some drives keep no permissions
                status = os.stat(path)
                os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
                shutil.copymode(path, draft)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if is_free := not os.path.lexists(target):
            os.rename(draft, target)
        return is_free


def _time_of(member: Member) -> float:
    return time.mktime((*member.info.date_time, 0, 0, -1))


def _is_copy(member: Member, target: str, trust_times: bool) -> bool:
    status, checksum = os.stat(target), 0
    if status.st_size != member.info.file_size:
        return False
    if trust_times and status.st_mtime == _time_of(member):
        return True
    with open(target, "rb") as file:
        while chunk := file.read(1 << 16):
            checksum = zlib.crc32(chunk, checksum)
    return checksum == member.info.CRC


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=6).hexdigest()
