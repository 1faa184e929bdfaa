from dataclasses import replace

import numpy as np
import pytest

from resrun.engine.lowering import Target, lower
from resrun.graph.graph import Builder
from resrun.graph.ops import Add, Conv, Dense, Relu, Window
from resrun.graph.training_ops import InputGrad, WeightGrad
from tests.graphs import (
    add_batch_norm,
    add_conv,
    assert_matches_reference,
    assert_op_matches_reference,
    run_guarded,
    seeded,
    single,
)
from tests.shapes import random_conv, random_transposed_conv


@pytest.mark.parametrize("seed", range(60))
def test_any_shape(isa, seed):
    op, x, weight = random_conv(seed)
    assert_matches_reference(single(op, weight=weight, bias=weight[:1]), isa, threads=1 + seed % 3, seed=seed, x=x)


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_sizes_around_every_block_boundary(isa, offset):
    for pixels, inputs, outputs in [
        (isa.tile_rows, 4, isa.lanes),
        (36 * isa.tile_rows, 8, isa.panel),
        (7, isa.block_depth, 2 * isa.panel),
        (2, 2 * isa.block_depth, 2),
    ]:
        graph = single(Dense(activation="relu"), weight=(outputs + offset, inputs + offset), bias=(outputs + offset,))
        assert_matches_reference(graph, isa, x=(pixels + offset, inputs + offset))


@pytest.mark.parametrize("groups", [3, 8, 37])
@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 24, 56, 64, 112])
def test_group_widths(isa, width, groups):
    op, weight, x = Conv(Window.square(3, 2, 1), groups), (groups * width, width, 3, 3), (2, groups * width, 5, 6)
    assert_matches_reference(single(op, weight=weight, scale=weight[:1], bias=weight[:1]), isa, threads=2, x=x)
    dy = op.shapes(x, weight)[0]
    assert_op_matches_reference(InputGrad(op, x), isa, dy=dy, weight=weight, scale=weight[:1], residual=x)


@pytest.mark.parametrize("channels", [5, 70, 600])
def test_fused_block_writes_over_its_residual(isa, channels):
    b = Builder()
    y = b.add("relu1", Relu(), x=add_conv(b, "conv1", "x", channels, channels, Window((1, 1))))
    y = add_batch_norm(b, "bn", add_conv(b, "conv2", y, channels, channels, Window.square(3, 1, 1)), channels)
    graph = b.finish(b.add("relu2", Relu(), x=b.add("add", Add(), x=y, other="x")))
    assert_matches_reference(graph, isa, threads=2, x=(1, channels, 5, 4))


def test_residual_that_is_also_the_input_is_not_overwritten(isa):
    b = Builder()
    graph = b.finish(b.add("add", Add(), x="x", other=add_conv(b, "conv", "x", 20, 20, Window.square(3, 1, 1))))
    assert_matches_reference(graph, isa, x=(1, 20, 9, 9))


def test_bits_do_not_depend_on_threads_or_batch(isa):
    graph = single(Conv(Window.square(3, 1, 1)), weight=(40, 130, 3, 3))
    inputs, weights = seeded({"x": (3, 130, 9, 11)}), seeded(graph.parameters)
    together = run_guarded(graph, inputs, weights, isa, threads=4)["y"]
    np.testing.assert_array_equal(run_guarded(graph, {"x": inputs["x"][2:]}, weights, isa)["y"], together[2:])


def test_nan_passes_through_relu(isa):
    x = np.array([[np.nan], [-1]], np.float32)
    y = run_guarded(single(Dense(activation="relu"), weight=(1, 1)), {"x": x}, {"weight": np.ones((1, 1))}, isa)["y"]
    np.testing.assert_array_equal(y, [[np.nan], [0]])


@pytest.mark.parametrize("seed", range(60))
def test_input_gradient_at_any_shape(isa, seed):
    op, x, weight = random_conv(seed)
    optional = {"scale": weight[:1], "residual": x} if seed % 2 else {}
    dy = op.shapes(x, weight)[0]
    assert_op_matches_reference(InputGrad(op, x), isa, threads=1 + seed % 3, dy=dy, weight=weight, **optional)


@pytest.mark.parametrize("seed", range(40))
def test_transposed_at_any_shape_forward_and_backward(isa, seed):
    op, x, weight = random_transposed_conv(seed)
    (y,), threads = op.shapes(x, weight), 1 + seed % 3
    b = Builder(("x", "residual"))
    ending = {"bias": b.parameter("bias", y[1])} if seed % 3 else {}
    ending |= {"residual": "residual"} if seed % 2 else {}
    graph = b.finish(
        b.add(
            "y",
            replace(op, activation="relu" if seed % 5 < 2 else None),
            x="x",
            weight=b.parameter("w", *weight),
            **ending,
        )
    )
    assert_matches_reference(graph, isa, threads, seed, x=x, residual=y)
    assert_op_matches_reference(InputGrad(op, x), isa, threads=threads, dy=y, weight=weight)
    assert_op_matches_reference(WeightGrad(op, weight), isa, threads=threads, dy=y, x=x)


@pytest.mark.parametrize("layer", [random_conv, random_transposed_conv])
@pytest.mark.parametrize("seed", range(8))
def test_weights_that_are_computed_in_the_run(isa, layer, seed):
    op, x, weight = layer(seed)
    b = Builder(("x", "weight"))
    graph = b.finish(b.add("y", op, x="x", weight=b.add("positive", Relu(), x="weight")))
    assert_matches_reference(graph, isa, 2, seed, x=x, weight=weight)


@pytest.mark.parametrize(("outputs", "parts"), [(640, 2), (514, 1)])
def test_large_groups_with_few_pixels_are_packed_one_at_a_time_unless_they_share_a_vector(isa, outputs, parts):
    op, x, weight = Conv(Window.square(3, 2, 1), groups=2), (1, 520, 5, 4), (outputs, 260, 3, 3)
    b = Builder(("x", "weight", "residual"))
    ending = {role: b.parameter(role, outputs) for role in ("scale", "bias")}
    graph = b.finish(b.add("y", op, x="x", weight="weight", residual="residual", **ending))
    (y,) = op.shapes(x, weight)
    assert [step.kernel for step in lower(graph, {"x": x, "weight": weight, "residual": y}, Target(isa)).steps] == [
        "Pack",
        "Conv",
    ] * parts
    assert_matches_reference(graph, isa, threads=2, x=x, weight=weight, residual=y)
    assert_op_matches_reference(InputGrad(op, x), isa, threads=2, dy=y, weight=weight, scale=(outputs,), residual=x)
