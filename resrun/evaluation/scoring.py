"""Scoring a model on labelled images."""

from collections.abc import Callable

from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError
from resrun.evaluation.samples import Samples
from resrun.models.results import Evaluation, Result
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session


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
    with observer.working("scoring", len(samples)) as advance:
        for (path, logits), label in zip(outcomes, map(int, samples.labels), strict=True):
            advance(1)
            if isinstance(logits, ImageError):
                errors.append(Result(str(path), error=logits.cause))
            else:
                metrics.add(label, logits)
                if scored:
                    scored(str(path), label, logits)
    if len(errors) == len(samples):
        raise DataError(f"none of the images can be read. The first is {errors[0].path}: {errors[0].error}")
    return metrics.evaluation(tuple(errors))
