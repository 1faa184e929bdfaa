import random

import pytest

from resrun.engine.lowering import Target, lower
from resrun.graph.graph import Builder
from resrun.graph.ops import Conv, Window
from tests.graphs import assert_matches_reference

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
