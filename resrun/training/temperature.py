"""Temperature scaling, which calibrates a model's probabilities (Guo et al., arXiv:1706.04599)."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

import numpy as np

from resrun.engine.backend import Array
from resrun.graph.head import Head
from resrun.models.network import Network
from resrun.models.tasks.task import Task

LOGS = np.linspace(-2, 2, 81)  # logs of the scales that are tried, relative to the expected one
SPREAD = 0.25  # the prior's deviation on those logs. It limits what a small or perfect validation set can do


class Temperature:
    """A scoring listener that fits the logits' scale. Without `trust` in the images, it keeps the `expected` scale."""

    def __init__(self, task: Task, expected: float, trust: bool) -> None:
        self._task, self._logs = task, LOGS if trust else np.zeros(1)
        self._scales, self._losses, self._images = expected * np.exp(self._logs), np.zeros_like(self._logs), 0
        self._labels_per_image = 1

    def __call__(self, path: str, label: Any, logits: Array) -> None:
        self._losses += self._task.losses(self._scales[:, None] * logits, label)
        self._images, self._labels_per_image = self._images + 1, np.size(label)

    def best(self) -> tuple[float, float]:
        """The most probable scale under the prior, and the mean loss at that scale."""
        place = np.argmin(self._losses * self._labels_per_image + self._logs**2 / (2 * SPREAD**2))
        return float(self._scales[place]), float(self._losses[place] / self._images)


def scaled(network: Network, scale: float) -> Network:
    """The network with its logits multiplied by `scale`, folded into its last dense layer."""
    if scale == 1 or not (last := Head(network.graph).linear):
        return network
    head = {name: network.weights[name] * np.float32(scale) for role, name in last.inputs.items() if role != "x"}
    return replace(network, weights=ChainMap(head, network.weights))  # type: ignore[arg-type]
