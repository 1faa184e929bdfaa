"""The depthwise kernels, alone and fused with the layers around them."""

import random

import numpy as np
import pytest

from resrun.engine.backend import Schedule
from resrun.engine.lowering import Target, depthwise, lower
from resrun.engine.reference import Interpreter
from resrun.graph.graph import Builder
from resrun.graph.ops import Add, Conv, ConvTranspose, GlobalAvgPool, Window
from resrun.graph.passes.bfloat16 import bfloat16_dtypes
from resrun.graph.passes.fusion import for_inference
from resrun.graph.tensor_ops import ACTIVATIONS
from resrun.graph.training_ops import InputGrad, WeightGrad
from resrun.kernels.isa import current_isa
from tests.graphs import (
    add_batch_norm,
    add_conv,
    assert_close,
    assert_matches_reference,
    assert_op_matches_reference,
    run_guarded,
    seeded,
    single,
)

POINTWISE = Window.square(1)


@pytest.fixture(params=[depthwise.BAND_FLOATS, 3000], autouse=True)
def _band_size(request, monkeypatch):
    monkeypatch.setattr(depthwise, "BAND_FLOATS", request.param)


def random_layer(seed):
    rng = random.Random(seed)
    kernel, stride, dilation = ((rng.randint(1, most), rng.randint(1, most)) for most in (7, 3, 2))
    window = Window(kernel, stride, tuple(rng.randint(0, 4) for _ in range(4)), dilation)
    channels = rng.choice([3, 16, 24, 40, 64, 72, 130])
    x = rng.randint(1, 3), channels, *(window.reach(axis) + rng.randint(0, 12) for axis in (0, 1))
    return Conv(window, channels), x, (channels, 1, *kernel)


@pytest.mark.parametrize("seed", range(8))
def test_a_layer_its_transpose_and_its_gradients(isa, seed):
    op, x, weight = random_layer(seed)
    (y,), threads = op.shapes(x, weight), 1 + seed % 3
    assert_matches_reference(single(op, weight=weight, bias=x[1:2]), isa, threads, x=x)
    assert_op_matches_reference(InputGrad(op, x), isa, 1, threads, dy=y, weight=weight, scale=x[1:2], residual=x)
    assert_op_matches_reference(WeightGrad(op, weight), isa, 1, threads, dy=y, x=x)
    assert_matches_reference(single(ConvTranspose(op.window, op.groups), weight=weight), isa, threads, x=y)


def inverted_residual(inputs, channels, window, activation, first=POINTWISE):
    b = Builder()
    y = add_batch_norm(b, "bn1", add_conv(b, "expand", "x", inputs, channels, first), channels)
    y = add_conv(b, "filter", b.add("act1", ACTIVATIONS[activation], x=y), channels, channels, window, channels)
    y = b.add("act2", ACTIVATIONS[activation], x=add_batch_norm(b, "bn2", y, channels))
    return b.finish(y, b.add("pool", GlobalAvgPool(), x=y))


def kernels(graph, x, **target):
    return [step.kernel for step in lower(graph, {"x": x}, Target(current_isa(), **target)).steps]


@pytest.mark.parametrize(
    ("inputs", "channels", "window", "activation"),
    [
        (16, 96, Window.square(3, 2, 1), "silu"),
        (7, 72, Window((5, 5), (2, 2), same="upper"), "hardswish"),
        (24, 150, Window.square(5, 1, 2), "silu"),
        (8, 10, Window.square(3, 1, 9), "gelu"),
    ],
)
def test_the_expansion_and_the_pool_fuse(isa, inputs, channels, window, activation):
    graph, x = inverted_residual(inputs, channels, window, activation), (2, inputs, 14, 11)
    assert kernels(for_inference(graph), x) == ["Depthwise", "GlobalPool"]
    assert_matches_reference(graph, isa, 2, x=x)


@pytest.mark.parametrize(
    ("first", "fuses"),
    [
        (Window.square(3, 2, 1), True),
        (Window((3, 3), (2, 2), same="upper"), True),
        (Window((3, 1), (2, 2), dilation=(2, 1)), True),
        (Window.square(3, 2, 4), False),
        (Window((1, 1), padding=(0, 0, 0, 1)), False),
    ],
)
def test_a_stem_fuses_too_unless_its_padding_is_not_in_memory(isa, first, fuses):
    graph, x = inverted_residual(3, 32, Window.square(3, 1, 1), "silu", first), (2, 3, 28, 31)
    assert ("Conv" not in kernels(for_inference(graph), x)) == fuses
    assert_matches_reference(graph, isa, 2, x=x)


def test_an_expansion_that_is_also_read_elsewhere_is_stored(isa):
    graph = inverted_residual(8, 32, Window.square(3, 1, 1), "silu").with_outputs(["act1", "pool"])
    assert kernels(for_inference(graph), (1, 8, 12, 12)) == ["Conv", "Depthwise", "GlobalPool"]
    assert_matches_reference(graph, isa, x=(1, 8, 12, 12))


def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads():
    graph = for_inference(inverted_residual(16, 96, Window.square(3, 1, 1), "silu"))
    x, weights = seeded({"x": (3, 16, 20, 20)})["x"], seeded(graph.parameters)
    together, alone = (run_guarded(graph, {"x": each}, weights, current_isa(), len(each)) for each in (x, x[2:]))
    np.testing.assert_array_equal(together["pool"][2:], alone["pool"])


@pytest.mark.parametrize(("inputs", "first"), [(16, POINTWISE), (7, POINTWISE), (3, Window.square(3, 2, 1))])
def test_in_bfloat16(isa, inputs, first):
    graph, x = inverted_residual(inputs, 80, Window.square(3, 2, 1), "silu", first), {"x": (2, inputs, 24, 21)}
    fused, values, weights = for_inference(graph), seeded(x), seeded(graph.parameters)
    got = run_guarded(fused, values, weights, isa, in_bfloat16=bfloat16_dtypes(fused, x, ()), bfloat16=True)
    for name, expected in zip(
        graph.outputs, Interpreter(graph, weights).run(values, graph.outputs, Schedule()), strict=True
    ):
        assert_close(got[name], expected, 1e-2)


def test_a_huge_dilation_takes_the_direct_kernel():
    graph = single(Conv(Window.square(3, 1, 200, 200), 32), weight=(32, 1, 3, 3))
    assert kernels(graph, (1, 32, 4, 4)) == ["Conv"]
    assert_matches_reference(graph, current_isa(), x=(1, 32, 4, 4))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_fused_mlp_has_the_bits_of_the_separate_kernels(isa, bfloat16):
    b, x = Builder(), {"x": (2, 20, 17, 15)}
    y = add_conv(b, "filter", "x", 20, 20, Window.square(7, 1, 3), 20)
    y = b.add("act", ACTIVATIONS["gelu"], x=add_conv(b, "fc1", y, 20, 74, Window.square(1), bias=True))
    graph = for_inference(b.finish(b.add("y", Add(), x=add_conv(b, "fc2", y, 74, 20, Window.square(1)), other="x")))
    assert kernels(graph, x["x"]) == ["Depthwise", "Projection"]
    settings = {"bfloat16": True, "in_bfloat16": bfloat16_dtypes(graph, x, ())} if bfloat16 else {}
    fused, separate = (
        run_guarded(each, seeded(x), seeded(graph.parameters), isa, 2, **settings)["y"]
        for each in (graph, graph.with_outputs(["y", "act"]))
    )
    np.testing.assert_array_equal(fused, separate)


def test_a_grouped_projection_that_runs_a_group_at_a_time_reads_a_stored_input():
    b, x = Builder(), (1, 8, 11, 11)
    y = add_conv(b, "fc1", add_conv(b, "filter", "x", 8, 8, Window.square(3, 1, 1), 8), 8, 256, POINTWISE)
    graph = b.finish(add_conv(b, "fc2", y, 256, 1024, POINTWISE, 2))
    assert kernels(graph, x, streamed=frozenset(["fc2.weight"])) == ["Depthwise", "Conv", *["Pack", "Conv"] * 2]
