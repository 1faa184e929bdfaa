"""Layers after a ReLU, whose input decides in each run whether zeros are skipped."""

import random

import numpy as np
import pytest

from resrun.engine.lowering import Target, lower
from resrun.engine.reference import interpret
from resrun.graph.graph import Builder
from resrun.graph.ops import Affine, Conv, Window
from resrun.graph.training_ops import EpilogueGrad, InputGrad, WeightGrad
from tests.graphs import assert_close, run_guarded, seeded


def random_layer(isa, seed):
    """(op, input shape, weight shape, the share of zeros)"""
    rng = random.Random(seed)
    kernel = rng.choice([(1, 1), (1, 1), (3, 3), (2, 3)])
    stride = (2, rng.choice([1, 2])) if kernel == (3, 3) or seed % 3 == 0 else (1, 1)
    window = Window(kernel, stride, tuple(rng.randrange(size) for size in kernel * 2))
    inputs, outputs = rng.choice([128, 128, 384, 640]), rng.choice([128, 128, 384])
    x = rng.randint(1, 3), inputs, rng.randint(3, 14), rng.randint(3, 14)
    return (
        Conv(window, activation="relu" if seed % 2 == 0 else None),
        x,
        (outputs, inputs, *kernel),
        rng.choice([0, 0.7, 0.8, 0.95, 1]),
    )


def with_zeros(shape, share, seed=0):
    return np.random.default_rng(seed).uniform(-share, 1 - share, shape).astype(np.float32)


def kernels(graph, inputs, isa):
    return {step.kernel for step in lower(graph, {name: x.shape for name, x in inputs.items()}, Target(isa)).steps}


@pytest.mark.parametrize("seed", range(32))
def test_skipping_gives_the_bits_of_the_dense_kernel(isa, seed):
    op, x, weight, zeros = random_layer(isa, seed)
    if seed >= 20:  # channels that fill no whole word or strip
        inputs, outputs = random.Random(seed).choices([129, 216, 520, 577, 1030], k=2)
        x, weight = (x[0], inputs, *x[2:]), (outputs, inputs, *weight[2:])
    inputs = {"x": np.maximum(with_zeros(x, zeros, seed), 0), **seeded({"residual": op.shapes(x, weight)[0]})}
    results = []
    for rectified in True, False:
        b = Builder(tuple(inputs))
        ending = {"bias": b.parameter("bias", weight[0]), "residual": "residual"} if seed % 4 < 2 else {}
        source = b.add("relu", Affine(activation="relu" if rectified else None), x="x")
        graph = b.finish(b.add("y", op, x=source, weight=b.parameter("weight", *weight), **ending))
        assert ("SparseConv" in kernels(graph, inputs, isa)) == rectified
        weights = seeded(graph.parameters, seed)
        results.append(run_guarded(graph, inputs, weights, isa, threads=1 + seed % 3)["y"])
    np.testing.assert_array_equal(*results)
    assert_close(results[0], interpret(graph, inputs, weights)[0])


@pytest.mark.parametrize("seed", range(20))
def test_gradients(isa, seed):
    op, x, weight, zeros = random_layer(isa, seed)
    (y,), b = op.shapes(x, weight), Builder(("x", "y", "dy"))
    inputs = {"x": with_zeros(x, zeros, seed), "y": with_zeros(y, zeros, seed + 1), **seeded({"dy": y})}
    b.add("g", EpilogueGrad(), dy="dy", y="y")
    b.nodes[-1] = type(b.nodes[-1])("g", EpilogueGrad(), b.nodes[-1].inputs, ("g", "total"))
    dx = b.add("dx", InputGrad(op, x), dy="g", weight=b.parameter("weight", *weight))
    graph = b.finish(
        dx, b.add("dw", WeightGrad(op, weight), dy="dy", x=b.add("relu", Affine(activation="relu"), x="x"))
    )
    assert kernels(graph, inputs, isa) >= {"SparseConv", "SparseWeightGrad"}
    weights = seeded(graph.parameters, seed)
    got = run_guarded(graph, inputs, weights, isa, threads=1 + seed % 3, training=True)
    for name, expected in zip(graph.outputs, interpret(graph, inputs, weights), strict=True):
        assert_close(got[name], expected, label=name)


@pytest.mark.parametrize(("zeros", "skipped"), [(0.9, True), (0.1, False)])
def test_the_zeros_decide_and_nan_is_not_a_zero(isa, zeros, skipped):
    """An infinite weight shows the choice: times a zero that is not skipped, it is NaN."""
    b, x, weight = Builder(), with_zeros((1, 64, 5, 5), zeros), np.ones((128, 64, 1, 1), np.float32)
    source = b.add("relu", Affine(activation="relu"), x="x")
    graph = b.finish(b.add("y", Conv(Window((1, 1))), x=source, weight=b.parameter("weight", *weight.shape)))
    x[0, 7], weight[0, 7], x[0, 63, 4, 4] = 0, np.inf, np.nan
    y = run_guarded(graph, {"x": x}, {"weight": weight}, isa)["y"]
    assert np.isnan(y[0, :, 4, 4]).all()
    assert np.isfinite(y[0, 0, 0, 0]) == skipped
