"""How an int8 network does beside its original: how often they agree, and how fast each is."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from operator import eq

from resrun.models.network import Network
from resrun.models.results import reason_of
from resrun.runtime.answers import Ranking
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.system.progress import ProgressLog

ROUNDS, ROUND_SECONDS = 3, 0.4


@dataclass(frozen=True)
class Comparison:
    """Each count is of images on which the int8 network answers as a float32 one does."""

    images: int
    agreed: int  # with the original
    agreed_at_same_preprocessing: int | None  # with float32 at the int8 model's preprocessing, if that differs
    agreed_on_unknown: int | None  # where the int8 network can reject unknown images
    rates: tuple[float, float]  # images a second, before and after


def compare(session: Session, original: Network, small: Network, paths: Sequence[str]) -> Comparison:
    """Compare `small`, quantized from the session's network, with `original`. They run in turns, in one budget."""
    both = [Session(network, session.runtime, session.budget) for network in (original, small)]
    session.release()
    (classes, unknown), (small_classes, small_unknown) = (_answers(each, paths) for each in both)
    same_input = None if original.preprocessing == small.preprocessing else _answers(session, paths)[0]
    schedule = Predictor(both[1]).schedule(len(paths) + 1000)
    timed = list(islice(cycle(paths), schedule.workers * schedule.batch))
    both[1].release()
    before, after = images_per_second(both, timed)
    return Comparison(
        len(paths),
        sum(map(eq, classes, small_classes)),
        sum(map(eq, same_input, small_classes)) if same_input else None,
        sum(map(eq, unknown, small_unknown)) if small_unknown else None,
        (before, after),
    )


def _answers(session: Session, paths: Sequence[str]) -> tuple[list[set[int]], list[bool]]:
    """The classes that `classify` gives each image, and whether it is unknown, if the network can tell."""
    network, classes, unknown = session.network, [], []
    ranking, ood = Ranking(network, None, min_probability=0), network.ood
    predictor = replace(ranking, rejects_unknown=bool(ood)).predictor(session, ImageOptions(network.preprocessing))
    for path, y in ProgressLog(f"running {session.name}", total=len(paths)).over(predictor.map_or_raise(paths)):
        result = ranking(path, y)
        classes.append(set() if reason_of(result) else {each.index for each in result.predictions})
        if ood:
            unknown.append(bool(ood.distances(y[len(network.classes) :]) > ood.limit))
    session.release()
    return classes, unknown


def images_per_second(sessions: Sequence[Session], paths: Sequence[str]) -> list[float]:
    """Each session's speed on these images, without decoding: the best of a few rounds, taken in turns."""
    return list(map(max, zip(*([_round(each, paths) for each in sessions] for _ in range(ROUNDS)), strict=True)))


def _round(session: Session, paths: Sequence[str]) -> float:
    x = Predictor(session).inputs(paths)
    session(x)  # packs the weights
    start, images = time.perf_counter(), 0
    while not images or time.perf_counter() < start + ROUND_SECONDS:
        images += len(session(x))
    seconds = time.perf_counter() - start
    session.release()
    return images / seconds
