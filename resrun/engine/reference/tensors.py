"""The reference implementation of each op on tensors of any rank."""

import math

import numpy as np

from resrun.engine.reference.interpreter import Exact, defines
from resrun.graph import tensor_ops as ops


@defines
def unary(op: ops.Unary, x: Exact) -> Exact:
    match op.function:
        case "linear":
            return op.alpha * x + op.beta
        case "power":
            return np.asarray(x**op.alpha)
        case "sigmoid":
            return np.asarray(1 / (1 + np.exp(-x)))
        case "silu":
            return np.asarray(x / (1 + np.exp(-x)))
        case "erf":
            return np.asarray(np.vectorize(math.erf, [np.float64])(x))
        case "gelu":
            return x * (1 + unary(ops.Unary("erf"), x / math.sqrt(2))) / 2
        case "hardsigmoid":
            return np.clip(x / 6 + 0.5, 0, 1)
        case "hardswish":
            return x * np.clip(x / 6 + 0.5, 0, 1)
        case "leaky_relu":
            return np.where(x < 0, op.alpha * x, x)
        case "clip":
            return np.clip(x, op.alpha, op.beta)
        case "round":
            return np.asarray(np.clip(np.rint(x / op.alpha), op.beta, op.beta + 255) * op.alpha)
        case "step":
            return np.asarray(x > op.alpha, np.float64)
    return np.asarray(getattr(np, op.function)(x))


@defines
def binary(op: ops.Binary, x: Exact, other: Exact) -> Exact:
    return np.asarray(getattr(np, op.function)(x, other))


@defines
def reduce(op: ops.Reduce, x: Exact) -> Exact:
    return np.asarray(getattr(np, op.function)(x, tuple(set(op.axes)), keepdims=True))


@defines
def reshape(op: ops.Reshape, x: Exact) -> Exact:
    return x.reshape(op.shapes(x.shape)[0])


@defines
def transpose(op: ops.Transpose, x: Exact) -> Exact:
    return x.transpose(op.order)


@defines
def expand(op: ops.Expand, x: Exact) -> Exact:
    return x * np.ones(op.sizes)


@defines
def sliced(op: ops.Slice, x: Exact) -> Exact:
    return x.take(op.indices(x.shape), op.axis)


@defines
def take(op: ops.Take, x: Exact) -> Exact:
    return x.take(op.indices, op.axis)


@defines
def concat(op: ops.Concat, **pieces: Exact) -> Exact:
    return np.concatenate([pieces[role] for role in op.roles(len(pieces))], op.axis)


@defines
def pad(op: ops.Pad, x: Exact) -> Exact:
    return np.pad(x, list(zip(op.before, op.after, strict=True)), constant_values=op.value) if x.ndim else x
