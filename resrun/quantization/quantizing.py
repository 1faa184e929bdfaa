"""From a model and a user's images to an int8 network."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, closing

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array
from resrun.errors import ImageError, UsageError
from resrun.models.network import Network
from resrun.quantization.calibration import Calibration
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session


def room_for(session: Session, keep_float: Collection[str]) -> AbstractContextManager[object]:
    """Reserve calibration's memory, so that what `from_pictures` would refuse fails before any image is read."""
    preprocessing = session.network.preprocessing
    calibration = Calibration(session.network, preprocessing.shape, keep_float)
    preprocessing.normalize([])
    return calibration.room_in(session.backend, session.runtime.threads)


def from_array(session: Session, x: Array, keep_float: Collection[str]) -> Network:
    """Calibrate on a batch of normalised images, (N, C, H, W), and return the int8 network."""
    widest = session.network.preprocessing.widest
    if 10 * widest < (largest := x.max(initial=0)) <= 255 and x.min() >= 0:
        raise UsageError(
            f"these values reach {largest:.3g}, as pixels do, but normalised images stay within {widest:.3g}. "
            "If they are pixels, give the images themselves, or model.preprocess of them. "
            "If the model does take such values, load it with their mean= and std="
        )
    calibration, backend = Calibration(session.network, x.shape[1:], keep_float), session.backend
    with calibration.room_in(backend, session.runtime.threads) as schedule:
        for image in x:
            if not np.isfinite(image).all():
                raise UsageError("the images to calibrate on hold NaN or infinity")
            calibration.observe(backend, schedule, image)
        return calibration.network()


def from_pictures(
    session: Session,
    images: Iterable[ImageSource],
    keep_float: Collection[str],
    on_image: Callable[[ImageError | None], None],
) -> Network:
    """Calibrate on images, and return the int8 network. `on_image` gets each image's ImageError, or None."""
    preprocessing, backend = session.network.preprocessing, session.backend
    calibration = Calibration(session.network, preprocessing.shape, keep_float)
    with calibration.room_in(backend, session.runtime.threads) as schedule:
        with closing(Predictor(session).pixels(images)) as squares:
            for pixels in squares:
                if not isinstance(pixels, ImageError):
                    calibration.observe(backend, schedule, preprocessing.normalize(pixels[None])[0])
                on_image(pixels if isinstance(pixels, ImageError) else None)
        return calibration.network()
