"""What the names of a data set's folders and files say of them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from resrun.data import files
from resrun.data.images.discovery import IMAGE_SUFFIXES, is_hidden_name

TRAIN, VAL, TEST = SPLITS = "train", "val", "test"

TRAIN_AND_VAL = re.compile(r"train[-_ +]?val(id(ation)?)?", re.IGNORECASE)
OTHER_SPLIT_HINT = re.compile(rb"val|dev|test|pred|holdout|unlabel", re.IGNORECASE)
MASK_WORD = re.compile(r"masks?|trimaps?|segmentations?|segs?")
NO_LABEL = re.compile(r"no[-_ ]?labels?|unlabell?ed", re.IGNORECASE)
ARCHIVE = re.compile(r".+\.(tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.\d+)?", re.IGNORECASE)
LIST_SUFFIXES = ".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm"
# How to turn each format that we do not read into one that we do.
UNREAD_FORMATS = {
    ".parquet": "In Python, give datasets.Dataset.from_parquet(FILE) or pandas.read_parquet(FILE) in place of the path",
    **dict.fromkeys(
        (".npz", ".npy", ".h5", ".pkl"),
        "In Python, give its arrays as (images, labels). Or write them as image files, in a folder for each class",
    ),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as .xlsx or CSV"),
    ".mat": "Load it with scipy.io.loadmat, and write its paths and labels as CSV",
}

_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_FILLER = r"sets?|data|datasets?|splits?|images?|imgs?|photos?|pictures?|pics|jpe?g|png|files?|all|part|v"
_LIST_WORD = re.compile(r"labels?|classes|annotations?|meta(data)?|lists?|ground|truth|gt")
_SPLIT_WORD = re.compile(
    r"((?P<train>train|training|trn)|(?P<val>val|valid|validation|validate|validating|dev|eval|evaluation)"
    rf"|(?P<test>tests?|testing|pred|predict|prediction|holdout|unlabell?ed))({_FILLER}|{_LIST_WORD.pattern})?"
)
_IMAGE_WORD = re.compile(r"images?|imgs?|jpe?g|png|photos|pictures|pics|data|dataset")


class Meaning(NamedTuple):
    """`seg_train_v2` is the split `train`, and the rest of it is `seg`."""

    split: str | None
    rest: tuple[str, ...]
    says_images: bool
    says_labels: bool

    @property
    def is_structural(self) -> bool:
        """Whether it says only that it holds a split or the images, as `train_images` does, and `bullet train` not."""
        return bool(self.split or self.says_images) and not self.rest

    @property
    def says_masks(self) -> bool:
        """As `masks`, `SegmentationClass` and `ground_truth` do, and `with_mask` does not."""
        if not self.rest:
            return self.says_labels
        return bool(MASK_WORD.fullmatch(self.rest[0])) and self.rest[1:] in ((), ("class",), ("object",))


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


@lru_cache(4096)
def meaning(name: str) -> Meaning:
    splits, rest, words = set(), [], words_of(TRAIN_AND_VAL.sub(TRAIN, name))
    for word in words:
        if match := _SPLIT_WORD.fullmatch(word):
            splits |= {split for split in SPLITS if match[split]}
        elif not (re.fullmatch(_FILLER, word) or _LIST_WORD.fullmatch(word)):
            rest.append(word)
    says = any(map(_IMAGE_WORD.fullmatch, words)), any(map(_LIST_WORD.fullmatch, words))
    return Meaning(splits.pop() if len(splits) == 1 else None, tuple(rest), *says)


def split_in(folders: Iterable[str], subject: str = "") -> str | None:
    """The first split that one of these folders names, as `train` does, or `cat_train` for the subject `cat`."""
    allowed = (), meaning(subject).rest
    return next((said.split for said in map(meaning, folders) if said.split and said.rest in allowed), None)


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def has_suffix(text: str) -> bool:
    return text.lower().endswith(_IMAGE_SUFFIXES)


def each_visible(folder: str, kind: str) -> Iterator[str]:
    """The names of a folder's files or of its subfolders, by `kind`, except the hidden ones."""
    with suppress(OSError, ValueError):  # reading it will say why
        yield from (name for name, own in files.entries(folder or ".") if own == kind and not is_hidden_name(name))


def visible(folder: str, kind: str) -> list[str]:
    return sorted(each_visible(folder, kind))


def advice_on_unread(folder: str) -> str:
    """Sentences on a file here that may hold the images or the labels, and that we cannot read. Or nothing."""
    for name in sorted(visible(folder, files.FILE), key=lambda name: TRAIN not in name):
        path, is_nested = os.path.join(folder, name), suffix_of(name) == ".zip" and files.is_zipped(folder)
        if is_nested or ARCHIVE.fullmatch(name):
            return f" If the images are in {path}, unpack {'the zip that holds it' if is_nested else 'it'} first."
        if advice := UNREAD_FORMATS.get(suffix_of(name)):
            return f" {path} is in a format that we don't read. {advice}."
    return ""
