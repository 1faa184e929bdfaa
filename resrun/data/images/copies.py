"""Finding copies of a picture that may have been shrunk or saved again, by a perceptual hash.

The hash has a bit for each of the 256 lowest frequencies of the grey picture, and the colour of each quarter.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE, FREQUENCIES = 48, 16
BITS = FREQUENCIES**2
HASH = np.dtype([("bits", np.uint64, BITS // 64), ("colours", np.uint8, 12)])
MOST_BITS_APART = 40  # unrelated pictures differ in about half
MOST_COLOUR_APART = 12
ORDERS, NEIGHBOURS = 24, 3

Hashes = NDArray[np.void]
Rows = NDArray[np.intp]

# In whole numbers, so that every CPU finds the same copies.
_COSINES = np.rint(256 * np.cos(np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5) * np.pi / SIDE)).astype(
    np.int64
)
_LOWEST_FIRST = np.argsort(np.add.outer(*[np.arange(FREQUENCIES)] * 2), axis=None, kind="stable")


def picture_hash(pixels: NDArray[np.uint8]) -> bytes:
    """The perceptual hash of an (H, W, 3) uint8 image, as the bytes of one `HASH`."""
    small = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BOX)
    waves = _COSINES @ np.asarray(small.convert("L"), np.int64) @ _COSINES.T
    return np.packbits(waves.ravel()[_LOWEST_FIRST] > 0).tobytes() + small.reduce(SIDE // 2).tobytes()


def bits_apart(first: Hashes, second: Hashes) -> NDArray[np.int64]:
    return np.asarray(np.bitwise_count(first["bits"] ^ second["bits"]).sum(-1, np.int64))


def _neighbours(hashes: Hashes) -> Iterator[tuple[Rows, Rows]]:
    """Candidate pairs of rows: neighbours after sorting by random permutations of the 64 lowest-frequency bits."""
    keys, random = hashes["bits"][:, 0], np.random.RandomState(0)
    for _ in range(ORDERS):
        shuffled = np.zeros_like(keys)
        for bit in random.permutation(64).astype(np.uint64):
            shuffled = shuffled << np.uint64(1) | keys >> bit & np.uint64(1)
        order = np.lexsort((*hashes["colours"].T[:3], shuffled))
        yield from ((order[:-step], order[step:]) for step in range(1, NEIGHBOURS + 1))


def originals(hashes: Hashes) -> Rows:
    """For each image, the index of the first image that it is a copy of, or its own index. Takes O(n log n)."""
    first = np.arange(len(hashes))

    def root(row: int) -> int:
        while first[row] != row:
            row = first[row]
        return row

    for these, those in _neighbours(hashes):
        near = np.flatnonzero(
            (first[these] != first[those]) & (bits_apart(hashes[these], hashes[those]) <= MOST_BITS_APART)
        )
        colours = hashes["colours"][these[near]].astype(np.int16) - hashes["colours"][those[near]]
        for pair in near[np.abs(colours).max(1, initial=0) <= MOST_COLOUR_APART]:
            low, high = sorted((root(these[pair]), root(those[pair])))
            first[high] = low
        while (first[first] != first).any():
            first = first[first]
    return first
