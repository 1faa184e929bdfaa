"""`Service`: what the served model can compute, and how each answer is written."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array
from resrun.engine.scheduling import BATCH
from resrun.errors import Error, ShapeError, checked_count
from resrun.graph.ops import Shape
from resrun.jobs.requests import Serve
from resrun.runtime.answers import Ranking, embedder
from resrun.runtime.predictor import ArrayPredictor, ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.server.limits import LARGEST_SIDE
from resrun.server.protocol import NUMBER_BYTES

DEFAULT_TOPK = 5
KEPT_SHAPES = 8


@dataclass(frozen=True)
class Query:
    """What one request wants of each of its images."""

    predictor: Predictor
    answer: Callable[[str | None, Array], str]  # JSON, from a file's name and its value
    answer_bytes: int


class Service:
    """The served model's predictors. A method raises Error for what the model lacks, such as a backbone's classes."""

    def __init__(self, session: Session, request: Serve) -> None:
        self.session, self._request, self._network = session, request, session.network
        self._options = ImageOptions(self._network.preprocessing, **vars(request.decoding))
        self.input_shape = self._options.preprocessing.shape[0], *(side or -1 for side in self._network.fixed_sides)
        self._arrays = lru_cache(KEPT_SHAPES)(partial(ArrayPredictor, session))
        self._class_bytes = 4 * (NUMBER_BYTES + max(map(len, map(json.dumps, self._network.classes)), default=0))
        if request.rejection.reject_unknown or request.rejection.min_probability is not None:
            self.classifying()

    @cached_property
    def _classifier(self) -> Predictor:
        self._network.require_scores()
        self._options.preprocessing.normalize([])  # raises for a network that takes no images
        ranking = Ranking(self._network, None, self._request.rejection.reject_unknown)
        return ranking.predictor(self.session, self._options)

    @cached_property
    def _embedder(self) -> tuple[Predictor, int]:
        self._options.preprocessing.normalize([])
        return embedder(self.session, self._options)

    def classifying(self, topk: object = None, min_probability: object = None) -> Query:
        """The query for a /classify request: its predictor, and a function that writes an image's result as JSON."""
        network, rejection = self._network, self._request.rejection
        least = rejection.min_probability if min_probability is None else min_probability
        count = (1 if network.thresholds else DEFAULT_TOPK) if topk is None else checked_count("topk", topk)
        ranking = Ranking(network, None if count == 1 else count, rejection.reject_unknown, least)  # type: ignore[arg-type]

        def answer(name: str | None, value: Array) -> str:
            return json.dumps(replace(ranking(b"", value), path=name).to_dict())

        listed = len(network.classes) if ranking.uses_thresholds else min(count, len(network.classes))
        return Query(self._classifier, answer, listed * self._class_bytes)

    def embedding(self) -> Query:
        def answer(name: str | None, value: Array) -> str:
            return json.dumps({"path": name, "embedding": value.ravel().tolist()})

        predictor, width = self._embedder
        return Query(predictor, answer, width * NUMBER_BYTES)

    def for_arrays(self, shape: Shape) -> Predictor:
        """The predictor for tensors of shape (C, H, W). It plans the run, which is slow for a new shape."""
        self._network.require_classifier()
        channels, *sides = self.input_shape
        most = max(LARGEST_SIDE, self._options.preprocessing.size, *sides)
        if max(shape[1:]) > most or any(
            own not in (-1, size) for own, size in zip(self.input_shape, shape, strict=True)
        ):
            height, width = (name if side == -1 else side for name, side in zip("HW", sides, strict=True))
            limit = f"with H and W at most {most}" if -1 in sides else "since this model's input has a fixed size"
            raise ShapeError(f"x must be (N, {channels}, {height}, {width}), {limit}")
        (predictor := self._arrays(shape)).schedule(1)
        return predictor

    def warm_up_inputs(self) -> list[tuple[Predictor, ImageSource]]:
        """Each predictor that this model has, with an image for it. Raises BudgetError if one does not fit."""
        shape: Shape = self._options.preprocessing.shape
        found = list[tuple[Predictor, Any]]()
        grey = np.full((*shape[1:], 3), 128, np.uint8)
        for make in self.classifying, self.embedding:
            with suppress(Error):
                found.append((make().predictor, grey))
        if self._network.classes or not found:
            self._network.require_classifier()
            shape = tuple(usual if own == -1 else own for own, usual in zip(self.input_shape, shape, strict=True))
            found.append((self._arrays(shape), np.zeros(shape, np.float32)))
        for predictor, _ in found:
            predictor.schedule(1)
        return found

    def warm_up(self) -> None:
        """Compile, pack the weights, and make the plans that the first requests would otherwise wait for."""
        inputs = self.warm_up_inputs()
        self.session.backend.prepare()
        for predictor, image in inputs:
            predictor.run(predictor.schedule(1), [image])[0]()
        predictor, image = inputs[0]
        busy = predictor.schedule(BATCH * self.session.runtime.threads)
        for count in range(1, min(BATCH, busy.batch) + 1):
            predictor.run(busy, [image] * count)
