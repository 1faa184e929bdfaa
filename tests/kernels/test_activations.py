"""Every activation in every kernel's epilogue, and its gradient, against float64."""

import numpy as np
import pytest

from resrun.engine.reference.forward import affine
from resrun.graph.graph import Builder
from resrun.graph.ops import Affine, Conv, Window
from resrun.graph.passes.fusion import for_inference
from resrun.graph.tensor_ops import ACTIVATIONS
from resrun.graph.training_ops import EpilogueGrad
from tests.graphs import (
    add_batch_norm,
    add_conv,
    assert_matches_reference,
    assert_op_matches_reference,
    run_guarded,
    single,
)

pytestmark = pytest.mark.parametrize("name", ACTIVATIONS)


def test_an_activation_is_accurate_over_its_whole_range(name, isa):
    x = np.append(np.linspace(-20, 20, 40001), [-3e38, -1e30, -200, -88.5, 88.5, 200, 1e30, np.inf, np.nan])
    x, op = x.astype(np.float32)[None], Affine(activation=name)
    with np.errstate(all="ignore"):
        expected = affine(op, x.astype(np.float64))
    np.testing.assert_allclose(run_guarded(single(op), {"x": x}, {}, isa)["y"], expected, rtol=3e-7, atol=3e-7)


@pytest.mark.parametrize(
    ("window", "inputs", "outputs", "groups"),
    [(Window.square(1), 600, 70, 1), (Window.square(3, 1, 1), 32, 72, 1), (Window.square(3, 2, 1), 20, 20, 20)],
)
def test_an_activation_fuses_into_a_convolution(name, isa, window, inputs, outputs, groups):
    b = Builder()
    y = add_batch_norm(b, "bn", add_conv(b, "conv", "x", inputs, outputs, window, groups), outputs)
    graph = b.finish(b.add("act", ACTIVATIONS[name], x=y))
    assert for_inference(graph).nodes[-1].op == Conv(window, groups, activation=name)
    assert_matches_reference(graph, isa, tolerance=1e-4 if name == "relu6" else 1e-5, x=(2, inputs, 13, 14))


def test_an_activations_gradient(name, isa):
    x = 2, 21, 5, 6
    assert_op_matches_reference(EpilogueGrad(name), isa, 3, dy=x, x=x, scale=(21,), bias=(21,), mean=(21,))
    assert_op_matches_reference(
        EpilogueGrad(name), isa, 3, dy=x, x=np.linspace(-15, 15, 1260, dtype=np.float32).reshape(x)
    )
