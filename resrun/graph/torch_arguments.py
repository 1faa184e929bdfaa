"""PyTorch's arguments for a layer, as an op."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from resrun.errors import ShapeError, checked_count, checked_number
from resrun.graph.layer_ops import GroupNorm, LayerNorm
from resrun.graph.ops import AvgPool, BatchNorm, Conv, ConvTranspose, MaxPool, Pair, Shape, Window, require
from resrun.graph.tensor_ops import ACTIVATIONS, Unary

Size = int | Sequence[int]  # one number for both axes, or (height, width)

RELU6 = ACTIVATIONS["relu6"]


def pair(name: str, size: object) -> Pair:
    sizes: list[Any] = list(size) if isinstance(size, Sequence) else [size]
    if len(sizes) not in (1, 2) or not all(isinstance(each, Integral) for each in sizes):
        raise ShapeError(f"{name} must be an integer or a pair of integers, not {size!r}")
    return int(sizes[0]), int(sizes[-1])


def _window(kernel_size: Size, stride: Size, padding: Size, dilation: Size, ceil: bool = False) -> Window:
    down, across = pair("padding", padding)
    sides = down, across, down, across
    return Window(
        pair("kernel_size", kernel_size), pair("stride", stride), sides, pair("dilation", dilation), ceil=ceil
    )


def conv(kernel_size: Size, stride: Size, padding: Size | str, dilation: Size, groups: int) -> Conv:
    window = _window(kernel_size, stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding != "valid":
        require(padding == "same", f"padding must be 'same', 'valid' or in pixels, not {padding!r}")
        require(window.stride == (1, 1), "padding='same' needs a stride of 1")
        down, across = window.reach(0) - 1, window.reach(1) - 1
        sides = down // 2, across // 2, down - down // 2, across - across // 2
        window = Window(window.kernel, window.stride, sides, window.dilation)
    return Conv(window, checked_count("groups", groups))


def conv_transpose(
    kernel_size: Size, stride: Size, padding: Size, output_padding: Size, groups: int, dilation: Size
) -> ConvTranspose:
    window, extra = _window(kernel_size, stride, padding, dilation), pair("output_padding", output_padding)
    require(
        all(0 <= extra[axis] < max(window.stride[axis], window.dilation[axis]) for axis in (0, 1)),
        f"output_padding {extra} must be from 0 up, and smaller than the stride or the dilation",
    )
    return ConvTranspose(window, checked_count("groups", groups), extra)


def _pool_window(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool) -> Window:
    window = _window(kernel_size, kernel_size if stride is None else stride, padding, dilation, bool(ceil_mode))
    require(
        all(2 * window.padding[axis] <= window.kernel[axis] for axis in (0, 1)),
        f"the padding, {window.padding[:2]}, must be at most half the kernel, {window.kernel}",
    )
    return window


def max_pool(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool) -> MaxPool:
    return MaxPool(_pool_window(kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool(
    kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool, count_include_pad: bool
) -> AvgPool:
    return AvgPool(_pool_window(kernel_size, stride, padding, 1, ceil_mode), bool(count_include_pad))


def checked_eps(eps: float) -> float:
    require(checked_number("eps", eps, most=1) >= 1e-30, f"eps must be above 0, not {eps!r}")
    return float(eps)


def batch_norm(eps: float, momentum: float) -> BatchNorm:
    return BatchNorm(checked_eps(eps), checked_number("momentum", momentum, most=1))


def group_norm(num_groups: int, eps: float) -> GroupNorm:
    return GroupNorm(checked_count("num_groups", num_groups), checked_eps(eps))


def layer_norm(eps: float) -> LayerNorm:
    return LayerNorm(checked_eps(eps))


def normalized_shape(sizes: object) -> Shape:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    require(bool(listed), "normalized_shape must have at least one size")
    return tuple(checked_count("normalized_shape", size) for size in listed)


def leaky_relu(negative_slope: float) -> Unary:
    return Unary("leaky_relu", checked_number("negative_slope", negative_slope))
