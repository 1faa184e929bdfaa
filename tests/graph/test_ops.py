import pytest

from resrun.errors import ShapeError
from resrun.graph.ops import Affine, AvgPool, Conv, Dense, GlobalAvgPool, MaxPool, Softmax, Window
from tests.graphs import single

W3 = Window.square(3)


@pytest.mark.parametrize(
    ("op", "x", "parameters", "rule"),
    [
        (Conv(W3), (1, 4, 8, 8), {"weight": (8, 3, 3, 3)}, "must have 3 channels"),
        (Conv(W3), (1, 3, 2, 8), {"weight": (8, 3, 3, 3)}, "reaches over 3 pixels"),
        (Conv(W3), (1, 3, 8, 8), {"weight": (8, 3, 5, 5)}, "the weight must be"),
        (Conv(W3, groups=3), (1, 3, 8, 8), {"weight": (8, 1, 3, 3)}, "divide into 3 groups"),
        (Conv(W3), (1, 3, 8, 8), {"weight": (8, 3, 3, 3), "bias": (7,)}, "each of the 8 channels"),
        (Dense(), (2, 5), {"weight": (3, 4)}, "must have 4 features"),
        (Affine(), (2, 5), {"residual": (2, 4)}, "the result's shape"),
        (MaxPool(Window.square(2, 1, 2)), (1, 1, 4, 4), {}, "smaller than the kernel"),
        (AvgPool(Window.square(3, dilation=2)), (1, 1, 4, 4), {}, "reaches over 5 pixels"),
        (GlobalAvgPool(), (1, 4), {}, r"\(N, C, H, W\)"),
        (Softmax(), (1, 4, 1, 1), {}, r"\(N, classes\)"),
    ],
)
def test_error_names_the_layer_the_shapes_and_the_rule(op, x, parameters, rule):
    with pytest.raises(ShapeError, match=rule) as raised:
        single(op, **parameters).shapes({"x": x})
    assert f"layer y ({type(op).__name__}) got x {x}" in str(raised.value)


def test_empty_images_are_refused():
    with pytest.raises(ShapeError, match="at least 1"):
        single(GlobalAvgPool()).shapes({"x": (1, 3, 0, 5)})


@pytest.mark.parametrize("settings", [{"stride": (0, 1)}, {"padding": (-1, 0, 0, 0)}, {"dilation": (1.0, 1)}])
def test_impossible_windows_are_refused(settings):
    with pytest.raises(ShapeError, match=next(iter(settings))):
        Window((3, 3), **settings)
