"""Step 3 of reading a data set: which of its folders and lists give the images of each split."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Protocol

from resrun.data import files
from resrun.data.images.discovery import find_images
from resrun.data.lists import names
from resrun.data.lists.corrections import corrected
from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.folders import read_folder
from resrun.data.lists.labels import are_integers, spelling_key
from resrun.data.lists.names import SPLITS, TEST, TRAIN, TRAIN_AND_VAL, VAL, has_suffix, meaning, stem_of, suffix_of
from resrun.data.lists.options import DEFAULT_OPTIONS, ListOptions
from resrun.data.lists.packed import Coded
from resrun.data.lists.problems import NoLabelsError
from resrun.data.lists.reading import paths_in
from resrun.data.lists.survey import Folder, Listing, names_files_in, refuse_unused
from resrun.errors import DataError

log = logging.getLogger("resrun")

DataPath = str | os.PathLike[str]

_MAX_STRAY_IMAGES = 3  # with more loose images than this, a folder is itself a folder of images
_MOST_NAMED = 5


@dataclass
class Source:
    """A list, or a folder of classes."""

    path: str
    read: Callable[[], Dataset] | None  # None if its images have no labels
    wrappers: tuple[str, ...] = ()
    split_lists: tuple[str, ...] = ()

    @cached_property
    def dataset(self) -> Dataset:
        if self.read is None:
            near = self.path, os.path.dirname(self.path), os.path.join(self.path, "data")
            unread = next(filter(None, map(names.advice_on_unread, near)), "")
            advice = "Put each class in a subfolder of its own, or give a list of paths and labels."
            raise DataError(f"{self.path} holds no labelled images. {advice}{unread}")
        return replace(self.read(), wrappers=self.wrappers)


Sources = dict[str, Source]  # by split. A data set with no splits has a training part alone


class InMemory(Protocol):
    """A Python object that holds a data set."""

    name: str

    def sources(self, options: ListOptions) -> Sources: ...


Data = DataPath | InMemory


def read_dataset(source: Data, options: ListOptions = DEFAULT_OPTIONS) -> Dataset:
    """Images to score on: the test split if it has labels, else the validation split, else all there is."""
    download = _opened(source, options)
    return _finished(options, [download.for_scoring(TEST, VAL)], [download], is_scoring=True)[0]


def read_for_training(
    source: Data, val: Data | None, options: ListOptions, holds_out: bool
) -> tuple[Dataset, Dataset | None]:
    """The training images, and those of `val`, or else of a validation split unless the user `holds_out` a share."""
    download = _opened(source, options)
    uses = {"training on": download.training()}
    if val is None and not holds_out and (found := download.separate_split(VAL) or download.marked_split(VAL)):
        uses["validating on"] = found
    dataset, *rest = download.finish(uses)
    if options.group_column and not dataset.groups:
        raise DataError(f"{dataset.source} has no column {options.group_column!r} for --group-column")
    downloads = [download]
    if val is not None:
        downloads.append(_opened(val, replace(options, remembered_columns=dataset.columns)))
        rest = [downloads[1].for_scoring(VAL, TEST)]
    dataset, *rest = _finished(options, [dataset, *rest], downloads)
    return dataset, rest[0] if rest else None


def _finished(
    options: ListOptions, datasets: list[Dataset], downloads: list["_Download"], is_scoring: bool = False
) -> list[Dataset]:
    """The data sets that will be used, with any corrections."""
    _refuse_needless_columns(options, datasets)
    every_split = (dataset for download in downloads for dataset in download.labelled_splits())
    return corrected(options.corrections, datasets, every_split, is_scoring) if options.corrections else datasets


def _refuse_needless_columns(options: ListOptions, datasets: list[Dataset]) -> None:
    if (options.label_column or options.path_column) and not any(dataset.lines for dataset in datasets):
        flag = "--label-column" if options.label_column else "--path-column"
        raise DataError(f"the labels of {datasets[0].source} are its subfolders. Leave out {flag}, or name a list")


class _Download:
    """A list, or a folder with all that is in it."""

    def __init__(self, source: DataPath, options: ListOptions) -> None:
        self.path = os.fspath(source)
        self.is_folder = files.is_folder(self.path)
        self.top = Folder(self.path if self.is_folder else os.path.dirname(self.path), options)
        listing = Listing(self.path, options)
        self.parts = _match(self.top) if self.is_folder else {TRAIN: Source(self.path, listing.read)}

    def labelled_splits(self) -> Iterator[Dataset]:
        for part in self.parts.values():
            with suppress(NoLabelsError):
                yield from [part.dataset] if part.read else []

    def training(self) -> Dataset:
        if not (dataset := self.parts.get(TRAIN) and self.parts[TRAIN].dataset):
            other = next(iter(self.parts.values())).path
            raise DataError(f"{self.path} has no training split. To train on another, name it, as in {other}")
        if dataset.splits and not (dataset := self.marked_split(TRAIN)):
            raise DataError(f"{self.path} has no training rows. To use every row, --ignore what gives its splits")
        return dataset

    def for_scoring(self, *splits: str) -> Dataset:
        """The first of these splits that has labels, or else the training images."""
        dataset = next(filter(None, chain(map(self.separate_split, splits), map(self.marked_split, splits))), None)
        return self.finish({"scoring on": dataset or self.training()})[0]

    def separate_split(self, split: str) -> Dataset | None:
        """A split's labelled images, if it has a list or a folder of its own."""
        if not (part := self.parts.get(split)):
            return None
        if not part.read:
            self._refuse_lost_labels(split, part)
            return None
        if split == TEST and part.dataset.lines and len(part.dataset) > 1 == len(set(part.dataset.labels)):
            raise DataError(
                f"{part.path} gives every image one label, as a sample submission does. "
                f"To score on it, name it. Otherwise give --ignore {part.path}"
            )
        return part.dataset.of_split(split) or part.dataset

    def _refuse_lost_labels(self, split: str, part: Source) -> None:
        """A file such as `LOC_val_solution.csv` may label a folder of bare images that is far from it."""
        for path in self.top.seen_files if files.is_folder(part.path) else ():
            said = meaning(stem_of(path))
            is_solution = said.split == split and {"solution", "answers"} & set(said.rest)
            if is_solution and suffix_of(path) in names.LIST_SUFFIXES:
                own = os.path.join(part.path, f"labels{suffix_of(path)}")
                raise DataError(f"{path} may label {part.path}. Move it to {own}, or give --ignore {path}")

    def marked_split(self, split: str) -> Dataset | None:
        """The rows of the training list or folder that are marked as this split, if any."""
        if not ((part := self.parts.get(TRAIN)) and part.read and (dataset := part.dataset.of_split(split))):
            return None
        return replace(dataset, source=f"the {split} split of {dataset.source}")

    def finish(self, uses: dict[str, Dataset]) -> list[Dataset]:
        """The data sets in `uses`, after refusing any file that was wrongly passed over, and logging what is used."""
        used = [path for part in self.parts.values() for path in (part.path, *part.split_lists)]
        read = {split: part.dataset for split, part in self.parts.items() if "dataset" in vars(part)}
        if self.is_folder:
            refuse_unused(self.top, used, list(read.values()))
        left = [part.path + " (no labels)" * (not part.read) for split, part in self.parts.items() if split not in read]
        left += [path for path in self.top.seen_folders if not any(each.startswith(path) for each in used)]
        if left or [dataset.source for dataset in uses.values()] != [self.path]:
            words = [f"{use} {dataset.source}" for use, dataset in uses.items()]
            words += [f"leaving alone {', '.join(left[:_MOST_NAMED])}"] if left else []
            log.info("%s", f"In {self.path}: {'; '.join(words)}.")
        names_files = names_files_in(self.top.seen_files if self.is_folder else self.top.other_files, used)
        return [replace(dataset, names_files=names_files) for dataset in uses.values()]


class _Object(_Download):
    """A Python object, which has no files beside it."""

    def __init__(self, source: InMemory, options: ListOptions) -> None:
        self.path, self.parts = source.name, source.sources(options)

    def separate_split(self, split: str) -> Dataset | None:
        try:
            return super().separate_split(split)
        except NoLabelsError:
            log.info("%s has no labels, and is left alone.", self.parts[split].path)
            return None

    def finish(self, uses: dict[str, Dataset]) -> list[Dataset]:
        if [dataset.source for dataset in uses.values()] != [self.path]:
            log.info("In %s: %s.", self.path, "; ".join(f"{use} {dataset.source}" for use, dataset in uses.items()))
        return list(uses.values())


def _opened(source: Data, options: ListOptions) -> _Download:
    return _Download(source, options) if isinstance(source, str | os.PathLike) else _Object(source, options)


def _match(folder: Folder) -> Sources:
    """The source of each split. The subfolders give a first answer, which the lists then add to or replace."""
    parts = _split_folders(folder) or _wrapper(folder) or _class_folders(folder)
    for split in VAL, TEST:  # `val.txt` labels a split that no folder does
        if not (split in parts and parts[split].read) and (listing := folder.list_for(split, labelled=True)):
            parts[split] = Source(listing.path, listing.read)
    parts = _training_list(folder, parts) or parts
    return _split_lists(folder, parts) or parts


def _split_lists(folder: Folder, parts: Sources) -> Sources | None:
    """`train.txt` and `test.txt` divide images that folders or another list label. The rest are for training."""
    if not ((whole := parts.get(TRAIN)) and whole.read):
        return None
    # Lists that have labels for each split are taken at their word.
    used = [part.path for part in parts.values() if meaning(stem_of(whole.path)).split or part is whole]
    dividing = {}
    for split in reversed(SPLITS):
        listing = folder.list_for(split)
        is_unused = listing and listing.path not in used and not (split == TRAIN and listing.has_labels)
        if listing and is_unused and listing.lies_in(whole.path):
            dividing[split] = listing

    def read() -> Dataset:
        dataset, rest = whole.dataset, "" if TRAIN in dividing else TRAIN
        split_of: dict[str, str] = {}
        for split, listing in reversed(dividing.items()):  # test comes last, so it keeps an image that two lists name
            split_of |= dict.fromkeys(map(os.path.abspath, paths_in(listing.table, must_exist=True)), split)
        splits = Coded(split_of.get(os.path.abspath(path), rest) for path in dataset.paths)
        return replace(dataset, splits=splits) if len(splits.distinct) > 1 else dataset

    part = Source(whole.path, read, whole.wrappers, tuple(each.path for each in dividing.values()))
    return parts | {TRAIN: part} if dividing else None


def _training_list(folder: Folder, by_folders: Sources) -> Sources | None:
    """The splits from a list such as `train.csv`, if that list overrides the class folders. Otherwise None."""
    class_folder = own.path if (own := by_folders.get(TRAIN)) and own.read else None
    has_column_options = bool(folder.options.label_column or folder.options.path_column)
    is_flat = folder.loose_images > _MAX_STRAY_IMAGES
    any_name = not class_folder or has_column_options or is_flat
    if not (listing := folder.training_list(any_name, allow_missing=not class_folder)):
        return None
    parts = {TRAIN: Source(listing.path, listing.read)}
    for split in VAL, TEST:
        if other := folder.list_for(split, listing, labelled=True):
            labelled = other.labelled_like(listing)
            parts[split] = Source(other.path, labelled.read if labelled else None)
    folders_only = {split: part for split, part in by_folders.items() if split not in parts}
    # Right beside class folders, a lone train.csv may be only a selection from them.
    is_train_split = bool(listing.said.split) and (class_folder != folder.path or len(parts) > 1)
    if not class_folder or (is_train_split and not any(part.read for part in folders_only.values())):
        return parts | folders_only
    try:
        dataset = parts[TRAIN].dataset
    except DataError:
        if is_train_split or has_column_options:
            raise
        return None  # a later check refuses the data set for having an unused list

    pairs = _folders_and_labels(dataset, class_folder)
    mostly_agree = 2 * sum(count for (name, label), count in pairs.items() if name == label) > pairs.total()
    if is_train_split and mostly_agree:
        return parts | folders_only
    if is_flat and all(has_suffix(name) for name, _ in pairs):  # the list labels the loose images, not the subfolders
        return parts
    if not has_column_options and _are_the_folders_classes(pairs):
        return parts if dataset.splits else None
    if is_train_split or ((has_column_options or listing.says_labels) and _lists_cover_folder(parts, class_folder)):
        return parts | {split: replace(part, read=None) for split, part in folders_only.items()}
    return None


def _folders_and_labels(dataset: Dataset, folder: str) -> Counter[tuple[str, str]]:
    """Counts a list's images by the subfolder that holds them, and their label."""
    top = os.path.join(os.path.abspath(folder), "")
    subfolders = (os.path.abspath(path).removeprefix(top).partition(os.sep)[0] for path in dataset.paths)
    return Counter(zip(map(cache(plain_label), subfolders), dataset.labels, strict=True))


def _lists_cover_folder(lists: Sources, folder: str) -> bool:
    named = {os.path.abspath(path) for part in lists.values() if part.read for path in part.dataset.paths}
    return all(os.path.abspath(image) in named for image in find_images([folder]))


def _are_the_folders_classes(pairs: Collection[tuple[str, str]]) -> bool:
    """Whether a list's labels only spell the folders' classes another way. Each pair is a folder and a label."""
    label_of = {spelling_key(name): spelling_key(label) for name, label in pairs}
    is_one_to_one = len(pairs) == len(label_of) == len(set(label_of.values()))
    has_numbered_folders = are_integers(list(label_of))
    is_renaming = has_numbered_folders or any(label != name and label in label_of for name, label in label_of.items())
    return is_one_to_one and not (is_renaming and any(name != label for name, label in label_of.items()))


def _split_folders(folder: Folder) -> Sources | None:
    """Two or more splits whose names are otherwise alike, as `seg_train` and `seg_test` are."""
    groups: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name in folder.image_folders:
        if (said := meaning(name)).split:
            groups.setdefault(said.rest, {}).setdefault(said.split, []).append(name)
    if not (group := next((groups[rest] for rest in sorted(groups, key=len) if len(groups[rest]) > 1), None)):
        return None
    training = [name for name in group.get(TRAIN, ()) if not TRAIN_AND_VAL.fullmatch(name)]
    if len(training) > 1 and not folder.training_list(any_name=False, allow_missing=True):
        raise folder.ambiguity([folder.path_of(name) for name in training])
    parts = {split: _split_folder(folder, split, group[split]) for split in SPLITS if split in group}
    # Beside other folders, `train` and `test` that hold bare images may be two classes of many.
    are_all_splits = all(meaning(name).split for name in folder.image_folders)
    is_listed = any(map(folder.list_for, SPLITS))
    if not (are_all_splits or is_listed or any(part.read for part in parts.values())):
        return None
    folder.seen_folders += map(folder.path_of, folder.image_folders)
    return parts


def _split_folder(folder: Folder, split: str, folder_names: list[str]) -> Source:
    """A split's source, from the folders named for it: `val` comes before `dev`, and `train` before `trainval`."""
    folder_names = [name for name in folder_names if not TRAIN_AND_VAL.fullmatch(name)] or folder_names
    sources = []
    for name in [name for name in folder_names if split in name.lower()] or folder_names:
        inner = _match(folder.inside(name))
        own = [inner[each] for each in (split, *SPLITS) if each in inner]
        sources.append(next((part for part in own if part.read), own[0]))
    labelled = [source for source in sources if source.read]

    def refuse() -> Dataset:
        raise folder.ambiguity([source.path for source in labelled])

    return Source(labelled[0].path, refuse) if len(labelled) > 1 else (labelled or sources)[0]


def _wrapper(folder: Folder) -> Sources | None:
    """What the only subfolder holds, unless that subfolder is a class."""
    if len(folder.image_folders) != 1:
        return None
    parts = _match(inner := folder.inside(folder.image_folders[0]))
    is_class = inner.loose_images > (_MAX_STRAY_IMAGES if len(inner.image_folders) > 1 else 0)
    stays = [part.path for part in parts.values()] == [inner.path]
    return parts if (len(parts) > 1 or any(part.read for part in parts.values())) and not (is_class and stays) else None


def _class_folders(folder: Folder) -> Sources:
    """The subfolders as classes, unless their names say that they only hold the images."""
    subfolders = folder.image_folders
    said = set(map(meaning, subfolders))
    are_numbered_parts = len(said) == 1 < len(subfolders) and meaning(subfolders[0]).says_images  # as `images_part_1`
    is_placeholder = [name.lower() for name in subfolders] == ["unknown"] or folder.wrappers[-1:] == tuple(subfolders)
    is_no_class = len(subfolders) == 1 and (is_placeholder or folder.loose_images > _MAX_STRAY_IMAGES)
    has_classes = not (are_numbered_parts or is_no_class or all(each.is_structural for each in said))
    read = partial(read_folder, folder.path, folder.options)
    return {TRAIN: Source(folder.path, read if has_classes or folder.options.class_level else None, folder.wrappers)}
