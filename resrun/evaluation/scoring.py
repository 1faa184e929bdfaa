"""Scoring a model on labelled images."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from resrun.data.lists.dataset import Dataset
from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError
from resrun.evaluation.label_order import refuse_a_better_order
from resrun.evaluation.samples import Samples, at_most
from resrun.evaluation.unseen import refuse_unreadable, without_trained
from resrun.models.results import Evaluation, Result
from resrun.models.tasks.task import Metrics
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

IMAGES_TO_SHOW_AN_ORDER = 200

Listener = Callable[[str, Any, Array], None]  # of a path, its label and its logits


def samples_for(session: Session, dataset: Dataset, include_trained: bool, observer: Observer) -> Samples:
    """The samples to score, by default without those trained on."""
    samples = Samples.of(dataset, session.network)
    return samples if include_trained else without_trained(samples, session.network, session.runtime.threads, observer)


def reserve_scores(session: Session, images: int) -> None:
    """Reserve memory for multi-label metrics, which keep every image's scores and labels until the end."""
    each = session.network.task.bytes_per_score
    session.reserve("scores", images * len(session.network.classes) * (each and each + 3))


def with_checked_order(session: Session, samples: Samples, observer: Observer) -> Samples:
    """Raise if integer labels fit the model far better in another order. The result is not checked again."""
    if samples.orders:
        score(session, at_most(samples, IMAGES_TO_SHOW_AN_ORDER, np.random.default_rng(0)), None, observer)
    return replace(samples, orders=None)


def score(
    session: Session,
    samples: Samples,
    options: ImageOptions | None,
    observer: Observer,
    *listeners: Listener,
    metrics: Metrics | None = None,
    all_logits: Iterable[Array] | None = None,
) -> Evaluation:
    """Score the model on `samples`. It runs them, unless it is given `all_logits`."""
    network = session.network
    metrics, errors = metrics or network.task.metrics(network.classes, network.thresholds), list[Result]()
    predictor = Predictor(session, options, network.scoring_graph.outputs[0])
    outcomes = predictor.map(samples.paths) if all_logits is None else zip(samples.paths, all_logits, strict=True)
    labelled = zip(outcomes, samples.truth, strict=True)
    readable = np.ones(len(samples), bool)
    pairs = Counter[tuple[int, int]]()  # of a label and a prediction
    for row, ((path, logits), label) in enumerate(observer.over("scoring", labelled, len(samples))):
        label = label if label.ndim else int(label)
        if isinstance(logits, ImageError):
            readable[row] = False
            errors.append(Result(str(path), error=logits.cause))
        else:
            metrics.add(label, logits)
            if samples.orders:
                pairs[int(label), int(logits.argmax())] += 1
            for listener in listeners:
                listener(str(path), label, logits)
    if len(errors) == len(samples):
        raise DataError(f"none of the images can be read. The first is {errors[0].path}: {errors[0].error}")
    if samples.hashes is None:  # or else they have been checked
        refuse_unreadable(samples, readable, network.classes, least=2)
    if samples.orders:
        refuse_a_better_order(samples.orders, pairs)
    return metrics.evaluation(tuple(errors))
