"""Choosing the quantization scale of each channel of an activation.

A channel's own maximum gives the finest scale, but a few dozen images say little about a channel that seldom fires. So
its range is blended with the other channels' and given headroom. The amounts are chosen by leave-one-out: they minimise
the error on the image that set the range, had that image been unseen.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.graph.int8_ops import UINT8_MAX

Exact = NDArray[np.float64]

PEAKS = 32
OWN_SHARES = 0, 0.2, 0.4, 0.6, 0.8, 1
HEADROOMS = 1, 1.15, 1.3, 1.5, 1.75, 2, 2.5
SHARED_QUANTILE = 0.9  # of the channels' ranges, so that one wild channel does not coarsen the rest
SIGNED_QUANTILE = 0.99  # after a GELU, most channels may not have fired yet, and unlike a ReLU's they are not 0
LEAST_RANGE = 1e-10  # below it a layer is dead, and the squares of its values would vanish in float32
CLIPPING_COST = 6  # a clipped peak misleads more than the same squared error spread as noise


class Ranges:
    def __init__(self, channels: int, quantile: float = SHARED_QUANTILE) -> None:
        self._quantile = quantile
        self._peaks = np.zeros((channels, PEAKS), np.float32)  # top-k values, from the image with the channel's maximum
        self._runner_up = np.zeros(channels, np.float32)  # the channel's maximum over all other images
        self._nonzero = np.zeros(channels, np.int64)  # the count of nonzero values, over all images

    def add(self, x: Array) -> None:
        """Add one image's activations, as (channels, pixels)."""
        largest, before = x.max(1), self._peaks.max(1)
        self._runner_up = np.maximum(self._runner_up, np.minimum(largest, before))
        peaks = np.sort(x[largest > before])[:, -PEAKS:]
        self._peaks[largest > before, : peaks.shape[1]] = peaks
        self._nonzero += np.count_nonzero(x, axis=1)

    def scales(self, importance: Exact) -> Exact:
        """Each channel's scale. `importance` weights its squared error by the cost to the layers that read it."""
        peaks = self._peaks.astype(np.float64)
        largest = peaks.max(1)
        shared = np.quantile(largest[largest > 0], self._quantile) if largest.any() else 1.0
        shared = max(shared, LEAST_RANGE)

        def widened(own: Exact, share: float, headroom: float) -> Exact:
            blend: Exact = np.maximum(own, shared / 1000) ** share * shared ** (1 - share)
            return headroom * np.maximum(own, blend)

        def cost(choice: tuple[float, float]) -> float:
            clipped = np.maximum(peaks - widened(self._runner_up.astype(np.float64), *choice)[:, None], 0)
            rounding = self._nonzero * (widened(largest, *choice) / UINT8_MAX) ** 2 / 12
            return float(importance @ (CLIPPING_COST * (clipped**2).sum(1) + rounding))

        return widened(largest, *min(product(OWN_SHARES, HEADROOMS), key=cost)) / UINT8_MAX


class SignedRanges:
    """For an activation that can be negative. Each channel has a range above its first image's mean, and one below."""

    def __init__(self, channels: int) -> None:
        self._above, self._below = Ranges(channels, SIGNED_QUANTILE), Ranges(channels)
        self._centre: Array | None = None

    def add(self, x: Array) -> None:
        if self._centre is None:
            self._centre = x.mean(1)
        x = x - self._centre[:, None]
        self._above.add(np.maximum(x, 0))
        self._below.add(np.maximum(-x, 0))

    def scales(self, importance: Exact) -> Exact:
        return self._above.scales(importance) + self._below.scales(importance)

    def zero_points(self, importance: Exact) -> Exact:
        """Each is an integer, so that a GELU's many zeros are exact. It may lie outside 0 to 255."""
        assert self._centre is not None
        return np.rint((UINT8_MAX * self._below.scales(importance) - self._centre) / self.scales(importance))
