"""Ops that move values and change none."""

import math
from itertools import accumulate, pairwise

import numpy as np

from resrun.errors import ModelError
from resrun.graph.ops import MAX_WINDOW, require
from resrun.graph.tensor_ops import Pad
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import FOLDING_BYTES, MOST_PIECES, Integers, Translator, checked_axis
from resrun.models.formats.onnx.values import Activation, Constant, Value
from resrun.system.counting import ceil_div

_FAR = 2**31 - 1  # exporters write "to the end" as this or more


@rule("Reshape")
def reshape(t: Translator, x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(t.integers(shape))]
    require(min(sizes, default=0) >= -1 and sizes.count(-1) < 2, f"{sizes} is not a shape")
    if -1 in sizes:
        sizes[sizes.index(-1)] = math.prod(x.shape) // (-math.prod(sizes) or 1)
    return t.reshape(x, sizes)


@rule("Flatten")
def flatten(t: Translator, x: Value, *, axis: int = 1) -> Value:
    require(abs(axis) <= len(x.shape), f"{x.shape} has no axis {axis}")
    return t.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(t: Translator, x: Value, axes: Integers | None = None) -> Value:
    gone = {checked_axis(axis, len(x.shape)) for axis in t.integers(axes or ())}
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if (axis not in gone if gone else size != 1)])


@rule("Unsqueeze")
def unsqueeze(t: Translator, x: Value, axes: Integers) -> Value:
    new, sizes = t.integers(axes), list(x.shape)
    for axis in sorted(checked_axis(axis, len(x.shape) + len(new)) for axis in new):
        sizes.insert(axis, 1)
    return t.reshape(x, sizes)


@rule("Transpose")
def transpose(t: Translator, x: Value, *, perm: list[int] | None = None) -> Value:
    return t.transpose(x, range(len(x.shape))[::-1] if perm is None else t.integers(perm))


@rule("Expand")
def expand(t: Translator, x: Value, shape: Integers) -> Value:
    return t.expand(x, t.integers(shape))


@rule("Tile")
def tile(t: Translator, x: Value, repeats: Integers) -> Value:
    counts = t.integers(repeats)
    require(len(counts) == len(x.shape), f"it needs a count for each axis of {x.shape}")
    for axis, count in enumerate(counts):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = t.expand(t.reshape(x, (*before, 1, size * math.prod(after))), (count, 1))
            x = t.reshape(copies, (*before, count * size, *after))
    return x


@rule("Slice")
def sliced(
    t: Translator,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts = t.integers(starts)
    chosen, strides = t.integers(axes or range(len(firsts))), t.integers(steps or [1] * len(firsts))
    for given, start, end, step in zip(chosen, firsts, t.integers(ends), strides, strict=True):
        axis = checked_axis(given, len(x.shape))
        start = 0 if step < 0 and start < -x.shape[axis] else start  # ONNX clamps here, where Python gives nothing
        x = t.slice(x, axis, start, None if end >= _FAR and step > 0 else end, max(-_FAR, min(step, _FAR)))
    return x


@rule("Split")
def split(
    t: Translator, x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis, count = checked_axis(axis, len(x.shape)), len(t.layer.outputs)
    size, even = x.shape[axis], ceil_div(x.shape[axis], count)
    sizes = t.integers(split) if split else [*[even] * (count - 1), size - even * (count - 1)]
    require(sum(sizes) == size and min(sizes) >= 0, f"parts of {tuple(sizes)} do not make up axis {axis} of {x.shape}")
    return [t.slice(x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@rule("Concat")
def concat(t: Translator, *parts: Value, axis: int = 1) -> Value:
    return t.concat(parts, checked_axis(axis, len(parts[0].shape)))


@rule("Gather")
def gather(t: Translator, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, len(x.shape))
    if math.prod(indices.shape) == 1 and isinstance(x, Activation):  # a last row stays the last in a larger image
        (index,) = t.integers(indices)
        require(-x.shape[axis] <= index < x.shape[axis], f"index {index} is outside axis {axis} of {x.shape}")
        taken = t.slice(x, axis, index, index + 1 or None)
    else:
        taken = t.take(x, axis, t.array(indices).ravel())
    return t.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@rule("Pad")
def pad(
    t: Translator,
    x: Value,
    pads: Integers = (),
    value: Value | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
    paddings: Integers = (),
) -> Value:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ModelError(f"there is no mode {mode!r}")
    counts, rank = t.integers(pads or paddings), len(x.shape)
    chosen = [checked_axis(axis, rank) for axis in t.integers(axes or range(rank))]
    require(len(counts) == 2 * len(chosen), f"it needs two counts for each of {len(chosen)} axes")
    require(max(counts, default=0) <= MAX_WINDOW, f"it may add at most {MAX_WINDOW} values to a side")
    sides = dict(zip(chosen, zip(counts, counts[len(chosen) :], strict=False), strict=True))
    before, after = (tuple(max(0, sides.get(axis, (0, 0))[end]) for axis in range(rank)) for end in (0, 1))
    filler = value if isinstance(value, Activation | Constant) else Constant.of(float(value or 0))
    if mode == "constant" and (number := t.scalar(filler)) is not None:
        return _cropped(t, t.emit(Pad(before, after, number), x=x) if any(before + after) else x, sides)
    x = x if mode == "constant" else _cropped(t, x, sides)  # the other modes copy from what is left
    for axis, added in enumerate(zip(before, after, strict=True)):
        if any(added):
            x = _pad_axis(t, x, axis, added, mode, filler)
    return _cropped(t, x, sides) if mode == "constant" else x


def _cropped(t: Translator, x: Value, sides: dict[int, tuple[int, int]]) -> Value:
    """Crop `x` wherever its padding is negative."""
    for axis, (first, last) in sides.items():
        x = t.slice(x, axis, max(0, -first), last if last < 0 else None)
    return x


def _pad_axis(t: Translator, x: Value, axis: int, sides: tuple[int, int], mode: str, filler: Value) -> Value:
    if mode == "constant":
        shapes = [(*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in sides]
        first, last = ([t.expand(filler, shape)] if all(shape) else [] for shape in shapes)
        return t.concat([*first, x, *last], axis)
    require(sum(sides) <= MOST_PIECES, f"in {mode} mode it may add at most {MOST_PIECES} values to an axis")
    size = x.shape[axis]
    t.allowance.spend(0, FOLDING_BYTES * size)
    sources = np.pad(np.arange(size), sides, mode).tolist()  # type: ignore[call-overload]
    # Each edge counts from the end that it copies, so that the layer works on larger images too.
    near, far = (-size, 0) if mode == "wrap" else (0, -size)
    first = [t.slice(x, axis, i + near, i + near + 1 or None) for i in sources[: sides[0]]]
    last = [t.slice(x, axis, i + far, i + far + 1 or None) for i in sources[sides[0] + size :]]
    return t.concat([*first, x, *last], axis)
