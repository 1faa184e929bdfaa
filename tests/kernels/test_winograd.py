import random
from dataclasses import replace

import pytest

from resrun.engine.lowering import Target, lower
from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.ops import Conv, Window
from resrun.graph.training_ops import InputGrad, WeightGrad
from tests.graphs import assert_matches_reference, assert_op_matches_reference, single

WINOGRAD_TOLERANCE = 3e-5  # its transforms multiply by up to 8, and rounding grows with them


@pytest.mark.parametrize("seed", range(12))
def test_any_size_and_padding_with_the_fused_ending(isa, seed):
    rng = random.Random(seed)
    window = Window((3, 3), padding=tuple(rng.randint(0, 2) for _ in range(4)))
    inputs, outputs = rng.choice([32, 48, 52, 256]), rng.choice([64, 72, 35, 192])
    x = rng.randint(1, 3), inputs, rng.randint(11, 20), rng.randint(11, 20)
    b = Builder(("x", "residual"))
    shapes = {"weight": (outputs, inputs, 3, 3), "scale": (outputs,), "bias": (outputs,)}
    parameters = {role: b.parameter(role, *shape) for role, shape in shapes.items()}
    graph = b.finish(
        b.add("y", Conv(window, activation="relu" if seed % 2 == 0 else None), x="x", residual="residual", **parameters)
    )
    given = {"x": x, "residual": (x[0], outputs, *window.output_size(x))}
    assert [step.kernel for step in lower(graph, given, Target(isa)).steps] == ["Winograd"]
    assert_matches_reference(graph, isa, threads=1 + seed % 4, seed=seed, tolerance=WINOGRAD_TOLERANCE, **given)


def test_input_gradient(isa):
    x, optional = (2, 64, 13, 14), {"scale": (32,), "residual": (2, 64, 13, 14)}
    op = InputGrad(Conv(Window.square(3, 1, 1)), x)
    assert_op_matches_reference(
        op, isa, 1, 2, WINOGRAD_TOLERANCE, dy=(2, 32, 13, 14), weight=(32, 64, 3, 3), **optional
    )


@pytest.mark.parametrize("seed", range(14))
def test_weight_gradient(isa, seed):
    rng = random.Random(seed)
    groups, inputs, outputs = rng.choice(
        [(1, 64, 32), (1, 192, 144), (1, 64, 272), (48, 4, 4), (16, 8, 12), (64, 1, 1), (8, 24, 48), (2, 192, 144)]
    )
    op = Conv(Window((3, 3), padding=tuple(rng.randint(0, 2) for _ in range(4))), groups)
    x = 1 + 9 * (seed % 3 == 0), groups * inputs, rng.randint(11, 18), rng.randint(11, 18)
    gradient = WeightGrad(op, (groups * outputs, inputs, 3, 3))
    shapes = {"x": x, "dy": op.shapes(x, gradient.weight)[0]}
    graph = Graph(tuple(shapes), {}, (Node("y", gradient, {"x": "x", "dy": "dy"}, ("y",)),), ("y",))
    expected = "DepthwiseWeightGrad" if outputs == 1 else "WinogradWeightGrad"
    assert lower(graph, shapes, Target(isa)).steps[0].kernel == expected or outputs in (12, 48)
    assert_op_matches_reference(gradient, isa, 1, 1 + seed % 3, WINOGRAD_TOLERANCE, **shapes)


@pytest.mark.parametrize(
    ("groups", "width"),
    [(48, 4), (9, 4), (8, 8), (12, 16), (6, 32), (3, 64), (1, 192), (8, 24), (3, 24), (5, 13), (2, 112)],
)
def test_groups(isa, groups, width):
    op, weight = Conv(Window.square(3, 1, 1), groups), (groups * width, width, 3, 3)
    x, graph = (2, groups * width, 13, 18), single(op, weight=weight, bias=weight[:1])
    assert lower(graph, {"x": x}, Target(isa)).steps[0].kernel == "Winograd"
    assert_matches_reference(graph, isa, threads=2, tolerance=WINOGRAD_TOLERANCE, x=x)
    assert_op_matches_reference(InputGrad(op, x), isa, 1, 2, WINOGRAD_TOLERANCE, dy=x, weight=weight, scale=weight[:1])


@pytest.mark.parametrize("seed", range(10))
def test_a_stem_on_its_phases(isa, seed):
    rng = random.Random(seed)
    op = Conv(
        Window((7, 7), (2, 2), tuple(rng.randint(0, 4) for _ in range(4))), activation="relu" if seed % 2 == 0 else None
    )
    weight = rng.choice([64, 128]), (3, 1, 4, 7, 2)[seed % 5], 7, 7
    x = rng.randint(1, 3), weight[1], rng.randint(23, 40), rng.randint(23, 40)
    graph = single(op, weight=weight, scale=weight[:1], bias=weight[:1])
    assert [step.kernel for step in lower(graph, {"x": x}, Target(isa)).steps] == ["Phases", "Winograd"]
    assert_matches_reference(graph, isa, threads=1 + seed % 3, seed=seed, tolerance=WINOGRAD_TOLERANCE, x=x)
    gradient = WeightGrad(replace(op, activation=None), weight)
    assert_op_matches_reference(gradient, isa, 1, 1 + seed % 3, WINOGRAD_TOLERANCE, x=x, dy=op.shapes(x, weight)[0])
