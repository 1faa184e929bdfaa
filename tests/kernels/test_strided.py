"""Tensor ops on operands of every layout: parameters, channels-last images, and views of both."""

import random

import numpy as np
import pytest

from resrun.engine.reference import interpret
from resrun.graph import tensor_ops as ops
from resrun.graph.graph import Builder
from resrun.graph.ops import Affine
from resrun.graph.tensor_ops import Unary
from tests.graphs import assert_close, assert_matches_reference, run_guarded, single


def add_random_op(b, rng, x, shape):
    name, axes = f"n{len(b.nodes)}", range(len(shape))
    axis = rng.choice(axes)
    match rng.randrange(9):
        case 0:
            return b.add(name, ops.Transpose(tuple(rng.sample(axes, len(shape)))), x=x)
        case 1:
            split = rng.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
            finer = (*shape[:axis], split, -1, *shape[axis + 1 :])
            return b.add(
                name, ops.Reshape(finer if len(finer) <= 6 and rng.random() < 0.6 else (*shape[:axis], -1)), x=x
            )
        case 2:
            return b.add(name, ops.Slice(axis, rng.randrange(shape[axis]), None, rng.choice([1, 2, -1, -3])), x=x)
        case 3:
            return b.add(name, ops.Expand(tuple(3 if size == 1 else 1 for size in shape)), x=x)
        case 4:
            other = b.parameter(f"{name}.other", *(rng.choice([1, size]) for size in shape[axis:]))
            first, second = rng.sample([x, other], 2)
            return b.add(
                name, ops.Binary(rng.choice(["add", "subtract", "multiply", "maximum"])), x=first, other=second
            )
        case 5:
            chosen = tuple(rng.sample(axes, rng.randint(0, min(3, len(shape)))))
            return b.add(name, ops.Reduce(rng.choice(ops.REDUCTIONS), chosen), x=x)
        case 6:
            other = b.parameter(f"{name}.other", *shape[:axis], rng.randint(1, 3), *shape[axis + 1 :])
            return b.add(name, ops.Concat(axis), x0=x, x1=other, x2=x)
        case 7:
            before, after = (tuple(rng.choice([0, 0, 1, 2]) for _ in axes) for _ in range(2))
            return b.add(name, ops.Pad(before, after, 1.5), x=x)
    return b.add(name, Affine(activation="relu") if len(shape) in (2, 4) else ops.Unary("linear", 2, 1), x=x)


@pytest.mark.parametrize("seed", range(80))
def test_any_chain_of_ops(isa, seed):
    rng, b = random.Random(seed), Builder()
    shape = [rng.choice([1, 2, 3, 4, 9]) for _ in range(rng.choice([1, 2, 3, 4, 4, 4, 5]))]
    shape[rng.randrange(len(shape))] = rng.choice([1, 16, 17, 130, 150])
    values = ["x"]
    for _ in range(4):
        x = rng.choice(values[-2:])
        values.append(add_random_op(b, rng, x, b.finish(x).shapes({"x": tuple(shape)})[x]))
    outputs = dict.fromkeys([*values[-2:], rng.choice(values)])
    assert_matches_reference(b.finish(*outputs), isa, 1 + seed % 3, seed, x=tuple(shape))


@pytest.mark.parametrize(
    "op",
    [
        *(ops.Unary(f, 0.7, 1.2) for f in ops.UNARY),
        *(ops.Unary("power", p) for p in (2, 0.5, -1)),
        *map(ops.Binary, ops.BINARY),
    ],
    ids=str,
)
def test_every_function_with_nan_and_infinity(isa, op):
    x = np.float32([*np.linspace(-3.05, 3, 37), 0, 80, -80, np.inf, np.nan])
    weights = {"other": np.roll(x, 7)} if isinstance(op, ops.Binary) else {}
    graph = single(op, **{role: value.shape for role, value in weights.items()})
    (expected,) = interpret(graph, {"x": x}, weights)
    np.testing.assert_allclose(run_guarded(graph, {"x": x}, weights, isa)["y"], expected, 1e-5, 1e-7)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_long_sums_keep_their_precision(isa, axes):
    x = np.full((3000, 301), 0.1, np.float32)
    got = run_guarded(single(ops.Reduce("mean", axes)), {"x": x}, {}, isa, threads=2)["y"]
    assert_close(got, x.mean(axes, np.float64, keepdims=True))


def test_rounding_goes_to_even_and_clips(isa):
    b = Builder()
    graph = b.finish(b.add("y", Unary("round", 0.5, -100), x="x"))
    x = np.float32([[-np.inf, -1e30, -50.3, -0.75, 0.25, 0.75, 1.3, 77.4, 78, 1e7, np.inf]])
    y = run_guarded(graph, {"x": x}, {}, isa)["y"]
    assert y.ravel().tolist() == [-50, -50, -50, -1, 0, 1, 1.5, 77.5, 77.5, 77.5, 77.5]
