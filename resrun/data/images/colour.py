"""Any of Pillow's modes -> 8-bit RGB as a viewer shows it. Work goes tile by tile, so the result is the only copy."""

import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.data.images.guards import under_our_pixel_limit

Box = tuple[int, int, int, int]
TileConverter = Callable[[Image.Image], Image.Image]

TILE_PIXELS = 1 << 16
_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")


def is_plain_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def to_rgb(image: Image.Image) -> Image.Image:
    """A new RGB image, or `image` itself if it needs no change."""
    if is_plain_rgb(image):
        return image
    convert = _tile_converter(image)
    rgb = Image.new("RGB", image.size, "white")
    for box in _tiles(image):
        tile = convert(_cut(image, box))
        rgb.paste(tile, box, tile if tile.mode == "RGBA" else None)
    return rgb


def needs_low_bytes(high_bytes: Image.Image) -> bool:
    """Pillow keeps the high byte of 16-bit colour, which is nearly black if only 12 bits or fewer are in use."""
    return all(np.asarray(_cut(high_bytes, box)).max() < 16 for box in _tiles(high_bytes))


def merge_low_bytes(high_bytes: Image.Image, low_bytes: Image.Image) -> None:
    """Overwrite `high_bytes` with the whole samples, scaled as gray ones are."""

    def samples(box: Box) -> NDArray[np.int32]:
        return np.asarray(_cut(high_bytes, box), np.int32) * 256 + np.asarray(_cut(low_bytes, box), np.int32)

    black, white = _black_and_white(map(samples, _tiles(high_bytes)), is_float=False)
    for box in _tiles(high_bytes):
        high_bytes.paste(_scaled(samples(box), black, white), box)


def _tiles(image: Image.Image) -> Iterator[Box]:
    width, height = image.size
    columns = min(width, TILE_PIXELS)
    rows = TILE_PIXELS // max(columns, 8)  # each row also costs Pillow a pointer
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield left, top, min(left + columns, width), min(top + rows, height)


def _cut(image: Image.Image, box: Box) -> Image.Image:
    return under_our_pixel_limit(lambda: image.crop(box))


def _tile_converter(image: Image.Image) -> TileConverter:
    """A function from a tile of `image` to RGB, or to RGBA where there is transparency."""
    if image.mode in _DEEP_MODES:
        return _deep_converter(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _profile_converter(image.info["icc_profile"])
    if image.mode == "LAB":
        from PIL import ImageCms

        return ImageCms.buildTransform(
            ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB"), "LAB", "RGB"
        ).apply
    if image.mode == "La":
        return lambda tile: tile.convert("LA").convert("RGBA")
    return partial(Image.Image.convert, mode="RGBA" if image.has_transparency_data else "RGB")


def _profile_converter(cmyk_profile: bytes) -> TileConverter:
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(cmyk_profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
    except ImageCms.PyCMSError:  # broken metadata never rejects good pixels
        return partial(Image.Image.convert, mode="RGB")


def _deep_converter(image: Image.Image) -> TileConverter:
    def samples(tile: Image.Image) -> NDArray[Any]:
        values = np.asarray(tile)
        return values.view(np.uint32) if image.mode == "I" and image.info.get("unsigned") else values

    black, white = _black_and_white((samples(_cut(image, box)) for box in _tiles(image)), is_float=image.mode == "F")
    if image.info.get("white_is_zero"):
        black, white = white, black
    key = image.info.get("transparency")

    def convert(tile: Image.Image) -> Image.Image:
        values = samples(tile)
        if key is not None:
            values = np.where(values == key, white, values)
        return _scaled(values, black, white).convert("RGB")

    return convert


def _black_and_white(tiles: Iterator[NDArray[Any]], is_float: bool) -> tuple[float, float]:
    """The sample values to show as black and as white. Files rarely say how much of their range they use."""
    low, high = math.inf, -math.inf
    for values in tiles:
        finite = values[np.isfinite(values)] if is_float else values
        if finite.size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    if high <= 0 and low >= high:  # flat and not above zero, or nothing but NaN
        return 0, 1
    if low < 0:
        return low, high
    usual_whites = (1,) * is_float + (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1)
    white = next((usual for usual in usual_whites if high <= usual), high)
    nearly_black = white <= 255 and high < white / 8  # a few bits' worth of counts, or a mask of labels
    return 0, high if nearly_black and low < high else white


def _scaled(values: NDArray[Any], black: float, white: float) -> Image.Image:
    levels = (values.astype(np.float64) - black) * (255 / (white - black))
    return Image.fromarray(np.nan_to_num(levels.clip(0, 255), copy=False).round().astype(np.uint8))
