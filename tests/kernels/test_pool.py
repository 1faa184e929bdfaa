import numpy as np
import pytest

from resrun.graph.graph import Graph, Node
from resrun.graph.ops import GlobalAvgPool, MaxPool, Window
from resrun.graph.training_ops import AvgPoolGrad, MaxPoolGrad
from tests.graphs import assert_matches_reference, assert_op_matches_reference, run_guarded, seeded, single
from tests.shapes import random_pool


@pytest.mark.parametrize("seed", range(24))
def test_any_shape(isa, seed):
    op, x = random_pool(seed)
    assert_matches_reference(single(op), isa, threads=1 + seed % 3, seed=seed, x=x)


@pytest.mark.parametrize("x", [(1, 1, 1, 1), (3, 37, 7, 5), (2, 16, 90, 80)])
def test_global_average(isa, x):
    assert_matches_reference(single(GlobalAvgPool()), isa, threads=2, x=x)


def test_maximum_ignores_padding_and_keeps_nan(isa):
    x = np.array([-3, -2, -5, np.nan, -1], np.float32).reshape(1, 1, 1, 5)
    y = run_guarded(single(MaxPool(Window((1, 3), padding=(0, 1, 0, 1)))), {"x": x}, {}, isa)["y"]
    np.testing.assert_array_equal(y.ravel(), [-2, -2, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("seed", range(24))
def test_gradient_at_any_shape_and_with_ties(isa, seed):
    op, shape = random_pool(seed)
    (dy,) = op.shapes(shape)
    if isinstance(op, MaxPool):
        x = seeded({"x": shape}, seed)["x"].round()
        y = run_guarded(single(op), {"x": x}, {}, isa)["y"]
        assert_op_matches_reference(MaxPoolGrad(op), isa, threads=2, dy=dy, x=x, y=y)
    else:
        assert_op_matches_reference(AvgPoolGrad(op, shape), isa, threads=2, dy=dy)


@pytest.mark.parametrize("window", [Window.square(3, 2, 1), Window((3, 2), (1, 2), (1, 0, 1, 1), (2, 1))])
def test_a_gradient_in_bands_of_rows_has_the_same_bits(isa, window):
    op, x = MaxPool(window), seeded({"x": (1, 20, 61, 9)})["x"].round()
    y = run_guarded(single(op), {"x": x}, {}, isa)["y"]
    given = {"x": x, "y": y} | seeded({"dy": y.shape})
    graph = Graph(tuple(given), {}, (Node("dx", MaxPoolGrad(op), {role: role for role in given}, ("dx",)),), ("dx",))
    whole, banded = (run_guarded(graph, given, {}, isa, threads, training=True)["dx"] for threads in (1, 4))
    np.testing.assert_array_equal(banded, whole)
