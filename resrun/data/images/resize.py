"""Making an upright RGB picture square, as `Preprocessing` asks."""

import math

import numpy as np
from PIL import Image

from resrun.data.images import pixel_kernels
from resrun.data.images.colour import Box, cut
from resrun.data.images.footprint import stored_bytes
from resrun.data.images.pixel_kernels import Pixels
from resrun.data.images.preprocessing import Preprocessing

Size = tuple[int, int]

# Up to this aspect ratio, `crop` scales the whole picture as torchvision does, which gives the very same bits.
# Beyond it, only the part that is kept: a 1x30000 strip would otherwise become 256x7680000.
_WIDEST_EXACT_ASPECT = 4
# The other fits first average a side down to this many times its target. That bounds the filter's tables and
# the half-scaled copy, and starts only where a side is 64 times too long.
_REDUCING_GAP = 32
# Lanczos, the widest filter, reads this many output pixels to each side.
_FILTER_REACH = 3


def make_square(picture: Image.Image, preprocessing: Preprocessing, mirrored: bool = False) -> Pixels:
    size, how = preprocessing.size, preprocessing.interpolation
    scaled = width, height = _scaled_size(picture.size, preprocessing)
    if preprocessing.fit == "crop" and _is_strip(picture.size):
        x0, x1, box_left, box_right = _window(picture.width, width, -_centred(width, size), size)
        y0, y1, box_top, box_bottom = _window(picture.height, height, -_centred(height, size), size)
        # Cut out first: Pillow holds `box` in float32, which is too coarse far along a strip.
        box = box_left, box_top, box_right, box_bottom
        return resized(cut(picture, (x0, y0, x1, y1)), (size, size), how, box, mirrored=mirrored)
    left, top = _centred(width, size), _centred(height, size)
    kept = max(0, -left), max(0, -top), min(width, size - left), min(height, size - top)
    gap = None if preprocessing.fit == "crop" else _REDUCING_GAP
    part = resized(picture, scaled, how, kept=kept, mirrored=mirrored, reducing_gap=gap)
    rows, columns, _ = part.shape
    if rows == columns == size:
        return part
    left, top = size - max(0, left) - columns if mirrored else max(0, left), max(0, top)
    square = np.empty((size, size, 3), np.uint8)
    square[...] = np.full((size, 3), np.clip(preprocessing.mean_colour, 0, 255), np.uint8)  # by rows, for speed
    square[top : top + rows, left : left + columns] = part
    return square


def resized(
    picture: Image.Image,
    size: Size,
    interpolation: str,
    box: tuple[float, float, float, float] | None = None,
    *,
    kept: Box | None = None,
    mirrored: bool = False,
    reducing_gap: int | None = None,
) -> Pixels:
    """The bytes of Pillow's `picture.resize(size, interpolation, box, reducing_gap).crop(kept)`, perhaps mirrored."""
    box, kept = box or (0, 0, *picture.size), kept or (0, 0, *size)
    reduces = reducing_gap and max(picture.width / size[0], picture.height / size[1]) >= 2 * reducing_gap
    if not reduces and pixel_kernels.can_resize(picture, interpolation):
        return pixel_kernels.resize(picture, size, interpolation, box, kept, mirrored)
    part = cut(picture.resize(size, Image.Resampling[interpolation.upper()], box, reducing_gap), kept)
    return np.array(part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else part)


def working_bytes(size: Size, preprocessing: Preprocessing) -> int:
    """An upper bound on what `make_square` allocates for a picture of this size, and on copying out its result."""
    whole, scaled, copied = size, _scaled_size(size, preprocessing), 0
    if preprocessing.fit != "crop":
        reduced = tuple(min(side, 2 * _REDUCING_GAP * target) for side, target in zip(size, scaled, strict=True))
        if reduced != size:
            size = reduced[0], reduced[1]
            copied = stored_bytes("RGB", size)
    elif _is_strip(size):
        x0, x1, _, _ = _window(size[0], scaled[0], 0, preprocessing.size + 2 * _FILTER_REACH)
        y0, y1, _, _ = _window(size[1], scaled[1], 0, preprocessing.size + 2 * _FILTER_REACH)
        size, scaled = (x1 - x0 + 8, y1 - y0 + 8), (preprocessing.size, preprocessing.size)
        copied = stored_bytes("RGB", size)
    half_scaled = 4 * max(scaled[0] * size[1], size[0] * scaled[1])
    filter_tables = 8 * (2 * _FILTER_REACH + 2) * (sum(size) + sum(scaled))
    band = pixel_kernels.band_bytes(size[0]) if size == whole or preprocessing.fit == "crop" else 0
    return copied + half_scaled + filter_tables + band + stored_bytes("RGB", scaled) + 16 * preprocessing.size**2


def _centred(side: int, size: int) -> int:
    """The offset that centres `side` pixels in the square. torchvision rounds a pad down, and a crop to even."""
    return (size - side) // 2 if side < size else round((size - side) / 2)


def _is_strip(size: Size) -> bool:
    return max(size) > _WIDEST_EXACT_ASPECT * min(size)


def _scaled_size(size: Size, preprocessing: Preprocessing) -> Size:
    (width, height), side = size, preprocessing.scaled_side
    if preprocessing.fit == "crop":
        return side * width // min(size), side * height // min(size)
    if preprocessing.fit == "pad":
        scale = side / max(size)
        return max(1, round(width * scale)), max(1, round(height * scale))
    if preprocessing.fit == "border":  # timm divides, which rounds some halves the other way
        ratio = max(size) / side
        return max(1, round(width / ratio)), max(1, round(height / ratio))
    return side, side


def _window(side: int, scaled_side: int, start: int, count: int) -> tuple[int, int, float, float]:
    """On one axis, for `count` output pixels from `start`: the source range to crop, and the resize box within it."""
    step = side / scaled_side
    reach = _FILTER_REACH * max(step, 1)
    begin, end = start * step, min((start + count) * step, side)
    first, last = max(0, math.floor(begin - reach)), min(side, math.ceil(end + reach))
    return first, last, begin - first, end - first
