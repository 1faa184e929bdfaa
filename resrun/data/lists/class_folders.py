"""Signs that a folder's subfolders are not its classes."""

import logging
import os
import re
from collections.abc import Iterable, Mapping

from resrun.data.lists.names import is_structural, looks_like_no_class, meaning
from resrun.data.lists.problems import quoted
from resrun.errors import DataError
from resrun.system.text import printable

log = logging.getLogger("resrun")

GIVE_LABELS = "Put each class in a subfolder of its own, or give a list with labels"

_MASK_WORD = re.compile(r"masks?|trimaps?|segmentations?|segs?")
_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
_MOST_NAMED = 5


def check_classes(folder: str, inner: Mapping[str, set[str]]) -> None:
    """`inner` has the subfolders of each supposed class. What may be meant gets a warning, and the rest is refused."""

    def paths(names: Iterable[str]) -> str:
        return printable(" or ".join(os.path.join(folder, name) for name in sorted(names)[:_MOST_NAMED]))

    if len(inner) < 2:
        return
    for name, below in inner.items():
        if len(repeated := below & inner.keys() - {name}) > 1:
            message = (
                f"{paths([name])} repeats the folders beside it, such as {quoted(min(repeated))}, and so looks like "
                "a second copy, not a class. Name it to use that copy, or move it away to use the others"
            )
            if len(repeated) == len(inner) - 1:
                raise DataError(message)
            log.warning("%s", message)
            return
    odd, masks = set(filter(looks_like_no_class, inner)), set(filter(_says_masks, inner))
    holders = [name for name, below in inner.items() if len(below) > 1 and name not in masks]
    advice = f"If the classes are the folders in {paths(holders)}, name that instead" if holders else GIVE_LABELS
    if masks and odd - masks and odd | masks == inner.keys():
        root = "" if holders else f", and --root {paths(odd - masks)}"
        raise DataError(f"{printable(folder)} holds images and their annotations, not classes. {advice}{root}")
    shared = set.intersection(*inner.values())
    names = sorted(name for name in shared if not (is_structural(name) or _says_masks(name) or _DATE.fullmatch(name)))
    if len(names) > 1 and 2 * len(shared) > max(map(len, inner.values())):
        log.warning("%s: each folder taken as a class holds %s and %s. %s", folder, *map(quoted, names[:2]), advice)
    elif odd:
        advice = advice if holders else "If it is none, move it away, or give a list with labels"
        log.warning("%s: the subfolder %s is taken as a class. %s", folder, quoted(min(odd)), advice)


def _says_masks(name: str) -> bool:
    said = meaning(name)
    return bool(_MASK_WORD.fullmatch(said.rest[0])) if said.rest else said.says_labels
