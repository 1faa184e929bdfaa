"""How an int8 network does beside its original: how often they agree, and how fast each is."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from resrun.engine.backend import Array
from resrun.errors import ImageError
from resrun.models.network import Network
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session
from resrun.system.progress import ProgressLog

ROUNDS, ROUND_SECONDS = 3, 0.4


@dataclass(frozen=True)
class Agreement:
    images: int
    agreed: int
    rates: tuple[float, float]  # images a second, before and after
    errors: tuple[ImageError, ...]


def compare(session: Session, other: Network, paths: Sequence[str]) -> Agreement:
    """The two take turns, so that they share the session's budget and any noise of the machine."""
    both = session, Session(other, session.runtime, session.budget)
    answers, errors = [], dict[object, ImageError]()
    for each in both:
        outcomes = dict(ProgressLog(f"running {each.name}", total=len(paths)).over(Predictor(each).map(paths)))
        each.release()
        errors |= {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, ImageError)}
        answers.append({path: int(y.argmax()) for path, y in outcomes.items() if not isinstance(y, ImageError)})
    readable = [path for path in paths if path not in errors]
    best = [0.0, 0.0]
    if readable:
        predictor = Predictor(both[1])
        schedule = predictor.schedule(len(paths) + 1000)
        squares = predictor.pixels(islice(cycle(readable), schedule.workers * schedule.batch))
        x = other.preprocessing.normalize(np.stack([each for each in squares if not isinstance(each, ImageError)]))
        for index in (0, 1) * ROUNDS:
            best[index] = max(best[index], _rate(both[index], x))
    agreed = sum(answers[0][path] == answers[1][path] for path in readable)
    return Agreement(len(readable), agreed, (best[0], best[1]), tuple(errors.values()))


def _rate(session: Session, x: Array) -> float:
    session(x)  # packs the weights
    start, images = time.perf_counter(), 0
    while not images or time.perf_counter() < start + ROUND_SECONDS:
        images += len(session(x))
    seconds = time.perf_counter() - start
    session.release()
    return images / seconds
