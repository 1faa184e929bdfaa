"""Labels that are really several tags."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Set

ONE_LABEL = "To train or evaluate with several labels for an image, give --multi-label. Otherwise keep one."
JOINER = "\0"  # between the cells of an image that has several. No list holds it
WHOLE = "\1"  # before a cell that is one name, whatever it holds

# Among many names, a few such as "tiger cat" are made of others by chance.
_LEAST_SHARE = 0.1


def tagged(labels: Set[str]) -> list[str]:
    """Those that look like several tags. "golden retriever" beside "retriever" does not."""
    for separator in (r"[|;]|['\"], *['\"]", r"[,/+&]", " "):
        tags = {label: [tag.strip(" []'\"") for tag in re.split(separator, label)] for label in labels}
        several = {label: parts for label, parts in tags.items() if len(parts) > 1}
        alone = {parts[0] for parts in tags.values() if len(parts) == 1}
        uses = Counter(tag for parts in tags.values() for tag in set(parts))
        orders = Counter(frozenset(parts) for parts in several.values())
        is_rare_in_names = "|" in separator
        # Tags combine freely, so there are more labels than words, and of many lengths.
        combine = len(labels) > 1.5 * len(uses) and len(set(map(len, several.values()))) > 2
        found = [
            label
            for label, parts in several.items()
            if combine
            or orders[frozenset(parts)] > 1
            or all(tag in alone or (tag.isdecimal() and separator == " ") for tag in parts)
            or (is_rare_in_names and any(uses[tag] > 1 for tag in parts))
        ]
        if found and (is_rare_in_names or len(found) >= _LEAST_SHARE * len(labels)):
            return sorted(found)
    return []


def tag_splitter(cells: Set[str], has_several: bool, known: Collection[str]) -> Callable[[str], list[str]]:
    """How to take apart the cells of a list that is known to have several labels. A `known` class stays whole.

    Spaces separate tags only if nothing else does, and if no image has several rows or cells instead.
    """
    unknown = {cell for cell in cells if cell not in known and not cell.startswith(WHOLE)}
    separator = next((mark for mark in "|;," if any(mark in cell for cell in unknown)), None)
    is_listed = any(cell.startswith("[") and cell.endswith("]") for cell in unknown)  # as Python prints a list
    separator = separator or ("," if is_listed and any("'" in cell or '"' in cell for cell in unknown) else None)
    separator = separator or (" " if not has_several or tagged(cells) else JOINER)

    def split(cell: str) -> list[str]:
        if cell not in unknown:
            return [cell.removeprefix(WHOLE)]
        return [tag.strip(" []'\"" if is_listed else " ") for tag in cell.split(separator)]

    return split
