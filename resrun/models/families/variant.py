"""What a network's tensors cannot show, as a set of words."""

import re
from collections.abc import Iterable

from resrun.errors import UsageError

Variant = frozenset[str]

PLAIN: Variant = frozenset()
GROUP_NORM = "groups=N", "group-width=N"
STEM_POOLS = "max-pool", "no-max-pool"
LARGER_EPS = "eps=1e-5"  # of LayerNorm
TENSORFLOW = "tensorflow"  # its padding, and its BatchNorm's eps
WORDS = (
    *("plain", "silu", "blur-pool", "avg-pool", "early-stride", "early-pool", "bit", TENSORFLOW, LARGER_EPS),
    *STEM_POOLS,
    *GROUP_NORM,
)
_RIVALS = {"blur-pool", "avg-pool", "early-stride"}, set(STEM_POOLS), set(GROUP_NORM)


def kind_of(word: str) -> str:
    return re.sub(r"=[1-9][0-9]{0,5}$", "=N", word)


def variant_of(text: object) -> Variant:
    """Parse a variant from words separated by commas or spaces."""
    words = set(re.findall(r"[^\s,]+", text.lower())) if isinstance(text, str) else set()
    kinds = list(map(kind_of, words))
    if not words or not set(kinds) <= set(WORDS):
        raise UsageError(f"a variant is one or more of {', '.join(WORDS)}, with a number for N; not {text!r}")
    if any(sum(kind in rivals for kind in kinds) > 1 for rivals in _RIVALS):
        raise UsageError(f"the words of the variant {text!r} contradict one another")
    return frozenset(words - {"plain"})


def number_in(variant: Variant, key: str) -> int:
    """The N of the word `key=N`, or 0 if the variant has no such word."""
    return next((int(word.partition("=")[2]) for word in variant if word.startswith(f"{key}=")), 0)


def in_words(variant: Iterable[str]) -> str:
    return ",".join(sorted(variant)) or "plain"
