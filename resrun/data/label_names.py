"""Names for a data set's integer labels: from --class-names, or from a file of names that lies beside it."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress

from resrun.data.class_names import NamesFile, read_names_file
from resrun.data.lists.dataset import INTEGER, NUMBER, Dataset, plain_label
from resrun.data.lists.labels import are_integers
from resrun.data.lists.names import has_suffix
from resrun.errors import DataError, UsageError

log = logging.getLogger("resrun")


def given_names(labels: Collection[str], given: NamesFile) -> dict[str, str]:
    """Map each integer label to its name in `given`. Raises UsageError if names are missing or ambiguous."""
    readings = _readings(labels, given)
    if not readings:
        least, most = min(map(int, labels)), max(map(int, labels))
        raise UsageError(f"{len(given.names)} class names do not cover the labels, which are {least} to {most}")
    if len(readings) > 1:
        label = min(labels, key=int)
        raise UsageError(
            f"the label {label} is {readings[0][label]!r} if the class names count from 0, and {readings[1][label]!r} "
            "if they count from 1. Give --class-names a file with each name's number before it, as in `1 daisy`"
        )
    return readings[0]


def names_beside(dataset: Dataset, labels: Collection[str]) -> dict[str, str]:
    """Map each integer label to its name, from a names file next to the data set. Empty unless that is unambiguous."""
    found = {}
    for path in dataset.names_files if are_integers(list(labels)) else ():
        with suppress(DataError):
            file = read_names_file(path)
            words = " ".join(file.names).replace(",", " ").split()
            if any(map(has_suffix, words)) or any(map(NUMBER.fullmatch, file.names)):
                continue  # it has a line for each image, or figures
            # A much longer file may be about other classes, such as ImageNet's.
            readings, is_near = _readings(labels, file), 2 * len(labels) > len(file.names)
            # A line to spare may be a title, which would shift every name.
            is_exact = len(file.names) == max(map(int, labels)) + ("0" in labels)
            if len(readings) == 1 and is_near and (file.numbers or is_exact):
                found[path] = readings[0]
            else:
                log.info("%s does not fit the labels one to one. To name the classes by it, give --class-names", path)
    if len({tuple(names.values()) for names in found.values()}) > 1:
        log.info("The classes could be named by %s. Choose one with --class-names", " or ".join(found))
    elif found:
        log.info("The classes are named by %s (--ignore leaves it out)", next(iter(found)))
        return next(iter(found.values()))
    return {}


def declared_numbers(dataset: Dataset, classes: Sequence[str]) -> tuple[int, ...]:
    """Each class's integer in the data set's ClassLabel, unless those are the classes' indices anyway.

    The same rows have only the integers once pandas reads them, and a model must not take those for its indices.
    """
    number_of = {plain_label(name): number for number, name in enumerate(dataset.declared_classes)}
    if any(INTEGER.fullmatch(name) or name not in number_of for name in classes):
        return ()
    numbers = tuple(map(number_of.__getitem__, classes))
    return () if numbers == tuple(range(len(classes))) else numbers


def _readings(labels: Collection[str], file: NamesFile) -> list[dict[str, str]]:
    """Each way to name all the labels: by the file's own numbers, or else counting from 0 and from 1."""
    counts = [file.numbers] if file.numbers else [range(first, first + len(file.names)) for first in (0, 1)]
    named = [dict(zip(map(str, numbers), file.names, strict=True)) for numbers in counts]
    return [{label: names[label] for label in labels} for names in named if names.keys() >= set(labels)]
