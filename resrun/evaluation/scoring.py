"""Scoring a model on labelled images."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from resrun.data.lists.dataset import Dataset
from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError
from resrun.evaluation.label_order import refuse_a_better_order
from resrun.evaluation.samples import Samples
from resrun.models.results import Evaluation, Result
from resrun.models.tasks.label_sets import BYTES_PER_SCORE
from resrun.models.tasks.task import Metrics
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

Listener = Callable[[str, Any, Array], None]  # of a path, its label and its logits


def samples_for(session: Session, dataset: Dataset) -> Samples:
    """To be scored. For several labels, that takes memory from the model's budget."""
    samples = Samples.of(dataset, session.network)
    if samples.marks is not None:
        session.reserve("scores", samples.marks.size * (1 + BYTES_PER_SCORE))
    return samples


def score(
    session: Session,
    samples: Samples,
    options: ImageOptions | None,
    observer: Observer,
    *listeners: Listener,
    metrics: Metrics | None = None,
) -> Evaluation:
    network = session.network
    metrics, errors = metrics or network.task.metrics(network.classes, network.thresholds), list[Result]()
    outcomes = Predictor(session, options, network.scoring_graph.outputs[0]).map(samples.paths)
    pairs = Counter[tuple[int, int]]()  # of a label and a prediction
    with observer.working("scoring", len(samples)) as advance:
        for (path, logits), label in zip(
            outcomes, map(int, samples.labels) if samples.marks is None else samples.marks, strict=True
        ):
            advance(1)
            if isinstance(logits, ImageError):
                errors.append(Result(str(path), error=logits.cause))
            else:
                metrics.add(label, logits)
                if samples.orders:
                    pairs[int(label), int(logits.argmax())] += 1
                for listener in listeners:
                    listener(str(path), label, logits)
    if len(errors) == len(samples):
        raise DataError(f"none of the images can be read. The first is {errors[0].path}: {errors[0].error}")
    if samples.orders:
        refuse_a_better_order(samples.orders, pairs)
    return metrics.evaluation(tuple(errors))
