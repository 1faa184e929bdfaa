"""Training augmentation: a random resized crop and a horizontal flip."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.data.images.decode import Reserve, open_picture
from resrun.data.images.guards import quietly
from resrun.data.images.loader import least_side
from resrun.data.images.preprocessing import Preprocessing
from resrun.data.images.resize import Size, make_square, resized, working_bytes
from resrun.data.images.sources import ImageSource

WIDEST_ASPECT = 4 / 3
# Every fit but `crop` is meant to keep nearly the whole image, so its random crops cover at least this fraction.
LEAST_AREA_OF_SQUARE = 0.8


@dataclass(frozen=True)
class Augmentation:
    least_area: float | None  # of a random crop, as a share of the picture; None for no crop
    flip: bool


def augmented_pixels(
    source: ImageSource,
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    random: np.random.Generator,
    reserve: Reserve | None = None,
) -> NDArray[np.uint8]:
    """(size, size, 3) RGB bytes, which depend on `random` alone. Reserves no less than `load_pixels` does."""

    def view(picture: Image.Image) -> NDArray[np.uint8]:
        least_area, box = augmentation.least_area, None
        if least_area is not None:
            if preprocessing.fit != "crop":
                picture = Image.fromarray(make_square(picture, preprocessing))
                least_area = max(least_area, LEAST_AREA_OF_SQUARE)
            box = _random_box(picture.size, least_area, random)
        mirrored = augmentation.flip and random.random() < 0.5
        if box is None:
            return make_square(picture, preprocessing, mirrored)
        return resized(picture, (preprocessing.size,) * 2, preprocessing.interpolation, box, mirrored=mirrored)

    def working(size: Size) -> int:
        half_scaled = 4 * preprocessing.size * (math.ceil(WIDEST_ASPECT * min(size)) + preprocessing.size)
        return working_bytes(size, preprocessing) + half_scaled

    with (
        open_picture(
            source,
            least_side=least_side(preprocessing),
            white_level=preprocessing.white_level,
            reserve=reserve,
            working_bytes=working,
        ) as picture,
        quietly(),
    ):
        return view(picture)


def _random_box(size: Size, least_area: float, random: np.random.Generator) -> tuple[int, int, int, int]:
    area, aspect = size[0] * size[1] * random.uniform(least_area, 1), WIDEST_ASPECT ** random.uniform(-1, 1)
    width, height = min(size[0], math.sqrt(area * aspect)), min(size[1], math.sqrt(area / aspect))
    width, height = math.ceil(min(width, WIDEST_ASPECT * height)), math.ceil(min(height, WIDEST_ASPECT * width))
    left, top = int(random.integers(size[0] - width + 1)), int(random.integers(size[1] - height + 1))
    return left, top, left + width, top + height
