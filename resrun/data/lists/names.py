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
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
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


def image_folders(list_path: str) -> Iterator[str]:
    """The folders beside a list that its images may be in, the likeliest first.

    Ids can repeat between splits, so a list is never matched with another split's folder, except that validation
    images are often a part of the training folder.
    """
    folder, name = os.path.split(list_path)
    said = meaning(os.path.splitext(name)[0])
    own = TEST if "submission" in said.rest else said.split or TRAIN
    order = [own, None, TRAIN] if own == VAL else [own, None]
    if own == TRAIN and not said.split and (not said.says_labels or "list" in name.lower()):
        order = [None]  # nothing says which split it is of

    def below(folder: str, depth: int) -> Iterator[str]:
        names = subfolders(folder) if depth else []
        fitting = [
            (order.index(each.split), len(each.rest), name)
            for name, each in zip(names, map(meaning, names), strict=True)
            if each.split in order and (each.split or each.says_images or len(names) == 1)
        ]
        # Folders that differ only by a number each hold a part, and a list has one base.
        uses = Counter(re.sub(r"\d+", "0", name) for *_, name in fitting)
        fitting = [each for each in fitting if uses[re.sub(r"\d+", "0", each[-1])] == 1]
        for *_, name in sorted(fitting):
            yield (path := os.path.join(folder, name))
            yield from below(path, depth - 1)

    return islice(below(folder, _DEEPEST_IMAGES), _MOST_FOLDERS_TRIED)
