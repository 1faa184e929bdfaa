"""Standalone exports, and the JSON file beside every export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

import resrun
from resrun.data.images.preprocessing import Preprocessing
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.tasks.sigmoid import BINARY, MULTI_LABEL
from tests.commands import call
from tests.graphs import seeded
from tests.models.tiny import GROUPED, seeded_state, tiny_network
from tests.quantization.lively import X

PIXELS = np.random.RandomState(0).randint(0, 256, (3, 1, 1, 3), np.uint8) // 2 + np.arange(32, dtype=np.uint8)[:, None]
PIXELS = np.ascontiguousarray(np.broadcast_to(PIXELS, (3, 32, 32, 3)))
SQUASHED = Preprocessing(32, 32, "squash", "bicubic", (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))


def network_of(kind):
    plain = replace(tiny_network(), preprocessing=SQUASHED)
    if kind == "grey":
        state = seeded_state() | seeded({"conv1.weight": (4, 1, 7, 7)})
        return resrun.load(state, class_names=plain.classes, image_size=32, fit="squash")._session.network
    if kind == "int8":
        save_network(plain, "plain.safetensors")
        return resrun.load("plain.safetensors").quantize(X[:16])._session.network
    return {
        "plain": plain,
        "bgr": replace(plain, preprocessing=replace(SQUASHED, bgr=True)),
        "multi-label": replace(plain, task=MULTI_LABEL, thresholds=(0.2, 0.4, 0.6)),
        "binary": Network("one", GROUPED.graph(1), seeded_state(classes=1), ("no", "yes"), SQUASHED, task=BINARY),
    }[kind]


def saved(kind):
    save_network(network_of(kind), "m.safetensors")
    return resrun.load("m.safetensors")


def probabilities(model, images=PIXELS):
    results = model.classify(list(images), topk=len(model.classes))
    return np.array([[p.probability for p in sorted(each.predictions, key=lambda p: p.index)] for each in results])


def sidecar():
    return json.loads(Path("m.json").read_text())


KINDS = "plain", "bgr", "grey", "multi-label", "binary", "int8"


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_give_the_models_probabilities_and_the_file_loads_back(kind, pictures):
    model = saved(kind)
    assert call("export", "--model", "m.safetensors", "--output", "m.onnx", "--standalone").status == 0
    onnx.checker.check_model("m.onnx", full_check=True)
    expected, again = probabilities(model), resrun.load("m.onnx")
    (y,) = ReferenceEvaluator("m.onnx").run(["probabilities"], {"pixels": PIXELS})
    np.testing.assert_allclose(y, expected, atol=2e-3 if kind == "int8" else 1e-5)
    np.testing.assert_allclose(again.run({"pixels": PIXELS})["probabilities"], expected, atol=1e-5)
    assert again.classify(pictures, topk=None) == model.classify(pictures, topk=None)
    np.testing.assert_array_equal(again.embed(pictures), model.embed(pictures))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_the_json_file_is_enough_to_use_a_plain_export(kind):
    (model := saved(kind)).save("m.onnx")
    about, steps = sidecar(), sidecar()["preprocessing"]
    x = PIXELS @ [[0.299], [0.587], [0.114]] if steps["channel_order"] == "L" else PIXELS
    x = (x / 255 - steps["mean"]) / steps["std"]
    x = (x[..., ::-1] if steps["channel_order"] == "BGR" else x).transpose(0, 3, 1, 2).astype(about["input"]["dtype"])
    (y,) = ReferenceEvaluator("m.onnx").run([about["output"]["name"]], {about["input"]["name"]: x})
    y = np.exp(y) / (1 + np.exp(y) if about["output"]["activation"] == "sigmoid" else np.exp(y).sum(1, keepdims=True))
    np.testing.assert_allclose(
        np.hstack([1 - y, y]) if about["task"] == "binary" else y, probabilities(model), atol=1e-5
    )
    assert tuple(about["classes"]) == model.classes
    assert about["thresholds"] == ([0.2, 0.4, 0.6] if kind == "multi-label" else None)
    assert [steps[key] for key in ("fit", "resize", "size")] == ["squash", 32, 32]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_standalone_file_that_another_tool_changed_is_not_normalised_twice(kind):
    (model := saved(kind)).save("m.onnx", standalone=True)
    file = onnx.load("m.onnx")
    file.graph.node[0].output[0] = file.graph.node[1].input[0] = "renamed"
    onnx.save(file, "m.onnx")
    np.testing.assert_allclose(probabilities(resrun.load("m.onnx")), probabilities(model), atol=1e-5)


def test_a_changed_standalone_file_that_pads_is_refused(tiny_file, pictures):
    (model := resrun.load(tiny_file)).save("m.onnx", standalone=True)
    assert resrun.load("m.onnx").classify(pictures) == model.classify(pictures)
    file = onnx.load("m.onnx")
    file.graph.node[0].output[0] = file.graph.node[1].input[0] = "renamed"
    onnx.save(file, "m.onnx")
    with pytest.raises(resrun.Error, match="without --standalone"):
        resrun.load("m.onnx").classify(pictures)


@pytest.mark.parametrize(("kind", "standalone"), [("bgr", False), ("bgr", True), ("multi-label", False)])
def test_the_json_file_stands_in_for_lost_metadata(kind, standalone):
    (model := saved(kind)).save("m.onnx", standalone=standalone)
    file, photos = onnx.load("m.onnx"), [Image.fromarray(each).resize((70, 45)) for each in PIXELS]
    del file.metadata_props[:]
    onnx.save(file, "m.onnx")
    again = resrun.load("m.onnx")
    assert again.classes == model.classes
    np.testing.assert_allclose(probabilities(again, photos), probabilities(model, photos), atol=1e-5)


def test_the_json_file_keeps_the_limits_and_the_white_level():
    network = network_of("multi-label")
    thresholds, preprocessing = (0.9,) * len(network.classes), replace(network.preprocessing, white_level=4095)
    save_network(
        replace(network, thresholds=thresholds, min_probability=0.95, preprocessing=preprocessing), "m.safetensors"
    )
    resrun.load("m.safetensors").save("m.onnx")
    file = onnx.load("m.onnx")
    del file.metadata_props[:]
    onnx.save(file, "m.onnx")
    again = resrun.load("m.onnx")._session.network
    assert (again.thresholds, again.min_probability, again.preprocessing) == (thresholds, 0.95, preprocessing)


def test_a_graph_with_its_own_pixels_and_probabilities_is_exported():
    (model := saved("plain")).save("m.onnx")
    file, names = onnx.load("m.onnx"), {"x": "pixels", "fc": "probabilities"}
    file.graph.input[0].name = file.graph.node[0].input[0] = names["x"]
    file.graph.output[0].name = file.graph.node[-1].output[0] = file.graph.node[-1].name = names["fc"]
    onnx.save(file, "m.onnx")
    resrun.load("m.onnx").save("again.onnx", standalone=True)
    onnx.checker.check_model("again.onnx", full_check=True)
    (y,) = ReferenceEvaluator("again.onnx").run(None, {"pixels": PIXELS})
    np.testing.assert_allclose(y, probabilities(model), atol=1e-5)


@pytest.mark.parametrize("output", ["m.safetensors", "m.onnx", "m.onnx --standalone"])
def test_a_min_probability_is_stored_kept_and_removed(tiny_file, pictures, output):
    def reasons(file):
        return {result.to_dict().get("reason") for result in resrun.load(file).classify(pictures)}

    file, *options = output.split()
    assert call("export", "--model", tiny_file, "--output", file, "--min-probability", 0.999, *options).status == 0
    assert reasons(file) == {"low-probability"}
    resrun.load(file).save("m.onnx")
    assert sidecar()["min_probability"] == 0.999
    resrun.load("m.onnx").save("m.onnx", min_probability=0)
    assert (reasons("m.onnx"), sidecar()["min_probability"]) == ({None}, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [("m.safetensors --standalone", "m.onnx"), ("m.onnx --min-probability 80", "from 0 to 1")],
)
def test_a_wrong_call_writes_nothing(tiny_file, options, message):
    ending = call("export", "--model", tiny_file, "--output", *options.split())
    assert (ending.status, message in ending.err, list(Path().iterdir())) == (2, True, []), ending.err


def test_an_unrelated_json_file_is_replaced_only_with_overwrite(tiny_file, caplog):
    Path("m.json").write_text(mine := '["a", "b", "c"]')
    export = "export", "--model", tiny_file, "--output", "m.onnx"
    assert (call(*export).status, Path("m.onnx").exists()) == (2, False)
    assert call(*export, "--overwrite", "--class-names", "m.json").status == 2
    resrun.load(tiny_file).save("m.onnx")
    assert (Path("m.json").read_text(), "m.json is another file" in caplog.text) == (mine, True)
    assert call(*export, "--overwrite").status == 0
    assert sidecar()["classes"] == ["daisy", "rosé", "向日葵"]
    Path("m.onnx").unlink()
    assert call(*export, "--standalone").status == 0  # its own earlier file is no obstacle
    assert sidecar()["input"] == {"name": "pixels", "dtype": "uint8", "shape": ["batch", 32, 32, 3], "layout": "NHWC"}
