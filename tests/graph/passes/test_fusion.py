from collections import Counter

from resrun.engine.backend import Schedule
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.engine.reference import interpret
from resrun.graph.graph import Builder
from resrun.graph.ops import Add, Relu, Window
from resrun.graph.passes.fusion import for_inference
from resrun.kernels.isa import current_isa
from resrun.models.families.table import MODELS
from tests.graphs import add_batch_norm, add_conv, assert_close, assert_matches_reference, seeded


def test_resnet50_is_left_with_convolutions_pools_and_its_classifier():
    nodes = for_inference(MODELS["resnet50"].spec.graph(10)).nodes
    kinds = Counter(type(node.op).__name__ for node in nodes)
    assert kinds == {"Conv": 53, "FoldBatchNorm": 53, "MaxPool": 1, "GlobalAvgPool": 1, "Dense": 1}
    assert sum("residual" in node.inputs for node in nodes) == 16


def test_a_bias_folds_into_batch_norm_and_nothing_moves_across_a_relu():
    b = Builder()
    y = add_batch_norm(b, "bn1", add_conv(b, "conv", "x", 4, 4, Window((1, 1)), bias=True), 4)
    y = add_batch_norm(b, "bn2", b.add("relu", Relu(), x=y), 4)
    graph = b.finish(b.add("add", Add(), x=y, other=y))
    assert [node.name for node in for_inference(graph).nodes] == ["bn1:fold", "conv", "bn2:fold", "bn2", "add"]
    assert_matches_reference(graph, current_isa(), x=(2, 4, 3, 3))


def test_a_value_with_another_reader_is_kept():
    b = Builder()
    graph = b.finish(b.add("relu", Relu(), x=add_conv(b, "conv", "x", 4, 4, Window((1, 1)))), "conv")
    assert len(for_inference(graph).nodes) == 2
    assert_matches_reference(graph, current_isa(), x=(2, 4, 3, 3))


def test_plans_that_fold_a_bias_differently_do_not_share_it():
    b = Builder()
    graph = b.finish(add_batch_norm(b, "bn", add_conv(b, "conv", "x", 4, 4, Window((1, 1)), bias=True), 4))
    inputs, weights = seeded({"x": (1, 4, 2, 2)}), seeded(graph.parameters)
    backend = CpuBackend(graph, weights, 1, Budget(10**9, False), current_isa())
    for outputs in ["bn"], ["bn", "conv"], ["bn"]:
        assert_close(backend.run(inputs, outputs, Schedule())[0], interpret(graph, inputs, weights)[0])
