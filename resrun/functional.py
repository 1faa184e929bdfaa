"""Single layers on NumPy arrays, with the argument names, order and layouts of torch.nn.functional.

Each `*_backward` takes the gradient of the result, then its forward function's arguments. Results are float32.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from resrun.engine.backend import Array
from resrun.engine.eager import EagerCall, run_once
from resrun.errors import ShapeError, UsageError
from resrun.graph import ops, torch_arguments
from resrun.graph.passes.single_op import GRADIENT, backward_graph, forward_graph
from resrun.graph.tensor_ops import Unary
from resrun.graph.torch_arguments import Size

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "batch_norm",
    "batch_norm_backward",
    "conv2d",
    "conv2d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "gelu",
    "gelu_backward",
    "group_norm",
    "group_norm_backward",
    "hardsigmoid",
    "hardsigmoid_backward",
    "hardswish",
    "hardswish_backward",
    "layer_norm",
    "layer_norm_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "linear",
    "linear_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "relu",
    "relu6",
    "relu6_backward",
    "relu_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "tanh",
    "tanh_backward",
]

_Gradients = tuple[Array, Array, Array]  # of x, weight and bias


def _floats(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{name} must be an array of real numbers: {error}") from None
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise UsageError(f"{name} must be an array of real numbers, not of {array.dtype}")
    return np.require(array, np.float32, ("C", "A"))


def _given(values: Mapping[str, ArrayLike | None]) -> dict[str, Array]:
    return {name: _floats(name, value) for name, value in values.items() if value is not None or name != "bias"}


def _run(name: str, op: ops.Op, arrays: dict[str, Array], training: bool = False) -> list[Array]:
    """The op's results or, if `arrays` holds a gradient, the gradients of its inputs."""
    unbatched = isinstance(op, ops.Conv | ops.ConvTranspose | ops.Pool) and arrays["x"].ndim == 3
    if unbatched:
        arrays |= {role: arrays[role][None] for role in ("x", GRADIENT) if role in arrays}
    build = partial(backward_graph if GRADIENT in arrays else forward_graph, name, op, training)
    first, *others = run_once(EagerCall((name, op, training), build), arrays)
    return [first[0] if unbatched else first, *others]


def _forward(name: str, op: ops.Op, **values: ArrayLike | None) -> Array:
    return _run(name, op, _given(values))[0]


def _backward(name: str, op: ops.Op, grad_output: ArrayLike, **values: ArrayLike | None) -> list[Array]:
    return _run(name, op, _given({**values, GRADIENT: grad_output}))


def _kernel_size(name: str, weight: Array) -> Size:
    if weight.ndim != 4:
        raise ShapeError(f"{name} got weight {weight.shape}: the weight must have 4 axes")
    return weight.shape[2:]


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """x is (N, in, H, W), and weight (out, in / groups, height, width)."""
    weight = _floats("weight", weight)
    op = torch_arguments.conv(_kernel_size("conv2d", weight), stride, padding, dilation, groups)
    return _forward("conv2d", op, x=x, weight=weight, bias=bias)


def conv2d_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> _Gradients:
    """The gradients of x, weight and bias. The last does not depend on the bias, and is given without one too."""
    weight = _floats("weight", weight)
    op = torch_arguments.conv(_kernel_size("conv2d", weight), stride, padding, dilation, groups)
    dx, dweight, dbias = _backward("conv2d", op, grad_output, x=x, weight=weight, bias=bias)
    return dx, dweight, dbias


def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """x is (N, in, H, W), and weight (in, out / groups, height, width)."""
    weight = _floats("weight", weight)
    kernel_size = _kernel_size("conv_transpose2d", weight)
    op = torch_arguments.conv_transpose(kernel_size, stride, padding, output_padding, groups, dilation)
    return _forward("conv_transpose2d", op, x=x, weight=weight, bias=bias)


def conv_transpose2d_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> _Gradients:
    """The gradients of x, weight and bias."""
    weight = _floats("weight", weight)
    kernel_size = _kernel_size("conv_transpose2d", weight)
    op = torch_arguments.conv_transpose(kernel_size, stride, padding, output_padding, groups, dilation)
    dx, dweight, dbias = _backward("conv_transpose2d", op, grad_output, x=x, weight=weight, bias=bias)
    return dx, dweight, dbias


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """x is (..., in), and weight (out, in)."""
    return _forward("linear", ops.Dense(), x=x, weight=weight, bias=bias)


def linear_backward(
    grad_output: ArrayLike, x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None
) -> _Gradients:
    """The gradients of x, weight and bias."""
    dx, dweight, dbias = _backward("linear", ops.Dense(), grad_output, x=x, weight=weight, bias=bias)
    return dx, dweight, dbias


def max_pool2d(
    x: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Array:
    return _forward("max_pool2d", torch_arguments.max_pool(kernel_size, stride, padding, dilation, ceil_mode), x=x)


def max_pool2d_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Array:
    """The gradient of x. The first of equal maxima takes it."""
    op = torch_arguments.max_pool(kernel_size, stride, padding, dilation, ceil_mode)
    return _backward("max_pool2d", op, grad_output, x=x)[0]


def avg_pool2d(
    x: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    op = torch_arguments.avg_pool(kernel_size, stride, padding, ceil_mode, count_include_pad)
    return _forward("avg_pool2d", op, x=x)


def avg_pool2d_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The gradient of x."""
    op = torch_arguments.avg_pool(kernel_size, stride, padding, ceil_mode, count_include_pad)
    return _backward("avg_pool2d", op, grad_output, x=x)[0]


def _even_pool(x: Array, output_size: Size) -> ops.AvgPool:
    size = torch_arguments.pair("output_size", output_size)
    if x.ndim < 3 or min(size) < 1 or x.shape[-2] % size[0] or x.shape[-1] % size[1]:
        raise ShapeError(f"adaptive_avg_pool2d got x {x.shape}: its height and width must be multiples of {size}")
    return torch_arguments.avg_pool((x.shape[-2] // size[0], x.shape[-1] // size[1]), None, 0, False, True)


def adaptive_avg_pool2d(x: ArrayLike, output_size: Size) -> Array:
    """`output_size` must divide the input's."""
    x = _floats("x", x)
    return _forward("adaptive_avg_pool2d", _even_pool(x, output_size), x=x)


def adaptive_avg_pool2d_backward(grad_output: ArrayLike, x: ArrayLike, output_size: Size) -> Array:
    """The gradient of x."""
    x = _floats("x", x)
    return _backward("adaptive_avg_pool2d", _even_pool(x, output_size), grad_output, x=x)[0]


def relu(x: ArrayLike) -> Array:
    return _forward("relu", ops.Relu(), x=x)


def relu_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("relu", ops.Relu(), grad_output, x=x)[0]


def relu6(x: ArrayLike) -> Array:
    return _forward("relu6", torch_arguments.RELU6, x=x)


def relu6_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("relu6", torch_arguments.RELU6, grad_output, x=x)[0]


def silu(x: ArrayLike) -> Array:
    return _forward("silu", Unary("silu"), x=x)


def silu_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("silu", Unary("silu"), grad_output, x=x)[0]


def gelu(x: ArrayLike) -> Array:
    return _forward("gelu", Unary("gelu"), x=x)


def gelu_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("gelu", Unary("gelu"), grad_output, x=x)[0]


def sigmoid(x: ArrayLike) -> Array:
    return _forward("sigmoid", Unary("sigmoid"), x=x)


def sigmoid_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("sigmoid", Unary("sigmoid"), grad_output, x=x)[0]


def tanh(x: ArrayLike) -> Array:
    return _forward("tanh", Unary("tanh"), x=x)


def tanh_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("tanh", Unary("tanh"), grad_output, x=x)[0]


def hardsigmoid(x: ArrayLike) -> Array:
    return _forward("hardsigmoid", Unary("hardsigmoid"), x=x)


def hardsigmoid_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("hardsigmoid", Unary("hardsigmoid"), grad_output, x=x)[0]


def hardswish(x: ArrayLike) -> Array:
    return _forward("hardswish", Unary("hardswish"), x=x)


def hardswish_backward(grad_output: ArrayLike, x: ArrayLike) -> Array:
    """The gradient of x."""
    return _backward("hardswish", Unary("hardswish"), grad_output, x=x)[0]


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Array:
    return _forward("leaky_relu", torch_arguments.leaky_relu(negative_slope), x=x)


def leaky_relu_backward(grad_output: ArrayLike, x: ArrayLike, negative_slope: float = 0.01) -> Array:
    """The gradient of x."""
    return _backward("leaky_relu", torch_arguments.leaky_relu(negative_slope), grad_output, x=x)[0]


def _group_norm_arrays(x: ArrayLike, weight: ArrayLike | None, bias: ArrayLike | None) -> dict[str, Array]:
    x = _floats("x", x)
    if x.ndim < 2:
        raise ShapeError(f"group_norm got x {x.shape}: it must be (N, C, ...)")
    ones = np.ones(x.shape[1])
    return _given({"x": x, "weight": ones if weight is None else weight, "bias": 0 * ones if bias is None else bias})


def group_norm(
    x: ArrayLike, num_groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Array:
    return _forward("group_norm", torch_arguments.group_norm(num_groups, eps), **_group_norm_arrays(x, weight, bias))


def group_norm_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> _Gradients:
    """The gradients of x, weight and bias."""
    op = torch_arguments.group_norm(num_groups, eps)
    dx, dweight, dbias = _backward("group_norm", op, grad_output, **_group_norm_arrays(x, weight, bias))
    return dx, dweight, dbias


def _layer_norm_arrays(
    x: Array, shape: ops.Shape, weight: ArrayLike | None, bias: ArrayLike | None
) -> dict[str, Array]:
    """x as rows of the values that are normalised together, and the weight and bias as vectors."""
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"layer_norm got x {x.shape}: its last axes must be normalized_shape, {shape}")
    arrays: dict[str, Array] = {"x": x.reshape(-1, math.prod(shape))}
    for role, given, neutral in ("weight", weight, 1), ("bias", bias, 0):
        values = _floats(role, np.full(shape, neutral) if given is None else given)
        if values.shape != shape:
            raise ShapeError(f"layer_norm got {role} {values.shape}: its shape must be normalized_shape, {shape}")
        arrays[role] = values.ravel()
    return arrays


def layer_norm(
    x: ArrayLike,
    normalized_shape: Size,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalises over the last axes of x, which `normalized_shape` lists."""
    x, shape = _floats("x", x), torch_arguments.normalized_shape(normalized_shape)
    arrays = _layer_norm_arrays(x, shape, weight, bias)
    return _forward("layer_norm", torch_arguments.layer_norm(eps), **arrays).reshape(x.shape)


def layer_norm_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    normalized_shape: Size,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> _Gradients:
    """The gradients of x, weight and bias."""
    x, dy, shape = _floats("x", x), _floats(GRADIENT, grad_output), torch_arguments.normalized_shape(normalized_shape)
    arrays, op = _layer_norm_arrays(x, shape, weight, bias), torch_arguments.layer_norm(eps)
    if dy.shape != x.shape:
        raise ShapeError(f"layer_norm_backward got {GRADIENT} {dy.shape}: it must have the result's shape, {x.shape}")
    dx, dweight, dbias = _backward("layer_norm", op, dy.reshape(arrays["x"].shape), **arrays)
    return dx.reshape(x.shape), dweight.reshape(shape), dbias.reshape(shape)


def _batch_norm_arrays(x: ArrayLike, training: bool, **vectors: ArrayLike | None) -> dict[str, Array]:
    x = _floats("x", x)
    if x.ndim < 2 or (training and x.size == x.shape[1]):
        raise ShapeError(f"batch_norm got x {x.shape}: it must be (N, C, ...), with several values a channel to train")
    if not training and (vectors["mean"] is None or vectors["variance"] is None):
        raise UsageError("batch_norm needs running_mean and running_var, unless training=True")
    neutral = {role: np.full(x.shape[1], role in ("weight", "variance")) for role in vectors}
    return _given({"x": x} | {role: neutral[role] if value is None else value for role, value in vectors.items()})


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """With `training`, normalises by the batch's statistics, and moves the running ones towards them in place."""
    op = torch_arguments.batch_norm(eps, momentum)
    arrays = _batch_norm_arrays(x, training, weight=weight, bias=bias, mean=running_mean, variance=running_var)
    for running in (running_mean, running_var) if training else ():
        writable = isinstance(running, np.ndarray) and running.flags.writeable and running.dtype.kind == "f"
        if not (writable or running is None):
            raise UsageError("with training=True the running statistics change, so they must be float NumPy arrays")
    y, *statistics = _run("batch_norm", op, arrays, bool(training))
    count = y.size // y.shape[1]
    for running, batch, unbiased in zip((running_mean, running_var), statistics, (0, 1), strict=False):
        if isinstance(running, np.ndarray):
            running += op.momentum * (batch * (count / (count - unbiased)) - running)
    return y


def batch_norm_backward(
    grad_output: ArrayLike,
    x: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> _Gradients:
    """The gradients of x, weight and bias. It leaves the running statistics alone."""
    arrays = _batch_norm_arrays(x, training, weight=weight, bias=bias, mean=running_mean, variance=running_var)
    arrays[GRADIENT] = _floats(GRADIENT, grad_output)
    dx, dweight, dbias = _run("batch_norm", torch_arguments.batch_norm(eps, momentum), arrays, bool(training))
    return dx, dweight, dbias
