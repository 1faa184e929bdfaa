"""A new classifier, fitted to the features of the network beneath it before anything else moves.

A random head would send large, meaningless gradients into the pretrained layers.
"""

import tempfile
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from resrun.data.lists.labels import are_integers
from resrun.engine.backend import Array
from resrun.errors import OutputError
from resrun.evaluation.samples import Samples
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.ops import Dense
from resrun.models.families.table import classifier_for
from resrun.models.network import Network
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.task import Task
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session
from resrun.system.progress import ProgressLog

MOST_IMAGES = 50_000
CHUNK_FLOATS = 1 << 20  # features are read back in pieces, so that memory does not grow with the images
MOST_ITERATIONS = 500
CONVERGED = 1e-3  # the gradient's length, as a share of the first
PENALTY = 0.1  # times features / images


def _head_inputs(graph: Graph) -> Mapping[str, str]:
    """Of the dense layer that `with_classes` leaves at the end."""
    linear = Head(graph).linear
    assert linear
    return linear.inputs


def with_classes(network: Network, classes: tuple[str, ...]) -> Network:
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
    network = replace(network, task=SINGLE_LABEL)
    return replace(network, graph=graph, weights=weights, classes=classes, integer_labels=are_integers(classes))


def fitting_bytes(graph: Graph) -> int:
    classes, features = graph.parameters[_head_inputs(graph)["weight"]][:2]
    return 4 * (7 * classes * features + 5 * CHUNK_FLOATS)


def cache_bytes(graph: Graph, images: int) -> int:
    return 4 * min(images, MOST_IMAGES) * graph.parameters[_head_inputs(graph)["weight"]][1]


def fit_head(
    session: Session,
    samples: Samples,
    class_weights: NDArray[np.float64],
    smoothing: float,
    folder: Path,
    observer: Observer,
) -> None:
    """Replace the model's head by regularised logistic regression on its features, which are cached in `folder`."""
    head = _head_inputs(session.network.graph)
    classes, width = session.network.graph.parameters[head["weight"]][:2]
    try:
        with tempfile.TemporaryFile(dir=folder) as cache:
            with observer.working("fitting the head", len(samples)) as advance:
                for _, features in Predictor(session, output=head["x"]).map_or_raise(samples.paths):
                    cache.write(features.tobytes())
                    advance(1)
            weights = session.mutable_weights()
            problem = _Regression(
                cache, width, classes, samples, class_weights[samples.labels], smoothing, session.network.task
            )
            weights[head["weight"]].reshape(classes, width)[...], weights[head["bias"]][...] = problem.solve()
    except OSError as error:
        raise OutputError(f"cannot cache features in {folder}: {error.strerror}") from None


class _Regression:
    """Features are centred and share one scale. A scale each would blow up the weights of nearly dead ones."""

    def __init__(
        self,
        cache: IO[bytes],
        width: int,
        classes: int,
        samples: Samples,
        weights: NDArray[np.float64],
        smoothing: float,
        task: Task,
    ) -> None:
        self._task = task
        self._cache, self._width, self._classes, self._smoothing = cache, width, classes, smoothing
        self._labels, self._weights = samples.labels, weights / max(weights.sum(), 1e-30)
        self._mean, self._scale = np.zeros(width, np.float32), 1.0
        self._mean = sum((x[:, :-1].sum(0) / len(samples) for _, x in self._chunks()), self._mean)
        variance = sum(float(np.square(x[:, :-1]).sum()) for _, x in self._chunks()) / (len(samples) * width)
        self._scale = variance**-0.5 if variance > 1e-12 else 0.0
        self._penalty = PENALTY * width / len(samples)

    def _chunks(self) -> Iterator[tuple[slice, Array]]:
        """Standardised features, with a last column of ones for the bias."""
        rows = max(1, CHUNK_FLOATS // max(self._width, self._classes))
        self._cache.seek(0)
        for start in range(0, len(self._labels), rows):
            features = np.frombuffer(self._cache.read(4 * rows * self._width), np.float32).reshape(-1, self._width)
            x = np.ones((len(features), self._width + 1), np.float32)
            x[:, :-1] = (features - self._mean) * self._scale
            yield slice(start, start + rows), x

    def _gradient(self, w: Array) -> Array:
        gradient = self._penalty * w
        gradient[:, -1] = 0
        for rows, x in self._chunks():
            targets = self._task.targets(self._labels[rows], self._classes, self._smoothing, self._weights[rows])
            gradient += self._task.loss_gradient(x @ w.T, targets).T @ x
        return gradient

    def _curvature(self) -> float:
        """A bound on the loss's: half the features' largest eigenvalue, found by power iteration."""
        direction = np.random.default_rng(0).standard_normal(self._width + 1, np.float32)
        for _ in range(12):
            direction /= max(float(np.linalg.norm(direction)), 1e-30)
            parts = ((self._weights[rows] * (x @ direction)).astype(np.float32) @ x for rows, x in self._chunks())
            direction = sum(parts, np.zeros_like(direction))
        return 0.5 * float(np.linalg.norm(direction)) + self._penalty

    def solve(self) -> tuple[Array, Array]:
        """Nesterov's method, restarted whenever it overshoots. Returns the weight and bias for raw features."""
        w = ahead = np.zeros((self._classes, self._width + 1), np.float32)
        step, run, first = 1 / self._curvature(), 0, 0.0
        for _ in ProgressLog("solving for the head", "iterations").over(range(MOST_ITERATIONS)):
            gradient = self._gradient(ahead)
            length = float(np.linalg.norm(gradient))
            first = first or length
            move = ahead - step * gradient - w
            run = 0 if np.vdot(gradient, move) > 0 else run + 1
            w = w + move
            ahead = w + run / (run + 3) * move
            if length <= CONVERGED * first:
                break
        weight = w[:, :-1] * self._scale
        return weight, w[:, -1] - weight @ self._mean
