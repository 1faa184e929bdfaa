"""What a data set's folder holds besides its classes, and whether any of that was wrongly passed over."""

import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import repeat

from resrun.data import files
from resrun.data.images.discovery import find_images, holds_images
from resrun.data.lists import names
from resrun.data.lists.dataset import Dataset
from resrun.data.lists.locating import Locator, home_of
from resrun.data.lists.names import TRAIN, Meaning, each_visible, has_suffix, meaning, stem_of, suffix_of, visible
from resrun.data.lists.options import ListOptions, is_named_as_corrections
from resrun.data.lists.problems import AmbiguityError
from resrun.data.lists.reading import paths_in, read_list
from resrun.data.lists.roles import Roles, find_roles
from resrun.data.lists.table import Table, parse_table
from resrun.data.lists.titles import says_label
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

_SUFFIXES = *names.LIST_SUFFIXES, *names.UNREAD_FORMATS, ".xml", ".yaml", ".yml", ".names"
_NAMES_FILE = re.compile(r"class|label|categor|synset|names?\b", re.IGNORECASE)
# The last word says what a file holds: `class_names` does, and `class_weights` does not.
_NAMES_WORD = re.compile(
    r".*(class(es)?|labels?|categor(y|ies)|synsets?|names?|map(ping)?|list|dict|words|ids?)|i[nd]\w*(x|ces)"
)
# These name images without labelling them. The last two, and `_RESULTS`, are resrun's own.
_NO_LABELS = re.compile(
    r"licen[cs]e|readme|credit|attribution|checksum|md5|sha\d|submission|\.paths$|\.history$", re.IGNORECASE
)
_RESULTS = "path,rank,index,label,", "path,label,finding,", "path,label,predicted,", '"predictions": ['
_SPLITS_FILE = re.compile(r"(train|val|test|[-_ ])*(split|partition)s?|setid", re.IGNORECASE)
_MOST_FILES = 50  # past this they are one for each image
_DEEPEST = 100  # past this, it is a loop of links
_BYTES_SEARCHED = 1 << 20


class Listing:
    """A file that may be a list of the images."""

    def __init__(self, path: str, options: ListOptions) -> None:
        self.path, self.options, self.said = path, options, meaning(stem_of(path))

    @cached_property
    def table(self) -> Table:
        return parse_table(self.path, self.options)

    @cached_property
    def roles(self) -> Roles:
        return find_roles(self.table, self.options)

    def read(self) -> Dataset:
        return read_list(self.table, self.roles, self.options)

    @cached_property
    def finds_images(self) -> bool:
        try:
            reading, rows = self.table.reading, self.table.sample
        except DataError as error:
            return isinstance(error, AmbiguityError)
        # The line `3,cat` of a list of classes finds 3.png too.
        is_legend = "class" in stem_of(self.path).lower() and len({row[-1] for row in rows}) == len(rows)
        return bool(reading.found) and (reading.has_suffixes or not is_legend)

    @cached_property
    def has_labels(self) -> bool:
        with suppress(DataError):  # reading it will say what is in doubt
            roles = self.roles
            return any(row[column] for row in self.table.sample for column in roles.labels) or roles.split is not None
        return not self.options.label_column or self.said.split in (TRAIN, None)

    @property
    def is_lost(self) -> bool:
        """Whether it is named as the training list, and none of its images is found."""
        return self.said[:2] == (TRAIN, ()) and not self.finds_images

    def labels_and_splits(self) -> dict[str, tuple[str, str]]:
        """Each image's label and split, by its absolute path. Either may be empty."""
        if not self.has_labels:
            return dict.fromkeys(map(os.path.abspath, paths_in(self.table)), ("", ""))
        dataset = self.read()
        said = zip(dataset.labels, dataset.splits or repeat(""), strict=False)
        return dict(zip(map(os.path.abspath, dataset.paths), said, strict=True))

    @property
    def says_labels(self) -> bool:
        """Whether its name or its column's title says so, as that of a list of photographers does not."""
        is_named = self.said.split or re.search("label|class|truth|annotation", stem_of(self.path), re.IGNORECASE)
        return bool(is_named or self.roles.classes) or any(says_label(self.table.title(c)) for c in self.roles.labels)

    def labelled_like(self, training: "Listing") -> "Listing | None":
        """This list, read with the training list's label column. None if it lacks that, as a competition's does."""
        own, theirs = set(self.table.header), set(training.table.header)
        if not (own and theirs):
            return self if self.said.split == names.VAL or self.table.width >= training.table.width else None
        columns = tuple(map(training.table.title, training.roles.labels))
        if own.issuperset(columns) and not training.roles.classes:
            return Listing(self.path, replace(self.options, remembered_columns=columns))
        own.discard(self.table.header[self.table.path_column])
        return None if own <= theirs.difference(columns) else self

    def lies_in(self, path: str) -> bool:
        """Whether its images are in this folder, or could be in this list."""
        top, base = os.path.join(os.path.abspath(path), ""), os.path.abspath(self.table.reading.locator.base)
        return not files.is_folder(path) or all(os.path.join(base, f).startswith(top) for f in self.table.reading.found)


class Folder:
    """One folder of a data set, with its subfolders and lists. `outer` is the folder that holds it."""

    def __init__(self, path: str, options: ListOptions, outer: "Folder | None" = None) -> None:
        self.path, self.options = path, options
        self.wrappers: tuple[str, ...] = (*outer.wrappers, os.path.basename(path)) if outer else ()
        if len(self.wrappers) > _DEEPEST:
            raise DataError(f"{path} is over {_DEEPEST} folders deep")
        # What has been looked at, from the top folder down.
        self.seen_files: list[str] = outer.seen_files if outer else []
        self.seen_folders: list[str] = outer.seen_folders if outer else []
        self.other_files = self._data_files(path)

    @cached_property
    def loose_images(self) -> int:
        return sum(map(has_suffix, each_visible(self.path, files.FILE)))

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def inside(self, name: str) -> "Folder":
        return Folder(self.path_of(name), self.options, self)

    @cached_property
    def image_folders(self) -> list[str]:
        """The subfolders that hold images, but for masks beside a folder such as `images`."""
        found = [name for name in self._subfolders if holds_images(self.path_of(name))]
        photos = [name for name in found if not meaning(name).says_masks]
        if not (photos and all(meaning(name).is_structural for name in photos)):
            return found
        for path in map(self.path_of, sorted(set(found) - set(photos))):
            log.warning("%s: left out %s of masks", path, counted(sum(1 for _ in find_images([path])), "image"))
        return photos

    @cached_property
    def _subfolders(self) -> list[str]:
        return [name for name in visible(self.path, files.FOLDER) if not self.options.ignores(self.path_of(name))]

    @cached_property
    def lists(self) -> list[Listing]:
        """The files that may list its images: here, and in folders such as `meta`."""
        found = list(self.other_files)
        for folder in map(self.path_of, sorted(set(self._subfolders) - set(self.image_folders))):
            for each in folder, *(os.path.join(folder, name) for name in visible(folder, files.FOLDER)[:_MOST_FILES]):
                found += self._data_files(each)
        self.seen_files += found
        here = os.path.normpath(self.path)
        own = (path for path in found if path in self.other_files or os.path.normpath(home_of(path)) == here)
        lists = (path for path in own if suffix_of(path) in names.LIST_SUFFIXES and not is_named_as_corrections(path))
        return [Listing(path, self.options) for path in lists]

    def _data_files(self, folder: str) -> list[str]:
        """The files that may be about all the images, and not about one. Excel's lock files start with ~$."""
        found = [n for n in each_visible(folder, files.FILE) if n.lower().endswith(_SUFFIXES) or n in names.SPLITS]
        uses, images = Counter(map(suffix_of, found)), Locator(folder, "utf_8")
        found = [n for n in found if uses[suffix_of(n)] <= _MOST_FILES or _is_named_for_labels(meaning(stem_of(n)))]
        found = [n for n in sorted(found)[: 4 * _MOST_FILES] if n[:2] != "~$" and not _NO_LABELS.search(stem_of(n))]
        paths = (os.path.join(folder, n) for n in found if not any(map(has_suffix, images.matches(stem_of(n)))))
        return [path for path in paths if not self.options.ignores(path)]

    def list_for(self, split: str | None, like: Listing | None = None, labelled: bool = False) -> Listing | None:
        """The list that is named for this split. The rest of its name is nothing, or the same as in `like`."""
        rest = like.said.rest if like else ()
        named = [each for each in self.lists if each.said[:2] == (split, rest) and (split or each.said.says_labels)]
        return self._single_list(named, labelled)

    def training_list(self, any_name: bool, allow_missing: bool) -> Listing | None:
        """The list of training labels. `allow_missing` takes one whose images are missing, to report them by line."""
        found = self.list_for(TRAIN, labelled=True) or self.list_for(None, labelled=True)
        if any_name and not found:
            found = self._single_list([each for each in self.lists if each.said.split in (TRAIN, None)], labelled=True)
        named = (each for each in self.lists if each.is_lost or os.path.basename(each.path).lower() == "labels.csv")
        return found or next((each for each in named if allow_missing and not each.finds_images), None)

    def _single_list(self, lists: list[Listing], labelled: bool) -> Listing | None:
        """The best of the lists that find images, or None. Refuses if several are as good."""
        found = [each for each in lists if each.finds_images and (not labelled or each.has_labels)]
        found = [each for each in found if not names.TRAIN_AND_VAL.search(stem_of(each.path))] or found
        found = [each for each in found if "label" in stem_of(each.path).lower()] or found
        if len({stem_of(each.path) for each in found}) > 1:  # one list in two formats is compared as an unused one
            raise self.ambiguity([each.path for each in found])
        return found[0] if found else None

    def ambiguity(self, paths: list[str]) -> DataError:
        choices = " or ".join(paths[:5])
        return DataError(f"the images of {self.path} could be {choices}. Name one of them, or --ignore the others")


def _is_named_for_labels(said: Meaning) -> bool:
    return not said.rest and bool(said.split or said.says_labels)


def names_files_in(paths: Iterable[str], used: Collection[str]) -> tuple[str, ...]:
    """The unused files whose own names suggest that they hold the classes' names."""
    unused = (path for path in paths if path not in used and not meaning(stem_of(path)).split)
    named = (path for path in unused if _NAMES_FILE.search(os.path.basename(path)))
    last_words = {path: "".join(names.words_of(stem_of(path))[-1:]) for path in named}
    return tuple(path for path, word in last_words.items() if _NAMES_WORD.fullmatch(word) or path.endswith(".names"))


def refuse_unused(top: Folder, used: Collection[str], datasets: list[Dataset]) -> None:
    """Refuse a file that may hold other labels or splits than those that were read."""
    twins = {os.path.splitext(path)[0] for path in used if not files.is_folder(path)}
    for path in top.seen_files:
        stem, listing = stem_of(path), Listing(path, top.options)
        if path in used or (os.path.splitext(path)[0] in twins and not listing.finds_images):
            continue
        if is_in_doubt := is_named_as_corrections(path):
            use: str | None = f"To apply it, give --corrections {shlex.quote(path)}"
        elif use := names.UNREAD_FORMATS.get(suffix_of(path)):
            is_in_doubt = _is_named_for_labels(listing.said) or bool(_SPLITS_FILE.fullmatch(stem))
        elif is_in_doubt := listing.is_lost:
            use = "Its images are not found: to see why, name it in place of the folder"
        elif is_in_doubt := bool(_SPLITS_FILE.fullmatch(stem)) or _adds_labels_or_splits(listing, datasets):
            use = f"To use it, {_advice_on_using(listing)}"
        if is_in_doubt and not names.TRAIN_AND_VAL.search(stem):
            raise DataError(
                f"{path} may label or split these images, and was not used. {use}. Or give --ignore {shlex.quote(path)}"
            )


def _advice_on_using(listing: Listing) -> str:
    try:
        listing.read()
    except AmbiguityError:
        pass  # naming it shows the choices
    except DataError:
        return "write one CSV with each image's path, label and split (train, val or test), and name that"
    return "name it in place of the folder"


def _adds_labels_or_splits(listing: Listing, datasets: list[Dataset]) -> bool:
    """Whether it names some of these images, and has other classes, or splits, or leaves images out."""
    if not suffix_of(listing.path).startswith(".xls"):  # a glance spares most files the search for their images
        with files.open_file(listing.path) as file:
            text = file.read(_BYTES_SEARCHED).replace(b"\0", b"").decode(errors="replace")
        words = set(re.split(r"""[\s,;|"'/\\<>:=]+""", text))
        own = (path.rpartition(os.sep)[2].rpartition(" ")[2] for dataset in datasets for path in dataset.paths)
        with_suffix = {name in words for name in own if name in words or name.rpartition(".")[0] in words}
        if not with_suffix or any(start in text[:1000] for start in _RESULTS):
            return False
        if not listing.finds_images and True in with_suffix and files.is_folder(root := datasets[0].source):
            listing = Listing(listing.path, replace(listing.options, root=root))
        if not listing.finds_images:
            return True in with_suffix  # any number may be some image's id
    try:
        said = listing.labels_and_splits() if listing.finds_images else {}
    except DataError:
        return True
    for dataset in datasets:
        pairs = set(zip(map(said.get, map(os.path.abspath, dataset.paths)), dataset.labels, strict=True))
        theirs, labels = {each for each, _ in pairs}, {label for _, label in pairs}
        are_alike = theirs == {("", "")} or len(pairs) == len(theirs) == len(labels)
        if theirs != {None} and (None in theirs or not are_alike):
            return True
    return False
