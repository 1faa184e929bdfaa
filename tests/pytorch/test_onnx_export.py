import numpy as np
import onnx
import pytest

import resrun
from resrun.api.model import Model
from resrun.data.images.preprocessing import Preprocessing
from resrun.graph.graph import Builder
from resrun.graph.ops import AvgPool, Dense, GlobalAvgPool, MaxPool, Window
from resrun.models.network import Network
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from tests.graphs import add_conv, assert_close, seeded
from tests.nets import convnext_layers, every_layer, tensor_graph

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
