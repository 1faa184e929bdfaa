"""How an int8 network does beside its original: how often they agree, and how fast each is."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from resrun.api.model import Model
from resrun.engine.backend import Array
from resrun.errors import ImageError
from resrun.models.network import Network
from resrun.runtime.predictor import ImageOptions

ROUNDS, ROUND_SECONDS = 3, 0.4


@dataclass(frozen=True)
class Agreement:
    images: int
    agreed: int
    rates: tuple[float, float]  # images a second, before and after
    errors: tuple[ImageError, ...]


def compare(model: Model, other: Network, paths: Sequence[str]) -> Agreement:
    """The two take turns in `model`, so that they share its budget and any noise of the machine."""
    networks, options = (model._network, other), ImageOptions(other.preprocessing)
    answers, errors = [], dict[object, ImageError]()
    for network in networks:
        model._adopt(network)
        outcomes = dict(model._outcomes(paths, options))
        errors |= {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, ImageError)}
        answers.append({path: int(y.argmax()) for path, y in outcomes.items() if not isinstance(y, ImageError)})
    readable = [path for path in paths if path not in errors]
    best = [0.0, 0.0]
    if readable:
        pipeline = model._pipeline(options)
        schedule = model._backend.schedule(pipeline.job(len(paths) + 1000))
        squares = pipeline.pixels(islice(cycle(readable), schedule.workers * schedule.batch))
        x = other.preprocessing.normalize(np.stack([each for each in squares if not isinstance(each, ImageError)]))
        del pipeline, squares
        for index in (0, 1) * ROUNDS:
            model._adopt(networks[index])
            best[index] = max(best[index], _rate(model, x))
    model._adopt(networks[0])
    agreed = sum(answers[0][path] == answers[1][path] for path in readable)
    return Agreement(len(readable), agreed, (best[0], best[1]), tuple(errors.values()))


def _rate(model: Model, x: Array) -> float:
    model(x)  # packs the weights
    start, images = time.perf_counter(), 0
    while not images or time.perf_counter() < start + ROUND_SECONDS:
        images += len(model(x))
    return images / (time.perf_counter() - start)
