"""Which files in a sorted folder are resrun's untouched copies, and which a user has put there or edited."""

import os
import re
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from resrun.data import files
from resrun.data.images.discovery import is_hidden_name

# A line for each copy: the digest of its bytes, and FOLDER/NAME, percent-encoded. A later line replaces an earlier one.
MANIFEST, REMOVED = ".resrun-sorted", "-"
_LINE = re.compile(rb"([0-9a-f]{32}|-) ([\w.~%-]+/[\w.~%-]+)\n")


def file_digest(path: str) -> str:
    return files.sha256_of(path).hex()[:32]


class Elsewhere(NamedTuple):
    """An image's copies outside the folders that it now belongs in."""

    untouched: list[str]
    by_hand: bool  # whether any was moved, edited or put there by someone else


class Manifest:
    """An index of a sorted folder: the copies that earlier runs recorded, and the files found there now."""

    def __init__(self, root: Path, tables: sqlite3.Connection) -> None:
        self._root, self._sql, self._separator = root, tables.execute, ""
        tables.executescript("""
            CREATE TABLE recorded (path PRIMARY KEY, folder, name, digest) WITHOUT ROWID;
            CREATE INDEX recorded_digests ON recorded (digest);
            CREATE TABLE found (path PRIMARY KEY, folder, name, size, digest) WITHOUT ROWID;
            CREATE INDEX found_digests ON found (size, digest);
            CREATE INDEX found_names ON found (name);
        """)
        with suppress(FileNotFoundError), (root / MANIFEST).open("rb") as lines:
            for line in lines:
                self._separator = "" if line.endswith(b"\n") else "\n"  # a full disk may have left half a line
                if match := _LINE.fullmatch(line):
                    row = (path := unquote_to_bytes(match[2])), *path.split(b"/", 1), match[1].decode()
                    self._sql("REPLACE INTO recorded VALUES (?, ?, ?, ?)", row)
        self._sql("DELETE FROM recorded WHERE digest = ?", [REMOVED])

    def folders(self) -> set[str]:
        """The class folders of earlier runs that are still there."""
        recorded = {os.fsdecode(folder) for (folder,) in self._sql("SELECT DISTINCT folder FROM recorded")}
        return recorded & {each.name for each in os.scandir(self._root) if each.is_dir(follow_symlinks=False)}

    def scan(self, folders: Iterable[str]) -> None:
        """Note the files in these class folders, at any depth."""
        waiting = [os.fsencode(folder) for folder in folders if (self._root / folder).is_dir()]
        while waiting:
            with os.scandir(self._full_path(parent := waiting.pop())) as entries:
                for entry in (each for each in entries if not is_hidden_name(each.name)):
                    path = parent + b"/" + (name := os.fsencode(entry.name))
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(path)
                    elif entry.is_file(follow_symlinks=False):
                        row = path, path.partition(b"/")[0], name, entry.stat().st_size
                        self._sql("INSERT INTO found VALUES (?, ?, ?, ?, NULL)", row)

    def elsewhere(self, digest: str, size: int, folders: Collection[str]) -> Elsewhere:
        """Find copies, outside `folders`, of the image with this digest and size, and whether a user touched any."""
        # A file is read only once an image of its size comes, and then never again.
        unread = "SELECT path FROM found WHERE size = ? AND digest IS NULL LIMIT 1"
        while row := self._sql(unread, [size]).fetchone():
            self._sql("UPDATE found SET digest = ? WHERE path = ?", [self._digest_at(row[0]), row[0]])
        own = list(map(os.fsencode, folders))
        outside = f"found.folder NOT IN ({', '.join('?' * len(own))})"
        same = self._sql(
            f"""SELECT path, recorded.digest IS found.digest FROM found LEFT JOIN recorded USING (path)
            WHERE size = ? AND found.digest = ? AND {outside}""",
            [size, digest, *own],
        ).fetchall()
        edited = self._sql(
            f"""SELECT 1 FROM recorded JOIN found USING (path)
            WHERE recorded.digest = ? AND found.digest IS NOT recorded.digest AND {outside}""",
            [digest, *own],
        ).fetchone()
        moved_and_edited = self._sql(
            f"""SELECT 1 FROM recorded CROSS JOIN found USING (name) WHERE recorded.digest = ? AND {outside}
            AND recorded.path NOT IN (SELECT path FROM found) AND found.path NOT IN (SELECT path FROM recorded)""",
            [digest, *own],
        ).fetchone()
        untouched = [self._full_path(path) for path, is_ours in same if is_ours]
        return Elsewhere(untouched, bool(edited or moved_and_edited) or len(untouched) < len(same))

    def add(self, copy: str, digest: str) -> None:
        """Record a copy. Call it before making the copy, or a killed run's file would pass for the user's."""
        path = os.fsencode(Path(copy).relative_to(self._root).as_posix())
        if not self._sql("SELECT 1 FROM recorded WHERE path = ? AND digest = ?", [path, digest]).fetchone():
            self._append(digest, path)

    def forget(self, digest: str, but_in: Collection[str]) -> None:
        """Record that an image's copies outside the folders `but_in` are gone, so any found later is the user's."""
        for path, folder in self._sql("SELECT path, folder FROM recorded WHERE digest = ?", [digest]).fetchall():
            if os.fsdecode(folder) not in but_in:
                self._append(REMOVED, path)

    def _append(self, digest: str, path: bytes) -> None:
        with (self._root / MANIFEST).open("a", encoding="ascii", newline="") as file:
            file.write(f"{self._separator}{digest} {quote(path)}\n")
        self._separator = ""
        for table in "recorded", "found":
            self._sql(f"DELETE FROM {table} WHERE path = ?", [path])

    def _full_path(self, path: bytes) -> str:
        return os.path.join(self._root, *os.fsdecode(path).split("/"))

    def _digest_at(self, path: bytes) -> str:
        try:
            return file_digest(self._full_path(path))
        except OSError:  # gone since the scan, or not ours to read
            return ""
