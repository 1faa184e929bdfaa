import numpy as np
import pytest

from resrun.engine.reference.layers import layer_norm
from resrun.graph.layer_ops import GlobalResponseNorm, LayerNorm, LayerScale
from resrun.graph.training_ops import LayerNormGrad
from tests.graphs import (
    assert_close,
    assert_matches_reference,
    assert_op_matches_reference,
    run_guarded,
    seeded,
    single,
)


@pytest.mark.parametrize("x", [(1, 3), (5, 96), (2, 37, 5, 7), (3, 130, 9, 11)])
def test_layer_norm_and_its_gradients(x, isa):
    assert_matches_reference(single(LayerNorm(1e-6), weight=x[1:2], bias=x[1:2]), isa, 2, x=x)
    assert_op_matches_reference(LayerNormGrad(1e-6), isa, 3, 2, dy=x, x=x, weight=x[1:2])


def test_a_large_mean_does_not_spoil_the_variance(isa):
    graph = single(LayerNorm(), weight=(50,), bias=(50,))
    x, weights = seeded({"x": (4, 50)})["x"] + np.float32(1000), seeded(graph.parameters)
    assert_close(
        run_guarded(graph, {"x": x}, weights, isa)["y"], layer_norm(LayerNorm(), x.astype(float), **weights), 1e-3
    )


@pytest.mark.parametrize("shape", [(20,), (20, 1, 1), (1, 1, 1, 20)])
def test_layer_scale_and_global_response_norm(shape, isa):
    assert_matches_reference(single(LayerScale(), weight=shape), isa, x=(2, 20, 3, 4))
    assert_matches_reference(single(GlobalResponseNorm(), weight=shape, bias=shape), isa, x=(2, 20, 3, 4))
