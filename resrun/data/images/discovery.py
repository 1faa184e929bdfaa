"""Finding the image files under the paths that a user names. Only names are judged; no image is opened."""

import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath

from resrun.data import files
from resrun.errors import DataError

# Spelled out, because asking Pillow would import every one of its plugins.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
    | {".png", ".apng", ".webp", ".avif", ".avifs", ".gif"}
    | {".heic", ".heics", ".heif", ".heifs", ".hif"}
    | {".tif", ".tiff", ".bmp", ".dib"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".pfm"}
)
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos"}
    | {".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
# macOS's zip files and Synology's disks keep resource forks and thumbnails here, under the photos' own names.
_HOUSEKEEPING_FOLDERS = frozenset({"__MACOSX", "@eaDir"})
_MOST_PATHS_NAMED = 5
_SORTED_AT_ONCE = 4096


def is_image_name(name: str) -> bool:
    """Whether a file name or path ends in the suffix of a format that we read, in any case."""
    return _suffix(name) in IMAGE_SUFFIXES


def is_raw_name(name: str) -> bool:
    """Whether a file name or path ends in the suffix of a camera RAW format."""
    return _suffix(name) in RAW_SUFFIXES


def is_hidden_name(name: str) -> bool:
    """Whether to skip this folder entry: a dot file, or a housekeeping folder such as __MACOSX."""
    return name.startswith(".") or name in _HOUSEKEEPING_FOLDERS


@dataclass
class Skipped:
    """A running count of what a search passed over. A hidden folder counts once."""

    hidden: int = 0
    other: int = 0
    raw: int = 0
    loops: int = 0
    copies: int = 0

    def summary(self) -> str | None:
        """One line for the log, or None if nothing was skipped."""
        kinds = (
            (self.raw, "camera RAW file (a format we don't read)", "camera RAW files (a format we don't read)"),
            (self.other, "file with no image suffix", "files with no image suffix"),
            (self.hidden, "hidden file or folder", "hidden files or folders"),
            (self.loops, "symlink loop", "symlink loops"),
            (self.copies, "folder of sorted copies", "folders of sorted copies"),
        )
        counts = [f"{count:,} {one if count == 1 else many}" for count, one, many in kinds if count]
        return f"skipped {', '.join(counts)}" if counts else None


def find_images(paths: Iterable[str], skipped: Skipped | None = None, copies: PurePath | None = None) -> Iterator[str]:
    """Yield each path in turn, a folder or zip being replaced by the images below it, sorted by name.

    What is named but missing, or found but unreadable, is yielded too, so that loading reports it by name.
    A search does not go into the folder `copies`, unless it starts below it.
    """
    skipped = Skipped() if skipped is None else skipped
    searched: list[str] = []
    found_any = False
    for path in paths:
        for image in _walk(path, skipped, copies) if files.is_folder(path) else (path,):
            found_any = True
            yield image
        if not found_any:
            searched.append(path)
    if not found_any:
        raise DataError(_nothing_found(searched, skipped))


def holds_images(folder: str) -> bool:
    """Whether `find_images` would find anything in `folder`. It stops at the first image."""
    with suppress(OSError):
        if any(is_image_name(name) and not is_hidden_name(name) for name, _ in files.entries(folder)):
            return True
    return any(_walk(folder, Skipped(), None))


def _walk(root: str, skipped: Skipped, copies: PurePath | None) -> Iterator[str]:
    # A stack rather than recursion: a tree can be deeper than Python's call stack.
    open_folders: list[tuple[PurePath, str, Iterator[str]]] = []
    copies = copies and PurePath(os.path.realpath(copies))
    if copies and copies in PurePath(os.path.realpath(root)).parents:
        copies = None

    resolve: Callable[[str], str] = os.path.realpath
    if files.is_zipped(root):
        resolve = os.path.abspath

    def enter(folder: str) -> Iterator[str]:
        real = PurePath(resolve(folder))
        # A link to any folder that contains us leads back here, even if it points above the root.
        if any(ancestor.is_relative_to(real) for ancestor, _, _ in open_folders):
            skipped.loops += 1
        elif copies and real.is_relative_to(copies):
            skipped.copies += 1
        else:
            try:
                open_folders.append((real, os.path.join(folder, ""), _sorted_entries(folder)))
            except OSError:
                yield folder

    yield from enter(root)
    while open_folders:
        _, prefix, entries = open_folders[-1]
        name, _, kind = next(entries, "").partition("\0")
        if not name:
            open_folders.pop()
        elif is_hidden_name(name):
            skipped.hidden += 1
        elif kind == files.FOLDER:
            yield from enter(prefix + name)
        elif is_image_name(name) or kind == files.UNKNOWN:
            yield prefix + name
        elif kind == files.LOOP:
            skipped.loops += 1
        elif is_raw_name(name):
            skipped.raw += 1
        else:
            skipped.other += 1


def _sorted_entries(folder: str) -> Iterator[str]:
    """A folder's entries by name. Each sorted run is stored as one string, which saves memory in a huge folder."""
    runs, listing = [], files.entries(folder)
    # An entry is its name, a NUL and its kind, which sorts as its name does.
    while run := sorted(map("\0".join, islice(listing, _SORTED_AT_ONCE))):
        runs.append(re.finditer("[^/]+", "/".join(run)))
    return heapq.merge(*((match[0] for match in run) for run in runs))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _nothing_found(folders: list[str], skipped: Skipped) -> str:
    if not folders:
        return "no images found: no files or folders were given"
    places = ", ".join(os.path.abspath(folder) for folder in folders[:_MOST_PATHS_NAMED])
    if len(folders) > _MOST_PATHS_NAMED:
        places += f" and {len(folders) - _MOST_PATHS_NAMED:,} more folders"
    summary = skipped.summary()
    return f"no images found in or below {places}" + (f"; {summary}" if summary else "")
