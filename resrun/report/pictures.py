"""The thumbnails and class activation maps of the images that a report shows.

Which images those are is known only at the end. A `Keeper` makes the pictures of a job's first images as they run,
and `Pictures` runs the others that are shown a second time.
"""

import hashlib
import io
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.data.images.loader import ImageSource
from resrun.data.images.pixel_kernels import Pixels
from resrun.data.images.resize import resized
from resrun.engine.backend import Array
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.reference.interpreter import Exact
from resrun.errors import BudgetError, ImageError
from resrun.models.network import Network
from resrun.models.tasks.sigmoid import BINARY
from resrun.report.maps import LONGEST_SIDE, NoMaps, activation_maps, before_neck, class_rows, map_source
from resrun.report.tally import MOST_PICTURES, TalliedImage
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

THUMBNAIL_BYTES = 8_000_000  # for them all
SIDE, SMALL_SIDE, MOST_AT_FULL_SIDE = 224, 160, 400
# Optimised Huffman tables save a twentieth of the bytes, in twice the time. At the last, even noise fits its share.
ENCODINGS = (80, False), (70, False), (60, True), (40, True), (20, True), (1, True)
MOST_KEPT = 3 * MOST_PICTURES  # beyond this many, the shown images that run twice are at most a twelfth of the job
_KEPT_OBJECT_BYTES = 600  # beside a kept picture's JPEG and map

Maps = tuple[NDArray[np.uint8], ...]


@dataclass(frozen=True)
class Picture:
    entry: TalliedImage
    jpeg: bytes = b""  # the square that the model saw
    maps: Maps = ()  # class activation maps: those of the entry's `mapped_classes`
    error: str = ""  # why an image that the job read cannot be read now


class _Mapper:
    """Makes class activation maps from a network's last feature map. It reads no weights until it is used."""

    def __init__(self, network: Network, options: ImageOptions) -> None:
        self._network, self.source = network, map_source(network.graph, options.preprocessing.shape)
        parameters, weight = network.graph.parameters, self.source.weight
        self._neck_names = {name for node in self.source.neck for name in node.inputs.values() if name in parameters}
        # A weight may be stored in another type, and so be there twice while it is read.
        self.neck_bytes = 4 * FLOAT_BYTES * sum(math.prod(parameters[name]) for name in self._neck_names)
        self.classifier_bytes = 3 * FLOAT_BYTES * math.prod(parameters[weight]) if weight else 0

    @cached_property
    def _neck(self) -> dict[str, Exact]:
        return {name: self._network.weights[name].astype(np.float64) for name in self._neck_names}

    def classifier(self) -> Array | None:
        return self._network.weights[self.source.weight] if self.source.weight else None

    def rows(self, classifier: Array | None, classes: Collection[int]) -> dict[int, Array]:
        return class_rows(classifier, self.source.width, classes, self._network.task == BINARY)

    def for_channels(self, rows: list[Array], features: Array) -> Array:
        """The classifier's `rows` as weights for the channels of (N, C, H, W) features: of one image, or one each."""
        if not self.source.neck:
            return np.stack(rows)
        pooled = np.einsum("nchw->nc", features, dtype=np.float64) / math.prod(features.shape[2:])
        return before_neck(np.stack(rows), self.source.neck, self._neck, pooled)


class Keeper:
    """An `Onlooker` that keeps the thumbnails of a job's first images, and the maps of their likeliest classes."""

    def __init__(self, network: Network, options: ImageOptions, count: int) -> None:
        self.shown = max(1, min(count, MOST_PICTURES))  # at most
        self._mapper: _Mapper | None = None
        with suppress(NoMaps):
            self._mapper = _Mapper(network, options)
        self._kept: dict[bytes, tuple[bytes, int, Maps]] = {}
        mapper, each = self._mapper, THUMBNAIL_BYTES // self.shown + LONGEST_SIDE**2 + _KEPT_OBJECT_BYTES
        self.value = mapper.source.features if mapper else None
        self.bytes_per_image = mapper.source.feature_bytes if mapper else 0
        self.most_bytes = min(count, MOST_KEPT) * each + (mapper.neck_bytes + mapper.classifier_bytes if mapper else 0)

    @cached_property
    def _classifier(self) -> Array | None:
        return self._mapper.classifier() if self._mapper else None

    def see(self, images: Sequence[ImageSource], squares: Sequence[Pixels], scores: Array, value: Array | None) -> None:
        if len(self._kept) >= MOST_KEPT:
            return
        best, maps = scores.argmax(1).tolist(), [Maps()] * len(images)
        if self._mapper and value is not None:
            rows = self._mapper.rows(self._classifier, best)
            weights = self._mapper.for_channels([rows[index] for index in best], value)
            maps = [tuple(activation_maps(features, [row])) for features, row in zip(value, weights, strict=True)]
        for image, square, index, own in zip(images, squares, best, maps, strict=True):
            if len(self._kept) < MOST_KEPT:
                self._kept[_key(str(image))] = _thumbnail_among(self.shown, square), index, own

    def picture(self, entry: TalliedImage) -> Picture | None:
        """None if the image was not kept, or needs another class's map."""
        if kept := self._kept.get(_key(entry.path)):
            jpeg, index, maps = kept
            if not maps or entry.mapped_classes == (index,):
                return Picture(entry, jpeg, maps)
        return None


class Pictures:
    """Yields a report's pictures one at a time. `no_maps` says why they have no class activation maps, if so."""

    def __init__(
        self, entries: Sequence[TalliedImage], session: Session, options: ImageOptions, keeper: Keeper | None = None
    ) -> None:
        self._session, self._options, self._shown = session, options, keeper.shown if keeper else len(entries)
        self._kept = [keeper.picture(entry) if keeper else None for entry in entries]
        self._missing = [entry for entry, kept in zip(entries, self._kept, strict=True) if not kept]
        self._mapping: tuple[_Mapper, dict[int, Array], Predictor] | None = None
        self.no_maps = ""
        session.release()  # frees what the job packed, so that the second pass has the whole budget
        try:
            mapper = _Mapper(session.network, options) if entries else None
            if mapper and self._missing:
                self._mapping = self._planned(mapper)
        except NoMaps as reason:
            self.no_maps = str(reason)
        except BudgetError:  # the job is done, and its page is worth having without them
            self.no_maps = "the memory budget has no room for them"

    def _planned(self, mapper: _Mapper) -> tuple[_Mapper, dict[int, Array], Predictor]:
        session, source = self._session, mapper.source
        classes = {index for entry in self._missing for index in entry.mapped_classes}
        budget = session.budget.reserve("class rows", FLOAT_BYTES * len(classes) * source.width + mapper.neck_bytes)
        budget.require(mapper.classifier_bytes, "the classifier", "")
        options = replace(self._options, result_bytes=source.feature_bytes + 3 * self._options.preprocessing.size**2)
        predictor = Predictor(Session(session.network, session.runtime, budget), options, source.features)
        predictor.schedule(len(self._missing))
        return mapper, mapper.rows(mapper.classifier(), classes), predictor

    def __iter__(self) -> Iterator[Picture]:
        again = self._second_pass()
        for kept in self._kept:
            picture = kept or next(again)
            yield replace(picture, maps=()) if self.no_maps else picture

    def _second_pass(self) -> Iterator[Picture]:
        paths = (entry.path for entry in self._missing)
        if self._mapping is None:
            for entry, pixels in zip(self._missing, Predictor(self._session, self._options).pixels(paths), strict=True):
                yield self._picture(entry, pixels)
            return
        mapper, rows, predictor = self._mapping
        outcomes = predictor.map_here(paths, lambda pixels, features: (pixels, features))
        for entry, (_, seen) in zip(self._missing, outcomes, strict=True):
            if isinstance(seen, ImageError):
                yield self._picture(entry, seen)
            else:
                pixels, features = seen
                weights = mapper.for_channels([rows[index] for index in entry.mapped_classes], features[None])
                yield self._picture(entry, pixels, *activation_maps(features, [*weights]))

    def _picture(self, entry: TalliedImage, pixels: Pixels | ImageError, *maps: NDArray[np.uint8]) -> Picture:
        if isinstance(pixels, ImageError):
            return Picture(entry, error=pixels.cause)
        return Picture(entry, _thumbnail_among(self._shown, pixels), maps)


def _key(path: str) -> bytes:
    """A path itself may take kilobytes."""
    return hashlib.blake2b(path.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def _thumbnail_among(count: int, pixels: Pixels) -> bytes:
    return thumbnail(pixels, SIDE if count <= MOST_AT_FULL_SIDE else SMALL_SIDE, THUMBNAIL_BYTES // count)


def thumbnail(pixels: Pixels, side: int, most_bytes: int) -> bytes:
    picture = Image.fromarray(pixels)
    if picture.width > side:
        picture = Image.fromarray(resized(picture, (side, side), "bicubic"))
    for quality, optimize in ENCODINGS:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=optimize)
        if file.tell() <= most_bytes:
            break
    return file.getvalue()
