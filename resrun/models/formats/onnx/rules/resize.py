"""Resize and Upsample, one axis at a time: each output is a weighted sum of a few inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError
from resrun.graph.ops import MAX_WINDOW, require
from resrun.graph.tensor_ops import Take
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import FOLDING_BYTES, MOST_PIECES, Translator, checked_axis
from resrun.models.formats.onnx.values import Constant, Value

Places = NDArray[Any]

FIRST_WITH_MODES = 11  # before this opset there is one way to map places, and no region
INDEX_BYTES = 1000  # that a plan holds for each index, at worst
NEAR = 1e-6  # a place this close to a tie is one: scales are rounded to float32

_NEAREST = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - NEAR),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + NEAR),
    "floor": lambda places: np.floor(places + NEAR),
    "ceil": lambda places: np.ceil(places - NEAR),
}
_REACH = {"linear": 1, "cubic": 2}


def _places(mapping: str, length: int, count: int, scale: float, start: float, end: float) -> Places:
    """The input coordinate of each output position, by ONNX's coordinate_transformation_mode."""
    y = np.arange(count, dtype=np.float64)
    centres = (y + 0.5) / scale - 0.5
    match mapping:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return centres + length / 2 * (1 - count / (scale * length))
        case "pytorch_half_pixel":
            return centres if count > 1 else y
        case "align_corners":
            return y * (length - 1) / max(1, count - 1)
        case "asymmetric":
            return y / scale
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "tf_crop_and_resize":
            return (start + (end - start) * (y / (count - 1) if count > 1 else y + 0.5)) * (length - 1)
    raise ModelError(f"there is no coordinate_transformation_mode {mapping!r}")


def _taps(t: Translator, places: Places, mode: str, squeeze: float, a: float) -> tuple[Places, Places]:
    """The input indices around each coordinate, and their weights. A `squeeze` below 1 widens it, to antialias."""
    reach = math.ceil(_REACH[mode] / squeeze)
    require(2 * reach <= MOST_PIECES, f"an output may be made of at most {MOST_PIECES} values along an axis")
    t.allowance.spend(0, 8 * FOLDING_BYTES * reach * len(places))
    indices = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(indices - places) * squeeze
    if mode == "linear":
        return indices, np.maximum(1 - d, 0)
    return indices, np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))


def _weighted_sum(t: Translator, x: Value, axis: int, indices: Places, weights: Places) -> Value:
    length, total = x.shape[axis], None
    for row, factors in zip(indices.clip(0, length - 1).astype(int).tolist(), weights, strict=True):
        if factors.any():
            t.allowance.spend(INDEX_BYTES * len(row))
            term = x if row == list(range(length)) else t.emit(Take(axis, length, tuple(row)), x=x)
            term = term if (factors == 1).all() else t.binary("multiply", term, _vector(t, factors, x, axis))
            total = t.binary("add", total, term) if total else term
    return total or Constant.of(0.0, (*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :]))


def _vector(t: Translator, values: Places, x: Value, axis: int) -> Value:
    return t.constant(values.astype(np.float32).reshape(-1, *[1] * (len(x.shape) - axis - 1)))


def _numbers(t: Translator, given: Value | list[float] | None) -> list[float]:
    return list(given or ()) if isinstance(given, list | None) else t.array(given).ravel().tolist()


def _targets(lengths: list[int], scales: list[float], sizes: list[float], policy: str) -> list[tuple[int, float]]:
    """The output size and the scale of each resized axis."""
    require(len(sizes or scales) == len(lengths), f"it needs a scale or a size for each of {len(lengths)} axes")
    require(all(0 < each < math.inf for each in sizes or scales), "scales and sizes must be above 0")
    if not sizes:
        return [(int(np.float32(scale) * np.float32(n)), scale) for scale, n in zip(scales, lengths, strict=True)]
    ratios = [size / length for size, length in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return list(zip(map(int, sizes), ratios, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"there is no keep_aspect_ratio_policy {policy!r}")
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * length + 0.5), scale) for length in lengths]


@rule("Resize", "Upsample", known=(1, 2))
def resize(
    t: Translator,
    x: Value,
    roi: Value | None = None,
    scales: Value | list[float] | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    mapping, mode = coordinate_transformation_mode, "linear" if mode == "bilinear" else mode
    if is_old := t.layer.op == "Upsample" or t.opset < FIRST_WITH_MODES:
        roi, scales, mapping = None, scales or roi, "asymmetric"
    if mode not in ("nearest", *_REACH) or nearest_mode not in _NEAREST:
        raise ModelError(f"there is no mode {mode if nearest_mode in _NEAREST else nearest_mode!r}")
    chosen = [checked_axis(axis, len(x.shape)) for axis in axes or range(len(x.shape))]
    lengths, crops = [x.shape[axis] for axis in chosen], mapping == "tf_crop_and_resize"
    targets = _targets(lengths, _numbers(t, scales), _numbers(t, sizes), keep_aspect_ratio_policy)
    region = (crops and _numbers(t, roi)) or [0.0] * len(chosen) + [1.0] * len(chosen)
    require(len(region) == 2 * len(chosen), "its region needs a start and an end for each axis")
    outside = []
    # Shrinking comes first, so that nothing on the way is larger than both ends.
    for place in sorted(range(len(chosen)), key=lambda place: targets[place][1]):
        axis, length, (count, scale), ends = chosen[place], lengths[place], targets[place], region[place :: len(chosen)]
        if (count, scale, ends) == (length, 1, [0, 1]):
            continue
        require(1 <= count <= MAX_WINDOW, f"a resized axis must have from 1 to {MAX_WINDOW} values, not {count}")
        places = _places(mapping, length, count, scale, *ends)
        if mode == "nearest":
            rounding = ("floor" if scale >= 1 else "ceil") if is_old else nearest_mode
            indices, weights = _NEAREST[rounding](places)[None], np.ones((1, count))
        else:
            indices, weights = _taps(t, places, mode, min(scale, 1) if antialias else 1, cubic_coeff_a)
            weights = weights * ((indices >= 0) & (indices < length)) if exclude_outside else weights
            weights = weights / np.where(total := weights.sum(0), total, 1)
        x = _weighted_sum(t, x, axis, indices, weights)
        outside.append((axis, crops & ((places < 0) | (places > length - 1))))
    for axis, mask in outside:
        if mask.any():
            kept = t.binary("multiply", x, _vector(t, ~mask, x, axis))
            x = t.binary("add", kept, _vector(t, mask * extrapolation_value, x, axis))
    return x
