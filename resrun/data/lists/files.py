"""From a path as a list spells it to the file that it means."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, cached_property

from resrun.data import files
from resrun.data.images.discovery import find_images, is_image_name
from resrun.data.lists.names import meaning
from resrun.errors import DataError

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


class SearchingLocator(Locator):
    """Finds a bare name in any subfolder, and a path whose first folders are not here.

    It keeps out of the folders of splits other than `splits`, if those are given.
    """

    def __init__(self, base: str, list_encoding: str, splits: Collection[str | None] | None = None) -> None:
        super().__init__(base, list_encoding)
        self._splits = splits
        self._split_of = cache(lambda name: meaning(name).split)

    def matches(self, written: str) -> list[str]:
        *folders, name = written.replace("\\", "/").removeprefix("./").split("/")
        if not folders:
            return next(filter(None, map(self._named, self._respellings(name))), [])
        for start, folder in enumerate(folders):
            if found := super().matches("/".join([*folders[start:], name])):
                return found
            if self._split_of(folder):  # another split may have the same names
                break
        return []

    def _named(self, name: str) -> list[str]:
        if not is_image_name(name):
            return self._by_stem.get(name, [])
        return [path for path in self._by_stem.get(os.path.splitext(name)[0], ()) if os.path.basename(path) == name]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        top = os.path.join(self.base or ".", "")
        with suppress(DataError):
            for path in find_images([top]):
                *folders, name = (path := path.removeprefix(top)).split(os.sep)
                if self._splits is None or all(self._split_of(folder) in self._splits for folder in folders):
                    paths = found.setdefault(os.path.splitext(name)[0], [])
                    # Two of each suffix are enough to show that a name is ambiguous.
                    if sum(os.path.basename(other) == name for other in paths) < 2:
                        paths.append(path)
        return found
