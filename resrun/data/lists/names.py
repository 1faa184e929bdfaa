"""What the names of a download's folders and lists say of them."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from resrun.data import files
from resrun.data.images.discovery import is_hidden_name

TRAIN, VAL, TEST = "train", "val", "test"

_FILLER = r"sets?|data|datasets?|splits?|images?|imgs?|photos?|pictures?|pics|jpe?g|png|files?|all|part|v"
_LIST_WORD = re.compile(r"labels?|classes|annotations?|metadata|list|ground|truth|gt")
_SPLIT_WORD = re.compile(
    r"((?P<train>train|training|trn)|(?P<val>val|valid|validation|validate|validating|dev|eval|evaluation)"
    rf"|(?P<test>tests?|testing|pred|predict|prediction|holdout|unlabell?ed))({_FILLER}|{_LIST_WORD.pattern})?"
)
_IMAGE_WORD = re.compile(r"images?|imgs?|jpe?g|png|photos|pictures|pics|data|dataset")
_DEEPEST_IMAGES = 3
_MOST_FOLDERS_TRIED = 8


class Meaning(NamedTuple):
    """`seg_train_v2` is the split `train`, and the rest of it is `seg`."""

    split: str | None
    rest: tuple[str, ...]
    says_images: bool
    says_labels: bool


def meaning(name: str) -> Meaning:
    splits, rest = set(), []
    words = re.findall(
        r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name).casefold()
    )
    for word in words:
        if match := _SPLIT_WORD.fullmatch(word):
            splits |= {split for split in (TRAIN, VAL, TEST) if match[split]}
        elif not (re.fullmatch(_FILLER, word) or _LIST_WORD.fullmatch(word)):
            rest.append(word)
    says = any(map(_IMAGE_WORD.fullmatch, words)), any(map(_LIST_WORD.fullmatch, words))
    return Meaning(splits.pop() if len(splits) == 1 else None, tuple(rest), *says)


def is_structural(name: str) -> bool:
    """Whether a name says only that it holds a split or the images, as `train_images` does, and `bullet train` not."""
    said = meaning(name)
    return bool(said.split or said.says_images) and not said.rest


def looks_like_no_class(name: str) -> bool:
    """`train` may be a vehicle, `valid` a verdict and `photos` a medium."""
    return is_structural(name) and name.casefold() not in ("train", "valid", "photos", "pictures")


def subfolders(folder: str) -> list[str]:
    with suppress(OSError):
        found = files.entries(folder or ".")
        return sorted(name for name, kind in found if kind == files.FOLDER and not is_hidden_name(name))
    return []


def visible_files(folder: str) -> list[str]:
    with suppress(OSError):
        return [name for name, kind in files.entries(folder or ".") if kind == files.FILE and not is_hidden_name(name)]
    return []


def _zips(folder: str) -> list[str]:
    names = [name for name in visible_files(folder) if name.lower().endswith(".zip")]
    return [] if names and files.is_zipped(folder) else names


def home_of(list_path: str) -> str:
    """The folder that a list belongs in. Kaggle unpacks `train.csv.zip` as `train.csv/train.csv`."""
    folder, name = os.path.split(list_path)
    return os.path.dirname(folder) if os.path.basename(folder) == name else folder


def splits_for(list_path: str) -> list[str | None]:
    """The splits whose folders may hold a list's images, the likeliest first. None is a folder of no split.

    Ids can repeat between splits, so a list is never matched with another split's folder, except that validation
    images are often a part of the training folder.
    """
    name = os.path.basename(list_path)
    said = meaning(os.path.splitext(name)[0])
    own = TEST if "submission" in said.rest else said.split or TRAIN
    if own == TRAIN and not said.split and (not said.says_labels or "list" in name.lower()):
        return [None]  # nothing says which split it is of
    return [own, None, TRAIN] if own == VAL else [own, None]


def image_folders(list_path: str) -> Iterator[str]:
    """The folders and zips beside a list that its images may be in, the likeliest first."""
    order = splits_for(list_path)

    def below(folder: str, depth: int) -> Iterator[str]:
        names = subfolders(folder) if depth else []
        zips = _zips(folder) if depth == _DEEPEST_IMAGES else []
        said = {name: meaning(name) for name in names} | {name: meaning(name[: -len(".zip")]) for name in zips}
        fitting = [
            (order.index(each.split), name in zips, len(each.rest), name)
            for name, each in said.items()
            if each.split in order and (each.split or each.says_images or names == [name])
        ]
        # Folders that differ only by a number each hold a part, and a list has one base.
        uses = Counter(re.sub(r"\d+", "0", name) for *_, name in fitting)
        fitting = [each for each in fitting if uses[re.sub(r"\d+", "0", each[-1])] == 1]
        for *_, name in sorted(fitting):
            yield (path := os.path.join(folder, name))
            yield from below(path, depth - 1)

    return islice(below(home_of(list_path), _DEEPEST_IMAGES), _MOST_FOLDERS_TRIED)
