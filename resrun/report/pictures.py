"""A second pass over the images that a report shows, which makes their thumbnails and class activation maps."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.engine.backend import Array
from resrun.engine.plan import FLOAT_BYTES
from resrun.errors import BudgetError, ImageError
from resrun.models.tasks.sigmoid import BINARY
from resrun.report.maps import MapSource, NoMaps, activation_maps, before_neck, class_rows, map_source
from resrun.report.tally import TalliedImage
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

THUMBNAIL_BYTES = 8_000_000  # for them all
SIDE, SMALL_SIDE, MOST_AT_FULL_SIDE = 224, 160, 400
QUALITIES = 80, 60, 40, 20, 1  # at the last, even noise fits its share


@dataclass(frozen=True)
class Picture:
    entry: TalliedImage
    jpeg: bytes = b""  # the square that the model saw
    maps: tuple[NDArray[np.uint8], ...] = ()  # class activation maps: the prediction's, then a mistake's label's
    error: str = ""  # why an image that the job read cannot be read now


@dataclass(frozen=True)
class _Mapper:
    source: MapSource
    rows: dict[int, Array]
    neck_weights: dict[str, Array]
    predictor: Predictor


class Pictures:
    """Yields a report's pictures one at a time. `no_maps` says why they have no class activation maps, if so."""

    def __init__(self, entries: Sequence[TalliedImage], session: Session, options: ImageOptions) -> None:
        self._entries, self._session, self._options = entries, session, options
        self._mapper: _Mapper | None = None
        self.no_maps = ""
        session.release()  # frees what the job packed, so that this pass has the whole budget
        try:
            self._mapper = self._new_mapper() if entries else None
        except NoMaps as reason:
            self.no_maps = str(reason)
        except BudgetError:  # the job is done, and its page is worth having without them
            self.no_maps = "the memory budget has no room for them"

    def _new_mapper(self) -> _Mapper:
        network, budget = self._session.network, self._session.budget
        source = map_source(network.graph, self._options.preprocessing.shape)
        classes = {index for entry in self._entries for index in _mapped_classes(entry)}
        parameters = network.graph.parameters
        neck = {name: parameters[name] for node in source.neck for name in node.inputs.values() if name in parameters}
        values = len(classes) * source.width + 3 * sum(map(math.prod, neck.values()))
        budget = budget.reserve("class rows", FLOAT_BYTES * values)
        if source.weight:  # it may be stored in another type, and so be there twice while it is read
            budget.require(3 * FLOAT_BYTES * math.prod(parameters[source.weight]), "the classifier", "")
        options = replace(self._options, result_bytes=source.feature_bytes + 3 * self._options.preprocessing.size**2)
        predictor = Predictor(Session(network, self._session.runtime, budget), options, source.features)
        predictor.schedule(len(self._entries))
        weight = network.weights[source.weight] if source.weight else None
        rows = class_rows(weight, source.width, classes, network.task == BINARY)
        return _Mapper(source, rows, {name: network.weights[name] for name in neck}, predictor)

    def __iter__(self) -> Iterator[Picture]:
        paths, mapper = (entry.path for entry in self._entries), self._mapper
        if mapper is None:
            for entry, pixels in zip(self._entries, Predictor(self._session, self._options).pixels(paths), strict=True):
                yield self._picture(entry, pixels)
            return
        outcomes = mapper.predictor.map_here(paths, lambda pixels, features: (pixels, features))
        for entry, (_, seen) in zip(self._entries, outcomes, strict=True):
            if isinstance(seen, ImageError):
                yield self._picture(entry, seen)
            else:
                pixels, features = seen
                rows = np.stack([mapper.rows[index] for index in _mapped_classes(entry)])
                maps = activation_maps(
                    features, [*before_neck(rows, mapper.source.neck, mapper.neck_weights, features)]
                )
                yield self._picture(entry, pixels, *maps)

    def _picture(
        self, entry: TalliedImage, pixels: NDArray[np.uint8] | ImageError, *maps: NDArray[np.uint8]
    ) -> Picture:
        if isinstance(pixels, ImageError):
            return Picture(entry, error=pixels.cause)
        count = len(self._entries)
        side = SIDE if count <= MOST_AT_FULL_SIDE else SMALL_SIDE
        return Picture(entry, thumbnail(pixels, side, THUMBNAIL_BYTES // count), maps)


def _mapped_classes(entry: TalliedImage) -> tuple[int, ...]:
    return (entry.predicted, entry.label) if entry.flagged and entry.label is not None else (entry.predicted,)


def thumbnail(pixels: NDArray[np.uint8], side: int, most_bytes: int) -> bytes:
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    for quality in QUALITIES:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if file.tell() <= most_bytes:
            break
    return file.getvalue()
