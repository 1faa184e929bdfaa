"""Finding the labelled images in a data set as it was downloaded: its wrappers, its splits and its lists."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from resrun.data import files
from resrun.data.images.discovery import find_images, holds_images, is_hidden_name, is_image_name
from resrun.data.lists.class_folders import GIVE_LABELS
from resrun.data.lists.dataset import Dataset, plain_label, read_folder, read_list
from resrun.data.lists.names import TEST, TRAIN, VAL, is_structural, meaning, splits_for, subfolders
from resrun.data.lists.options import DEFAULT_OPTIONS, ListOptions
from resrun.data.lists.problems import quoted
from resrun.data.lists.sniffing import columns_found
from resrun.data.lists.unread import unread_images, unread_labels
from resrun.errors import DataError, UsageError
from resrun.system.text import printable

log = logging.getLogger("resrun")

DataPath = str | os.PathLike[str]

_LIST_SUFFIXES = ".csv", ".tsv", ".txt", ".lst"
_TRAIN_AND_VAL = re.compile(r"train[-_ +]?val(id|idation)?", re.IGNORECASE)
_MOST_LISTS_TRIED = 8
_MOST_PREVIEWS = 3  # loose images beside the classes, in a folder that is still no class itself
_MOST_NAMED = 5
_DEEPEST = 100  # past this, it is a loop of links


class _Part(NamedTuple):
    """A list, or a folder of classes."""

    path: str
    is_labelled: bool = True
    wrappers: tuple[str, ...] = ()
    dataset: Dataset | None = None  # if it has been read

    def read(self, options: ListOptions) -> Dataset:
        dataset = self.dataset or (
            read_folder(self.path) if files.is_folder(self.path) else read_list(self.path, options)
        )
        if splits_for(self.path)[0] in (VAL, TEST) and (doubt := _placeholder(dataset)):
            log.warning("%s", doubt)
        return replace(dataset, wrappers=self.wrappers)


@dataclass
class _Download:
    """A data set with no splits has a training part alone."""

    parts: dict[str, _Part]
    others: list[str] = field(default_factory=list)  # folders of images that are none of the parts

    def labelled(self, *splits: str) -> _Part | None:
        return next((part for split in splits if (part := self.parts.get(split)) and part.is_labelled), None)

    def announce(self, source: DataPath, uses: dict[str, _Part | None]) -> None:
        used = {part.path: use for use, part in uses.items() if part}
        unused = [part for part in self.parts.values() if part.path not in used]
        left = [part.path + ("" if part.is_labelled else " (no labels)") for part in unused] + self.others
        if left or list(used) != [os.fspath(source)]:
            words = [f"{use} {path}" for path, use in used.items()]
            words += [f"leaving alone {', '.join(left[:_MOST_NAMED])}"] if left else []
            log.info("%s", printable(f"In {os.fspath(source)}: {'; '.join(words)}."))


def read_dataset(
    source: DataPath, options: ListOptions = DEFAULT_OPTIONS, splits: tuple[str, ...] = (TEST, VAL)
) -> Dataset:
    """Images to score on: of several splits, the first of `splits` that has labels.

    One DataError reports all missing files and bad lines.
    """
    dataset = _read_for_scoring(source, options, splits)
    _warn_of_unused_columns(options, dataset)
    return dataset


def _read_for_scoring(source: DataPath, options: ListOptions, splits: tuple[str, ...]) -> Dataset:
    download = _find(source, options)
    part = download.labelled(*splits, TRAIN) or next(iter(download.parts.values()))
    download.announce(source, {"scoring on": part})
    if part.is_labelled and part is download.parts.get(TRAIN) and len(download.parts) > 1:
        log.warning("Only the training split has labels. They flatter a model that was trained on them.")
    dataset = part.read(options)
    if (other := download.labelled(VAL, TRAIN)) and other is not part and _placeholder(dataset):
        raise DataError(printable(f"{part.path} may have no real labels. Name what to score on: it, or {other.path}"))
    return dataset


def read_for_training(
    source: DataPath, val: DataPath | None, options: ListOptions, holds_out: bool
) -> tuple[Dataset, Dataset | None]:
    """The training images, and those of `val`, or else of a validation split unless the user `holds_out` a share."""
    download = _find(source, options)
    if not (training := download.parts.get(TRAIN)):
        other = next(iter(download.parts.values())).path
        raise DataError(f"{os.fspath(source)} has no training split. To train on another, name it, as in {other}")
    if len(download.parts) > 1 and not training.is_labelled:
        raise _no_labels(training)
    found = download.labelled(VAL) if val is None and not holds_out else None
    download.announce(source, {"training on": training, "validating on": found})
    dataset = training.read(options)
    if val is not None:
        validation: Dataset | None = _read_for_scoring(val, options, (VAL, TEST))
    else:
        validation = found.read(options) if found else None
    _warn_of_unused_columns(options, dataset, validation)
    return dataset, validation


def _placeholder(dataset: Dataset) -> str | None:
    if dataset.lines is not None and len(dataset) > 1 and len(set(dataset.labels)) == 1:
        return f"{printable(dataset.source)}: every label is {quoted(dataset.labels[0])}, as in a sample submission"
    return None


def _warn_of_unused_columns(options: ListOptions, first: Dataset, second: Dataset | None = None) -> None:
    if (options.label_column or options.path_column) and first.lines is None and not (second and second.lines):
        flag = "--label-column" if options.label_column else "--path-column"
        log.warning("%s is not used: the labels are the subfolders of %s. For a list's, name it", flag, first.source)


def _find(source: DataPath, options: ListOptions) -> _Download:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"labelled images are given as the path of a list or a folder, not as {type(source).__name__}")
    path = os.fspath(source)
    download = _search(_Folder.at(path), options, ()) if files.is_folder(path) else _Download({TRAIN: _Part(path)})
    if list(download.parts.values()) == [_Part(path, False)] and (advice := unread_images(path)):
        raise DataError(f"{printable(path)} holds no labelled images{advice}")
    if len(download.parts) > 1 and not download.labelled(TRAIN, VAL, TEST):
        raise _no_labels(next(iter(download.parts.values())))
    return download


class _Folder(NamedTuple):
    path: str
    filled: list[str]  # the subfolders that hold images
    lists: list[str]
    loose: int  # images

    @classmethod
    def at(cls, path: str) -> "_Folder":
        lists, loose = [], 0
        with suppress(OSError):  # reading it will say why
            for name, kind in files.entries(path):
                if kind == files.FILE and not is_hidden_name(name):
                    loose += is_image_name(name)
                    if name.lower().endswith(_LIST_SUFFIXES):
                        lists.append(name)
                elif name.lower().endswith(_LIST_SUFFIXES) and files.is_file(os.path.join(path, name, name)):
                    lists.append(os.path.join(name, name))
        filled = [name for name in subfolders(path) if holds_images(os.path.join(path, name))]
        return cls(path, filled, sorted(lists), loose)

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)


def _search(folder: _Folder, options: ListOptions, wrappers: tuple[str, ...]) -> _Download:
    if len(wrappers) > _DEEPEST:
        raise DataError(f"{folder.path} is over {_DEEPEST} folders deep")
    download = _by_folders(folder, options, wrappers)
    has_classes = download.labelled(TRAIN) is not None
    listed = _by_lists(folder, options, any_name=not has_classes or bool(options.label_column or options.path_column))
    is_split = download.parts.get(TRAIN, _Part("")).path != folder.path or len(download.parts) > 1
    if has_classes and TRAIN not in listed:
        _warn_of_unread_labels(folder, options)
        if not is_split:
            return download
    elif has_classes:
        are_plain = not is_split and len(folder.filled) > 1 and not any(map(is_structural, folder.filled))
        is_sure = meaning(os.path.basename(listed[TRAIN].path)).split and not are_plain  # labels.csv may be a legend
        if not (is_sure or _outranks_folders(listed, download.parts[TRAIN].path, options)):
            return download
    if listed and not is_split:
        return _Download(listed)
    only_folders = [split for split in (VAL, TEST) if download.labelled(split) and split not in listed]
    if has_classes and only_folders:
        if TRAIN not in listed:
            return download
        pairs = _folders_and_labels(listed, download.parts[TRAIN].path, options)
        if 2 * sum(count for (name, label), count in pairs.items() if name == label) <= pairs.total():
            if _are_one_to_one(pairs) and not options.label_column:
                # the same classes, which the other splits know by their folders' names
                return download
            download.parts |= {split: download.parts[split]._replace(is_labelled=False) for split in only_folders}
    if not is_split and len(folder.filled) > 1 and any(name.lower().endswith(".csv") for name in folder.lists):
        raise DataError(
            f"the subfolders of {folder.path} are parts of one set of images, not classes, "
            "and no list there names them. Give a list with their names and labels"
        )
    if TRAIN not in listed and not has_classes and (named := _named_lists(folder).get(TRAIN)):
        listed[TRAIN] = _Part(named[0])  # it finds no images, and reading it says so by line
    if TRAIN not in listed:
        listed = {split: part for split, part in listed.items() if not download.labelled(split)}
    return _Download(download.parts | listed, download.others)


def _warn_of_unread_labels(folder: _Folder, options: ListOptions) -> None:
    if advice := unread_labels(folder.path):
        log.warning("The classes are the subfolders%s", advice)
    for path in _named_lists(folder).get(TRAIN, ()):
        if meaning(os.path.basename(path)).split and not columns_found(path, options):
            log.warning("The classes are the subfolders, as the images of %s are not found. Name it to see why", path)


def _outranks_folders(listed: dict[str, _Part], folder: str, options: ListOptions) -> bool:
    """Whether the training list labels all the images in what may be class folders, and says more than they do."""
    path = listed[TRAIN].path
    with suppress(DataError):  # naming the list will say why
        pairs = _folders_and_labels(listed, folder, options)
        named = {os.path.abspath(image) for split in listed for image in _read_once(listed, split, options).paths}
        if all(os.path.abspath(image) in named for image in find_images([folder])):
            if _are_one_to_one(pairs) and not options.label_column:
                return False
            log.warning("The labels are those in %s. For the subfolders as classes, move it away", path)
            return True
    log.warning("The classes are the subfolders. For the labels in %s, name it instead", path)
    return False


def _read_once(parts: dict[str, _Part], split: str, options: ListOptions) -> Dataset:
    dataset = parts[split].dataset or read_list(parts[split].path, options)
    parts[split] = parts[split]._replace(dataset=dataset)
    return dataset


def _folders_and_labels(listed: dict[str, _Part], folder: str, options: ListOptions) -> Counter[tuple[str, str]]:
    """How often the training list gives each label to an image in each subfolder."""
    dataset, top = _read_once(listed, TRAIN, options), os.path.join(os.path.abspath(folder), "")
    names = (os.path.abspath(path).removeprefix(top).partition(os.sep)[0] for path in dataset.paths)
    return Counter(zip(map(cache(plain_label), names), dataset.labels, strict=True))


def _are_one_to_one(pairs: Collection[tuple[str, str]]) -> bool:
    return len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})


def _by_folders(folder: _Folder, options: ListOptions, wrappers: tuple[str, ...]) -> _Download:
    def inside(name: str) -> _Download:
        return _search(_Folder.at(folder.path_of(name)), options, (*wrappers, name))

    if splits := _split_folders(folder):
        parts = {split: next(iter(inside(name).parts.values())) for split, name in splits.items()}
        others = [folder.path_of(name) for name in folder.filled if name not in splits.values()]
        # Beside other folders, `train` and `test` that hold bare images may be two classes of many.
        are_all_splits = all(meaning(os.path.basename(path)).split for path in others)
        if are_all_splits or any(part.is_labelled for part in parts.values()) or _named_lists(folder):
            return _Download(parts, others)
    if len(folder.filled) == 1:
        (name,) = folder.filled
        inner = _Folder.at(folder.path_of(name))
        download = _search(inner, options, (*wrappers, name))
        is_class = inner.loose > (_MOST_PREVIEWS if len(inner.filled) > 1 else 0)
        stays = [part.path for part in download.parts.values()] == [inner.path]
        if (download.labelled(TRAIN, VAL, TEST) or len(download.parts) > 1) and not (is_class and stays):
            return download
        is_labelled = not (is_structural(name) or name.lower() == "unknown" or wrappers[-1:] == (name,))
        return _Download({TRAIN: _Part(folder.path, is_labelled and folder.loose <= _MOST_PREVIEWS, wrappers)})
    if len(folder.filled) <= _MOST_NAMED and (whole := [p for p in map(folder.path_of, folder.filled) if _is_whole(p)]):
        raise DataError(printable(f"{folder.path} holds a data set among other folders. Name it: {' or '.join(whole)}"))
    said = set(map(meaning, folder.filled))
    are_parts = len(said) == 1 and said.pop().says_images  # as `skin_images_part_1` and `skin_images_part_2` are
    return _Download({TRAIN: _Part(folder.path, not (are_parts or all(map(is_structural, folder.filled))), wrappers)})


def _is_whole(path: str) -> bool:
    """Whether a folder has splits with classes in them, and so is no class."""
    for _ in range(_DEEPEST):
        if len(names := subfolders(path)) != 1:
            break
        path = os.path.join(path, names[0])
    splits = {meaning(name).split: os.path.join(path, name) for name in names if is_structural(name)}
    return TRAIN in splits and bool(splits.keys() & {VAL, TEST}) and len(subfolders(splits[TRAIN])) > 1


def _split_folders(folder: _Folder) -> dict[str, str]:
    """Two or more splits whose names are otherwise alike, as `seg_train` and `seg_test` are."""
    groups: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name in folder.filled:
        if (said := meaning(name)).split:
            groups.setdefault(said.rest, {}).setdefault(said.split, []).append(name)
    for name in filter(_TRAIN_AND_VAL.fullmatch, folder.filled):
        groups.setdefault((), {}).setdefault(TRAIN, [name])
    group = next((groups[rest] for rest in sorted(groups, key=len) if len(groups[rest]) > 1), {})
    if len(group.get(TRAIN, ())) > 1 and TRAIN not in _named_lists(folder):
        raise _several(folder, [folder.path_of(name) for name in group[TRAIN]])
    # `val` comes before `dev`, and `test` before `pred`.
    return {
        split: min(group[split], key=lambda name: split not in name.lower())
        for split in (TRAIN, VAL, TEST)
        if split in group
    }


def _named_lists(folder: _Folder) -> dict[str, list[str]]:
    """By split, the lists with names such as `train.csv`, or else `labels.csv`."""
    named: dict[str | None, list[str]] = {}
    for name in folder.lists:
        said = meaning(os.path.splitext(os.path.basename(name))[0])
        if (said.split or said.says_labels) and not said.rest:
            named.setdefault(said.split, []).append(folder.path_of(name))
    named.setdefault(TRAIN, named.get(None, []))
    return {split: paths[:_MOST_LISTS_TRIED] for split, paths in named.items() if split and paths}


def _by_lists(folder: _Folder, options: ListOptions, any_name: bool) -> dict[str, _Part]:
    """The lists that have labels for images that exist. With `any_name`, there is no other source of labels."""
    named = _named_lists(folder)
    widths = {path: columns_found(path, options) for paths in named.values() for path in paths}
    if any_name and len(folder.lists) <= _MOST_LISTS_TRIED and not any(widths[p] > 1 for p in named.get(TRAIN, ())):
        for name in folder.lists:
            if (path := folder.path_of(name)) not in widths and "submission" not in name.lower():
                named.setdefault(meaning(name).split or TRAIN, []).append(path)
                widths[path] = columns_found(path, options)
    parts: dict[str, _Part] = {}
    for split in TRAIN, VAL, TEST:
        # A competition's test.csv is its train.csv without the labels.
        least = widths[parts[TRAIN].path] if split == TEST and TRAIN in parts else 2
        paths = [path for path in named.get(split, ()) if widths[path] >= least]
        paths = [path for path in paths if "label" in os.path.basename(path).lower()] or paths
        if len(paths) > 1 and split == TRAIN and any_name:
            raise _several(folder, paths)
        if paths:
            parts[split] = _Part(paths[0])
    return parts


def _no_labels(part: _Part) -> DataError:
    advice = GIVE_LABELS + (unread_labels(part.path) or unread_labels(os.path.dirname(part.path)))
    return DataError(printable(f"{part.path} is a split, and its images have no labels. {advice}"))


def _several(folder: _Folder, paths: list[str]) -> DataError:
    choices = " or ".join(paths[:_MOST_NAMED])
    return DataError(printable(f"the labelled images of {folder.path} could be {choices}. Name one of them"))
