"""Cells that hold more than a label: several tags, or a label and its box."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence, Set
from contextlib import suppress

from resrun.data.lists.dataset import JOINER, WHOLE, Dataset, plain_label
from resrun.data.lists.options import NO_SEPARATOR, ListOptions
from resrun.data.lists.problems import quoted
from resrun.errors import DataError

ONE_LABEL = "To train or evaluate with several labels for an image, give --multi-label. Otherwise keep one."

# Among many names, a few such as "tiger cat" are made of others by chance.
_LEAST_SHARE = 0.1
_SEPARATORS = "[|;]", ",", JOINER, " "  # the first that a list uses is its separator
_ROWS_FOR_A_STRAY = 100
# As Python or JSON prints a list, a tuple or a set.
_PRINTED = re.compile(r"""\[.*\]|[({]\s*(['"].*|[\d\s,]*)[)}]|set\(\)""")
_LISTED = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"]+)""")
_VECTOR = re.compile(r"[\[(]?[01](\.0*)?([ ,]+[01](\.0*)?)+[\])]?")
_BOXED = re.compile(
    r"(?:([^\d\s][^,;|]*?)(?:[ ,]+-?[\d.]+){4}"  # ImageNet's `name x y x y`
    r"|(?:[\d.]+,){4}(\d+)"  # keras-yolo's `x,y,x,y,index`
    r"|(\d+)(?: [01]\.\d+){4}"  # YOLO's `index x y w h`
    r"|(?:[\d.]+[ ,]+){4}([^\d\s,;|][^\s,;|]*))"  # `x y x y name`
    r"(?:[\s;|]+|$)"
)
_CELLS_SAMPLED = 200


def names_in_cells(cells: Sequence[str], missing: Set[str], options: ListOptions) -> tuple[Sequence[str], bool]:
    """The cells, with printed lists, 0/1 vectors and boxes turned into bare labels; and whether they had boxes."""
    sample = [cell for cell in cells[:_CELLS_SAMPLED] if cell not in missing]
    has_boxes = 2 * sum(map(_is_boxed, sample)) > len(sample)  # five tags can look like a box
    are_vectors = all(map(_VECTOR.fullmatch, sample)) and len({len(_listed_items(cell)) for cell in sample}) == 1
    if options.tag_separator or not (has_boxes or are_vectors or any(map(_PRINTED.fullmatch, cells))):
        return cells, False
    before, between = (WHOLE, JOINER) if options.multi_label else ("", "|")

    def bare_label(cell: str) -> str:
        if are_vectors and _VECTOR.fullmatch(cell):
            names = [str(index) for index, item in enumerate(_listed_items(cell)) if float(item)]
        elif has_boxes and _is_boxed(cell):
            names = ["".join(groups) for groups in _BOXED.findall(cell)]
        elif _PRINTED.fullmatch(cell):
            names = _listed_items(cell.removeprefix("set"))
        else:
            return cell
        return between.join(before + name for name in dict.fromkeys(names) if name)

    return list(map(bare_label, cells)), has_boxes


def _is_boxed(cell: str) -> bool:
    return len(cell) < 10_000 and not _BOXED.sub("", cell)


def _listed_items(cell: str) -> list[str]:
    if cell.startswith('["'):
        with suppress(ValueError, RecursionError):  # only JSON has escapes
            return list(map(str, json.loads(cell)))
    return ["".join(groups) for groups in _LISTED.findall(cell.strip("[](){}"))]


def tagged(labels: Set[str]) -> list[str]:
    """The labels that look like several tags. `golden retriever` beside `retriever` does not."""
    for separator in "[|;]", "[,/+&]", " ":
        tags = {label: [tag.strip() for tag in re.split(separator, label) if tag.strip()] for label in labels}
        compound = {label: parts for label, parts in tags.items() if len(parts) > 1}
        if compound and "|" in separator:  # which no name holds
            return sorted(compound)
        alone = {parts[0] for parts in tags.values() if len(parts) == 1}
        orders = Counter(frozenset(parts) for parts in compound.values())
        # Tags combine freely, so there are more labels than words, and of many lengths.
        words = Counter(tag for parts in tags.values() for tag in parts)
        combine = len(labels) > 1.5 * len(words) and len(set(map(len, compound.values()))) > 2
        found = [
            label
            for label, parts in compound.items()
            if combine
            or (separator != " " and "," in label and all(words[tag] > 1 for tag in parts))
            or orders[frozenset(parts)] > 1
            or all(tag in alone or (tag.isdecimal() and separator == " ") for tag in parts)
        ]
        if found and len(found) >= _LEAST_SHARE * len(labels):
            return sorted(found)
    return []


def shows_several(dataset: Dataset) -> bool:
    """Whether a list that was read as multi-label plainly is: some image has no label, or more than one."""
    labels = set(dataset.labels)
    counts = {sum(bool(cell.strip(WHOLE)) for cell in label.split(JOINER)) for label in labels}
    return dataset.lines is not None and (counts != {1} or bool(tagged(labels)))


def tags_of(dataset: Dataset, known: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
    """The tags in each of its labels. A `known` class stays whole, as does a folder's name."""
    listed = dataset.uncorrected or dataset  # a correction must not change how the other rows are read
    cells = {cell for label in set(listed.labels) for cell in label.split(JOINER)}
    loose = {cell for cell in cells if cell not in known and not cell.startswith(WHOLE)}
    given = NO_SEPARATOR if dataset.lines is None else dataset.options.tag_separator
    separator = JOINER if given == NO_SEPARATOR else re.escape(given) if given else _separator_of(listed, loose)

    def split(cell: str) -> list[str]:
        return re.split(separator, cell.strip("|;,")) if cell in loose else [cell.removeprefix(WHOLE)]

    return {
        label: tuple(sorted({plain_label(tag) for cell in label.split(JOINER) for tag in split(cell)} - {""}))
        for label in set(dataset.labels)
    }


def _separator_of(dataset: Dataset, cells: Set[str]) -> str:
    """The pattern that separates the tags. Refuses if a few stray rows would decide how the others are read."""
    counts = Counter(dataset.labels)

    def labels_using(mark: str) -> set[str]:
        return {each for each in counts if (each in cells or JOINER in each) and re.search(mark, each.strip("|;,"))}

    marks = [mark for mark in _SEPARATORS if labels_using(mark) and not (mark == JOINER and tagged(cells))]
    odd = labels_using(marks[0]) if len(marks) > 1 else set()
    if odd and sum(counts[label] for label in odd) <= 1 + len(dataset) // _ROWS_FOR_A_STRAY:
        names = {name.strip() for cell in cells for name in re.split(marks[0], cell)}
        uses = Counter(word.strip() for name in names for word in set(re.split(marks[1], name)))
        compound = (name for name in sorted(names) if re.search(marks[1], name))
        if shared := [name for name in compound if any(uses[word.strip()] > 1 for word in re.split(marks[1], name))]:
            row = next(row for row, label in enumerate(dataset.labels) if label in odd)
            raise DataError(
                f"{dataset.source}: by {dataset.where(row)}, {quoted(shared[0])} would be one tag, but it looks like "
                f"several. Say what separates them: --tag-separator ' ', ',', ';', '|' or {NO_SEPARATOR}"
            )
    return marks[0] if marks else JOINER
