"""Segmentation masks among class folders. A class may be called `masks` too, so a mask must also have a photo."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from resrun.data.lists.names import MASK_WORD, meaning, stem_of
from resrun.data.lists.packed import Coded

MASK_HINT = re.compile(r"mask|seg|gt|trimap|truth|anno|label")  # in every mask's path, and quick to look for
_MARKED = re.compile(rf"(.+?)[-_ .](?:{MASK_WORD.pattern}|gt|anno|label)(?:[-_ ]?\d+)?|mask[-_](.+)", re.IGNORECASE)
_NO_SUBJECT = "with", "without", "no", "non"  # as in `with_mask`
_ANY_CLASS = ""


def find_masks(paths: Sequence[str], places: Coded, suspects: Sequence[int]) -> set[int]:
    """The rows of masks. `places` has each row's folder, and `suspects` the rows that `MASK_HINT` finds."""
    parts = [place.split(os.sep) for place in places.distinct]
    owners = [_class_of_masks(own) for own in parts]
    wanted = {}  # the class and the name of each possible mask's photo
    for row in suspects:
        code, stem = places.codes[row], stem_of(paths[row])
        if (owner := owners[code]) is not None:
            wanted[row] = owner, _without_mask_word(stem) or stem
        elif subject := _without_mask_word(stem):
            wanted[row] = parts[code][0], subject
    if not wanted:
        return set()

    classes_by_name = defaultdict(set)
    for row, (path, code) in enumerate(zip(paths, places.codes, strict=True)):
        if row not in wanted:
            classes_by_name[stem_of(path)].add(parts[code][0])
    paired = {}  # the class of each one's photo
    for row, (owner, name) in wanted.items():
        classes = classes_by_name[name] if owner == _ANY_CLASS else classes_by_name[name] & {owner}
        if len(classes) == 1:
            paired[row] = min(classes)

    # A folder is judged as a whole, so a mask whose photo is lost goes with the others.
    sizes, pairs = Counter(places.codes), Counter(places.codes[row] for row in paired)
    folders = {code for code, count in pairs.items() if owners[code] is not None and 2 * count >= sizes[code]}
    with_photos = {own[0] for own, owner in zip(parts, owners, strict=True) if owner is None}
    folders |= {code for code, own in enumerate(parts) if own[0] in with_photos and any(map(_says_masks, own[1:]))}
    # Beside the classes, what matches only one of them is a class whose files are numbered alike.
    beside = {code for code in folders if owners[code] != parts[code][0]}
    if len({owner for row, owner in paired.items() if places.codes[row] in beside}) < 2:
        folders -= beside
    by_name = {row for row in paired if owners[places.codes[row]] is None}
    return by_name | {row for row in wanted if places.codes[row] in folders}


def _class_of_masks(folders: list[str]) -> str | None:
    """The class whose masks this place would hold, if its name suggests masks."""
    top, *below = folders
    if _says_masks(top):
        return below[0] if below else _ANY_CLASS
    if any(_says_masks(name) or _without_mask_word(name) for name in below):
        return top
    return _without_mask_word(top)


def _says_masks(name: str) -> bool:
    return meaning(name).says_masks


def _without_mask_word(name: str) -> str | None:
    """`cat` for `cat_mask`."""
    subject = (match := _MARKED.fullmatch(name)) and (match[1] or match[2])
    return subject if subject and subject.lower() not in _NO_SUBJECT else None
