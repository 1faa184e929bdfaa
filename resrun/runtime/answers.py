"""What a predictor's values mean to a user: the likeliest classes, or a vector of features."""

import math
from dataclasses import dataclass, replace

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.data.images.sources import path_of
from resrun.engine.backend import Array
from resrun.errors import ImageError, ModelError, checked_number
from resrun.graph.head import Head
from resrun.models.network import Network
from resrun.models.results import JudgedResult, Prediction, Reason, Result
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session


@dataclass(frozen=True)
class Ranking:
    """Turns probabilities into a Result of the `topk` classes. With None, those over their thresholds, or the best."""

    network: Network
    topk: int | None
    rejects_unknown: bool = False
    min_probability: float | None = None  # default: the network's

    def __post_init__(self) -> None:
        given = self.min_probability
        least = self.network.min_probability if given is None else checked_number("min_probability", given, most=1)
        object.__setattr__(self, "min_probability", least)

    @property
    def judges(self) -> bool:
        """Whether results say if they are `unsure`."""
        return self.rejects_unknown or self.uses_thresholds or self.min_probability is not None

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
        path, network = path_of(image), self.network
        if isinstance(value, ImageError):
            return Result(path, error=value.cause)
        probabilities, features = np.split(value, [len(network.classes)])
        order = np.argsort(-probabilities, kind="stable")
        chosen = (
            order[(probabilities >= network.thresholds)[order]] if self.uses_thresholds else order[: self.topk or 1]
        )
        indices = chosen.tolist() or [int(order[0])]
        ood = network.ood if self.rejects_unknown else None
        best = tuple(Prediction(k, network.classes[k], float(probabilities[k])) for k in indices)
        return self.judged(Result(path, best), bool(ood and ood.distances(features) > ood.limit))

    def judged(self, result: Result, is_unknown: bool) -> Result:
        """The result, with the reason for which it is unsure, if this ranking judges."""
        if not (self.judges and result.predictions):
            return result
        best = result.predictions[0]
        holds: dict[Reason, bool] = {
            "below-thresholds": self.uses_thresholds and best.probability < self.network.thresholds[best.index],
            "unknown": is_unknown,
            "low-probability": best.probability < (self.min_probability or 0),
        }
        return JudgedResult(result.path, result.predictions, reason=next((why for why in holds if holds[why]), None))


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
