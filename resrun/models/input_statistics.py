"""How a checkpoint's training images were normalised, as far as its first BatchNorm shows that.

The first convolution is linear, so the running means give the mean input, and the running variances its deviation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import BatchNorm, Conv

Floats = NDArray[np.float64]

_LEAST_FILTERS = 12  # twice the unknowns of the variances' fit
# Statistics past these were not gathered with these filters, or not on pictures.
_MOST_MEAN_MISFIT, _MOST_VARIANCE_MISFIT, _MOST_NOISE = 0.15, 0.9, 0.3
_MOST_UNEXPLAINED = 0.55  # or this share of the variances' spread, which is wide for smooth images
_NEIGHBOUR_CORRELATIONS = 1.0, 0.8, 0.0  # of flat colour, texture and noise

# Contrast is the pixels' deviation, as a share of the largest that their mean allows. Photos have about 0.55,
# skin and tissue 0.3, and handwritten digits 0.9.
_LEAST_CONTRAST, _LOW_CONTRAST, _HIGH_CONTRAST, _MOST_CONTRAST = 0.12, 0.28, 0.8, 1.2
_PHOTO_CONTRAST = 0.42, 0.68
_KNOWN_COLOURS = ((0.485, 0.456, 0.406), 0.03), ((0.491, 0.482, 0.447), 0.02)  # ImageNet's and CIFAR's, within
_SAME_IN_EACH_CHANNEL = 0.008
_BYTES_FROM = 8  # a deviation that only pixels up to 255 have
_CAFFE_MEAN = 0.485, 0.458, 0.408


class InputStatistics(NamedTuple):
    mean: Floats  # of each channel, in the network's order
    deviation: float


class _Convention(NamedTuple):
    words: str
    preprocessing: Preprocessing
    colour: Floats  # the mean colour that the training images then had, from 0 to 1
    contrast: float

    @property
    def options(self) -> str:
        settings = self.preprocessing
        mean, std = (
            ",".join(f"{each:.6g}" for each in (values if len(set(values)) > 1 else values[:1]))
            for values in (settings.mean, settings.std)
        )
        return f"--mean {mean} --std {std}" + " --bgr" * settings.bgr

    @property
    def is_of_known_photos(self) -> bool:
        is_known = any(np.allclose(self.colour, colour, 0, within) for colour, within in _KNOWN_COLOURS)
        return len(self.colour) == 3 and is_known and _PHOTO_CONTRAST[0] < self.contrast < _PHOTO_CONTRAST[1]


def input_statistics(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> InputStatistics | None:
    """Estimate the training inputs' mean and std from the first convolution and BatchNorm. None if unreliable."""
    conv, norm = graph.nodes[:2]
    if not (isinstance(conv.op, Conv) and isinstance(norm.op, BatchNorm)):
        return None
    filters, means, variances = (
        weights[name].astype(np.float64)
        for name in (conv.inputs["weight"], norm.inputs["mean"], norm.inputs["variance"])
    )
    energy = np.square(filters).sum((1, 2, 3))
    alive = (energy > 1e-4 * energy.mean()) & (variances > 0)  # weight decay leaves some filters at zero
    if alive.sum() < _LEAST_FILTERS or not means.any():
        return None
    means -= weights[conv.inputs["bias"]] if "bias" in conv.inputs else 0
    filters, variances, means = filters[alive], variances[alive], (means[alive] / np.sqrt(variances[alive]))
    gains = filters.sum((2, 3)) / np.sqrt(variances)[:, None]
    mean = np.linalg.lstsq(gains, means)[0]
    responses = _responses(filters) / variances[:, None]
    shares = np.full(responses.shape[1], 1 / responses.sum(1).mean())
    for _ in range(200):  # multiplicative updates fit relative errors, and keep each share above zero
        fitted = responses @ shares
        shares *= np.sqrt((fitted**-2 @ responses) / (fitted**-1 @ responses))
    mean_misfit, variance_misfit = np.std(means - gains @ mean), np.std(np.log(responses @ shares))
    noise = shares.reshape(-1, len(_NEIGHBOUR_CORRELATIONS))[:, -1].sum() / shares.sum()
    allowed = max(_MOST_VARIANCE_MISFIT, _MOST_UNEXPLAINED * np.std(np.log(variances)))
    if not (mean_misfit < _MOST_MEAN_MISFIT and variance_misfit < allowed and noise < _MOST_NOISE):
        return None
    return InputStatistics(mean, float(np.sqrt(shares.sum())))


def _responses(filters: Floats) -> Floats:
    """Each filter's output variance, for inputs of variance 1 that vary in brightness or in colour, at each scale."""
    count, channels, height, width = filters.shape
    rows, columns = np.divmod(np.arange(height * width), width)
    distances = np.hypot(rows[:, None] - rows, columns[:, None] - columns)
    flat = filters.reshape(count, channels, -1)
    parts = flat.sum(1, keepdims=True), flat
    each = [((part @ near**distances) * part).sum((1, 2)) for part in parts for near in _NEIGHBOUR_CORRELATIONS]
    return np.stack([response + 1e-9 * each[-1] for response in each], 1)  # a filter may sum to zero


def implied_normalisation(seen: InputStatistics, usual: Preprocessing, bgr: bool) -> tuple[str, Preprocessing] | None:
    """The name and settings of the normalisation that `seen` implies, unless it is `usual`. Raises if ambiguous."""
    own, *others = _conventions(seen, usual, bgr)
    if seen.deviation < _BYTES_FROM:
        is_grey = len(own.colour) == 3 and np.ptp(own.colour) < _SAME_IN_EACH_CHANNEL  # which no other would make it
        highest = _HIGH_CONTRAST if len(own.colour) == 3 else _MOST_CONTRAST
        lowest = _LOW_CONTRAST if own.contrast > _LEAST_CONTRAST else own.contrast
        has_rival = any(lowest < other.contrast < highest for other in others)
        if own.contrast >= _LOW_CONTRAST or is_grey or not has_rival:
            return None
    possible = [each for each in (*others, own) if each.contrast < _MOST_CONTRAST]
    known = [each for each in possible if each.is_of_known_photos]
    if len(known) == 1:
        return known[0].words, known[0].preprocessing
    choices = "; ".join(f"for {each.words}, give {each.options}" for each in possible)
    raise ModelError(
        f"it states no preprocessing, and its first BatchNorm shows inputs of mean "
        f"{', '.join(f'{each:.2f}' for each in seen.mean)} and deviation {seen.deviation:.2f}, where torchvision's "
        f"gives photos about 0 and 1.2. Say how it was trained: {choices or 'give --mean and --std'}"
    )


def _conventions(seen: InputStatistics, usual: Preprocessing, bgr: bool) -> list[_Convention]:
    """Each common normalisation, `usual` first, with the mean colour and contrast that it implies for the data."""
    channels = len(usual.mean)
    caffe = _CAFFE_MEAN if channels == 3 else usual.mean
    rows = [
        ("torchvision's, on images of little contrast", usual.mean, usual.std, bgr),
        ("pixels from 0 to 1", (0.0,) * channels, (1.0,) * channels, bgr),
        ("pixels from -1 to 1", (0.5,) * channels, (0.5,) * channels, bgr),
        ("pixels from 0 to 255", (0.0,) * channels, (1 / 255,) * channels, bgr),
        ("pixels from 0 to 255 less ImageNet's mean", caffe, (1 / 255,) * channels, bgr),
    ]
    if channels == 3 and not bgr:  # a mean of zero hides the channels' order
        rows.append(("the same with blue first, as in Caffe", caffe, (1 / 255,) * channels, True))
    found = []
    for words, mean, std, is_bgr in rows:
        colour = seen.mean[:: -1 if is_bgr else 1] * std + mean
        level = float(colour.mean())
        is_possible = seen.deviation * std[0] > 0.01 and 0 < level < 1 and -0.05 < colour.min() <= colour.max() < 1.05
        contrast = seen.deviation * float(np.mean(std)) / (level * (1 - level)) ** 0.5 if is_possible else np.inf
        found.append(_Convention(words, replace(usual, mean=mean, std=std, bgr=is_bgr), colour, contrast))
    return found
