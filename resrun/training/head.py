"""The linear probe: a classifier fitted to cached features, before fine-tuning and again after it.

A random head would send large, meaningless gradients into the pretrained layers.
"""

import logging
import math
import time
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.labels import are_integers
from resrun.engine.backend import Array
from resrun.errors import ModelError
from resrun.evaluation.features import FeatureFile, feature_file
from resrun.evaluation.ood import distances_of, fit_ood_statistics, with_threshold
from resrun.evaluation.regression import Regression, affordable_passes, regression_bytes
from resrun.evaluation.samples import Rows, Samples, stratified_order
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.ops import Dense
from resrun.models.families.table import classifier_for
from resrun.models.network import Network
from resrun.models.ood import OodStatistics
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.task import Labels, Task
from resrun.runtime.answers import features_of
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, NotFiniteError
from resrun.runtime.session import Session
from resrun.training.feature_cache import FeatureCache
from resrun.training.recipe import Stream, random_for
from resrun.training.splitting import MOST_HELD_OUT, NEVER_SCORED

log = logging.getLogger("resrun")

MOST_IMAGES = 50_000
MOST_OOD_IMAGES = 5000  # when features are computed only for the OOD statistics
GRACE_SECONDS = 20  # for each stage of fitting past the deadline, so that a short time limit still gives a model
UNSEEN_FACTOR = 1.25  # training images lie nearer their class means than unseen images do


def _head_inputs(graph: Graph) -> Mapping[str, str]:
    """The inputs, by role, of the dense layer that `with_classes` leaves at the end."""
    linear = Head(graph).linear
    assert linear
    return linear.inputs


def with_classes(network: Network, classes: tuple[str, ...], task: Task = SINGLE_LABEL) -> Network:
    """The network with a head of zeros for these classes. Its other weights are still read when they are needed.

    A network that does not end in a dense layer, such as SqueezeNet, gets one on top of its scores or features.
    """
    graph = network.graph
    if old := Head(graph).linear:
        features, body = graph.parameters[old.inputs["weight"]][1], [node for node in graph.nodes if node is not old]
    else:
        name, op = (f"{graph.nodes[-1].name}.head", Dense()) if network.classes else classifier_for(graph)
        features, body = network.width, list(graph.nodes)
        old = Node(name, op, {"x": graph.outputs[0], "weight": f"{name}.weight"}, (name,))
    assert isinstance(old.op, Dense)
    head = {**old.inputs, "bias": old.inputs.get("bias", f"{old.name}.bias")}
    shapes = {head["weight"]: old.op.weight_shape(len(classes), features), head["bias"]: (len(classes),)}
    graph = Graph(graph.inputs, {**graph.parameters, **shapes}, (*body, replace(old, inputs=head)), old.outputs)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    weights = network.weights | zeros if isinstance(network.weights, dict) else ChainMap(zeros, network.weights)  # type: ignore[arg-type]
    network = replace(network, task=task, thresholds=(), ood=None, doubt=None, label_columns=(), label_numbers=())
    network = replace(network, min_probability=network.min_probability if classes == network.classes else None)
    return replace(network, graph=graph, weights=weights, classes=classes, integer_labels=are_integers(classes))


def fitting_bytes(graph: Graph, threads: int) -> int:
    classes, features = graph.parameters[_head_inputs(graph)["weight"]][:2]
    return regression_bytes(classes, features, threads) + 4 * classes * features  # the fit without held-out images


def cache_bytes(graph: Graph, images: int, validation_images: int) -> int:
    """The disk that features take. A head's images are there twice: cached, and in the solver's order."""
    rows = 2 * min(images, MOST_IMAGES + MOST_HELD_OUT) + validation_images
    return 4 * rows * graph.parameters[_head_inputs(graph)["weight"]][1]


def weight_and_bias(network: Network) -> tuple[Array, Array]:
    head = _head_inputs(network.graph)
    weight = network.weights[head["weight"]]
    bias = network.weights[head["bias"]] if "bias" in head else np.zeros(len(weight), np.float32)
    return weight.reshape(len(bias), -1), bias


def with_head_change(network: Network, change: Array) -> Network:
    """The network with `change` added to its head. That has a row for each class, with the bias last."""
    weight, bias = weight_and_bias(network)
    head = _as_tensors(network.graph, weight + change[:, :-1], bias + change[:, -1])
    return replace(network, weights=ChainMap(head, network.weights))  # type: ignore[arg-type]


def before_refit(network: Network) -> Network:
    """The network as it was before its head learned from its held-out images, so that it can be scored on them."""
    if not (refit := network.refit):
        return network
    unseen = network.trained_images.without(refit.images)
    return replace(with_head_change(network, -refit.change), trained_images=unseen, refit=None)


def _as_tensors(graph: Graph, weight: Array, bias: Array) -> dict[str, Array]:
    head = _head_inputs(graph)
    return {head["weight"]: weight.reshape(graph.parameters[head["weight"]]), head["bias"]: bias}


class FittedHead(NamedTuple):
    tensors: dict[str, Array]
    ood: OodStatistics | None  # from the same features
    estimate: float | None  # its cross-validated accuracy


@dataclass
class Fitter:
    """Fits a linear head and OOD statistics to the training images' features. Call `forget` when those change."""

    samples: Samples
    class_weights: NDArray[np.float64]
    smoothing: float
    seed: int
    cache: FeatureCache
    observer: Observer
    _last_fit: tuple[Rows, tuple[Array, Array]] | None = field(default=None, init=False)  # its rows, weight and bias

    def forget(self) -> None:
        self.cache.close()
        self._last_fit = None

    def logits(self, session: Session, samples: Samples) -> Generator[Array, None, None]:
        """The network's logits, by way of the cache, so that the features are there for a later fit."""
        weight, bias = weight_and_bias(session.network)
        with closing(self.cache.features(session, samples)) as rows:
            for row in rows:
                with np.errstate(over="ignore", invalid="ignore"):
                    logits = weight @ row + bias
                if not np.isfinite(logits).all():
                    raise NotFiniteError(f"{session.name} gives logits that are not finite")
                yield logits

    def fitted_head(self, session: Session, deadline: float, folds: NDArray[np.int64] | None = None) -> FittedHead:
        network = session.network
        with self._ordered_features(session, "fitting the head", MOST_IMAGES, deadline) as (features, rows):
            session.release()
            samples, deadline = self.samples.take(rows), max(deadline, time.monotonic() + GRACE_SECONDS)

            weights = self.class_weights[samples.labels]

            def solve_fold(used: NDArray[np.bool_]) -> tuple[Array, Array]:  # soft labels would leak the other folds
                return self._solve(network, features, samples.truth, weights * used * is_labelled, deadline)

            estimate = None
            if folds is not None:  # of the labelled images, which come first
                is_labelled = rows < len(folds)
                own_folds = np.where(is_labelled, folds.take(rows, mode="clip"), NEVER_SCORED)
                estimate = _k_fold_accuracy(network, features, samples, own_folds, solve_fold)
            self._last_fit = rows, (solved := self._solve(network, features, samples.to_learn, weights, deadline))
            return FittedHead(_as_tensors(network.graph, *solved), self._ood_statistics(features, samples), estimate)

    def change_with(self, held_out: Samples, session: Session, deadline: float) -> Array:
        """How a fitted head changes when `held_out` joins its images: a row for each class, with its bias last.

        Adding it makes a linear probe the fit to all the images, and a fine-tuned head keeps what it has learned.
        """
        if not self._last_fit:
            self.fitted_head(session, deadline)
        assert self._last_fit
        (rows, before), network = self._last_fit, session.network
        both = self.samples.take(rows).joined(held_out)
        with feature_file(self.cache.folder, before[0].shape[1], session.runtime.threads) as features:
            with closing(self.cache.features(session, both)) as own:
                for row in self.observer.over("adding the held-out images", own, len(both)):
                    features.append(row)
            session.release()
            deadline = max(deadline, time.monotonic() + GRACE_SECONDS)
            after = self._solve(network, features, both.to_learn, self.class_weights[both.labels], deadline, before)
        return np.column_stack(after) - np.column_stack(before)

    def _solve(
        self,
        network: Network,
        features: FeatureFile,
        truth: Labels,
        weights: NDArray[np.float64],
        deadline: float,
        start: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]:
        """The weight and bias of a logistic regression on the rows whose `weights` are not zero."""
        problem = Regression(features, truth, weights, len(network.classes), self.smoothing, network.task)
        return self._solution(network, problem, features, deadline, start)

    def _solution(
        self,
        network: Network,
        problem: Regression,
        features: FeatureFile,
        deadline: float,
        start: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]:
        most = affordable_passes(network.graph, network.preprocessing.shape, len(network.classes), features.width)
        with self.observer.working("solving for the head", most * len(features)) as advance:
            for _ in islice(problem.passes(start), most):
                advance(len(features))
                if time.monotonic() > deadline:
                    log.warning("The time is up, so the head is only roughly fitted.")
                    break
        return problem.weight_and_bias

    def ood_statistics(self, session: Session) -> OodStatistics | None:
        try:
            features_of(session.network, ImageOptions(session.network.preprocessing))
        except ModelError:  # it has no features
            return None
        most = max(MOST_OOD_IMAGES, 3 * len(session.network.classes))
        with self._ordered_features(session, "out-of-distribution statistics", most, math.inf) as (features, rows):
            return self._ood_statistics(features, self.samples.take(rows))

    def _ood_statistics(self, features: FeatureFile, samples: Samples) -> OodStatistics | None:
        """OOD statistics with a provisional threshold, from the last fifth of the images held out of a trial fit."""
        early = np.arange(len(samples)) < 0.8 * len(samples)
        whole = fit_ood_statistics(features, samples.labels, np.ones_like(early))
        trial = fit_ood_statistics(features, samples.labels, early) or whole
        return with_threshold(whole, UNSEEN_FACTOR * distances_of(trial, features, ~early)) if whole and trial else None

    @contextmanager
    def _ordered_features(
        self, session: Session, task: str, most: int, deadline: float
    ) -> Iterator[tuple[FeatureFile, Rows]]:
        """Up to `most` images' features, in a stratified order, so that the deadline leaves a fair sample."""
        order = stratified_order(self.samples.labels, random_for(self.seed, Stream.SUBSET))[:most]
        width = features_of(session.network, ImageOptions(session.network.preprocessing))[1]
        least, deadline = len(np.unique(self.samples.labels)), max(deadline, time.monotonic() + GRACE_SECONDS)
        with feature_file(self.cache.folder, width, session.runtime.threads) as features:
            with closing(self.cache.features(session, self.samples.take(order))) as rows:
                for row in self.observer.over(task, rows, len(order)):
                    features.append(row)
                    if least <= len(features) < len(order) and time.monotonic() > deadline:
                        log.warning("The time is up, so the head is fitted to %s images only.", f"{len(features):,}")
                        break
            yield features, order[: len(features)]


def _k_fold_accuracy(
    network: Network,
    features: FeatureFile,
    samples: Samples,
    folds: NDArray[np.int64],
    solve: Callable[[NDArray[np.bool_]], tuple[Array, Array]],
) -> float | None:
    """The accuracy of heads on the folds that they were not fitted to."""
    metrics = network.task.metrics(network.classes)
    for fold in (scored := np.unique(folds[folds != NEVER_SCORED])):
        weight, bias = solve(folds != fold)
        for rows, x in features.map(lambda *chunk: chunk, folds == fold, len(bias)):
            for label, logits in zip(samples.truth[rows], x @ weight.T + bias, strict=True):
                metrics.add(label, logits)
    return metrics.evaluation(()).accuracy if len(scored) else None
