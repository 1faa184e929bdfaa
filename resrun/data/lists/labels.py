"""From label texts to classes, and to a model's class indices."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.dataset import INTEGER, Dataset, plain_label
from resrun.data.lists.options import NO_SEPARATOR
from resrun.data.lists.problems import Problems, quoted, quoted_list
from resrun.data.lists.tags import ONE_LABEL, tagged, tags_of
from resrun.errors import DataError
from resrun.system.text import counted

log = logging.getLogger("resrun")

MOST_MARKS = 10**9
_UNKNOWN = -1
_MOST_CLASSES_COUNTED = 50
_WORDNET_ID = re.compile(r"n\d{8}(?=[-_ ,])")


def spelling_key(name: str) -> str:
    """The same for `Great_Dane` and `great dane.`. In a set of letters, `A` and `a` differ."""
    key = re.sub(r"(?<=\w)[-_ ]+(?=\w)", " ", name).strip(" .,;|")
    return key.casefold() if len(key.strip("_")) > 1 else name


def new_classes(dataset: Dataset, multi_label: bool = False) -> tuple[str, ...]:
    """The classes of a new head, in their commonest spellings: integers in numeric order, else sorted."""
    counts = Counter(dataset.labels)
    if multi_label:
        tags, labels, counts = tags_of(dataset), counts, Counter()
        for label, count in labels.items():
            counts.update(dict.fromkeys(tags[label], count))
    elif dataset.lines is not None and dataset.options.tag_separator != NO_SEPARATOR and (found := tagged(set(counts))):
        raise DataError(
            f"{dataset.source}: labels such as {quoted_list(found[:3])} look like several tags. {ONE_LABEL} "
            f"If each is one class, give --tag-separator {NO_SEPARATOR}"
        )
    if not counts:
        raise DataError(f"{dataset.source} gives no image a label")
    words = [name for name in counts if not INTEGER.fullmatch(name)]
    has_one_stray_word = len(words) == 1 == counts[words[0]] and 2 < len(counts) < len(dataset)
    if has_one_stray_word and dataset.lines is not None and not multi_label:
        raise DataError(
            f"{dataset.source}: the labels are integers, but for {quoted(words[0])} on "
            f"{dataset.where(dataset.labels.index(words[0]))}. Correct that label, or leave it empty"
        )
    spelled: dict[str, str] = {}
    for name, _ in counts.most_common():
        if (first := spelled.setdefault(spelling_key(name), name)) != name:
            log.info("%s: %s is taken as %s", dataset.source, quoted(name), quoted(first))
    names = list(spelled.values())
    return tuple(sorted(names, key=int) if are_integers(names) else sorted(names))


def are_integers(classes: Sequence[str]) -> bool:
    """Whether there are classes, and every one is named by an integer."""
    return len(classes) > 0 and all(map(INTEGER.fullmatch, classes))


def label_indices(
    dataset: Dataset, classes: Sequence[str], aliases: Mapping[str, int], advice: str = ""
) -> NDArray[np.int64]:
    """Each row's index among a model's classes: by alias, else by name, else by another spelling of the name."""
    names = [plain_label(name) for name in classes]
    # ImageNet has two cranes, a bird and a machine, so a name alone can be too little.
    uses, keys = Counter(names), Counter(map(spelling_key, names))
    by_name = {name: index for index, name in enumerate(names) if uses[name] == 1} | dict(aliases)
    by_key = {key: index for index, name in enumerate(names) if keys[key := spelling_key(name)] == 1}

    def index_of(label: str) -> int:
        wordnet_id = (match := _WORDNET_ID.match(label)) and match[0]
        return by_name.get(label, by_key.get(spelling_key(label), by_name.get(wordnet_id or label, _UNKNOWN)))

    found = {label: index_of(label) for label in set(dataset.labels)}
    indices = np.fromiter(map(found.__getitem__, dataset.labels), np.int64, len(dataset))
    problems = Problems(dataset.source)
    for row in map(int, np.flatnonzero(indices == _UNKNOWN)):
        label = dataset.labels[row]
        fault = "names several of the model's classes" if uses[label] else "is not one of the model's classes"
        problems.add(dataset.where(row), f"the label {quoted(label)} {fault}")
    if problems.count and not dataset.options.multi_label and tagged(set(found)):
        advice += f" {ONE_LABEL}"
    problems.raise_if_any(f"The model's classes are {quoted_list(names)}.{advice}")
    return indices


def multi_hot_labels(
    dataset: Dataset, classes: Sequence[str], aliases: Mapping[str, int], advice: str = ""
) -> NDArray[np.bool_]:
    """For images with several labels: a row for each, and a column for each class."""
    if len(dataset) * len(classes) > MOST_MARKS:
        raise DataError(f"with several labels, the images times the classes may be at most {MOST_MARKS:,}")
    tags = tags_of(dataset, {*map(plain_label, classes), *aliases})
    rows = np.repeat(np.arange(len(dataset)), [len(tags[label]) for label in dataset.labels])
    each = replace(dataset.subset(rows.tolist()), labels=[tag for label in dataset.labels for tag in tags[label]])
    multi_hot = np.zeros((len(dataset), len(classes)), bool)
    multi_hot[rows, label_indices(each, classes, aliases, advice)] = True
    return multi_hot


def describe_classes(classes: Sequence[str], counts: NDArray[np.int64]) -> str:
    """The classes that have images, with their counts."""
    found = np.flatnonzero(counts)
    text = ", ".join(f"{quoted(classes[index])} ({counts[index]:,})" for index in found[:_MOST_CLASSES_COUNTED])
    if len(rest := counts[found[_MOST_CLASSES_COUNTED:]]):
        text += f" and {len(rest):,} more, of {rest.min():,} to {counted(int(rest.max()), 'image')} each"
    return text
