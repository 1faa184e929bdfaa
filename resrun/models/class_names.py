"""Class names, in the forms in which training scripts store them in a model's file."""

import ast
import json
from collections.abc import Mapping
from numbers import Integral

from resrun.models.notes import Notes, noted

# The longest text that is parsed: ImageNet-21k's names take under 1 MB. Python's parser needs
# some hundred bytes for each character.
_MAX_LITERAL_CHARACTERS = 2 << 20
_MAX_JSON_CHARACTERS = 16 << 20

# In order of preference: a mapping states each index, where a list may be in another order.
CLASS_KEYS = (
    *("class_to_idx", "idx_to_class", "class_to_index", "index_to_class", "id2label", "label2id"),
    *("classes", "CLASSES", "class_names", "classnames", "label_names", "categories", "labels"),
    *("class2idx", "idx2class", "class2id", "id2class", "label2idx", "idx2label", "label_to_idx", "idx_to_label"),
    *("label_to_id", "id_to_label", "class_indices", "class_map", "class_mapping", "label_map", "label_mapping"),
    *("class_list", "label_list", "class_labels", "target_names", "names", "vocab"),
)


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
    if isinstance(value, str):
        value = _parsed(value)
    if not isinstance(value, list | tuple | Mapping) or len(value) != count:
        return None
    ordered = _in_order(value) if isinstance(value, Mapping) else value
    names = tuple(str(name) for name in ordered if isinstance(name, str) and name)
    return names if names and len(names) == count else None


def _parsed(text: str) -> object:
    for parse, limit in (json.loads, _MAX_JSON_CHARACTERS), (ast.literal_eval, _MAX_LITERAL_CHARACTERS):
        if len(text) <= limit:
            try:
                return parse(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return None


def _in_order(mapping: Mapping[object, object]) -> list[object]:
    """The names by index, with None for an index that has no name."""
    # The values tell the direction, since JSON turns indices that are keys into text.
    count = len(mapping)
    if all(isinstance(index, Integral) for index in mapping.values()):
        mapping = {index: name for name, index in mapping.items()}
    by_index = {str(index): name for index, name in mapping.items()}
    return [by_index.get(str(index)) for index in range(count)]
