import pytest

from resrun.graph.ops import Conv, Dense, Window
from resrun.graph.training_ops import ScaleGrad, WeightGrad
from tests.graphs import assert_op_matches_reference
from tests.shapes import random_conv


def check(op, x, weight, isa, threads):
    assert_op_matches_reference(WeightGrad(op, weight), isa, threads=threads, dy=op.shapes(x, weight)[0], x=x)


@pytest.mark.parametrize("seed", range(60))
def test_any_shape(isa, seed):
    check(*random_conv(seed), isa, threads=1 + seed % 3)


@pytest.mark.parametrize("pixels", [127, 128, 129, 255, 256, 257, 1025, 3000])
def test_several_blocks_and_parts_of_pixels(isa, pixels):
    check(Dense(), (pixels, 19), (271, 19), isa, threads=3)


@pytest.mark.parametrize("width", [1, 4, 8, 16, 24])
def test_resnext_group_widths(isa, width):
    check(Conv(Window.square(3, 2, 1), groups=8), (3, 8 * width, 41, 40), (8 * width, width, 3, 3), isa, threads=2)


def test_scale(isa):
    assert_op_matches_reference(ScaleGrad(), isa, 2, gradient=(9, 5, 3, 3), weight=(9, 5, 3, 3), scale=(9,))
