import numpy as np

from resrun.graph.ops import Softmax
from resrun.graph.training_ops import CrossEntropy
from tests.graphs import assert_matches_reference, assert_op_matches_reference, run_guarded, single


def test_matches_the_reference(isa):
    assert_matches_reference(single(Softmax()), isa, threads=2, x=(5, 1001))


def test_large_logits_do_not_overflow(isa):
    x = np.array([[1e4, 1e4, -1e4]], np.float32)
    np.testing.assert_array_equal(run_guarded(single(Softmax()), {"x": x}, {}, isa)["y"], [[0.5, 0.5, 0]])


def test_cross_entropy_with_weighted_soft_targets(isa):
    targets = np.random.default_rng(0).random((4, 37), np.float32)
    assert_op_matches_reference(CrossEntropy(), isa, outputs=2, x=(4, 37), targets=targets)
