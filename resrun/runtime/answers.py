"""What a predictor's values mean to a user: the likeliest classes, or a vector of features."""

import math
import os
from collections.abc import Sequence

import numpy as np

from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array
from resrun.errors import ImageError, ModelError
from resrun.graph.head import Head
from resrun.models.results import Prediction, Result
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session


def ranked(classes: Sequence[str], topk: int, image: ImageSource, probabilities: Array | ImageError) -> Result:
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    if isinstance(probabilities, ImageError):
        return Result(path, error=probabilities.cause)
    best = np.argsort(-probabilities, kind="stable")[:topk].tolist()
    return Result(path, tuple(Prediction(index, classes[index], float(probabilities[index])) for index in best))


def embedder(session: Session, options: ImageOptions) -> tuple[Predictor, int]:
    """A predictor of the features that enter the classifier, and their number."""
    graph = session.network.graph
    shapes = graph.shapes_for(options.preprocessing.shape)
    features = Head(graph).features(shapes) if session.network.classes else graph.outputs[0]
    if features is None and session.network.may_be_backbone:
        features = graph.outputs[0]
    if features is None:
        raise ModelError(
            f"{session.name} has no features to embed: its scores do not come from one last dense layer. "
            "Use a model that ends in one, such as resnet50"
        )
    return Predictor(session, options, features), math.prod(shapes[features])
