"""The model zoo's graphs, as the onnx package ships them. tests/pytorch runs them against ONNX Runtime."""

import pytest

import resrun
from resrun.graph.ops import FoldBatchNorm
from resrun.graph.passes.fusion import for_inference
from resrun.graph.serialize import graph_from_json, graph_to_json
from resrun.graph.tensor_ops import Binary
from resrun.models.sources import unread_network
from tests.models.formats.onnx.building import ZOO


def fused_ops(graph):
    return sorted(type(n.op).__name__ for n in for_inference(graph).nodes if not isinstance(n.op, FoldBatchNorm))


@pytest.mark.parametrize("name", ZOO)
def test_each_is_a_classifier_for_any_batch(name):
    network = resrun.load(ZOO[name])._session.network
    graph = network.graph
    assert graph.shapes({graph.inputs[0]: (5, 3, 224, 224)})[graph.outputs[0]] == (5, 1000)
    assert (network.preprocessing.size, network.classes[0]) == (224, "tench")
    assert graph_from_json(graph_to_json(graph)) == graph
    assert all(":" not in node.name and node.name == node.output for node in graph.nodes)


def test_resnet50_fuses_like_the_built_in_one_and_takes_any_size():
    graph = resrun.load(ZOO["resnet50"], image_size=320)._session.network.graph
    assert fused_ops(graph) == fused_ops(unread_network("resnet50").graph)


def test_caffes_scale_layers_join_their_batch_norms():
    assert not any(isinstance(node.op, Binary) for node in resrun.load(ZOO["densenet121"])._session.network.graph.nodes)


def test_a_size_that_the_layers_cannot_take_is_refused():
    with pytest.raises(resrun.ShapeError, match=r"does not take images of 320x320.*25088 features"):
        resrun.load(ZOO["vgg19"], image_size=320)
