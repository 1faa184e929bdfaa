"""What ONNX Runtime's quantizers write, against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import resrun
from tests.models.formats.onnx.building import noise
from tests.models.formats.onnx.test_quantized import int8_layers

pytestmark = pytest.mark.pytorch

X = noise(8, 3, 16, 16) + noise(8, 3, 1, 1)


def exported(torch, path, ending=lambda z: z):
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.fc = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(32, 6)
            self.a, self.b, self.c = (nn.Conv2d(16, 16, side, padding=side // 2) for side in (3, 3, 1))

        def forward(self, x):
            x = torch.max_pool2d(self.stem(x).relu(), 2)
            x = (x + self.b(self.a(x).relu())).relu()
            x = torch.cat([x * self.c(x).sigmoid(), nn.functional.leaky_relu(x - 0.3)], 1)
            return ending(self.fc(nn.functional.adaptive_avg_pool2d(nn.functional.avg_pool2d(x, 2), 1).flatten(1)))

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        how = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False, "opset_version": 17}
        torch.onnx.export(Net().eval(), (torch.from_numpy(X),), path, **how)
    return path


def answer(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    file = onnx.load(path)
    stored = {tensor.name: tensor for tensor in file.graph.initializer}
    for node in file.graph.node:  # on AVX2 its sums of uint8 by int8 saturate, so it gets the same weights as uint8
        if node.op_type in ("QLinearConv", "QGemm") and stored[node.input[2]].data_type == onnx.TensorProto.UINT8:
            for name in node.input[3], node.input[5]:
                moved = numpy_helper.to_array(stored[name]).astype(int) + 128
                stored[name].CopyFrom(numpy_helper.from_array(np.asarray(moved, np.uint8), name))
    return onnxruntime.InferenceSession(file.SerializeToString(), options).run(None, {"x": x})[0]


def quantized(source, form, activations, **how):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        feeds = iter([{"x": X}])

        def get_next(self):
            return next(self.feeds, None)

    path = source.with_name(f"{form}.onnx")
    q.quantize_static(source, path, Reader(), q.QuantFormat[form], activation_type=q.QuantType[activations], **how)
    return path


def assert_within_a_code(got, expected):
    errors = np.abs(got - expected) / (np.ptp(np.append(expected, 0)) / 255)
    assert errors.max() < 1.5
    assert errors.mean() < 0.3


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_static(torch, tmp_path, form, activations, per_channel, reduce_range):
    source = exported(torch, tmp_path / "m.onnx")
    path = quantized(source, form, activations, per_channel=per_channel, reduce_range=reduce_range)
    model = resrun.load(path)
    assert_within_a_code(model(X), answer(path, X))
    assert int8_layers(model).keys() == {"a", "b", "c"}
    model.save(tmp_path / "again.onnx")
    np.testing.assert_array_equal(resrun.load(tmp_path / "again.onnx")(X), model(X))
    assert_within_a_code(model(X), answer(tmp_path / "again.onnx", X))


def test_symmetric_activations(torch, tmp_path):
    path = quantized(exported(torch, tmp_path / "m.onnx"), "QDQ", "QInt8", extra_options={"ActivationSymmetric": True})
    assert np.abs((model := resrun.load(path))(X) - (y := answer(path, X))).max() < 1.1 * np.abs(y).max() / 127
    assert int8_layers(model).keys() == {"a", "b", "c"}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("ending", [lambda z: (9 * z).softmax(1), lambda z: (9 * z).sigmoid()])
def test_quantized_probabilities(torch, tmp_path, form, ending):
    model = resrun.load(
        path := quantized(exported(torch, tmp_path / "m.onnx", ending), form, "QUInt8", reduce_range=True)
    )
    np.testing.assert_allclose(*model.run({"x": X}).values(), answer(path, X), atol=3 / 255)
    picture = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    best = model.classify(picture)[0].predictions[0]
    assert best.probability == pytest.approx(answer(path, model.preprocess(picture))[0, best.index], abs=3 / 255)


def test_dynamic(torch, tmp_path):
    from onnxruntime import quantization as q

    q.quantize_dynamic(
        exported(torch, tmp_path / "m.onnx"), path := tmp_path / "q.onnx", weight_type=q.QuantType.QUInt8
    )
    model = resrun.load(path)
    assert len(model.classes) == 6
    assert_within_a_code(model(X), np.concatenate([answer(path, x[None]) for x in X]))
