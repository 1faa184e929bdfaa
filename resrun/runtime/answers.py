"""What a predictor's values mean to a user: the likeliest classes, or a vector of features."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array
from resrun.errors import ImageError, ModelError
from resrun.graph.head import Head
from resrun.models.network import Network
from resrun.models.results import JudgedResult, Prediction, Result
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session


@dataclass(frozen=True)
class Ranking:
    """Turns probabilities into a Result of the `topk` classes. With None, those over their thresholds, or the best."""

    network: Network
    topk: int | None
    rejects_unknown: bool = False

    @property
    def judges(self) -> bool:
        """Whether results carry an `unsure` flag, from out-of-distribution rejection or per-class thresholds."""
        return self.rejects_unknown or self.uses_thresholds

    @property
    def uses_thresholds(self) -> bool:
        return self.topk is None and bool(self.network.thresholds)

    def predictor(self, session: Session, options: ImageOptions) -> Predictor:
        if not self.rejects_unknown:
            return Predictor(session, options)
        features, width = features_of(self.network, options)
        ood = self.network.ood
        if not ood or ood.means.shape[1] != width or options.preprocessing != self.network.preprocessing:
            raise ModelError(
                f"{session.name} cannot reject unknown images. That needs its own size, fit and other preprocessing, "
                "and what a finished run of `resrun train` stores, given 10 images or more and 2 for each class. "
                "Finish a stopped run with --resume, or train the model on its own images with --keep-head --epochs 0"
            )
        return Predictor(session, replace(options, also=features))

    def __call__(self, image: ImageSource, value: Array | ImageError) -> Result:
        path, network = os.fspath(image) if isinstance(image, str | os.PathLike) else None, self.network
        if isinstance(value, ImageError):
            return Result(path, error=value.cause)
        probabilities, features = np.split(value, [len(network.classes)])
        order = np.argsort(-probabilities, kind="stable")
        chosen = (
            order[(probabilities >= network.thresholds)[order]] if self.uses_thresholds else order[: self.topk or 1]
        )
        indices = chosen.tolist() or [int(order[0])]
        best = (Prediction(k, network.classes[k], float(probabilities[k])) for k in indices)
        if not self.judges:
            return Result(path, tuple(best))
        ood = network.ood if self.rejects_unknown else None
        return JudgedResult(
            path, tuple(best), unsure=not len(chosen) or bool(ood and ood.distances(features) > ood.limit)
        )


def embedder(session: Session, options: ImageOptions) -> tuple[Predictor, int]:
    """A predictor of the features that enter the classifier, and their number."""
    features, width = features_of(session.network, options)
    return Predictor(session, options, features), width


def features_of(network: Network, options: ImageOptions) -> tuple[str, int]:
    """The name of the graph value that holds an image's embedding, and its length."""
    graph = network.graph
    shapes = graph.shapes_for(options.preprocessing.shape)
    features = Head(graph).features(shapes) if network.classes else graph.outputs[0]
    if features is None and network.may_be_backbone:
        features = graph.outputs[0]
    if features is None:
        raise ModelError(
            f"{network.name} has no features to embed: its scores do not come from one last dense layer. "
            "Use a model that ends in one, such as resnet50"
        )
    return features, math.prod(shapes[features])
