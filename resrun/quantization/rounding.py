"""Rounding a layer's weights so that their errors cancel on the inputs that the layer really sees.

Each weight's error is passed to the weights not yet rounded, by the correlation of their inputs. Between channels that
is the measured covariance, as in GPTQ (arXiv 2210.17323). Between filter taps it is a constant.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.graph.int8_ops import MOST_RUN_SUM, RUN, run_sums
from resrun.quantization.ranges import Exact

BLOCK = 256  # channels whose covariance is kept, so that memory grows only as the width does
DAMPING, SHARED_DAMPING = 0.1, 0.01  # the covariance is of few images, so its diagonal is trusted more
NEIGHBOUR_CORRELATION = 0.75  # the correlation of adjacent pixels
LARGEST_WEIGHT = 127


def _blocked(x: NDArray[Any]) -> NDArray[Any]:
    """(groups, inputs, n) -> (blocks, inputs in a block, n), with zeros after each group's last input."""
    size = min(x.shape[1], BLOCK)
    if spare := -x.shape[1] % size:
        x = np.pad(x, ((0, 0), (0, spare), (0, 0)))
    return x.reshape(-1, size, x.shape[2])


class Moments:
    """The mean and covariance of a layer's input channels."""

    def __init__(self, groups: int) -> None:
        self._groups, self._pixels = groups, 0

    def add(self, x: Array) -> None:
        """Add one image's activations, as (channels, pixels)."""
        if not self._pixels:  # sums about the first image's mean lose little to rounding
            self._origin, self._sums, self._products = x.mean(1, keepdims=True), np.zeros(len(x)), np.float32(0)
        x = x - self._origin
        blocks = self._blocks(x)
        self._sums += x.sum(1)
        self._products += blocks @ blocks.swapaxes(1, 2)
        self._pixels += x.shape[1]

    def _blocks(self, x: NDArray[Any]) -> NDArray[Any]:
        return _blocked(x.reshape(self._groups, len(x) // self._groups, -1))

    @property
    def mean(self) -> Exact:
        return np.asarray(self._origin[:, 0] + self._sums / self._pixels)

    def feedback(self, scales: Exact) -> Array:
        """GPTQ's error feedback for inputs of these scales: [block, i, j] is the part of i's error that j absorbs."""
        offset, unit = self._blocks(self._sums / self._pixels), self._blocks(1 / scales)
        covariance = (self._products / self._pixels - offset * offset.swapaxes(1, 2)) * (unit * unit.swapaxes(1, 2))
        variance = np.einsum("bii->bi", covariance)  # a view
        variance += DAMPING * abs(variance) + SHARED_DAMPING * abs(variance).mean(1, keepdims=True) + 1 / 12
        upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
        return np.asarray(upper / np.einsum("bii->bi", upper)[:, None], np.float32)


def rounded(weight: Array, groups: int, feedback: Array, wide: bool = False) -> tuple[NDArray[np.int8], Array]:
    """The int8 weights and each filter's scale. Unless `wide`, no 16-bit sum of the kernels can overflow."""
    most_sum = RUN * LARGEST_WEIGHT if wide else MOST_RUN_SUM
    outputs, inputs, height, width = weight.shape
    largest = np.maximum(weight.max((1, 2, 3)), -weight.min((1, 2, 3)))
    scale = np.maximum(run_sums(weight) / most_sum, largest / LARGEST_WEIGHT).clip(np.finfo(np.float32).tiny)
    integers, correlation = np.empty(weight.shape, np.int8), NEIGHBOUR_CORRELATION
    above: list[Any] = [0] * (width + 1)  # the errors of the last row of taps, after a column of none
    for row in range(height):
        beside: list[Any] = [0]
        for column in range(width):
            tap = (weight[:, :, row, column] / scale[:, None]).reshape(groups, -1, inputs).swapaxes(1, 2)
            wanted = _blocked(tap) + correlation * (above[column + 1] + beside[column] - correlation * above[column])
            error = _rounding_errors(np.ascontiguousarray(wanted), feedback, most_sum)
            got = np.rint(wanted - error).reshape(groups, -1, outputs // groups)[:, :inputs]
            integers[:, :, row, column] = got.swapaxes(1, 2).reshape(outputs, inputs)
            beside.append(error)
        above = beside
    return integers, scale


def _rounding_errors(wanted: Array, feedback: Array, most_sum: int) -> Array:
    """Round `wanted` (blocks, inputs, filters) with error feedback, within `most_sum`. Returns the errors."""
    error = np.zeros_like(wanted)
    for start in range(0, wanted.shape[1], RUN):
        run = slice(start, start + RUN)
        aims = wanted[:, run] + feedback[:, :start, run].swapaxes(1, 2) @ error[:, :start]
        most = np.full((2, *wanted[:, 0].shape), most_sum, np.float32)
        least = -most
        for index in range(start, start + aims.shape[1]):
            aim = aims[:, index - start] + (feedback[:, None, start:index, index] @ error[:, start:index])[:, 0]
            half = index // 2 % 2
            lowest, highest = np.maximum(least[half], -LARGEST_WEIGHT - 1), np.minimum(most[half], LARGEST_WEIGHT)
            integer = np.maximum(lowest, np.minimum(np.rint(aim), highest))
            most[half] -= np.maximum(integer, 0)
            least[half] -= np.minimum(integer, 0)
            error[:, index] = wanted[:, index] - integer
    return error
