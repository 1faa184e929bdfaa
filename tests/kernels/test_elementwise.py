import pytest

from resrun.graph.graph import Builder
from resrun.graph.ops import Add, Relu
from tests.graphs import add_batch_norm, assert_matches_reference


@pytest.mark.parametrize("x", [(1, 1), (5, 33), (2, 16, 3, 3), (2, 23, 40, 30)])
def test_batch_norm_add_and_relu_with_no_convolution(isa, x):
    b = Builder()
    y = b.add("add", Add(), x=b.add("first", Relu(), x="x"), other=add_batch_norm(b, "bn", "x", x[1]))
    assert_matches_reference(b.finish(b.add("last", Relu(), x=y), "first"), isa, threads=2, x=x)
