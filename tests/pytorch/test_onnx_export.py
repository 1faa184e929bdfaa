from collections import Counter

import numpy as np
import onnx
import pytest

import resrun
from resrun.api.model import Model
from resrun.data.images.preprocessing import Preprocessing
from resrun.graph.graph import Builder
from resrun.graph.ops import AvgPool, Conv, Dense, GlobalAvgPool, MaxPool, Window
from resrun.models.network import Network
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from tests.graphs import add_conv, assert_close, seeded
from tests.models.formats.onnx.test_qdq import WIDE
from tests.nets import convnext_layers, every_layer, tensor_graph
from tests.quantization.lively import X, error_beside_spread, in_int8, lively_state
from tests.quantization.test_signed import convnext

pytestmark = pytest.mark.pytorch


def assert_onnx_runtime_agrees(model, x, path):
    import onnxruntime

    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], model(x), 1e-4)
    assert_close(resrun.load(path)(x), model(x), 1e-5)


@pytest.mark.parametrize("name", ["resnet18", "resnext50_32x4d"])
def test_resnets(twin, tmp_path, name):
    model, x = resrun.load(twin.weights_file(name)), twin.photos(2)[0][:, :, :197, :131]
    assert_onnx_runtime_agrees(model, np.ascontiguousarray(x), tmp_path / "m.onnx")


def test_every_layer(torch, tmp_path):
    model, x = resrun.create(every_layer(), image_size=20), seeded({"x": (4, 3, 20, 20)})["x"]
    resrun.Trainer(model).step(x, [0, 1, 2, 3])
    assert_onnx_runtime_agrees(model, x, tmp_path / "m.onnx")


def test_a_convnext_block(torch, tmp_path):
    model = resrun.create(convnext_layers())
    model.load_state_dict(seeded({name: value.shape for name, value in model.state_dict().items()}))
    assert_onnx_runtime_agrees(model, seeded({"x": (2, 3, 20, 28)})["x"], tmp_path / "m.onnx")


@pytest.mark.parametrize("family", ["resnet", "convnext"])
def test_onnx_runtime_runs_every_int8_layer_in_int8(torch, family):
    import onnxruntime

    model = convnext() if family == "convnext" else resrun.load(lively_state(WIDE), image_size=32)
    (small := model.quantize(X[:16])).save("q.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    (y,) = onnxruntime.InferenceSession("q.onnx", options).run(None, {"x": X[16:]})
    assert error_beside_spread(y, small(X[16:])) < error_beside_spread(small(X[16:]), model(X[16:]))
    kinds = Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
    floats = sum(type(node.op) is Conv for node in small._session.network.graph.nodes)
    assert kinds["Conv"] + kinds["FusedConv"] == floats
    assert kinds["QLinearConv"] + kinds["MatMulIntegerToFloat"] >= len(in_int8(small))
    assert kinds["QLinearAdd"] == (2 if family == "resnet" else 0)
    assert not kinds.keys() & {"MatMul", "MatMulNBits", "FusedMatMul"}


def rare_windows():
    b = Builder()
    y = add_conv(b, "conv", "x", 3, 4, Window((4, 3), (2, 2), same="lower"))
    y = b.add("max", MaxPool(Window((2, 3), (1, 2), same="upper")), x=y)
    y = b.add("average", AvgPool(Window((2, 2), (2, 2), (1, 0, 0, 1), (2, 1), ceil=True), False), x=y)
    y = b.add("pool", GlobalAvgPool(), x=y)
    graph = b.finish(b.add("fc", Dense(), x=y, weight=b.parameter("fc.weight", 3, 4)))
    return graph, seeded(graph.parameters)


@pytest.mark.parametrize("make", [tensor_graph, rare_windows])
def test_what_only_an_imported_network_has(torch, tmp_path, make):
    graph, weights = make()
    network = Network("odd", graph, weights, tuple("abc"), Preprocessing(22, 22))
    assert_onnx_runtime_agrees(
        Model(Session(network, Runtime(None, None, "CPU"))), seeded({"x": (2, 3, 22, 22)})["x"], tmp_path / "m.onnx"
    )
