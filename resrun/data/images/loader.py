"""One image in, one square of bytes out."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.decode import ImageTooLargeError, Reserve, open_picture
from resrun.data.images.guards import quietly, under_our_pixel_limit
from resrun.data.images.preprocessing import Preprocessing
from resrun.data.images.resize import make_square, working_bytes
from resrun.data.images.sources import ImageSource, source_name

__all__ = ["ImageSource", "ImageTooLargeError", "Reserve", "least_side", "load_pixels", "source_name"]

# libjpeg's own downscaling is crude. Stopping it at twice the target leaves the last word to the real filter.
_DRAFT_MARGIN = 2


def least_side(preprocessing: Preprocessing) -> int:
    """The size below which a JPEG file is not decoded."""
    return _DRAFT_MARGIN * preprocessing.scaled_side


def load_pixels(
    source: ImageSource, preprocessing: Preprocessing, *, fast_jpeg: bool = True, reserve: Reserve | None = None
) -> NDArray[np.uint8]:
    """The image as (size, size, 3) RGB bytes. Safe to call from many threads. Raises ImageError.

    `fast_jpeg` decodes large JPEG files at a reduced size. `reserve` is entered with the most bytes that the work
    can take, after the header is read and until the full picture is freed.
    """
    with (
        open_picture(
            source,
            least_side=least_side(preprocessing) if fast_jpeg else None,
            white_level=preprocessing.white_level,
            reserve=reserve,
            working_bytes=partial(working_bytes, preprocessing=preprocessing),
        ) as picture,
        quietly(),
    ):
        return np.array(under_our_pixel_limit(lambda: make_square(picture, preprocessing)))
