import numpy as np

from resrun.engine.reference import Interpreter
from resrun.engine.verify import compare
from resrun.graph.graph import Builder
from resrun.graph.ops import Window
from resrun.runtime.settings import Runtime
from tests.graphs import add_conv, seeded
from tests.models.tiny import tiny_network


def test_a_fault_is_reported_at_its_own_layer():
    network = tiny_network()
    wrong = dict(network.weights)
    wrong["layer1.1.conv2.weight"] = wrong["layer1.1.conv2.weight"] * np.float32(3)
    x = seeded({"x": (1, 3, 32, 32)})["x"]
    comparisons = compare(network.graph, network.weights, Interpreter(network.graph, wrong), x, threads=1)
    assert [c.layer for c in comparisons if not c.passed] == ["layer1.1.conv2", "whole network"]


def test_in_bfloat16_an_expansion_is_checked_as_it_runs_inside_the_depthwise_kernel():
    b = Builder()
    y = add_conv(b, "filter", add_conv(b, "expand", "x", 4, 16, Window.square(1)), 16, 16, Window.square(3), 16)
    graph, runtime = b.finish(add_conv(b, "project", y, 16, 4, Window.square(1))), Runtime(1, None, "CPU", "bfloat16")
    weights, x = seeded(graph.parameters), seeded({"x": (1, 4, 12, 12)})["x"]

    def checks(given):
        fast = runtime.inference_backend(graph, given, runtime.budget())
        return list(compare(graph, weights, fast, x, threads=1, bfloat16=True))

    assert all(check.passed for check in checks(weights))
    assert checks(weights)[-1].error == 0
    wrong = weights | {"expand.weight": weights["expand.weight"] * np.float32(2)}
    assert [check.layer for check in checks(wrong) if not check.passed] == ["filter"]
