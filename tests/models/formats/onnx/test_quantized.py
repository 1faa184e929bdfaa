"""Quantized files, against onnx's reference. tests/pytorch has those that ONNX Runtime writes."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import resrun
from resrun.graph.int8_ops import Int8Conv
from resrun.graph.serialize import graph_to_json
from tests.commands import call
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved, small_classifier

X = noise(3, 3, 8, 8)
LOGIT_STEP = 0.02


class Qdq:
    """Writes layers as ONNX Runtime's QDQ form has them."""

    def __init__(self, dtype, largest, per_channel):
        self.nodes, self.constants, self.dtype, self.largest, self.per_channel = [], {}, dtype, largest, per_channel

    def rounded(self, op, inputs, y, step, zero, **attributes):
        self.constants |= {f"{y}.s": np.float32(step), f"{y}.z": self.dtype(zero + np.iinfo(self.dtype).min)}
        self.nodes += [
            node(op, inputs, f"{y}.f", name=y, **attributes),
            node("QuantizeLinear", f"{y}.f {y}.s {y}.z", f"{y}.q"),
            node("DequantizeLinear", f"{y}.q {y}.s {y}.z", y),
        ]

    def weighted(self, op, x, y, shape, step, zero, **attributes):
        rng = np.random.default_rng(len(self.nodes))
        scale = rng.uniform(1, 2, shape[:1] if self.per_channel else ()) / self.largest / np.prod(shape[1:]) ** 0.5
        self.constants[f"{y}.i"] = rng.integers(-self.largest, self.largest + 1, shape, np.int8)
        self.constants |= {f"{y}.ws": np.float32(scale), f"{y}.b": noise(shape[0]) / 10}
        self.nodes.append(node("DequantizeLinear", f"{y}.i {y}.ws", f"{y}.w", axis=0))
        self.rounded(op, f"{x} {y}.w {y}.b", y, step, zero, **attributes)


def qdq_file(dtype=np.int8, largest=127, per_channel=True):
    q, pads = Qdq(dtype, largest, per_channel), [1, 1, 1, 1]
    q.rounded("Identity", "x", "image", 0.03, 120)
    q.weighted("Conv", "image", "stem", (16, 3, 3, 3), 0.013, 0, pads=pads)
    q.rounded("MaxPool", "stem", "pool", 0.013, 0, kernel_shape=[2, 2])
    q.weighted("Conv", "pool", "a", (16, 16, 3, 3), 0.011, 0, pads=pads)
    q.weighted("Conv", "a", "b", (16, 4, 3, 3), 0.021, 131, pads=pads, group=4)
    q.rounded("Add", "b pool", "sum", 0.031, 77)
    q.weighted("Conv", "sum", "unpadded", (8, 16, 1, 1), 0.033, 100)
    q.weighted("Conv", "unpadded", "padded", (8, 8, 3, 3), 0.017, 0, pads=pads)
    q.rounded("GlobalAveragePool", "padded", "mean", 0.009, 0)
    q.rounded("Flatten", "mean", "features", 0.009, 0)
    q.weighted("Gemm", "features", "y", (5, 8), LOGIT_STEP, 128, transB=1)
    return model_of(q.nodes, {"x": ("n", 3, 8, 8)}, "y", q.constants)


def int8_layers(model):
    return {node.name: node.op.wide for node in model._session.network.graph.nodes if isinstance(node.op, Int8Conv)}


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize(("dtype", "largest", "per_channel"), [(np.int8, 127, True), (np.uint8, 7, False)])
def test_qdq_runs_on_the_files_own_weights(tmp_path, backend, dtype, largest, per_channel):
    model = resrun.load(saved(file := qdq_file(dtype, largest, per_channel), tmp_path / "q.onnx"), backend=backend)
    errors = np.abs(model(X) - reference(file, x=X)["y"]) / LOGIT_STEP
    assert errors.max() < 1.01
    assert errors.mean() < 0.15
    assert int8_layers(model) == dict.fromkeys(["a", "b", "unpadded"], largest == 127)
    stored = next(numpy_helper.to_array(tensor) for tensor in file.graph.initializer if tensor.name == "a.i")
    np.testing.assert_array_equal(model.state_dict()["a.int8_weight"], stored, strict=True)


def test_it_saves_exports_and_pickles_but_does_not_train(tmp_path):
    model = resrun.load(path := saved(qdq_file(), tmp_path / "q.onnx"))
    for name in "m.safetensors", "m.onnx":
        model.save(tmp_path / name)
        np.testing.assert_array_equal(resrun.load(tmp_path / name)(X), model(X))
        assert int8_layers(resrun.load(tmp_path / name)) == int8_layers(model)
    exported = onnx.load(tmp_path / "m.onnx")
    exported.opset_import[0].version = 19  # the reference has no older DequantizeLinear
    assert np.abs(reference(exported, x=X).popitem()[1] - model(X)).max() < 1.01 * LOGIT_STEP
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), model(X))
    assert model.embed(np.zeros((8, 8, 3), np.uint8)).shape == (1, 8)
    with pytest.raises(resrun.UsageError, match="int8 model cannot be trained"):
        resrun.Trainer(model)
    assert {"Int8Conv", "Int8MatrixConv"}.intersection(call("profile", "--model", path).out.split())
    assert call("verify", "--model", path).status == 0


def test_a_model_file_that_hides_wide_weights_is_refused(tmp_path):
    path = tmp_path / "m.safetensors"
    resrun.load(saved(qdq_file(), tmp_path / "q.onnx")).save(path)
    mark = rb",\"wide\":true"
    path.write_bytes(path.read_bytes().replace(mark, b" " * len(mark)))
    with pytest.raises(resrun.ModelError, match="could overflow"):
        resrun.load(path)(X)


def test_our_own_export_comes_back_as_it_was(tmp_path):
    x = noise(8, 3, 16, 16)
    small = resrun.load(saved(small_classifier(), tmp_path / "m.onnx")).quantize(x)
    small.save(path := tmp_path / "q.onnx")
    again = resrun.load(path)
    np.testing.assert_array_equal(again(x), small(x))
    np.testing.assert_equal(again.state_dict(), small.state_dict())
    assert int8_layers(again) == int8_layers(small) == {"stem": True, "layer1.0.conv1": False}
    assert str(graph_to_json(again._session.network.graph)).count("wide") == 1  # only where it is true
    file = onnx.load(path)
    del file.metadata_props[:]
    np.testing.assert_allclose(resrun.load(saved(file, path))(x), small(x), atol=0.01)


def test_other_widths_are_refused(tmp_path):
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "y")]
    file = model_of(nodes, {"x": (2, 3)}, "y", {"s": np.float32(1), "z": np.int16(0)}, 21)
    with pytest.raises(resrun.ModelError, match="quantizes to int16"):
        resrun.load(saved(file, tmp_path / "q.onnx"))
