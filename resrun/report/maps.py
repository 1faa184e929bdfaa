"""Class activation maps (Zhou et al., 2016).

Where the classifier reads an average over the last feature map, a class's logit is the average of that map weighted by
the class's row, plus a bias. Leaving out the average shows what each place adds to the logit.

If layers come between the average and the classifier, the row is their gradient too, as in Grad-CAM (Selvaraju et al.,
2017). A LayerNorm's deviation counts as a constant: its gradient would subtract the very features that gave the class.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from resrun.engine.backend import Array
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.reference.interpreter import Exact, compute
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.layer_ops import LayerNorm
from resrun.graph.ops import Product, Shape

LONGEST_SIDE = 16  # a larger map is averaged down to this
_STEP = 1e-6  # of a central difference


class NoMaps(Exception):
    """Class activation maps cannot be made. The message is shown on the page."""


@dataclass(frozen=True)
class MapSource:
    features: str  # the value that is pooled ...
    shape: Shape  # ... and its (C, H, W)
    weight: str | None  # None where the pooled channels are themselves the logits, as in SqueezeNet
    neck: tuple[Node, ...]  # the layers between the pool and the classifier
    width: int  # of the classifier's rows

    @property
    def feature_bytes(self) -> int:
        return FLOAT_BYTES * math.prod(self.shape)


def map_source(graph: Graph, image: Shape) -> MapSource:
    if not (found := Head(graph).pooled) or (found.neck and not found.weight):
        raise NoMaps("this network does not end in global average pooling and a dense layer")
    (features, neck, weight), shapes = found, graph.shapes_for(image)
    pooled, read = shapes[features], shapes[weight or graph.outputs[0]][1]
    widths = [pooled[1], *(math.prod(shapes[node.output]) for node in neck)]
    sizes = (math.prod(shapes[node.inputs["weight"]]) if isinstance(node.op, Product) else 0 for node in neck)
    are_matrices = all(size in (0, a * b) for size, a, b in zip(sizes, widths, widths[1:], strict=False))
    if (pooled[0], widths[-1]) != (1, read) or not are_matrices:
        raise NoMaps("this network's classifier reads more than one pooled feature map")
    if pooled[2:] == (1, 1):
        raise NoMaps("at this image size, the network's last feature map is a single pixel")
    return MapSource(features, pooled[1:], weight, neck, read)


def class_rows(weight: Array | None, channels: int, classes: Collection[int], binary: bool = False) -> dict[int, Array]:
    """Copies of the classifier's rows for `classes`. A binary model's one row is negated for class 0."""
    if binary:
        return {k: (2 * k - 1) * class_rows(weight, channels, [0])[0] for k in classes}
    return {k: np.eye(1, channels, k, np.float32)[0] if weight is None else weight[k].flatten() for k in classes}


def before_neck(rows: Array, neck: Sequence[Node], weights: Mapping[str, Exact], pooled: Exact) -> Array:
    """The classifier's rows, (K, width), as weights for the channels of the pooled features, (K, C) or (1, C).

    It works in float64, so that a map's bytes do not depend on which images share a batch.
    """
    inputs, slopes = [pooled], rows.astype(np.float64)
    for node in neck[:-1]:
        inputs.append(_output(node, weights, inputs[-1]))
    for node, x in reversed(list(zip(neck, inputs, strict=False))):
        if isinstance(node.op, Product):
            slopes = slopes @ weights[node.inputs["weight"]].reshape(slopes.shape[1], -1)
        elif isinstance(node.op, LayerNorm):
            slopes = slopes * weights[node.inputs["weight"]] / np.sqrt(x.var(1, keepdims=True) + node.op.eps)
            slopes = slopes - slopes.mean(1, keepdims=True)
        else:  # BatchNorm or an activation, which acts on each channel alone
            above, below = (_output(node, weights, x + step) for step in (_STEP, -_STEP))
            slopes = slopes * (above - below) / (2 * _STEP)
    return slopes.astype(np.float32)


def _output(node: Node, weights: Mapping[str, Exact], x: Exact) -> Exact:
    if not isinstance(node.op, Product):
        return compute(node, {**weights, node.inputs["x"]: x})[node.output]
    weight, bias = weights[node.inputs["weight"]], weights[node.inputs["bias"]] if "bias" in node.inputs else 0
    return x @ weight.reshape(len(weight), -1).T + bias


def activation_maps(features: Array, rows: Sequence[Array]) -> NDArray[np.uint8]:
    """Features (C, H, W) and K classifier rows -> K heat maps, scaled so that the first spans 0 to 255.

    The others share that scale. Scaled alone, a class with no evidence anywhere would light up the background.
    """
    size = min(features.shape[2], LONGEST_SIDE), min(features.shape[1], LONGEST_SIDE)
    each = [np.einsum("chw,c->hw", features, row) for row in rows]
    if size[::-1] != features.shape[1:]:
        each = [np.asarray(Image.fromarray(full).resize(size, Image.Resampling.BOX)) for full in each]
    maps = np.array(each, np.float64)
    maps[~np.isfinite(maps)] = 0
    return np.asarray(np.round(255 * (maps - maps[0].min()) / (np.ptp(maps[0]) or 1)).clip(0, 255), np.uint8)
