"""Finding the image files under the paths that a user names. Only names are judged; no file is opened."""

import errno
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath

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


def is_image_name(name: str) -> bool:
    """Whether a file name or path ends in the suffix of a format that we read, in any case."""
    return _suffix(name) in IMAGE_SUFFIXES


def is_raw_name(name: str) -> bool:
    """Whether a file name or path ends in the suffix of a camera RAW format."""
    return _suffix(name) in RAW_SUFFIXES


def is_hidden_name(name: str) -> bool:
    """Whether a folder's entry is neither an image nor a class, whatever it holds."""
    return name.startswith(".") or name in _HOUSEKEEPING_FOLDERS


@dataclass
class Skipped:
    """A running count of what a search passed over. A hidden folder counts once."""

    hidden: int = 0
    other: int = 0
    raw: int = 0
    loops: int = 0

    def summary(self) -> str | None:
        """One line for the log, or None if nothing was skipped."""
        kinds = (
            (self.raw, "camera RAW file (a format we don't read)", "camera RAW files (a format we don't read)"),
            (self.other, "file with no image suffix", "files with no image suffix"),
            (self.hidden, "hidden file or folder", "hidden files or folders"),
            (self.loops, "symlink loop", "symlink loops"),
        )
        counts = [f"{count:,} {one if count == 1 else many}" for count, one, many in kinds if count]
        return f"skipped {', '.join(counts)}" if counts else None


def find_images(paths: Iterable[str], skipped: Skipped | None = None) -> Iterator[str]:
    """Yield each path in turn, a folder being replaced by the images below it, sorted by name.

    What is named but missing, or found but unreadable, is yielded too, so that loading reports it by name.
    """
    skipped = Skipped() if skipped is None else skipped
    searched: list[str] = []
    found_any = False
    for path in paths:
        for image in _walk(path, skipped) if os.path.isdir(path) else (path,):
            found_any = True
            yield image
        if not found_any:
            searched.append(path)
    if not found_any:
        raise DataError(_nothing_found(searched, skipped))


def _walk(root: str, skipped: Skipped) -> Iterator[str]:
    # A stack rather than recursion: a tree can be deeper than Python's call stack.
    open_folders: list[tuple[PurePath, Iterator[os.DirEntry[str]]]] = []

    def enter(folder: str) -> Iterator[str]:
        real = PurePath(os.path.realpath(folder))
        # A link to any folder that contains us leads back here, even if it points above the root.
        if any(ancestor.is_relative_to(real) for ancestor, _ in open_folders):
            skipped.loops += 1
            return
        try:
            with os.scandir(folder) as listing:
                open_folders.append((real, iter(sorted(listing, key=lambda entry: entry.name))))
        except OSError:
            yield folder

    yield from enter(root)
    while open_folders:
        entry = next(open_folders[-1][1], None)
        if entry is None:
            open_folders.pop()
        elif is_hidden_name(entry.name):
            skipped.hidden += 1
        else:
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                if error.errno == errno.ELOOP and not is_image_name(entry.name):
                    skipped.loops += 1
                else:
                    yield entry.path
                continue
            if is_folder:
                yield from enter(entry.path)
            elif is_image_name(entry.name):
                yield entry.path
            elif is_raw_name(entry.name):
                skipped.raw += 1
            else:
                skipped.other += 1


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
