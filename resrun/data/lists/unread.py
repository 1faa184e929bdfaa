"""Advice on the files of a download that may hold its images or labels, but that we do not read."""

import os
import re

from resrun.data import files
from resrun.data.lists.names import TRAIN, meaning, visible_files
from resrun.system.text import printable

ARCHIVE = re.compile(r".+\.(tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.\d+)?", re.IGNORECASE)
_TABLE = re.compile(r"(.+)\.(jsonl?|ndjson|xlsx?|ods|parquet|mat)", re.IGNORECASE)


def unread_labels(folder: str) -> str:
    """A sentence to append to a message, or nothing."""
    for name in _file_names(folder):
        if (table := _TABLE.fullmatch(name)) and ((said := meaning(table[1])).says_labels or said.split):
            path = printable(os.path.join(folder, name))
            return f". {path} is in a format that we don't read: if it has the labels, save it as CSV beside itself"
    return ""


def unread_images(folder: str) -> str:
    """The same, for an archive that cannot be read in place."""
    for name in _file_names(folder):
        is_nested = name.lower().endswith(".zip") and files.is_zipped(folder)
        if is_nested or ARCHIVE.fullmatch(name):
            first = "the zip that holds it" if is_nested else "it"
            return printable(f". If the images are in {os.path.join(folder, name)}, unpack {first} first")
    return ""


def _file_names(folder: str) -> list[str]:
    names = (
        n for n in visible_files(folder) if _TABLE.fullmatch(n) or ARCHIVE.fullmatch(n) or n.lower().endswith(".zip")
    )
    return sorted(names, key=lambda name: (meaning(name).split != TRAIN, name))
