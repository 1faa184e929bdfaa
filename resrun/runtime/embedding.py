"""The features that enter a model's classifier, as a vector for each image."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array
from resrun.engine.partitions import MemoryPlan
from resrun.errors import ImageError, ModelError
from resrun.graph.head import features_of
from resrun.runtime.predictor import ImageOptions

if TYPE_CHECKING:
    from resrun.api.model import Model


class Embedder:
    def __init__(self, model: "Model", options: ImageOptions) -> None:
        graph = model._network.graph
        shapes = graph.shapes({graph.inputs[0]: (1, *options.preprocessing.shape)})
        if (features := features_of(graph, shapes)) is None:
            raise ModelError(
                f"{model.name} has no features to embed: its scores do not come from one last dense layer. "
                "Use a model that ends in one, such as resnet50"
            )
        self._model, self._options, self._features = model, options, features
        self.width = math.prod(shapes[features])

    def memory_plan(self, count: int) -> MemoryPlan | None:
        return self._model._pipeline(self._options, self._features).memory_plan(count)

    def rows(self, images: Iterable[ImageSource]) -> Iterator[tuple[ImageSource, Array | ImageError]]:
        for image, outcome in self._model._outcomes(images, self._options, self._features):
            yield image, outcome if isinstance(outcome, ImageError) else outcome.reshape(-1)

    def matrix(self, images: Iterable[ImageSource]) -> Array:
        """Raises the first ImageError, since a matrix has no place for one."""

        def readable() -> Iterator[Array]:
            for _, row in self.rows(images):
                if isinstance(row, ImageError):
                    raise row
                yield row

        return np.fromiter(readable(), np.dtype((np.float32, (self.width,))))
