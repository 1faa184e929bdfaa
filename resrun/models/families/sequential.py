"""The names of torchvision's networks that are a Sequential called `features`, and another called `classifier`."""

import re
from collections.abc import Callable

from resrun.models.families.builder import Shapes


def sequential_names(telltale: str, is_own: Callable[[Shapes, str], bool], stored: Shapes) -> dict[str, str]:
    """torchvision's name, after any prefix -> the stored name. Users often keep `features` under another name.

    `is_own` tells whether layer 0 of the named `classifier` is the network's. If not, it is a user's.
    """
    heads = (name.removesuffix(".0.weight") for name in stored if name.endswith("classifier.0.weight"))
    foreign = tuple(f"{head}.0." for head in heads if not is_own(stored, head))
    names = {name: name for name in stored if not name.startswith(foreign)}
    first_block = re.compile(rf"(.*\.|){re.escape(telltale.removeprefix('features.'))}\.weight")
    for prefix in [found[1] for found in map(first_block.fullmatch, names) if found]:
        if f"{prefix}0.0.weight" in names and not f".{prefix}".endswith(".features."):
            start = re.compile(rf"(?<=^{re.escape(prefix)})(?=\d+\.)")
            names = {start.sub("features.", name): source for name, source in names.items()}
    return names
