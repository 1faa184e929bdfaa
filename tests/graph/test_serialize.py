import json
import math

import pytest

from resrun.errors import ModelError
from resrun.graph import ops
from resrun.graph.graph import Builder
from resrun.graph.serialize import graph_from_json, graph_to_json
from resrun.graph.tensor_ops import Unary
from tests.nets import tensor_graph


def every_op():
    net = Builder()
    window = ops.Window((3, 2), (2, 1), (1, 0, 2, 3), (1, 2))
    x = net.add("c", ops.Conv(window, 3), x="x", weight=net.parameter("w", 6, 1, 3, 2), bias=net.parameter("b", 6))
    roles = {role: net.parameter(role, 6) for role in ("weight", "bias", "mean", "variance")}
    y = net.add("n", ops.BatchNorm(1e-3, 0.25), x=x, **roles)
    x = net.add("r", ops.Relu(), x=net.add("a", ops.Add(), x=x, other=y))
    x = net.add("m", ops.MaxPool(ops.Window.square(2)), x=x)
    x = net.add("p", ops.AvgPool(ops.Window.square(3, 1, 1), count_padding=False), x=x)
    x = net.add("g", ops.GlobalAvgPool(), x=x)
    return net.finish(net.add("d", ops.Dense(), x=x, weight=net.parameter("dw", 2, 6)))


def test_every_op_survives_json():
    document = json.loads(json.dumps(graph_to_json(every_op())))
    assert graph_from_json(document) == every_op()
    names = ["conv", "batch_norm", "add", "relu", "max_pool", "avg_pool", "global_avg_pool", "dense"]
    assert [node["op"] for node in document["nodes"]] == names


def changed(path, value):
    """The document with one entry set, or removed if the value is `...`."""
    document = holder = graph_to_json(every_op())
    for key in path[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return document


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("nodes", 0, "op"), "gelu", "layer 'c' has the unknown op 'gelu'"),
        (("nodes", 0, "relu"), True, "unknown entry 'relu'"),
        (("nodes", 0, "groups"), ..., "lacks 'groups'"),
        (("nodes", 0, "groups"), True, "must be an integer"),
        (("nodes", 0, "window", "stride"), [0, 1], "stride must be 2 integers"),
        (("nodes", 0, "window", "padding"), [1, 1], "padding must be 4 integers"),
        (("nodes", 0, "window", "kernel"), [3.0, 2], "must be an integer"),
        (("nodes", 0, "inputs", "residual"), "x", "unknown entry 'residual'"),
        (("nodes", 0, "inputs", "weight"), ..., "lacks 'weight'"),
        (("nodes", 0, "inputs", "weight"), "x", "not a parameter"),
        (("nodes", 0, "inputs", "x"), "w", "not an earlier value"),
        (("nodes", 0, "inputs", "x"), "c", "not an earlier value"),
        (("nodes", 0, "inputs", "x"), "n", "not an earlier value"),
        (("nodes", 1, "eps"), 0, "must be a number"),
        (("nodes", 1, "eps"), float("nan"), "must be a number"),
        (("nodes", 1, "name"), "c", "two values are named 'c'"),
        (("nodes", 1, "name"), "w", "two values are named 'w'"),
        (("inputs",), ["x", "x"], "two values are named 'x'"),
        (("outputs",), ["w"], "no layer computes"),
        (("outputs",), ["x"], "no layer computes"),
        (("outputs",), [], "no output"),
    ],
)
def test_a_wrong_entry_is_named(path, value, message):
    with pytest.raises(ModelError, match=message):
        graph_from_json(changed(path, value))


def paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*prefix, key)
        yield from paths(child, (*prefix, key))


@pytest.mark.parametrize("junk", [None, "junk", 2.5, [None], {"junk": []}])
def test_junk_anywhere_is_refused(junk):
    for path in paths(graph_to_json(every_op())):
        with pytest.raises(ModelError):
            graph_from_json(changed(path, junk))


@pytest.mark.parametrize("op", [ops.Dense(activation="relu"), ops.Affine()])
def test_what_the_format_cannot_hold_is_not_dropped(op):
    net = Builder()
    with pytest.raises(ModelError, match="cannot hold"):
        graph_to_json(net.finish(net.add("d", op, x="x", weight=net.parameter("w", 2, 2))))


def test_tensor_ops_and_rare_windows_survive_json():
    net = Builder()
    x = net.add("p", ops.MaxPool(ops.Window((3, 3), same="lower", ceil=True)), x="x")
    for graph in tensor_graph()[0], net.finish(net.add("c", Unary("clip", -math.inf, 6), x=x)):
        assert graph_from_json(json.loads(json.dumps(graph_to_json(graph), allow_nan=False))) == graph
