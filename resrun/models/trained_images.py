"""Which images a model was trained on, as short digests of their files. They reveal no path and no picture."""

import base64
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.rows import sha256_of
from resrun.errors import DataError, ImageError, ModelError

DIGEST_BYTES = 6  # of SHA-256. One image in a billion is then mistaken for one of the most that are kept
MOST_DIGESTS = 250_000  # 2 MB in the model file

Digests = NDArray[np.uint64]


def digest_of(path: str) -> int:
    """0 for a file that cannot be read. Decoding it names the cause."""
    try:
        return int.from_bytes(sha256_of(path)[:DIGEST_BYTES], "little")
    except (OSError, DataError, ImageError):
        return 0


@dataclass(frozen=True)
class TrainedImages:
    """A set of image digests. Past `MOST_DIGESTS` it keeps the smallest, which are a random sample."""

    packed: bytes = b""  # in ascending order

    def __len__(self) -> int:
        return len(self.packed) // DIGEST_BYTES

    @property
    def _digests(self) -> Digests:
        rows = np.frombuffer(self.packed, np.uint8).reshape(-1, DIGEST_BYTES)
        return np.pad(rows, ((0, 0), (0, 8 - DIGEST_BYTES))).view("<u8").ravel()

    def with_more(self, digests: Digests) -> "TrainedImages":
        return _packed(np.union1d(self._digests, digests)[:MOST_DIGESTS])

    def without(self, other: "TrainedImages") -> "TrainedImages":
        """A sample stays whole, since its size is what shows it to be one."""
        own = self._digests
        return self if len(own) == MOST_DIGESTS else _packed(own[~other.may_include(own)])

    def may_include(self, digests: Digests) -> NDArray[np.bool_]:
        """Which of `digests` were trained on. If only a sample is kept and any match, those beyond it count too."""
        found = np.isin(digests, own := self._digests)
        return found | (digests > own[-1]) if found.any() and len(own) == MOST_DIGESTS else found

    def to_json(self) -> str:
        return base64.b64encode(self.packed).decode()

    @classmethod
    def from_json(cls, text: str) -> "TrainedImages":
        try:
            packed = base64.b64decode(text, validate=True)
        except ValueError:
            packed = b"?"
        if len(packed) % DIGEST_BYTES or len(packed) > MOST_DIGESTS * DIGEST_BYTES:
            raise ModelError("its record of the training images is damaged")
        return cls(packed)


def _packed(digests: Digests) -> TrainedImages:
    return TrainedImages(digests.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :DIGEST_BYTES].tobytes())
