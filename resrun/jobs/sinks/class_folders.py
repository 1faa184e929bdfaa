"""A folder name for each class, which is safe and distinct on any file system."""

import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence

from resrun.data.images.discovery import is_hidden_name
from resrun.jobs.sinks.formats import UNSURE

LONGEST_NAME = 120  # bytes. File systems take 255, and encrypted ones 143

_FORBIDDEN = frozenset('/\\:*?"<>|')
_INVISIBLE = "Cc", "Cf", "Cs", "Zl", "Zp"
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


def folder_names(classes: Sequence[str]) -> list[str]:
    """A safe folder name for each class. One that would clash with another, or with `unsure`, adds its index."""
    names = [_cleaned(name) or f"class-{index}" for index, name in enumerate(classes)]
    uses = Counter(map(folded, [UNSURE, *names]))
    for index, name in enumerate(names):
        if uses[folded(name)] > 1:
            while folded(name := f"{name}-{index}") in uses:
                pass
            names[index] = name
    return list(map(storable, names))


def folded(name: str) -> str:
    """The name with case and Unicode form normalised, so names that macOS or Windows confuse are equal."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def utf8(name: str) -> bytes:
    return name.encode("utf-8", sys.getfilesystemencodeerrors())


def storable(name: str) -> str:
    """A name that the locale cannot spell goes to the file system as UTF-8."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(utf8(name))
    return name


def clipped(name: str, most_bytes: int) -> str:
    name = name[:most_bytes]
    while len(utf8(name)) > most_bytes:
        name = name[:-1]
    return name


def file_name(name: str) -> str:
    """A zip member's name, made safe to use as a file name on any file system."""
    stem, suffix = os.path.splitext(name)
    return storable(f"{_cleaned(stem) or '_'}.{_cleaned(suffix)[:10]}".rstrip("."))


def _cleaned(name: str) -> str:
    name = "".join("_" if c in _FORBIDDEN or unicodedata.category(c) in _INVISIBLE else c for c in name)
    name = clipped(name.lstrip(". "), LONGEST_NAME).rstrip(". ")
    return f"_{name}" if is_hidden_name(name) or _WINDOWS_DEVICE.fullmatch(name) else name
