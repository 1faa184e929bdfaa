"""From a path as a list spells it to the file that it means."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

from resrun.data import files
from resrun.data.images.discovery import find_images
from resrun.data.lists.names import TEST, TRAIN, VAL, each_visible, has_suffix, meaning, stem_of, suffix_of, visible
from resrun.errors import DataError

# What pandas makes of the id 101 in a column that has a gap.
_ID_AS_FLOAT = re.compile(r"(\d+)\.0+")
_LISTS_FOLDER = re.compile(r"meta(data)?|annotations?|labels?|lists?|(.+[-_ ])?splits?|ImageSets|csvs?", re.IGNORECASE)
_DEEPEST_IMAGES = 3
_MOST_FOLDERS_TRIED = 8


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
        path = self.normalized(written)
        if self._is_file(path):
            return [path]
        for spelling in dict.fromkeys((path, *self._respellings(written))):
            if spelling != path and self._is_file(spelling):
                return [spelling]
            if spelling and not has_suffix(spelling):
                completed = (spelling + suffix for suffix in self._suffixes_in(os.path.dirname(spelling)))
                if found := [file for file in completed if self._is_file(file)]:
                    return found
        return []

    def normalized(self, path: str) -> str:
        if self._is_zipped:  # A list in a zip cannot name files outside it.
            return os.path.splitdrive(path)[1].lstrip("/\\").removeprefix("./")
        return os.path.expanduser(path) if path.startswith("~/") else path.removeprefix("./")

    def _respellings(self, written: str) -> Iterator[str]:
        path = self.normalized(written.replace("\\", "/"))
        yield path
        if not path.isascii():
            # macOS and Linux spell accents in different ways, and `find` prints a name's bytes whatever they are.
            yield unicodedata.normalize("NFC", path)
            yield unicodedata.normalize("NFD", path)
            yield os.fsdecode(path.encode(self._name_encoding, "replace"))
        elif whole_number := _ID_AS_FLOAT.fullmatch(path):
            yield whole_number[1]

    def _is_file(self, path: str) -> bool:
        return files.is_file(self._prefix + path if self._prefix and not os.path.isabs(path) else path)

    def _suffixes_in(self, folder: str) -> list[str]:
        """A folder's few image suffixes: trying those is quick, and takes no memory for each file."""
        if folder not in self._suffixes_by_folder:
            names = filter(has_suffix, each_visible(os.path.join(self.base, folder), files.FILE))
            self._suffixes_by_folder[folder] = sorted({os.path.splitext(name)[1] for name in names})
        return self._suffixes_by_folder[folder]


class SearchingLocator(Locator):
    """Finds a bare name in any subfolder, and a path whose first folders are not here.

    It keeps out of folders of masks, and out of those of splits other than `splits`, if those are given.
    """

    def __init__(self, base: str, list_encoding: str, splits: Collection[str | None] | None = None) -> None:
        super().__init__(base, list_encoding)
        self._splits = splits

    def matches(self, written: str) -> list[str]:
        *folders, name = written.replace("\\", "/").removeprefix("./").split("/")
        if not folders:
            return next(filter(None, map(self._files_named, self._respellings(name))), [])
        for start, folder in enumerate(folders):
            if found := super().matches("/".join([*folders[start:], name])):
                return found
            if meaning(folder).split:  # another split may have the same names
                break
        return []

    def _files_named(self, name: str) -> list[str]:
        if not has_suffix(name):
            return self._by_stem.get(name, [])
        return [path for path in self._by_stem.get(os.path.splitext(name)[0], ()) if os.path.basename(path) == name]

    def _may_search(self, folders: list[str]) -> bool:
        is_own = self._splits is None or all(meaning(folder).split in self._splits for folder in folders)
        # A class may be called `mask`.
        return is_own and not any(meaning(folder).says_masks and folder.lower() != "mask" for folder in folders)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        top = os.path.join(self.base or ".", "")
        with suppress(DataError):
            for path in find_images([top]):
                *folders, name = (path := path.removeprefix(top)).split(os.sep)
                if self._may_search(folders):
                    paths = found.setdefault(os.path.splitext(name)[0], [])
                    # Two of each suffix are enough to show that a name is ambiguous.
                    if sum(os.path.basename(other) == name for other in paths) < 2:
                        paths.append(path)
        return found


def home_of(list_path: str) -> str:
    """The folder that a list belongs to. Kaggle unpacks `train.csv.zip` as `train.csv/train.csv`."""
    folder, name = os.path.split(list_path)
    is_inside = os.path.basename(folder) == name or _LISTS_FOLDER.fullmatch(os.path.basename(folder))
    return os.path.dirname(folder) if is_inside else folder


def locators_for(list_path: str, encoding: str, root: str | None) -> Iterator[Sequence[Locator]]:
    """In the order to try them: the usual bases, each likely folder beside the list, then searches below those."""
    if root is not None and not files.is_folder(root):
        raise DataError(f"--root {root} is not a folder")
    is_file, splits = files.is_file(list_path), _splits_for(list_path)
    if root is not None:
        yield [Locator(root, encoding)]
        yield [SearchingLocator(root, encoding, splits if splits[0] else None)]
        return
    folder, home = os.path.dirname(list_path) if is_file else "", home_of(list_path)
    is_here = files.is_zipped(folder) or os.path.samefile(folder or ".", ".")
    yield [Locator(base, encoding) for base in ([folder] if is_here else [folder, ""])]
    if is_file:
        beside = list(islice(_image_folders(home, splits, _DEEPEST_IMAGES), _MOST_FOLDERS_TRIED))
        yield from ([Locator(base, encoding)] for base in [home] * (home != folder) + beside)
        yield from ([SearchingLocator(base, encoding)] for base in beside if meaning(os.path.basename(base)).split)
        yield [SearchingLocator(home, encoding, splits)]


def _splits_for(list_path: str) -> list[str | None]:
    """The splits whose folders may hold a list's images, the likeliest first. None is a folder of no split.

    Ids can repeat between splits, so a list is never matched with another split's folder, except that validation
    images are often a part of the training folder.
    """
    said = meaning(stem_of(list_path))
    own = TEST if "submission" in said.rest else said.split or TRAIN
    if own == TRAIN and not said.split and (not said.says_labels or "list" in stem_of(list_path).lower()):
        return [None]  # nothing says which split it is of
    return [own, None, TRAIN] if own == VAL else [own, None]


def _image_folders(folder: str, splits: list[str | None], depth: int) -> Iterator[str]:
    """The folders and zips here whose names say that they hold images of these splits, the likeliest first."""
    names = visible(folder, files.FOLDER) if depth else []
    has_zips = depth == _DEEPEST_IMAGES and not files.is_zipped(folder)
    zips = [name for name in visible(folder, files.FILE) if suffix_of(name) == ".zip"] if has_zips else []
    said = {name: meaning(name) for name in names} | {name: meaning(stem_of(name)) for name in zips}
    fitting = sorted(
        (splits.index(each.split), name in zips, len(each.rest), name)
        for name, each in said.items()
        if each.split in splits and (each.split or each.says_images or names == [name]) and not each.says_masks
    )
    # Folders that differ only by a number each hold a part, and a list has one base.
    uses = Counter(re.sub(r"\d+", "0", name) for *_, name in fitting)
    for *_, name in fitting:
        if uses[re.sub(r"\d+", "0", name)] == 1:
            yield (path := os.path.join(folder, name))
            yield from _image_folders(path, splits, depth - 1)
