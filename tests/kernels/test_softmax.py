import numpy as np

from resrun.graph.ops import Softmax
from tests.graphs import assert_matches_reference, run_guarded, single


def test_matches_the_reference(isa):
    assert_matches_reference(single(Softmax()), isa, threads=2, x=(5, 1001))


def test_large_logits_do_not_overflow(isa):
    x = np.array([[1e4, 1e4, -1e4]], np.float32)
    np.testing.assert_array_equal(run_guarded(single(Softmax()), {"x": x}, {}, isa)["y"], [[0.5, 0.5, 0]])
