"""The 1000 classes of ImageNet (ILSVRC 2012), in the order of a classifier's outputs."""

from functools import cache
from pathlib import Path

CLASS_COUNT = 1000


@cache
def _rows() -> list[list[str]]:
    return [line.split("\t") for line in Path(__file__).with_suffix(".tsv").read_text("utf-8").splitlines()]


def wordnet_ids() -> tuple[str, ...]:
    """Ids such as "n04548280", which also name the data set's folders."""
    return tuple(wordnet_id for wordnet_id, _ in _rows())


def class_names() -> tuple[str, ...]:
    """Short names such as "wall clock". No two are alike, even ignoring case."""
    return tuple(name for _, name in _rows())


def default_classes(count: int) -> tuple[str, ...]:
    """Names for a classifier that brings none: ImageNet's if it has as many, or else the indices."""
    return class_names() if count == CLASS_COUNT else tuple(map(str, range(count)))
