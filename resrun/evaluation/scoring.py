"""Scoring a model on labelled images."""

import logging
from collections import Counter
from collections.abc import Callable

from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError
from resrun.evaluation.samples import Samples
from resrun.models.results import Evaluation, Result
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

log = logging.getLogger("resrun")

FEWEST_TO_SHOW_A_SHIFT = 3


def score(
    session: Session,
    samples: Samples,
    options: ImageOptions | None,
    observer: Observer,
    scored: Callable[[str, int, Array], None] | None = None,
) -> Evaluation:
    network = session.network
    metrics, errors = network.task.metrics(network.classes), list[Result]()
    outcomes = Predictor(session, options, network.scoring_graph.outputs[0]).map(samples.paths)
    offsets = Counter[int]()  # of the labels from the predictions
    with observer.working("scoring", len(samples)) as advance:
        for (path, logits), label in zip(outcomes, map(int, samples.labels), strict=True):
            advance(1)
            if isinstance(logits, ImageError):
                errors.append(Result(str(path), error=logits.cause))
            else:
                metrics.add(label, logits)
                offsets[label - int(logits.argmax())] += 1
                if scored:
                    scored(str(path), label, logits)
    if len(errors) == len(samples):
        raise DataError(f"none of the images can be read. The first is {errors[0].path}: {errors[0].error}")
    if samples.were_indices:
        _warn_of_a_shift(offsets)
    return metrics.evaluation(tuple(errors))


def _warn_of_a_shift(offsets: Counter[int]) -> None:
    shift, images = max((1, -1), key=offsets.__getitem__), offsets.total()
    # A poor model of a few classes misses by one in both directions.
    if offsets[shift] >= max(FEWEST_TO_SHOW_A_SHIFT, images / 4, 3 * (offsets[0] + offsets[-shift])):
        cause = "high, as for a 1001-class model or a count from 1. Subtract 1 from" if shift > 0 else "low. Add 1 to"
        log.warning(
            "The labels look one too %s each: that shift would make top-1 %.1f%%, not %.1f%%.",
            cause,
            100 * offsets[shift] / images,
            100 * offsets[0] / images,
        )
