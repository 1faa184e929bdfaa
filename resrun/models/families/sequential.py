"""The names of torchvision's networks that are a Sequential called `features`, and another called `classifier`."""

import re
from collections.abc import Callable

from resrun.graph.ops import Shape
from resrun.models.families.builder import Shapes


def sequential_names(telltale: str, is_own: Callable[[Shape], bool], stored: Shapes) -> dict[str, str]:
    """torchvision's name, after any prefix -> the stored name. Users often keep `features` under another name.

    `is_own` tells, by its weight's shape, whether classifier.0 is the network's layer. If not, it is a user's.
    """
    ending = "classifier.0.weight"
    foreign = tuple(n.removesuffix("weight") for n, shape in stored.items() if n.endswith(ending) and not is_own(shape))
    names = {name: name for name in stored if not name.startswith(foreign)}
    first_block = re.compile(rf"(.*\.|){re.escape(telltale.removeprefix('features.'))}\.weight")
    for prefix in [found[1] for found in map(first_block.fullmatch, names) if found]:
        if f"{prefix}0.0.weight" in names and not f".{prefix}".endswith(".features."):
            start = re.compile(rf"(?<=^{re.escape(prefix)})(?=\d+\.)")
            names = {start.sub("features.", name): source for name, source in names.items()}
    return names
