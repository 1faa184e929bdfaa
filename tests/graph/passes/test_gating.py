import numpy as np
import pytest

from resrun.engine.reference import interpret
from resrun.graph.graph import Builder
from resrun.graph.layer_ops import Gate, GatedConv
from resrun.graph.layers import squeeze_excite
from resrun.graph.ops import Add, Relu, Window
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.gating import with_gates_fused
from tests.graphs import add_batch_norm, add_conv, assert_close, run_guarded, seeded


def block(inputs, outputs):
    b = Builder(("x", "shortcut"))
    y = add_conv(b, "conv", b.add("relu1", Relu(), x="x"), inputs, outputs, Window((1, 1)))
    y = squeeze_excite(b, "se", add_batch_norm(b, "bn", y, outputs), (outputs, 5), Relu())
    return b.finish(b.add("relu2", Relu(), x=b.add("add", Add(), x=y, other="shortcut")))


@pytest.mark.parametrize(("inputs", "outputs", "side"), [(7, 9, 1), (64, 128, 5), (600, 216, 2), (136, 130, 9)])
@pytest.mark.parametrize("shift", [-1, 1])  # so that zeros are skipped, or not
def test_a_gate_goes_into_the_store(isa, inputs, outputs, side, shift):
    graph, given = block(inputs, outputs), seeded({"x": (5, inputs, side, 3), "shortcut": (5, outputs, side, 3)})
    given["x"] += shift
    fused, weights = with_gates_fused(for_inference(graph)), seeded(graph.parameters)
    assert [type(node.op) for node in fused.nodes if isinstance(node.op, Gate | GatedConv)] == [GatedConv]
    together = run_guarded(fused, given, weights, isa, threads=3)["relu2"]
    assert_close(together, interpret(graph, given, weights)[0])
    alone = run_guarded(fused, {name: x[3:4] for name, x in given.items()}, weights, isa)["relu2"]
    np.testing.assert_array_equal(alone, together[3:4])


def test_a_map_that_is_wanted_stays():
    graph = for_inference(block(8, 8).with_outputs(["bn", "relu2"]))
    assert with_gates_fused(graph) == graph
