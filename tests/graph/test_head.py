import pytest

from resrun.graph.graph import Builder
from resrun.graph.head import Head
from resrun.graph.ops import Add, Dense, GlobalAvgPool, Relu, Window
from resrun.graph.tensor_ops import FLATTEN
from tests.graphs import add_conv

LAYERS = {
    "conv": lambda b, x: add_conv(b, "conv", x, 4, 4, Window((1, 1))),
    "pool": lambda b, x: b.add("pool", GlobalAvgPool(), x=x),
    "flat": lambda b, x: b.add("flat", FLATTEN, x=x),
    "dense": lambda b, x: b.add("dense", Dense(), x=x, weight=b.parameter("weight", 4, 4)),
    "relu": lambda b, x: b.add("relu", Relu(), x=x),
    "skip": lambda b, x: b.add("skip", Add(), x=x, other="pool"),
}


@pytest.mark.parametrize(
    ("layers", "linear", "features", "pooled"),
    [
        ("conv pool dense", "dense", "pool", ("conv", [], "weight")),
        ("conv pool flat dense", "dense", "flat", ("conv", [], "weight")),
        ("conv pool dense flat", None, "pool", ("conv", [], "weight")),
        ("conv pool relu dense", "dense", "relu", ("conv", ["relu"], "weight")),
        ("conv pool dense relu", None, "pool", ("conv", ["dense", "relu"], None)),
        ("relu conv pool", None, None, ("conv", [], None)),
        ("conv pool dense skip", None, None, None),
    ],
)
def test_what_each_ending_offers(layers, linear, features, pooled):
    builder, x = Builder(), "x"
    for name in layers.split():
        x = LAYERS[name](builder, x)
    head = Head(graph := builder.finish(x))
    chain = head.pooled and head.pooled._replace(neck=[node.name for node in head.pooled.neck])
    found = head.linear and head.linear.name, head.features(graph.shapes_for((4, 5, 5))), chain
    assert found == (linear, features, pooled)
