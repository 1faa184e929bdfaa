from dataclasses import replace

from resrun.graph.graph import Builder
from resrun.graph.ops import Add, Relu


def doubled_relu():
    net = Builder()
    relu = net.add("relu", Relu(), x="x")
    total = net.add("sum", Add(), x=relu, other=relu)
    return net.finish(total, net.add("last", Relu(), x=total))


def test_producers_and_consumers():
    graph = doubled_relu()
    relu, total, last = graph.nodes
    assert graph.producers == {"relu": relu, "sum": total, "last": last}
    assert graph.consumers == {"x": [relu], "relu": [total, total], "sum": [last]}


def test_a_second_role_or_a_graph_output_is_a_second_use():
    graph = doubled_relu()
    assert [graph.sole_consumer(value) for value in ("x", "relu", "sum", "last")] == [graph.nodes[0], None, None, None]
    assert replace(graph, outputs=("last",)).sole_consumer("sum") is graph.nodes[2]


def test_a_rewritten_graph_has_its_own_consumers():
    graph = doubled_relu()
    assert "relu" in graph.consumers
    without = graph.rewritten(lambda node: [] if node.name == "relu" else [node.rewired({"relu": "x"})])
    assert {value: len(nodes) for value, nodes in without.consumers.items()} == {"x": 2, "sum": 1}
