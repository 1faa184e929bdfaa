"""`Service`: what the served model can compute, and how each answer is written."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from PIL import Image

from resrun.data.images.loader import ImageSource
from resrun.data.images.streams import FileBytes
from resrun.engine.backend import Array
from resrun.engine.partitions import MemoryPlan
from resrun.engine.scheduling import BATCH
from resrun.errors import Error, ImageError, ShapeError, UsageError, checked_count, checked_number
from resrun.graph.ops import Shape
from resrun.jobs.requests import Serve
from resrun.report.policy import in_base64
from resrun.runtime.answers import Ranking, embedder
from resrun.runtime.predictor import ArrayPredictor, ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.server.limits import LARGEST_SIDE
from resrun.server.protocol import NUMBER_BYTES, Inference

DIGEST_HEADER = "Model-Digest"
DEFAULT_TOPK = 5
KEPT_SHAPES = 8
THUMBNAIL_SIDE = 224
THUMBNAIL_BYTES = 250_000  # one of pure noise, as base64, with that text's copies on their way out


@dataclass(frozen=True)
class Query:
    """What one request wants of each of its images."""

    predictor: Predictor
    answer: Callable[[FileBytes, Array], str]  # JSON, from a file and its value
    answer_bytes: int


class Service:
    """The served model's predictors. A method raises Error for what the model lacks, such as a backbone's classes."""

    def __init__(self, session: Session, request: Serve, digest: str) -> None:
        self.session, self.network, self.digest, self._request = session, session.network, digest, request
        self._options = ImageOptions(self.network.preprocessing, **vars(request.decoding))
        self.input_shape = self._options.preprocessing.shape[0], *(side or -1 for side in self.network.fixed_sides)
        self._arrays = lru_cache(KEPT_SHAPES)(partial(ArrayPredictor, session))
        self._class_bytes = 4 * (NUMBER_BYTES + max(map(len, map(json.dumps, self.network.classes)), default=0))
        if request.rejection.reject_unknown or request.rejection.min_probability is not None:
            self.classifying()

    @cached_property
    def _classifier(self) -> Predictor:
        self.network.require_scores()
        self._options.preprocessing.require_pictures()
        ranking = Ranking(self.network, None, self._request.rejection.reject_unknown)
        return ranking.predictor(self.session, self._options)

    @cached_property
    def _embedder(self) -> tuple[Predictor, int]:
        self._options.preprocessing.require_pictures()
        return embedder(self.session, self._options)

    @cached_property
    def _logits_of_files(self) -> Predictor:
        self._options.preprocessing.require_pictures()
        return Predictor(self.session, self._options, self.network.graph.outputs[0])

    def classifying(self, topk: object = None, min_probability: object = None, thumbnail: object = False) -> Query:
        """The query for a /classify request: its predictor, and a function that writes an image's result as JSON."""
        network, rejection = self.network, self._request.rejection
        if not isinstance(thumbnail, bool):
            raise UsageError(f"thumbnail must be true or false, not {thumbnail!r}")
        least = rejection.min_probability if min_probability is None else min_probability
        least = None if least is None else checked_number("min_probability", least, most=1)
        count = (1 if network.thresholds else DEFAULT_TOPK) if topk is None else checked_count("topk", topk)
        ranking = Ranking(network, None if count == 1 else count, rejection.reject_unknown, least)

        def answer(image: FileBytes, value: Array) -> str:
            picture = {"thumbnail": self._thumbnail(image)} if thumbnail else {}
            return json.dumps(ranking(b"", value).to_dict() | {"path": image.name or None} | picture)

        listed = len(network.classes) if ranking.uses_thresholds else min(count, len(network.classes))
        return Query(self._classifier, answer, listed * self._class_bytes + THUMBNAIL_BYTES * thumbnail)

    def _thumbnail(self, image: FileBytes) -> str:
        """The square that the model saw, as a data: URL, for the formats that a browser cannot show."""
        (pixels,) = self._classifier.pixels([image.data])
        if isinstance(pixels, ImageError):
            raise pixels
        (picture := Image.fromarray(np.asarray(pixels))).thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
        return f"data:image/jpeg;base64,{in_base64(jpeg.getvalue())}"

    def embedding(self) -> Query:
        def answer(image: FileBytes, value: Array) -> str:
            return json.dumps({"path": image.name or None, "embedding": value.ravel().tolist()})

        predictor, width = self._embedder
        return Query(predictor, answer, width * NUMBER_BYTES)

    def inference_bytes(self, class_count: int) -> int:
        """The memory of one image's answer from /infer."""
        return self.network.width * NUMBER_BYTES + min(class_count, len(self.network.classes)) * self._class_bytes

    def for_inference(self, asked: Inference) -> Predictor:
        """The predictor of logits for /infer. It plans the run, which is slow for a new shape."""
        self.network.require_classifier()
        if asked.class_count:
            self.network.require_scores()
        predictor = self._logits_of_files if asked.has_files else self._for_arrays(asked.shape[1:])
        predictor.schedule(1)
        return predictor

    def _for_arrays(self, shape: Shape) -> Predictor:
        channels, *sides = self.input_shape
        most = max(LARGEST_SIDE, self._options.preprocessing.size, *sides)
        if max(shape[1:]) > most or any(
            own not in (-1, size) for own, size in zip(self.input_shape, shape, strict=True)
        ):
            height, width = (name if side == -1 else side for name, side in zip("HW", sides, strict=True))
            limit = f"with H and W at most {most}" if -1 in sides else "since this model's input has a fixed size"
            raise ShapeError(f"x must be (N, {channels}, {height}, {width}), {limit}")
        return self._arrays(shape)

    @cached_property
    def _samples(self) -> dict[str, tuple[Predictor, ImageSource]]:
        """For each route that this model can answer, its predictor and an image for it."""
        shape: Shape = self._options.preprocessing.shape
        found = dict[str, tuple[Predictor, Any]]()
        grey = np.full((*shape[1:], 3), 128, np.uint8)
        for route, make in ("/classify", self.classifying), ("/embed", self.embedding):
            with suppress(Error):
                found[route] = make().predictor, grey
        if self.network.classes or not found:
            self.network.require_classifier()
            shape = tuple(usual if own == -1 else own for own, usual in zip(self.input_shape, shape, strict=True))
            found["/infer"] = self._arrays(shape), np.zeros(shape, np.float32)
        return found

    @property
    def routes(self) -> set[str]:
        return set(self._samples)

    def memory_plan(self, images: int) -> MemoryPlan | None:
        """Make the usual plans, and describe that for `images` in the queue. Raises BudgetError if one does not fit."""
        predictors = [predictor for predictor, _ in self._samples.values()]
        for predictor in predictors:
            predictor.memory_plan(1)
        for batch in range(1, BATCH):
            predictors[0].memory_plan(batch * self.session.runtime.threads)
        return predictors[0].memory_plan(images)

    def warm_up(self) -> None:
        """Compile, pack the weights, and run each route once. Raises if the outputs are not finite."""
        self.session.backend.prepare()
        for predictor, image in self._samples.values():
            predictor.run(predictor.schedule(1), [image])[0]()

    def warm_up_batches(self) -> None:
        """Make the workspaces that the first concurrent requests would otherwise wait for."""
        predictor, image = next(iter(self._samples.values()))
        busy = predictor.schedule(BATCH * self.session.runtime.threads)
        for count in range(1, min(BATCH, busy.batch) + 1):
            predictor.run(busy, [image] * count)
