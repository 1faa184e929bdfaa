"""16-bit, 32-bit and float samples -> 8 bits, by a white level that does not depend on how bright the picture is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.data.images.colour import TILE_PIXELS, tiles
from resrun.data.images.formats import UnreadableError

OPTION = "--white-level (in Python, white_level= of load or train)"
USUAL_WHITES = 1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1, 2**32 - 1
# An image below this fraction of white could be 12-bit data in 16 bits. It would keep only 16 of 256 levels.
NEARLY_BLACK = 1 / 16
# Resampling carries floats a little past black and white.
_OVERSHOOT = 0.1


class Extent(NamedTuple):
    """The range of an image's finite colour samples."""

    low: float
    high: float
    bright: float  # the 99.9th percentile of those above 0, which passes over a few hot pixels
    is_float: bool
    is_stated: bool = False  # the file states a white level, which `high` then holds

    @property
    def is_signed(self) -> bool:
        return self.low < -self.high * _OVERSHOOT * self.is_float

    def fits(self, white: float) -> bool:
        return self.high <= white * (1 + _OVERSHOOT * self.is_float)

    @property
    def is_black(self) -> bool:
        """Whether every sample is 0, so that the image is black at any white level."""
        return self.low == self.high == 0

    @property
    def usual_white(self) -> int | None:
        """The lowest of USUAL_WHITES that no sample exceeds, or None."""
        whites = () if self.is_signed else USUAL_WHITES[not self.is_float :]
        return next(filter(self.fits, whites), None)

    def __str__(self) -> str:
        return f"the white level {self.high:g}" if self.is_stated else f"samples from {self.low:g} to {self.high:g}"

    def choices(self) -> str:
        """The advice to give when the samples do not determine a white level."""
        if self.is_signed:
            return f"Give {OPTION}, and the negative ones become black. To keep those, shift them above 0 first"
        return f"Give {OPTION} with the sample that is white in the whole set, such as {self.bright:g}"


@dataclass(frozen=True)
class DeepImage:
    """Decoded samples of more than 8 bits, with their file's metadata."""

    samples: NDArray[Any]  # (H, W, C): gray or RGB, then any alpha
    info: dict[Any, Any] = field(default_factory=dict)  # as Pillow's, with what formats.py and tiff.py add

    @property
    def _colour(self) -> NDArray[Any]:
        return self.samples[..., : 1 if self.samples.shape[2] < 3 else 3]

    def _tiles(self, samples: NDArray[Any]) -> Iterator[tuple[tuple[int, int], NDArray[Any]]]:
        for left, top, right, bottom in tiles((samples.shape[1], samples.shape[0])):
            yield (left, top), samples[top:bottom, left:right]

    def extent(self) -> Extent:
        low, high, is_float = math.inf, -math.inf, self.samples.dtype.kind == "f"
        for _, tile in self._tiles(self._colour):
            if (finite := tile[np.isfinite(tile)] if is_float else tile).size:
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        if low > high:  # nothing but NaN
            return Extent(0, 0, 0, is_float)
        rows, columns = (max(1, side // math.isqrt(TILE_PIXELS)) for side in self.samples.shape[:2])
        some = self._colour[::rows, ::columns]
        some = some[(some > 0) & np.isfinite(some)]
        return Extent(low, high, float(np.quantile(some, 0.999, method="higher")) if some.size else high, is_float)

    def evidence(self) -> Extent | None:
        """The range that this image contributes to choosing its data set's white level. None if it tells nothing."""
        if self.info.get("white") or (extent := self.extent()).is_black:
            return None
        return Extent(0, white, white, extent.is_float, True) if (white := self._stated_white(extent)) else extent

    def _stated_white(self, extent: Extent) -> float | None:
        """The white level in the file's metadata. The dtype's maximum does not count: writers store it by default."""
        if white := self.info.get("white"):
            return float(white)
        if bits := self.info.get("significant_bits"):
            # PNG asks writers to scale such samples up to 16 bits, but some leave them unscaled.
            if extent.high >= 2**bits:
                return 2**16 - 1
            return None if self._may_be_scaled_up_from(bits) else 2**bits - 1
        white = self.info.get("max_sample")
        if not white or (not extent.is_float and white >= np.iinfo(self.samples.dtype).max):
            return None
        # Some writers record each picture's own largest sample, which says nothing of white.
        is_own = extent.high > 0.999 * white and white not in USUAL_WHITES and white % 1000
        return None if is_own or extent.is_signed or not extent.fits(white) else float(white)

    def _may_be_scaled_up_from(self, bits: int) -> bool:
        shift, gain = 16 - bits, (2**16 - 1) / (2**bits - 1)
        return all(
            ((tile % 2**shift == 0) | (np.abs(tile - (tile >> shift) * gain) <= 1)).all()
            for _, tile in self._tiles(self._colour)
        )

    def _choose_white_level(self, given: float | None) -> float:
        extent = self.extent()
        if stated := self._stated_white(extent):
            return stated
        if given is None:
            return _full_scale(extent)
        # Highlights may clip, but a picture on another scale altogether would come out blank.
        is_white = extent.high > 4 * given and self._share_above(given) > 1 / 4
        if is_white or (extent.is_float and 0 < extent.high <= 1 + _OVERSHOOT and given >= 255):
            raise UnreadableError(
                f"it has {extent}, which the white level {given:g} would make {'white' if is_white else 'black'}. "
                f"For images on this scale, give {OPTION} with {extent.usual_white or extent.high:.10g}"
            )
        return given

    def _share_above(self, level: float) -> float:
        return sum(int((tile > level).sum()) for _, tile in self._tiles(self._colour)) / self._colour.size

    def _opaque(self, white: float) -> float:
        """The alpha value that means opaque: the dtype's maximum or the white level, whichever fits the alphas."""
        full = 1 if self.samples.dtype.kind == "f" else np.iinfo(self.samples.dtype).max
        lower, upper = sorted((white, full))
        return lower if np.nanmax(self.samples[..., -1]) <= lower else upper

    def in_8_bits(self, white_level: float | None) -> Image.Image:
        """Gray or RGB, composited on white. `white_level` is for a file that states none."""
        (height, width, channels), white = self.samples.shape, self._choose_white_level(white_level)
        colours, key = self._colour.shape[2], self.info.get("transparency")
        opaque = self._opaque(white) if channels > colours else None
        image = Image.new("L" if colours == 1 else "RGB", (width, height))
        for corner, tile in self._tiles(self.samples):
            levels = np.nan_to_num((tile[..., :colours] / np.float64(white)).clip(0, 1), copy=False)
            if self.info.get("white_is_zero"):
                levels = 1 - levels
            if key is not None:
                levels[(tile == key).all(2)] = 1
            if opaque:
                alpha = np.nan_to_num((tile[..., -1:] / np.float64(opaque)).clip(0, 1))
                levels = ((levels if self.info.get("premultiplied") else levels * alpha) + 1 - alpha).clip(0, 1)
            pixels = (255 * levels).round().astype(np.uint8)
            image.paste(Image.fromarray(pixels[..., 0] if colours == 1 else pixels), corner)
        image.info["icc_profile"] = self.info.get("icc_profile")
        return image


def _full_scale(extent: Extent) -> float:
    """The white level to assume when none is given. Raises unless the samples span their type's whole range."""
    white = extent.usual_white
    if extent.is_black:
        return 1
    if white is None or extent.bright <= NEARLY_BLACK * white:
        raise UnreadableError(f"it has {extent}, and states no white level. {extent.choices()}")
    if white in ((1,) if extent.is_float else USUAL_WHITES[-2:]):
        return white
    higher = "65535" if white < 2**16 - 1 else "more"
    raise UnreadableError(
        f"it has {extent}, and states no white level. "
        f"Give {OPTION}: {white} if they fill their range, or {higher} if the picture is a dark one"
    )
