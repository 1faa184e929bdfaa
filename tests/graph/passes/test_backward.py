"""Whole training steps. With plain SGD at rate 1, a parameter moves by minus its gradient."""

import numpy as np
import pytest

from resrun.engine.reference import compute, interpret
from resrun.graph import tensor_ops as t
from resrun.graph.blocks import blocks
from resrun.graph.graph import Builder
from resrun.graph.layer_ops import GlobalResponseNorm, LayerNorm, LayerScale
from resrun.graph.layers import squeeze_excite
from resrun.graph.ops import Add, AvgPool, BatchNorm, Conv, Dense, GlobalAvgPool, MaxPool, Relu, Window
from resrun.graph.passes.backward import LOSS, SETTINGS, TARGETS, Learning, gradient_nodes, learnable, training_step
from resrun.graph.passes.recompute import Keep, Partitioner, backward_of, bfloat16_activations, peak_of
from resrun.graph.training_ops import CrossEntropy, InputGrad, WeightGrad
from resrun.kernels.isa import current_isa
from tests.graphs import add_batch_norm, add_conv, assert_close, run_guarded, seeded
from tests.models.tiny import BASIC, GROUPED, seeded_state
from tests.nets import tensor_graph

X = 3, 3, 19, 22


def odd_graph():
    """What no ResNet has: biases, a BatchNorm after a ReLU, a value used three times, and a shared weight."""
    b = Builder()
    y = b.add("relu", Relu(), x=add_conv(b, "conv", "x", 3, 6, Window((3, 2), (2, 1)), bias=True))
    y = add_batch_norm(b, "bn", y, 6)
    branch = add_conv(b, "shared", y, 6, 6, Window.square(3, 1, 1), groups=2)
    branch = b.add("again", b.nodes[-1].op, x=branch, weight="shared.weight")
    y = b.add(
        "sum", Add(), x=b.add("max", MaxPool(Window.square(3, 1, 1)), x=y), other=b.add("add", Add(), x=branch, other=y)
    )
    y = b.add("pool", GlobalAvgPool(), x=b.add("average", AvgPool(Window.square(3, 2, 1), False), x=y))
    graph = b.finish(b.add("fc", Dense(), x=y, weight=b.parameter("fc.weight", 3, 6)))
    return graph, {name: value * np.float32(0.3) for name, value in seeded(graph.parameters).items()}


def depthwise_graph():
    """An inverted residual block with squeeze-and-excitation, then a ConvNeXt block with both kinds of scaling."""
    b, pointwise = Builder(), Window.square(1)

    def norm(name, op, x, *shape):
        return b.add(name, op, x=x, **{role: b.parameter(f"{name}.{role}", *shape) for role in ("weight", "bias")})

    y = add_batch_norm(b, "bn1", add_conv(b, "expand", "x", 3, 20, pointwise), 20)
    y = add_conv(b, "filter", b.add("act1", t.Unary("hardswish"), x=y), 20, 20, Window.square(3, 2, 1), 20)
    y = b.add("act2", t.Unary("silu"), x=add_batch_norm(b, "bn2", y, 20))
    y = add_conv(b, "project", squeeze_excite(b, "se", y, (20, 4), t.Unary("silu")), 20, 6, pointwise)
    x = b.add("act3", t.ACTIVATIONS["relu6"], x=b.add("scale1", LayerScale(), x=y, weight=b.parameter("gamma1", 6)))
    y = norm("norm", LayerNorm(), add_conv(b, "wide", x, 6, 6, Window.square(7, 1, 3), 6, bias=True), 6)
    y = b.add("fc1", Conv(pointwise), x=y, weight=b.parameter("fc1.weight", 24, 6), bias=b.parameter("fc1.bias", 24))
    y = norm("grn", GlobalResponseNorm(), b.add("act4", t.Unary("gelu"), x=y), 1, 1, 1, 24)
    y = add_conv(b, "fc2", y, 24, 6, pointwise, bias=True)
    y = b.add("add", Add(), x=b.add("scale2", LayerScale(), x=y, weight=b.parameter("gamma2", 6, 1, 1)), other=x)
    y = norm("last", LayerNorm(), b.add("pool", GlobalAvgPool(), x=y), 6)
    graph = b.finish(b.add("fc", Dense(), x=y, weight=b.parameter("fc.weight", 3, 6)))
    return graph, {name: value * np.float32(0.5) for name, value in seeded(graph.parameters).items()}


NETWORKS = {
    "depthwise": depthwise_graph,
    "tensors": tensor_graph,
    "basic": lambda: (BASIC.graph(3), seeded_state(BASIC)),
    "grouped": lambda: (GROUPED.graph(3), seeded_state(GROUPED)),
    "odd": odd_graph,
}


def prepare(name, frozen_statistics=False, learns=lambda parameter: True):
    graph, weights = NETWORKS[name]()
    norms = frozenset() if frozen_statistics else frozenset(n.name for n in graph.nodes if isinstance(n.op, BatchNorm))
    step = training_step(graph, X, Learning(dict.fromkeys(filter(learns, learnable(graph)), 1.0), norms))
    inputs = seeded({"x": X}) | {TARGETS: np.eye(3, dtype=np.float32) / 3, SETTINGS: np.float32([1, 0, 0, 0, 1])}
    return step, inputs, weights | {name: np.zeros(shape, np.float32) for name, shape in step.state.items()}


@pytest.mark.parametrize("frozen_statistics", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_finite_differences(name, frozen_statistics):
    step, inputs, weights = prepare(name, frozen_statistics)
    before = {name: value.astype(np.float64) for name, value in weights.items()}
    after = {name: value.copy() for name, value in before.items()}
    interpret(step.graph(), inputs, after)

    def loss(parameter, change):
        values = inputs | before | {parameter: before[parameter] + change}
        for node in (*step.forward.nodes, step.loss[0]):
            values |= compute(node, values)
        return values[step.loss[0].output].item()

    for parameter in learnable(NETWORKS[name]()[0]):
        change = 1e-7 * np.random.default_rng(0).standard_normal(before[parameter].shape)
        slope = (loss(parameter, change) - loss(parameter, -change)) / 2
        assert ((before[parameter] - after[parameter]) * change).sum() == pytest.approx(slope, 1e-4, 1e-14), parameter


@pytest.mark.parametrize("frozen_statistics", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_kernels_take_the_references_step(isa, name, frozen_statistics):
    step, inputs, weights = prepare(name, frozen_statistics)
    got = run_guarded(step.graph(), inputs, weights, isa, threads=3, training=True)
    loss, logits = interpret(step.graph(), inputs, weights)
    for value, expected in {
        LOSS: loss,
        "fc": logits,
        **{name: weights[name] for name in got if name in weights},
    }.items():
        assert_close(got[value], expected, 1e-4, value)


def test_normalised_steps_and_sigmoids_are_the_references(isa):
    graph = NETWORKS["grouped"]()[0]
    learning = Learning(
        dict.fromkeys(learnable(graph), 0.01), frozenset(), True, CrossEntropy(sigmoids=True), normalised=True
    )
    step, (_, inputs, weights) = training_step(graph, X, learning), prepare("grouped", True)
    inputs[TARGETS] = np.random.default_rng(0).random((3, 6), np.float32)
    weights |= {name: np.zeros(shape, np.float32) for name, shape in step.state.items()}
    before, got = weights["fc.weight"].copy(), run_guarded(step.graph(), inputs, weights, isa, threads=3, training=True)
    assert_close(got[LOSS], interpret(step.graph(), inputs, weights)[0], 1e-5)
    for name in learning.rates:
        assert_close(got[name], weights[name], 1e-4, name)
    assert np.sqrt(np.square(got["fc.weight"] - before).mean()) == pytest.approx(0.01, rel=1e-3)


def test_frozen_layers_cost_no_backward_work():
    step, *_ = prepare("grouped", True, lambda parameter: parameter.startswith(("layer2", "fc")))
    assert all(name.startswith(("layer2", "avgpool", "fc")) for name, nodes in step.backward.items() if nodes)
    kinds = [type(node.op) for node in step.graph().nodes]
    assert (kinds.count(WeightGrad), kinds.count(InputGrad)) == (5, 3)


@pytest.mark.parametrize("frozen_statistics", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_recomputing_gives_the_same_bits_for_more_work(name, frozen_statistics):
    step, inputs, weights = prepare(name, frozen_statistics)
    expected = run_guarded(step.graph(), inputs, weights, current_isa(), training=True)
    partitioner, floats, costs = Partitioner(step), 1e9, []
    assert {partition.keep for partition in partitioner.cheapest(floats)} == {Keep.ALL}
    while partitions := partitioner.cheapest(floats):
        got = run_guarded(step.graph(backward_of(partitions)), inputs, weights, current_isa(), training=True)
        np.testing.assert_equal(got, expected)
        assert peak_of(partitions) <= floats
        floats = peak_of(partitions) - 1
        costs.append(sum(partition.cost for partition in partitions))
    assert costs[0] == 0
    assert costs[-1] == max(costs)
    assert name == "odd" or frozen_statistics or len(costs) > 3


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["basic", "grouped"])
def test_recomputing_for_each_block_holds_less_and_gives_the_same_bits(name, bfloat16):
    step, inputs, weights = prepare(name)
    target = {"training": True, "bfloat16": bfloat16, "in_bfloat16": bfloat16_activations(step) if bfloat16 else ()}
    partitioner, runs = Partitioner(step), blocks(step.forward)
    expected = run_guarded(step.graph(), inputs, weights, current_isa(), **target)
    whole, saved = partitioner.cheapest(np.inf), []
    for first in range(len(runs) - 1):
        ways = {choice.keep: choice for choice in partitioner._choices(runs[first : first + 2])}
        if Keep.LEAST in ways:
            saved.append(ways[Keep.INPUT].peak - ways[Keep.LEAST].peak)
            graph = step.graph(backward_of([*whole[:first], ways[Keep.LEAST], *whole[first + 2 :]]))
            np.testing.assert_equal(run_guarded(graph, inputs, weights, current_isa(), **target), expected)
    assert max(saved) > 0


def test_a_loss_that_is_not_finite_changes_nothing(isa):
    step, inputs, weights = prepare("basic")
    inputs["x"][0, 0, 0, 0] = np.nan
    got = run_guarded(step.graph(), inputs, weights, isa, training=True)
    assert np.isnan(got.pop(LOSS))
    np.testing.assert_equal(
        {name: got[name] for name in got if name in weights}, {name: weights[name] for name in got if name in weights}
    )


@pytest.mark.parametrize(
    ("op", "expected"), [(t.Binary("pow"), [[0, 0, 6], [0, 0, 9 * np.log(3)]]), (t.Unary("power", 0), [[0, 0, 0]])]
)
def test_powers_have_finite_gradients_at_zero(op, expected):
    values = {"x": np.float32([0, 0, 3]), "other": np.float32([2, 0, 2]), "dy": np.ones(3)}
    roles = ["x", "other"][: len(expected)]
    b = Builder((), dict.fromkeys(values, (3,)))
    nodes, gradients = gradient_nodes(b.finish(b.add("y", op, **{role: role for role in roles})), "dy", roles)
    b.nodes += nodes
    np.testing.assert_allclose(interpret(b.finish(*gradients), {}, values), expected, 1e-6)


def test_a_layer_that_does_not_reach_the_output_is_left_alone():
    b = Builder()
    for name in "unused", "fc":
        b.add(name, Dense(), x="x", weight=b.parameter(f"{name}.weight", 2, 2))
    step = training_step(b.finish("fc"), (1, 2), Learning(dict.fromkeys(b.parameters, 1.0), frozenset()))
    assert [node.inputs["parameter"] for node in step.graph().nodes if "parameter" in node.inputs] == ["fc.weight"]


def test_a_gate_of_one_bfloat16_value_can_be_recomputed():
    b = Builder()
    y = squeeze_excite(b, "se", add_conv(b, "conv", "x", 3, 4, Window.square(1)), (4, 1), t.Unary("silu"))
    graph = b.finish(b.add("pool", GlobalAvgPool(), x=y))
    step = training_step(graph, (1, 3, 5, 5), Learning(dict.fromkeys(learnable(graph), 1.0), frozenset()))
    partitioner = Partitioner(step, bfloat16_activations(step))
    assert peak_of(partitioner.smallest()) <= peak_of(partitioner.keeping_all())
