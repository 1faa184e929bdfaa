"""Pillow's 8-bit modes -> 8-bit RGB as a viewer shows it. Work goes tile by tile, so the result is the only copy."""

import io
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from resrun.data.images.guards import under_our_pixel_limit

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

Box = tuple[int, int, int, int]
TileConverter = Callable[[Image.Image], Image.Image]

TILE_PIXELS = 1 << 16
# Training pipelines ignore ICC profiles, so networks are used to the raw values of photos in Display P3 (12 levels from
# sRGB on average), Adobe RGB (12) and Apple's spaces (16). ProPhoto (29) and linear RGB (53) must be converted.
_NEAR_SRGB = 25


def is_plain_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data and not _icc_transform(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """A new RGB image, or `image` itself if it needs no change."""
    if is_plain_rgb(image):
        return image
    convert, profile = _tile_converter(image), _icc_transform(image)
    rgb = Image.new("RGB", image.size, "white")
    for box in tiles(image.size):
        tile = convert(cut(image, box))
        rgb.paste(tile, box, tile if tile.mode == "RGBA" else None)
        if profile:
            rgb.paste(profile.apply(cut(rgb, box).convert(profile.input_mode)), box)
    return rgb


def tiles(size: tuple[int, int]) -> Iterator[Box]:
    width, height = size
    columns = min(width, TILE_PIXELS)
    rows = TILE_PIXELS // max(columns, 8)  # each row also costs Pillow a pointer
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield left, top, min(left + columns, width), min(top + rows, height)


def cut(image: Image.Image, box: Box) -> Image.Image:
    return under_our_pixel_limit(lambda: image.crop(box))


def _tile_converter(image: Image.Image) -> TileConverter:
    """A function from a tile of `image` to RGB, or to RGBA where there is transparency."""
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


def _icc_transform(image: Image.Image) -> "ImageCmsTransform | None":
    """The transform from a gray or RGB image's ICC profile to sRGB, or None if the image needs none."""
    profile = image.info.get("icc_profile")
    space = b"GRAY" if image.mode in ("1", "L", "LA", "La") else b"RGB "
    if not isinstance(profile, bytes) or profile[16:20] != space:
        return None
    return _srgb_transform_if_needed(profile, "L" if space == b"GRAY" else "RGB")


@lru_cache(16)
def _srgb_transform_if_needed(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # broken metadata never rejects good pixels
        return None
    probe = Image.fromarray(np.array([list(product((64, 112, 160, 208), repeat=3))], np.uint8)).convert(mode)
    change = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).mean()
    return transform if change > _NEAR_SRGB else None
