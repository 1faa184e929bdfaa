"""From a path as a list spells it to the file that it means."""

import os
import re
import unicodedata
from collections.abc import Iterator

from resrun.data import files
from resrun.data.images.discovery import is_image_name

# What pandas makes of the id 101 in a column that has a gap.
_ID_AS_FLOAT = re.compile(r"(\d+)\.0+")


class Locator:
    """Finds files below one base folder. An empty base is the working directory."""

    def __init__(self, base: str, list_encoding: str) -> None:
        self.base = base
        self._name_encoding = "cp1252" if list_encoding == "cp1252" else "utf_8"
        self._prefix = os.path.join(base, "")
        self._is_zipped = files.is_zipped(base)
        self._suffixes_by_folder: dict[str, list[str]] = {}

    def matches(self, written: str) -> list[str]:
        """The files that a path can mean, relative to the base. Only an id with no suffix can have several."""
        path = self.tidy(written)
        if self._is_file(path):
            return [path]
        for spelling in dict.fromkeys((path, *self._respellings(written))):
            if spelling != path and self._is_file(spelling):
                return [spelling]
            if spelling and not is_image_name(spelling):
                completed = (spelling + suffix for suffix in self._suffixes_in(os.path.dirname(spelling)))
                if found := [file for file in completed if self._is_file(file)]:
                    return found
        return []

    def tidy(self, path: str) -> str:
        if self._is_zipped:  # A list in a zip cannot name files outside it.
            return os.path.splitdrive(path)[1].lstrip("/\\").removeprefix("./")
        return os.path.expanduser(path) if path.startswith("~/") else path.removeprefix("./")

    def _respellings(self, written: str) -> Iterator[str]:
        path = self.tidy(written.replace("\\", "/"))
        yield path
        if not path.isascii():
            # macOS and Linux spell accents in different ways, and `find` prints a name's bytes whatever they are.
            yield unicodedata.normalize("NFC", path)
            yield unicodedata.normalize("NFD", path)
            yield os.fsdecode(path.encode(self._name_encoding, "replace"))
        elif whole_number := _ID_AS_FLOAT.fullmatch(path):
            yield whole_number[1]

    def _is_file(self, path: str) -> bool:
        return files.is_file(path if os.path.isabs(path) else self._prefix + path)

    def _suffixes_in(self, folder: str) -> list[str]:
        """A folder's few image suffixes: trying those is quick, and takes no memory for each file."""
        if folder not in self._suffixes_by_folder:
            try:
                names = (name for name, _ in files.entries(os.path.join(self.base, folder) or "."))
                suffixes = {os.path.splitext(name)[1] for name in names if is_image_name(name)}
            except (OSError, ValueError):
                return []
            self._suffixes_by_folder[folder] = sorted(suffixes)
        return self._suffixes_by_folder[folder]
