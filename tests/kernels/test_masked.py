import random

import numpy as np
import pytest

from resrun.engine.reference import compute
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Conv, ConvTranspose, Dense, Window
from resrun.graph.training_ops import InputGrad
from tests.graphs import assert_close, run_guarded, seeded


def gradients(isa, layer, x, weight, share, roles=(), threads=1):
    """What the kernels give, what the reference gives, and their inputs."""
    (dy,) = layer.shapes(x, weight)
    optional = {"scale": dy[1:2], "residual": x}
    values = seeded({"dy": dy, "weight": weight} | {role: optional[role] for role in roles})
    values["mask"] = (np.random.default_rng(1).random(x) < share).astype(np.float32)
    node = Node("y", InputGrad(layer, x), {role: role for role in values}, ("y",))
    parameters = {role: values[role].shape for role in ("weight", "scale") if role in values}
    given = {role: value for role, value in values.items() if role not in parameters}
    got = run_guarded(Graph(tuple(given), parameters, (node,), ("y",)), given, values, isa, threads, training=True)
    return got["y"], compute(node, values)["y"], values


def assert_masked(got, whole, values):
    assert_close(got, np.where(values["mask"], whole, values.get("residual", 0)))


@pytest.mark.parametrize("seed", range(16))
def test_any_window_gives_the_wanted_values_and_spends_nothing_on_the_rest(isa, seed):
    rng = random.Random(seed)
    kernel, stride, dilation = ((rng.randint(1, most), rng.randint(1, most)) for most in (3, 2, 2))
    layer = Conv(Window(kernel, stride, tuple(rng.randint(0, 2) for _ in range(4)), dilation))
    x = rng.randint(1, 3), rng.choice([64, 192]), rng.randint(5, 12), rng.randint(5, 12)
    weight, roles = (rng.choice([128, 256]), x[1], *kernel), ("scale", "residual")[seed % 2 : 1 + seed // 2 % 2]
    assert_masked(*gradients(isa, layer, x, weight, 0.03, roles, 1 + seed % 3))


@pytest.mark.parametrize(
    ("layer", "x", "weight"),
    [
        (Dense(), (5, 128), (256, 128)),
        (Conv(Window.square(3, 1, 1)), (2, 64, 16, 16), (128, 64, 3, 3)),  # in the place of Winograd's method
        (Conv(Window((1, 1))), (3, 64, 20, 20), (128, 64, 1, 1)),  # rows for several tasks
        (ConvTranspose(Window.square(3, 2, 1)), (2, 64, 5, 6), (64, 128, 3, 3)),
    ],
)
def test_other_layers(isa, layer, x, weight):
    assert_masked(*gradients(isa, layer, x, weight, 0.03, ("scale", "residual")))


def test_a_pixel_that_wants_every_channel(isa, monkeypatch):
    monkeypatch.setattr("resrun.engine.lowering.conv.max_mask_density", lambda *_, winograd: 1)
    assert_masked(*gradients(isa, Conv(Window((1, 1))), (1, 128, 6, 6), (128, 128, 1, 1), 0.99))


@pytest.mark.parametrize(("outputs", "share"), [(128, 0.9), (40, 0.03)])
def test_the_whole_gradient_where_the_mask_would_not_pay_or_fit(isa, outputs, share):
    got, whole, _ = gradients(isa, Conv(Window((1, 1))), (2, 64, 6, 6), (outputs, 64, 1, 1), share)
    assert_close(got, whole)
