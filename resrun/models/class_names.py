"""Class names, in the forms in which training scripts store them in a model's file."""

from collections.abc import Mapping

from resrun.data.class_names import CLASS_KEYS, names_in, parsed
from resrun.models.notes import Notes, noted

__all__ = ["CLASS_KEYS", "class_lists_in", "names_from"]


def class_lists_in(notes: Notes) -> dict[str, object]:
    """The values whose keys say that they name the classes."""
    return {
        path: value
        for path, value in noted(notes, CLASS_KEYS).items()
        if isinstance(value, list | tuple | Mapping) or (isinstance(value, str) and value and not value.isdigit())
    }


def names_from(value: object, count: int) -> tuple[str, ...] | None:
    """The names of `count` classes, in order, or None if `value` does not name exactly those.

    `value` is a list of names, a mapping from index to name or from name to index, or the JSON
    or Python text of one of these.
    """
    found = names_in(parsed(value) if isinstance(value, str) else value)
    return found.names if found and len(found.names) == count and found.numbers in ((), tuple(range(count))) else None
