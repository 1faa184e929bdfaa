import random

import pytest

from resrun.engine.lowering import Target, lower
from resrun.graph.graph import Builder
from resrun.graph.ops import Conv, Window
from resrun.graph.training_ops import InputGrad
from tests.graphs import assert_matches_reference, assert_op_matches_reference

WINOGRAD_TOLERANCE = 3e-5  # its transforms multiply by up to 8, and rounding grows with them


@pytest.mark.parametrize("seed", range(12))
def test_any_size_and_padding_with_the_fused_ending(isa, seed):
    rng = random.Random(seed)
    window = Window((3, 3), padding=tuple(rng.randint(0, 2) for _ in range(4)))
    inputs, outputs = rng.choice([32, 48, 256]), rng.choice([64, 192])
    x = rng.randint(1, 3), inputs, rng.randint(11, 20), rng.randint(11, 20)
    b = Builder(("x", "residual"))
    shapes = {"weight": (outputs, inputs, 3, 3), "scale": (outputs,), "bias": (outputs,)}
    parameters = {role: b.parameter(role, *shape) for role, shape in shapes.items()}
    graph = b.finish(b.add("y", Conv(window, relu=seed % 2 == 0), x="x", residual="residual", **parameters))
    given = {"x": x, "residual": (x[0], outputs, *window.output_size(x))}
    assert [step.kernel for step in lower(graph, given, Target(isa)).steps] == ["Winograd"]
    assert_matches_reference(graph, isa, threads=1 + seed % 4, seed=seed, tolerance=WINOGRAD_TOLERANCE, **given)


def test_input_gradient(isa):
    x, optional = (2, 64, 13, 14), {"scale": (32,), "residual": (2, 64, 13, 14)}
    op = InputGrad(Conv(Window.square(3, 1, 1)), x)
    assert_op_matches_reference(
        op, isa, 1, 2, WINOGRAD_TOLERANCE, dy=(2, 32, 13, 14), weight=(32, 64, 3, 3), **optional
    )
