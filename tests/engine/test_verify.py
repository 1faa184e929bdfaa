import numpy as np

from resrun.engine.reference import Interpreter
from resrun.engine.verify import compare
from tests.graphs import seeded
from tests.models.tiny import tiny_network


def test_a_fault_is_reported_at_its_own_layer():
    network = tiny_network()
    wrong = dict(network.weights)
    wrong["layer1.1.conv2.weight"] = wrong["layer1.1.conv2.weight"] * np.float32(3)
    x = seeded({"x": (1, 3, 32, 32)})["x"]
    comparisons = compare(network.graph, network.weights, Interpreter(network.graph, wrong), x, threads=1)
    assert [c.layer for c in comparisons if not c.passed] == ["layer1.1.conv2", "whole network"]
