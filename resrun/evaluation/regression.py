"""Regularised logistic regression on cached features."""

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.evaluation.features import CHUNK_FLOATS, MOST_THREADS, FeatureFile
from resrun.graph.graph import Graph, multiply_adds
from resrun.graph.ops import Shape
from resrun.models.tasks.task import Labels, Task

PENALTY = 0.1  # times features / images
CONVERGED = 1e-3  # the gradient's length, as a share of the first
LEAST_PASSES, MOST_PASSES = 20, 300
HISTORY = 3  # the steps in L-BFGS's history
# A pass costs this many of the network's multiply-adds for each weight, each class and each feature.
WEIGHT_COST, CLASS_COST, FEATURE_COST = 5, 1000, 400


def regression_bytes(classes: int, width: int, threads: int) -> int:
    threads = min(threads, MOST_THREADS)
    return 4 * ((2 * HISTORY + 6 + threads) * classes * width + 6 * threads * CHUNK_FLOATS)


def affordable_passes(graph: Graph, image: Shape, classes: int, width: int, share: float = 1) -> int:
    """How many passes over the features cost `share` of computing them, by counted multiply-adds and not by time."""
    shapes = graph.shapes_for(image)
    network = sum(multiply_adds(node, shapes) for node in graph.nodes)
    one = WEIGHT_COST * classes * width + CLASS_COST * classes + FEATURE_COST * width
    return min(MOST_PASSES, max(LEAST_PASSES, int(share * network / one)))


class Regression:
    """A linear probe. Features are centred and share one scale, as a scale each would amplify nearly dead ones.

    Rows whose `weights` are zero are not read. With an `offset`, which is a layer's weight and bias, the solution is
    a change to that layer. It leaves alone any `frozen` classes.
    """

    def __init__(
        self,
        features: FeatureFile,
        labels: Labels,
        weights: NDArray[np.float64],
        classes: int,
        smoothing: float,
        task: Task,
        penalty: float = PENALTY,
        offset: tuple[Array, Array] | None = None,
        frozen: NDArray[np.bool_] | None = None,
    ) -> None:
        self._offset, self._frozen = offset, np.zeros(classes, bool) if frozen is None else frozen
        self._features, self._labels, self._used = features, labels, weights > 0
        self._classes, self._smoothing, self._task = classes, smoothing, task
        images, width = max(1, int(self._used.sum())), features.width
        self._weights = weights / max(weights.sum(), 1e-30) * (classes if task.loss.sigmoids else 1)
        self._mean = sum(features.map(lambda _, x: x.sum(0) / images, self._used), np.zeros(width, np.float32))
        variance = sum(features.map(lambda _, x: float(np.square(x - self._mean).sum()), self._used)) / (images * width)
        self._scale, self._penalty = variance**-0.5 if variance > 1e-12 else 0.0, penalty * width / images
        self._solution = np.zeros((classes, width + 1), np.float32)  # with the biases last
        if task.loss.sigmoids and not offset:  # most labels are absent, which would take many steps to learn
            shares = (labels[self._used].sum(0) + 0.5) / (images + 1)
            self._solution[:, -1] = np.log(shares / (1 - shares))

    @property
    def weight_and_bias(self) -> tuple[Array, Array]:
        """The solution as a linear layer on the raw features, with the centring and scaling folded in."""
        weight = self._solution[:, :-1] * self._scale
        return weight, self._solution[:, -1] - weight @ self._mean

    def _loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        def of_chunk(rows: NDArray[np.intp], features: Array) -> tuple[float, Array]:
            x = np.ones((len(rows), w.shape[1]), np.float32)
            np.multiply(features - self._mean, self._scale, out=x[:, :-1])
            targets = self._task.targets(self._labels[rows], self._classes, self._smoothing, self._weights[rows])
            logits = x @ w.T
            if self._offset:
                logits += features @ self._offset[0].T + self._offset[1]
            loss, errors = self._task.loss_and_gradient(logits, targets)
            return loss, errors.T @ x

        gradient = self._penalty * w
        gradient[:, -1] = 0
        loss = _dot(gradient, w) / 2
        for own_loss, own_gradient in self._features.map(of_chunk, self._used, self._classes):
            loss += own_loss
            gradient += own_gradient
        gradient[self._frozen] = 0
        return loss, gradient

    def passes(self, start: tuple[Array, Array] | None = None) -> Iterator[None]:
        """L-BFGS. It yields after each pass over the features, and the solution only ever improves.

        `start` is the `weight_and_bias` of a similar problem, from which fewer passes are needed.
        """
        loss, gradient = self._loss_and_gradient(self._solution)
        steps = deque[tuple[Array, Array, float]](maxlen=HISTORY)
        enough = CONVERGED**2 * _dot(gradient, gradient)
        if start and self._scale:
            self._solution[:, :-1], self._solution[:, -1] = start[0] / self._scale, start[1] + start[0] @ self._mean
            loss, gradient = self._loss_and_gradient(self._solution)
        while _dot(gradient, gradient) > enough:
            step = _direction(gradient, steps)
            for _ in range(12):
                new_loss, new_gradient = self._loss_and_gradient(self._solution + step)
                if new_loss < loss + 1e-4 * _dot(gradient, step):
                    break
                step *= 0.3
                yield
            else:  # rounding hides any further gain
                return
            self._solution += step
            if (curvature := _dot(step, change := new_gradient - gradient)) > 0:
                steps.append((step, change, curvature))
            loss, gradient = new_loss, new_gradient
            yield


def _dot(a: Array, b: Array) -> float:
    return float(np.vdot(a, b))


def _direction(gradient: Array, steps: deque[tuple[Array, Array, float]]) -> Array:
    """The L-BFGS search direction, by the two-loop recursion over the recent `steps`."""
    direction, shares = -gradient, []
    for step, change, curvature in reversed(steps):
        shares.append(_dot(step, direction) / curvature)
        direction -= shares[-1] * change
    direction *= (
        steps[-1][2] / _dot(steps[-1][1], steps[-1][1]) if steps else min(1, 0.1 / _dot(gradient, gradient) ** 0.5)
    )
    for (step, change, curvature), share in zip(steps, reversed(shares), strict=True):
        direction += (share - _dot(change, direction) / curvature) * step
    return direction
