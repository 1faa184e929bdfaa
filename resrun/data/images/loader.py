"""Loading one image as a square uint8 array."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.decode import ImageTooLargeError, Reserve, open_picture
from resrun.data.images.guards import quietly
from resrun.data.images.preprocessing import Preprocessing
from resrun.data.images.resize import make_square, working_bytes
from resrun.data.images.sources import ImageSource, source_name

__all__ = ["ImageSource", "ImageTooLargeError", "Reserve", "least_side", "load_pixels", "source_name"]

# libjpeg's own downscaling is crude, so it stops at twice the target size and the real filter does the rest.
_DRAFT_MARGIN = 2


def least_side(preprocessing: Preprocessing) -> int:
    """The smallest side that a JPEG may be reduced to while it is decoded."""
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
        return make_square(picture, preprocessing)
