import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import resrun
from resrun import nn
from resrun.api.model import Model
from resrun.data.images.preprocessing import Preprocessing
from resrun.engine.backend import Schedule
from resrun.engine.verify import compare, relative_error
from resrun.graph.graph import Builder
from resrun.graph.int8_ops import UINT8, value_types
from resrun.graph.ops import AvgPool, Relu, Window
from resrun.graph.tensor_ops import FLATTEN, Concat, Unary
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.sources import open_network
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from tests.graphs import add_conv, seeded
from tests.models.tiny import BASIC, DEEP, GROUPED
from tests.quantization.lively import X, error_beside_spread, in_int8, lively_state

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def small():
    return resrun.load(lively_state(BASIC)).quantize(X[:16])


@pytest.fixture
def saved(small, tmp_path):
    small.save(tmp_path / "q.safetensors")
    return tmp_path / "q.safetensors"


@pytest.mark.parametrize("spec", [BASIC, GROUPED, DEEP])
@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_logits_stay_close_on_other_images(spec, backend):
    model = resrun.load(lively_state(spec), backend=backend)
    before = model(X[16:])
    small = model.quantize(X[:16])
    assert len(in_int8(small)) >= 7
    assert 0 < error_beside_spread(small(X[16:]), before) < 0.1
    np.testing.assert_array_equal(model(X[16:]), before)
    session = small._session
    assert all(
        check.passed for check in compare(session.network.graph, session.network.weights, session.backend, X[:1], 2)
    )


def test_grouped_layers_are_int8():
    model = resrun.create("resnext50_32x4d", classes=4)
    small = model.quantize(X[:8])
    assert len(in_int8(small)) == 53
    assert relative_error(small(X[:8]), model(X[:8])) < 0.03


@pytest.mark.parametrize("is_large", [False, True])
def test_a_resnets_stem_pool_and_large_shortcuts_are_uint8(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("resrun.graph.passes.int8.LEAST_UINT8_SHORTCUT", 1)
    model = resrun.load(lively_state(BASIC))
    small = model.quantize(X[:16])
    types = value_types(small._session.network.graph)
    assert [types[name] == UINT8 for name in ("conv1", "maxpool", "layer2.0.downsample.0")] == [True, True, is_large]
    assert error_beside_spread(small(X[16:]), model(X[16:])) < 0.1


def test_a_network_that_mixes_int8_and_float_layers():
    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    block = nn.Residual(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), conv(8, 8), nn.ReLU(), conv(8, 8)))
    body = conv(3, 8), block, nn.ReLU(), conv(8, 6), nn.ReLU(), conv(6, 8), nn.ReLU(), nn.MaxPool2d(2), conv(8, 4)
    model = resrun.create(nn.Sequential(*body, nn.Flatten(), nn.Linear(1024, 5)), image_size=32)
    small = model.quantize(X[:16])
    assert len(in_int8(small)) == 4
    assert error_beside_spread(small(X[16:]), model(X[16:])) < 0.1


@pytest.mark.parametrize("scale", [1e-4, 0.02, 1, 100])
def test_the_stem_fits_inputs_of_any_size(scale):
    body = nn.Conv2d(3, 16, 3, bias=False), nn.ReLU(), nn.Conv2d(16, 16, 3, bias=False), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5, bias=False)
    model, x = resrun.create(nn.Sequential(*body, *head), image_size=32), X * np.float32([[[scale]], [[scale]], [[0]]])
    small = model.quantize(x)
    assert len(in_int8(small)) == 2
    assert relative_error(small(x), model(x)) < 0.02


def test_layers_may_stay_in_float():
    model = resrun.load(lively_state(BASIC))
    small = model.quantize(X[:16], keep_float=["conv1", "layer1", "layer2.1.conv1"])
    assert in_int8(small) == ["layer2.0.conv1", "layer2.0.downsample.0", "layer2.0.conv2", "layer2.1.conv2"]
    assert error_beside_spread(small(X[16:]), model(X[16:])) < 0.1
    with pytest.raises(resrun.UsageError, match="'layer'"):
        model.quantize(X, keep_float="layer")
    with pytest.raises(resrun.UsageError, match="leaves none"):
        model.quantize(X, keep_float=["layer1", "layer2"])


@pytest.mark.parametrize("size", [0, 1e-8, 1e-24, 1e-37])
@pytest.mark.parametrize("channels", [slice(None), slice(2)])
def test_dead_channels_and_layers(size, channels):
    state = lively_state(BASIC)
    for role in "weight", "bias":
        state[f"layer1.0.bn1.{role}"][channels] *= np.float32(size)
    model = resrun.load(state)
    assert error_beside_spread(model.quantize(X[:16])(X[16:]), model(X[16:])) < 0.1


def test_joined_and_clipped_inputs_are_coded_and_a_convolutional_classifier_is_not():
    b, window = Builder(), Window.square(1)
    first = b.add("relu", Relu(), x=add_conv(b, "a", "x", 3, 8, window))
    second = b.add("relu6", Unary("clip", 0, 6), x=add_conv(b, "b", first, 8, 8, window, bias=True))
    x = b.add("joined", Concat(1), x0=first, x1=second)
    x = b.add("pool", AvgPool(Window.square(32)), x=b.add("last", Relu(), x=add_conv(b, "c", x, 16, 8, window)))
    graph = b.finish(b.add("y", FLATTEN, x=add_conv(b, "head", x, 8, 4, window)))
    network = Network("n", graph, seeded(graph.parameters), tuple("abcd"), Preprocessing(32, 32))
    model = Model(Session(network, Runtime(1, None, "CPU")))
    small, picture = model.quantize(X), np.random.default_rng(0).integers(80, 170, (32, 32, 3), np.uint8)
    assert in_int8(small) == ["a", "b", "c"]
    assert error_beside_spread(small(X), model(X)) < 0.1
    assert relative_error(small.embed(picture), model.embed(picture)) < 0.03


def test_pictures_calibrate_as_their_normalised_array(tiny_file):
    model = resrun.load(tiny_file)
    pictures = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    first, second = (
        model.quantize(iter(pictures)),
        model.quantize(model._session.network.preprocessing.normalize(pictures)),
    )
    np.testing.assert_array_equal(first(X), second(X))
    assert first.classes == model.classes


def test_the_same_bits_from_the_file_at_any_batch_and_threads(small, saved):
    np.testing.assert_array_equal(np.concatenate([resrun.load(saved, threads=3)(x[None]) for x in X[:3]]), small(X)[:3])
    assert load_file(saved)["layer1.0.conv1.int8_weight"].dtype == np.int8
    again = resrun.load(saved)
    again.load_state_dict(small.state_dict())
    np.testing.assert_array_equal(again(X), small(X))


def test_weights_stream_from_the_file(small, saved):
    loaded = resrun.load(saved)
    graph = loaded._session.network.graph
    streaming = Schedule(streamed=frozenset(name for name, shape in graph.parameters.items() if len(shape) > 1))
    np.testing.assert_array_equal(loaded._session.backend.run({"x": X}, graph.outputs, streaming)[0], small(X))


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_the_first_int8_format_opens(backend):
    expected = json.loads((FIXTURES / "model-v1-int8.json").read_text())
    np.testing.assert_allclose(
        resrun.load(FIXTURES / "model-v1-int8.safetensors", backend=backend)(X[:2]), expected, atol=2e-3
    )


def test_onnx_computes_the_same(small, tmp_path):
    small.save(tmp_path / "q.onnx")
    (y,) = ReferenceEvaluator(str(tmp_path / "q.onnx")).run(None, {"x": X[:2]})
    assert relative_error(y, small(X[:2])) < 2e-3  # a code may round the other way
    again = resrun.load(tmp_path / "q.onnx")
    assert in_int8(again) == in_int8(small)
    np.testing.assert_array_equal(again(X), small(X))


def rewired(layer, role, value):
    return lambda nodes, tensors: next(node for node in nodes if node["name"] == layer)["inputs"].update({role: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, tensors: tensors["layer1.0.conv1.int8_weight"].fill(65), "could overflow"),
        (lambda _, t: t.update({k: v.astype(np.float32) for k, v in t.items()}), "holds float32"),
        (rewired("layer1.0.conv1", "x", "x"), "must be 8-bit"),
        (rewired("avgpool", "x", "layer2.1.conv1"), "must be floats"),
        (rewired("layer1.0.conv1", "residual", "maxpool"), "a scale for each channel"),
    ],
)
def test_a_file_that_would_overflow_or_misread_is_refused(saved, change, message):
    with safe_open(saved, "numpy") as file:
        description, tensors = json.loads(file.metadata()["resrun"]), load_file(saved)
    change(description["graph"]["nodes"], tensors)
    del description["checksums"]
    save_file(tensors, saved.with_stem("bad"), {"resrun": json.dumps(description)})
    with pytest.raises(resrun.ModelError, match=message):
        resrun.load(saved.with_stem("bad"))(X[:1])


@pytest.mark.parametrize(
    ("images", "message"),
    [([], "needs images"), (X[:0], "needs images"), (X * np.inf, "NaN"), (X * 1e25, "huge"), (X[:, :2], "channels")],
)
def test_bad_calibration_images(images, message):
    with pytest.raises(resrun.Error, match=message):
        resrun.load(lively_state(BASIC)).quantize(images)


def test_blank_images_are_refused_and_one_that_is_not_is_enough():
    model = resrun.load(lively_state(BASIC), image_size=32)
    for blank in X[:1] * 0, [np.full((40, 40, 3), value, np.uint8) for value in (90, 200)]:
        with pytest.raises(resrun.UsageError, match="are blank"):
            model.quantize(blank)
    assert np.isfinite(model.quantize(X[:1])(X)).all()


def test_what_cannot_be_done_is_refused(small):
    with pytest.raises(resrun.UsageError, match="already"):
        small.quantize(X)
    with pytest.raises(resrun.UsageError, match="cannot be trained"):
        resrun.Trainer(small)
    with pytest.raises(resrun.ModelError, match="no layer to put in int8"):
        resrun.create(nn.Sequential(nn.Flatten(), nn.Linear(3072, 2)), image_size=32).quantize(X)


def test_unnormalised_values_are_refused_with_advice_that_works():
    model, pixels = resrun.load(lively_state(BASIC), image_size=32), np.full((1, 32, 32, 3), 255, np.uint8)
    pixels[:, :16] = 100
    x = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    with pytest.raises(resrun.UsageError, match=r"values reach 255.*model.preprocess.*mean= and std="):
        model.quantize(x)
    assert model.quantize(pixels).state_dict().keys() == model.quantize(model.preprocess(pixels)).state_dict().keys()
    assert np.isfinite(resrun.load(lively_state(BASIC), mean=0, std=1 / 255).quantize(x)(x)).all()


def test_an_int8_model_keeps_its_white_level_licence_and_label_columns(tiny_file, pictures):
    network = open_network(tiny_file)
    preprocessing = replace(network.preprocessing, white_level=4095.0, fit="border")
    save_network(
        replace(network, preprocessing=preprocessing, licence="cc-by-nc-4.0", label_columns=("kind",)),
        Path("m.safetensors"),
    )
    resrun.load("m.safetensors").quantize(pictures).save("q.safetensors")
    small = open_network("q.safetensors")
    assert (small.preprocessing, small.licence, small.label_columns) == (preprocessing, "cc-by-nc-4.0", ("kind",))


def test_unreadable_images_raise_or_are_skipped(tiny_file, pictures, caplog):
    model = resrun.load(tiny_file)
    clean = model.quantize(pictures).state_dict()
    (pictures / "bad.png").write_text("not a picture")
    with pytest.raises(resrun.ImageError, match=r"bad\.png"):
        model.quantize(pictures)
    np.testing.assert_equal(model.quantize(pictures, errors="skip").state_dict(), clean)
    assert "bad.png" in caplog.text
