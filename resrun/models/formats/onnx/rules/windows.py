"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from resrun.errors import ModelError
from resrun.graph.ops import AvgPool, Conv, ConvTranspose, Dense, MaxPool, Shape, Window, require
from resrun.models.formats.onnx.rules.reductions import reduced
from resrun.models.formats.onnx.rules.table import rule
from resrun.models.formats.onnx.translator import Translator
from resrun.models.formats.onnx.values import Activation, Constant, Value

Sizes = Sequence[int] | None

_SAME: dict[str, Literal["upper", "lower"]] = {"SAME_UPPER": "upper", "SAME_LOWER": "lower"}


def _window(kernel: Sequence[int], strides: Sizes, pads: Sizes, dilations: Sizes, auto_pad: str) -> Window:
    if auto_pad not in ("", "NOTSET", "VALID", *_SAME):
        raise ModelError(f"there is no auto_pad {auto_pad!r}")
    padding = pads if pads and auto_pad in ("", "NOTSET") else (0, 0, 0, 0)
    sizes: list[Any] = [tuple(part) for part in (kernel, strides or (1, 1), padding, dilations or (1, 1))]
    return Window(sizes[0], sizes[1], sizes[2], sizes[3], _SAME.get(auto_pad))


def conv_window(
    weight: Value,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Window:
    if len(weight.shape) != 4:
        raise ModelError(
            f"its weight has shape {weight.shape}, and resrun has only 2-D convolutions, and plain 1-D ones"
        )
    return _window(kernel_shape or weight.shape[2:], strides, pads, dilations, auto_pad)


@rule("Conv")
def conv(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    if len(x.shape) == len(weight.shape) == 3:  # as in ECA: it is a picture of one row
        (before, after), row = pads or (0, 0), [t.reshape(v, (*v.shape[:2], 1, v.shape[2])) for v in (x, weight)]
        geometry = (1, *(strides or [1])), (0, before, 0, after), (1, *(dilations or [1]))
        y = t.emit(Conv(_window(row[1].shape[2:], *geometry, auto_pad), group), x=row[0], weight=row[1], bias=bias)
        return t.reshape(y, (*y.shape[:2], y.shape[3]))
    window = conv_window(weight, auto_pad, dilations, kernel_shape, pads, strides)
    features = x.unshaped if isinstance(x, Activation) and x.shape[2:] == (1, 1) else None
    if features and features.shape == x.shape[:2] and (group, window.kernel) == (1, (1, 1)) and not any(window.padding):
        y = t.emit(Dense(), x=features, weight=t.reshape(weight, weight.shape[:2]), bias=bias)  # a head, after pooling
        return t.reshape(y, (*y.shape, 1, 1))
    if isinstance(weight, Constant) and weight.stored and (*weight.stored.shape, 1, 1) == weight.shape and group == 1:
        weight = weight.reshaped(weight.stored.shape)  # a linear layer's matrix, as `export` writes it
    return t.emit(Conv(window, group), x=x, weight=weight, bias=bias)


@rule("ConvTranspose")
def conv_transpose(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sequence[int] = (0, 0),
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    window = conv_window(weight, auto_pad, dilations, kernel_shape, pads, strides)
    require(len(x.shape) == 4, f"the input must be (N, C, H, W), not {x.shape}")
    extra = t.integers(output_padding)
    if output_shape or window.same:
        wanted = t.integers(output_shape or [x.shape[2 + axis] * window.stride[axis] for axis in (0, 1)])[-2:]
        spare = [(x.shape[2 + a] - 1) * window.stride[a] + window.reach(a) + extra[a] - wanted[a] for a in (0, 1)]
        down, across = (max(0, total) for total in spare)
        top, left = ((total + (window.same != "upper")) // 2 for total in (down, across))
        extra = tuple(more - min(0, total) for more, total in zip(extra, spare, strict=True))
        window = replace(window, padding=(top, left, down - top, across - left), same=None)
    rows, columns = extra
    return t.emit(ConvTranspose(window, group, (rows, columns)), x=x, weight=weight, bias=bias)


def _covers(window: Window, x: Shape) -> bool:
    """Whether one window holds the whole image. In ceil mode it may hang over the edges."""
    is_larger = all(reach >= size for reach, size in zip(window.kernel, x[2:], strict=True))
    return is_larger and window.dilation == (1, 1) and window.output_size(x) == (1, 1)


@rule("MaxPool", "AveragePool")
def pool(
    t: Translator,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Value:
    rank, others = len(kernel_shape), x.shape[3:]
    require(len(x.shape) == 2 + rank, f"a window of {rank} axes does not fit {x.shape}")
    if rank != 2:  # PyTorch writes LocalResponseNorm as a 3-D pool that slides along one axis
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        if {*kernel_shape[1:], *strides[1:]} - {1} or any([*pads[1:rank], *pads[rank + 1 :]]):
            raise ModelError(f"its window is {tuple(kernel_shape)}, and resrun has no 3-D pooling")
        kernel_shape, strides, dilations = ((sizes[0], 1) for sizes in (kernel_shape, strides, dilations))
        x, pads = t.reshape(x, (*x.shape[:3], math.prod(others))), (pads[0], 0, pads[rank], 0)
    window = _window(kernel_shape, strides, pads, dilations, auto_pad)
    window = replace(window, ceil=bool(ceil_mode) and auto_pad in ("", "NOTSET"))
    is_average, is_bare = t.layer.op == "AveragePool", not any(window.sides(x.shape))
    if is_bare and window.kernel == window.stride == (1, 1):
        y = x
    elif is_average and is_bare and t.fixed and _covers(window, x.shape):
        y = reduced(t, "mean", x, (2, 3))  # how old exporters, and transformers' EfficientNet, write a global pool
    else:
        y = t.emit(AvgPool(window, bool(count_include_pad)) if is_average else MaxPool(window), x=x)
    return y if rank == 2 else t.reshape(y, (*y.shape[:3], *others))
