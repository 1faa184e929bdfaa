import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import resrun
from resrun.models.families.convnext import ConvNeXtSpec
from resrun.models.formats.onnx import export
from tests.commands import call
from tests.graphs import assert_close, seeded
from tests.nets import every_layer


def sizes(value):
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def test_the_command_writes_a_valid_file_that_describes_itself(tiny_file, tmp_path):
    path, model = tmp_path / "m.ONNX", resrun.load(tiny_file)
    assert call("export", "--model", tiny_file, "--output", path, "--fit", "pad", "--image-size", 40).status == 0
    onnx.checker.check_model(path, full_check=True)
    file, x = onnx.load(path), seeded({"x": (2, 3, 21, 18)})["x"]
    description = json.loads(file.metadata_props[0].value)
    assert (description["classes"], description["preprocessing"]["fit"]) == (list(model.classes), "pad")
    assert sizes(file.graph.input[0]) == ["batch", 3, "height", "width"]
    assert_close(ReferenceEvaluator(file).run(None, {"x": x})[0], model(x), 1e-4)


@pytest.mark.parametrize("v2", [False, True])
def test_a_convnext_reads_back_with_its_ops_and_tensors(tmp_path, v2):
    state = seeded(ConvNeXtSpec((1, 1), 96, v2).graph(3).parameters)
    assert state["stages.0.blocks.0.mlp.fc1.weight"].ndim == 2
    (model := resrun.load(state)).save(tmp_path / "m.onnx")
    loaded = resrun.load(tmp_path / "m.onnx")
    np.testing.assert_equal(dict(loaded.state_dict()), state)
    before, after = ([node.op for node in each._session.network.graph.nodes] for each in (model, loaded))
    assert after == before


def test_a_size_that_the_layers_fix_is_declared(tmp_path):
    resrun.create(every_layer(), image_size=20).save(tmp_path / "m.onnx")
    assert sizes(onnx.load(tmp_path / "m.onnx").graph.input[0]) == ["batch", 3, 20, 20]


def test_weights_too_large_for_protobuf_go_beside_the_file(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 100)
    model = resrun.load(tiny_file)
    model.save(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.json", "m.onnx", "m.onnx.data"]
    onnx.checker.check_model(tmp_path / "m.onnx")
    for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), model.state_dict()[tensor.name])


@pytest.mark.parametrize(
    ("output", "status", "message"),
    [("m.pth", 2, ".onnx or .safetensors"), ("old.onnx", 2, "--overwrite"), ("none/m.onnx", 1, "cannot write")],
)
def test_a_wrong_output_is_refused(tiny_file, tmp_path, output, status, message):
    (tmp_path / "old.onnx").write_text("mine")
    ending = call("export", "--model", tiny_file, "--output", tmp_path / output)
    assert ending.status == status
    assert message in ending.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_fields_of_version_3_are_read_back(tiny_file, tmp_path):
    network = resrun.load(tiny_file, white_level=4095, fit="border")._session.network
    export.save_onnx(replace(network, licence="cc-by-nc-4.0", label_columns=("a", "b")), tmp_path / "m.onnx")
    assert json.loads(onnx.load(tmp_path / "m.onnx").metadata_props[0].value)["version"] == 3
    again = resrun.load(tmp_path / "m.onnx")._session.network
    assert (again.licence, again.label_columns) == ("cc-by-nc-4.0", ("a", "b"))
    assert (again.preprocessing, again.preprocessing.white_level) == (network.preprocessing, 4095)
