"""Class activation maps (Zhou et al., 2016).

Where the classifier reads an average over the last feature map, a class's logit is the average of that map weighted by
the class's row, plus a bias. Leaving out the average shows what each place adds to the logit.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.engine.backend import Array
from resrun.engine.plan import FLOAT_BYTES
from resrun.graph.graph import Graph
from resrun.graph.head import Head
from resrun.graph.ops import Shape

LONGEST_SIDE = 16  # a larger map is averaged down to this


class NoMaps(Exception):
    """Class activation maps cannot be made. The message is shown on the page."""


@dataclass(frozen=True)
class MapSource:
    features: str  # the value that is pooled ...
    shape: Shape  # ... and its (C, H, W)
    weight: str | None  # None where the pooled channels are themselves the logits, as in SqueezeNet

    @property
    def feature_bytes(self) -> int:
        return FLOAT_BYTES * math.prod(self.shape)


def map_source(graph: Graph, image: Shape) -> MapSource:
    if not (found := Head(graph).pooled) or found.neck:
        raise NoMaps("this network does not end in global average pooling and one dense layer")
    (features, _, weight), shapes = found, graph.shapes_for(image)
    pooled, read = shapes[features], shapes[weight or graph.outputs[0]][1]
    if pooled[:2] != (1, read):
        raise NoMaps("this network's classifier reads more than one pooled feature map")
    if pooled[2:] == (1, 1):
        raise NoMaps("at this image size, the network's last feature map is a single pixel")
    return MapSource(features, pooled[1:], weight)


def class_rows(weight: Array | None, channels: int, classes: Collection[int], binary: bool = False) -> dict[int, Array]:
    """Copies of the classifier's rows for `classes`. A binary model's one row is negated for class 0."""
    if binary:
        return {k: (2 * k - 1) * class_rows(weight, channels, [0])[0] for k in classes}
    return {k: np.eye(1, channels, k, np.float32)[0] if weight is None else weight[k].flatten() for k in classes}


def activation_maps(features: Array, rows: Sequence[Array]) -> NDArray[np.uint8]:
    """Features (C, H, W) and K classifier rows -> K heat maps, scaled so that the first spans 0 to 255.

    The others share that scale. Scaled alone, a class with no evidence anywhere would light up the background.
    """
    size = min(features.shape[2], LONGEST_SIDE), min(features.shape[1], LONGEST_SIDE)
    full = (Image.fromarray(np.einsum("chw,c->hw", features, row)) for row in rows)
    maps = np.nan_to_num([np.asarray(each.resize(size, Image.Resampling.BOX)) for each in full]).astype(np.float64)
    return np.asarray(np.round(255 * (maps - maps[0].min()) / (np.ptp(maps[0]) or 1)).clip(0, 255), np.uint8)
