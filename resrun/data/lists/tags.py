"""Noticing labels that are really several tags."""

import re
from collections import Counter
from collections.abc import Set

ONE_LABEL = (
    "Training and scoring take one label for each image, so keep one. "
    "(--multi-label only classifies, with a model that already has a sigmoid for each class.)"
)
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
