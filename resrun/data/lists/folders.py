"""A folder with a subfolder for each class."""

import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Sequence

from resrun.data import files
from resrun.data.images.discovery import Skipped, find_images
from resrun.data.lists.dataset import Dataset, plain_label
from resrun.data.lists.masks import MASK_HINT, find_masks
from resrun.data.lists.names import NO_LABEL, TRAIN, has_suffix, meaning, split_in, visible
from resrun.data.lists.options import ListOptions
from resrun.data.lists.packed import Coded, PackedPaths, Picked
from resrun.data.lists.problems import quoted, quoted_list
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

_YEAR = r"(19|20)\d\d"
_DATE = re.compile(rf"{_YEAR}([-_.]?[01]\d([-_.]?[0-3]\d)?([-_ T].*)?)?|[0-3]?\d[-_.][0-3]?\d[-_.]{_YEAR}")
_MAY_BE_CLASSES = "train", "valid", "photos", "pictures"  # a vehicle, a verdict and two media
_UNSURE = "unsure"  # where --sort-into puts what it cannot label


def class_folders_in(parts: Sequence[str]) -> list[str]:
    """Those of an image's folders that could be its class: no date, split or `images`."""
    found, in_date = [], False
    for part in parts:
        in_date = bool(_DATE.fullmatch(part)) or (in_date and part.isdecimal() and len(part) == 2)
        is_plain = not meaning(part).is_structural or part.casefold() in _MAY_BE_CLASSES[:2]
        if is_plain and not in_date and part not in ("", ".", ".."):
            found.append(part)
    return found


def read_folder(folder: str, options: ListOptions) -> Dataset:
    """The images below a folder, labelled by their subfolders. A place is a folder that holds images."""
    prefix, paths, places, skipped = os.path.join(folder, ""), PackedPaths(folder), Coded(), Skipped()
    suspects = array("I")
    for path in find_images([folder], skipped):
        if not has_suffix(path) or (os.sep not in (relative := path.removeprefix(prefix)) and files.is_folder(path)):
            raise DataError(f"cannot read {quoted(path)}; check its permissions")
        if MASK_HINT.search(relative.lower()):
            suspects.append(len(paths))
        paths.append(relative)
        places.append(relative.rpartition(os.sep)[0])
    if summary := skipped.summary():
        log.info("%s: %s", folder, summary)
    parts = [place.split(os.sep) if place else [] for place in places.distinct]
    causes = [_reason_to_leave_out(folder, own, options) for own in parts]
    masks = find_masks(paths, places, suspects)
    left_out = Counter("of masks" if row in masks else causes[code] for row, code in enumerate(places.codes))
    for cause in filter(None, left_out):
        log.warning("%s: left out %s %s", folder, counted(left_out[cause], "image"), cause)
    used = {code for row, code in enumerate(places.codes) if not (causes[code] or row in masks)}
    if not used:
        raise DataError(f"{folder} holds no images in class folders")
    splits = _splits_of({code: parts[code] for code in used}, options.class_level)
    levels = {code: _without_splits(parts[code]) if splits else parts[code] for code in sorted(used)}
    classes = _classes_of(folder, levels, options.class_level)
    labels = Picked([plain_label(classes.get(code, "")) for code in range(len(parts))], places.codes)
    by_row = Picked([splits.get(code, TRAIN) for code in range(len(parts))], places.codes) if splits else None
    dataset = Dataset(folder, paths, labels, None, by_row, options)
    kept = (row for row, code in enumerate(places.codes) if code in used and row not in masks)
    filled = {own[0] for own in parts if own}
    if empty := [name for name in visible(folder, files.FOLDER) if name not in filled]:
        log.warning("%s: left out %s with no images: %s", folder, counted(len(empty), "subfolder"), quoted_list(empty))
    return dataset if left_out[""] == len(dataset) else dataset.subset(kept)


def _splits_of(parts: dict[int, list[str]], level: int | None) -> dict[int, str]:
    """The places that are in a split's folder, if there are training images and others."""
    splits = {}
    for code, (top, *below) in parts.items():
        above_classes = meaning(top).split if level and level > 1 else None
        if split := above_classes or split_in(below, top):
            splits[code] = split
    return splits if set(splits.values()) > {TRAIN} else {}


def _without_splits(parts: list[str]) -> list[str]:
    return parts[:1] + [part for part in parts[1:] if not split_in([part], parts[0])]


def _reason_to_leave_out(folder: str, parts: list[str], options: ListOptions) -> str:
    if not parts:
        return "in the top folder, outside every class"
    if NO_LABEL.fullmatch(parts[0]) or (parts[0] == _UNSURE and not options.class_level):
        return f"in {quoted(parts[0])}, which is no class"
    ignored = (options.ignores(os.path.join(folder, *parts[: depth + 1])) for depth in range(len(parts)))
    return "that --ignore names" if any(ignored) else ""


def _classes_of(folder: str, parts: dict[int, list[str]], level: int | None) -> dict[int, str]:
    """The class of each folder of images, from the parts of its path. Refuses if the level is in doubt."""
    if level:
        return {code: own[:level][-1] for code, own in parts.items()}
    tops = {own[0] for own in parts.values()}
    below = {code: class_folders_in(own[1:]) for code, own in parts.items()}
    are_dates = all(map(_DATE.fullmatch, tops)) and all(map(class_folders_in, parts.values()))
    levels = {code: class_folders_in(own) if are_dates else [own[0], *below[code]] for code, own in parts.items()}
    nested = {(own[0], own[1]) for own in levels.values() if len(own) > 1}
    # One subfolder may be a part of its class, as in `cat/young`. Several, or one of another name in each, are a level.
    renamed = {inner for top, inner in nested if len(top) == 1 or top.casefold() not in inner.casefold()}
    is_level = len(renamed) == len(levels) > 1
    if holders := [top for top, count in Counter(top for top, _ in sorted(nested)).items() if count > 1 or is_level]:
        raise DataError(_levels_message(folder, list(parts.values()), holders[0]))
    for top in sorted({own[0] for own in levels.values()}):
        if not (class_folders_in([top]) or top.isdecimal() or top.casefold() in _MAY_BE_CLASSES):
            path = os.path.join(folder, top)
            raise DataError(
                f"{path} may be no class. Leave it out with --ignore {path}, or keep it with --class-level 1"
            )
    return {code: own[0] for code, own in levels.items()}


def _levels_message(folder: str, parts: list[list[str]], holder: str) -> str:
    lines = [f"the class folders of {folder} hold folders of their own. Choose the level of the classes:"]
    for level in range(1, min(4, max(map(len, parts))) + 1):
        names = list(dict.fromkeys(own[:level][-1] for own in parts))
        lines.append(f"  --class-level {level}: {len(names):,} classes, such as {quoted_list(names[:3])}")
    path = os.path.join(folder, holder)
    return "\n".join([*lines, f"If {path} is a data set of its own, name it instead, or leave it out with --ignore."])
