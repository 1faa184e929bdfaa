import numpy as np
import pytest

from resrun.graph.training_ops import BatchNormGrad, BatchStatistics, EpilogueGrad
from tests.graphs import assert_op_matches_reference, seeded

SHAPES = [(2, 1), (65, 17), (3, 32, 5, 5), (4, 21, 50, 40)]


@pytest.mark.parametrize("x", SHAPES)
def test_statistics(isa, x):
    assert_op_matches_reference(BatchStatistics(), isa, outputs=2, threads=3, x=x)


def test_variance_survives_a_large_mean(isa):
    x = seeded({"x": (4, 9, 100, 100)})["x"] + np.float32(1000)
    assert_op_matches_reference(BatchStatistics(), isa, outputs=2, threads=2, x=x)


@pytest.mark.parametrize("x", SHAPES)
def test_gradient_of_an_ending_and_of_batch_norm(isa, x):
    assert_op_matches_reference(EpilogueGrad(), isa, outputs=2, threads=3, dy=x)
    assert_op_matches_reference(EpilogueGrad(), isa, outputs=3, threads=3, dy=x, y=x, x=x, mean=x[1:2])
    vectors = dict.fromkeys(("mean", "variance", "scale", "total", "dot"), x[1:2])
    assert_op_matches_reference(BatchNormGrad(1e-5), isa, threads=3, dy=x, x=x, **vectors)
