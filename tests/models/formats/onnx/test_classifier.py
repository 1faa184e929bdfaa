import json
import logging

import numpy as np
import pytest
from onnx import helper

import resrun
from resrun.graph.passes.fusion import for_inference
from tests.commands import call
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved, small_classifier
from tests.training.stripes import CLASSES, write_images

HEAD = [node("GlobalAveragePool", "f", "g"), node("Flatten", "g", "h"), node("MatMul", "h head", "y")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def ops_of(model):
    return [type(node.op).__name__ for node in for_inference(model._session.network.graph).nodes]


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (4, 3, 16, 16), ("n", 3, "h", "w"), (1, 1, 16, 16)])
def test_any_batch_and_size_work_and_survive_saving(path, shape):
    model = resrun.load(saved(small_classifier(shape), path))
    model.save(path.with_suffix(".safetensors"))
    again = resrun.load(path.with_suffix(".safetensors"))
    for x in noise(5, shape[1], 16, 16), noise(1, shape[1], 9, 22):
        assert_close(model(x), reference(small_classifier(("n", *x.shape[1:])), x=x)["y"])
        np.testing.assert_array_equal(again(x), model(x))
    assert ops_of(model) == ["FoldBatchNorm", "Conv", "Conv", "GlobalAvgPool", "Dense"]
    assert model._session.network.preprocessing.shape == (shape[1], *[224 if shape[2] == "h" else 16] * 2)


def test_tensors_have_pytorchs_names(path):
    state = resrun.load(saved(small_classifier(), path)).state_dict()
    layers = {"stem": "weight", "layer1.0.conv1": "weight bias", "fc": "weight bias"}
    layers["bn"] = "weight bias running_mean running_var num_batches_tracked"
    assert state.keys() == {f"{layer}.{role}" for layer, roles in layers.items() for role in roles.split()}


@pytest.mark.parametrize(
    ("opset", "ending"),
    [
        (19, [node("Softmax", "scores", "y")]),
        (19, [node("LogSoftmax", "scores", "y")]),
        (19, [node("Reshape", "scores wide", "y")]),
        (19, [node("Reshape", "scores wide", "maps"), node("Softmax", "maps", "y", axis=1)]),
    ],
)
def test_an_ending_is_stripped_but_run_gives_it(path, opset, ending):
    file, x = small_classifier(("n", 3, 16, 16), ending, opset), noise(2, 3, 16, 16)
    model = resrun.load(saved(file, path))
    assert_close(model(x), reference(small_classifier(x.shape), x=x)["y"])
    assert_close(model.run({"x": x})["y"], reference(file, x=x)["y"])
    assert model.run({"x": x})["y"].shape == reference(file, x=x)["y"].shape
    assert ops_of(model)[-1] == "Dense"


def test_run_works_on_a_built_in_model(tiny_file):
    model, x = resrun.load(tiny_file), noise(2, 3, 32, 32)
    np.testing.assert_array_equal(model.run({"x": x})["fc"], model(x))
    with pytest.raises(resrun.UsageError, match="'x' is missing, 'image' is not an input"):
        model.run({"image": x})
    with pytest.raises(resrun.ShapeError, match=r"input 'x'.*\(N, C, H, W\)"):
        model.run({"x": x[0]})


def test_tensorflows_way_of_writing_layers_fuses(path):
    nodes = [
        node("Pad", "input:0 pads", "padded:0"),
        node("Conv", "padded:0 w", "conv:0", strides=[2, 2]),
        node("Add", "shift conv:0", "shifted:0"),
        node("Relu", "shifted:0", "f"),
        *HEAD,
        node("Add", "y bias", "out:0"),
    ]
    constants = {"pads": [0, 0, 0, 1, 0, 0, 2, 1], "w": noise(4, 3, 3, 3), "shift": noise(4, 1, 1)}
    file = model_of(nodes, {"input:0": (1, 3, 8, 8)}, "out:0", constants | {"head": noise(4, 5), "bias": noise(1, 5)})
    model, inputs = resrun.load(saved(file, path)), {"input:0": noise(1, 3, 8, 8)}
    assert ops_of(model) == ["Conv", "GlobalAvgPool", "Dense"]
    assert_close(model.run(inputs)["out:0"], reference(file, **inputs)["out:0"])


def test_a_value_with_two_readers_gets_no_bias(path):
    nodes = [node("Conv", "x w", "a"), node("Add", "a shift", "b"), node("Mul", "a b", "f"), *HEAD]
    constants = {"w": noise(4, 3, 3, 3), "shift": noise(4, 1, 1), "head": noise(4, 5)}
    file, x = model_of(nodes, {"x": (1, 3, 8, 8)}, "y", constants), noise(1, 3, 8, 8)
    assert_close(resrun.load(saved(file, path))(x), reference(file, x=x)["y"])


def test_a_constant_made_from_the_image_size_never_meets_another_size(path):
    nodes = [
        node("Conv", "x w", "a"),
        node("Shape", "a", "width", start=3),
        node("Cast", "width", "divisor", to=1),
        node("Div", "a divisor", "f"),
        *HEAD,
    ]
    file = model_of(nodes, {"x": ("n", 3, "h", "w")}, "y", {"w": noise(4, 3, 3, 3), "head": noise(4, 5)})
    model, x = resrun.load(saved(file, path), image_size=12), noise(3, 3, 12, 12)
    assert_close(model(x), reference(file, x=x)["y"])
    with pytest.raises(resrun.ShapeError, match="fixed height"):
        model(noise(1, 3, 6, 24))


@pytest.mark.parametrize(
    "pooling",
    [
        [node("ReduceSum", "a sides", "sum"), node("Div", "sum area", "f")],
        [node("Slice", "a half end down", "f")],
    ],
)
def test_constants_for_a_fixed_size_never_meet_another(path, pooling):
    constants = {"w": noise(4, 3, 1, 1), "head": noise(4, 5), "sides": [2, 3], "area": np.float32(144)}
    constants |= {"half": [6], "end": [2**62], "down": [2]}
    file = model_of([node("Conv", "x w", "a"), *pooling, *HEAD], {"x": (1, 3, 12, 12)}, "y", constants)
    model, x = resrun.load(saved(file, path)), noise(1, 3, 12, 12)
    model.save(path.with_name("copy.onnx"))
    for each in model, resrun.load(path.with_name("copy.onnx")):
        assert_close(each(x), reference(file, x=x)["y"])
        with pytest.raises(resrun.ShapeError):
            each(noise(1, 3, 16, 16))
    with pytest.raises(resrun.ShapeError, match="export it again"):
        resrun.load(path, image_size=16)


def test_an_open_size_that_the_head_fixes_must_be_given(path):
    nodes = [node("Flatten", "x", "flat"), node("MatMul", "flat head", "y")]
    saved(model_of(nodes, {"x": ("n", 1, "h", "w")}, "y", {"head": noise(64, 5)}), path)
    with pytest.raises(resrun.ModelError, match="Give the image size"):
        resrun.load(path).classify(np.zeros((8, 8, 3), np.uint8))
    assert len(resrun.load(path, image_size=8).classify(np.zeros((8, 8, 3), np.uint8))[0].predictions) == 5


@pytest.mark.parametrize(
    ("middle", "shape", "reason"),
    [
        ([node("ReduceMean", "a zero", "m"), node("Sub", "a m", "f")], (2, 3, 8, 8), "works across the batch"),
        ([node("Add", "a each", "f")], (2, 3, 8, 8), "works across the batch"),
        ([node("Identity", "a", "f")], (2, 3, 8, 9), "is not square"),
    ],
)
def test_what_is_no_classifier_still_runs(path, middle, shape, reason):
    constants = {"w": noise(4, 3, 3, 3), "head": noise(4, 5), "zero": [0], "each": noise(2, 4, 1, 1)}
    file, x = model_of([node("Conv", "x w", "a"), *middle, *HEAD], {"x": shape}, "y", constants), noise(*shape)
    model = resrun.load(saved(file, path))
    assert_close(model(x), reference(file, x=x)["y"])
    with pytest.raises(resrun.ModelError, match=f"not an image classifier.*{reason}"):
        model.classes  # noqa: B018


def test_the_log_says_what_preprocessing_is_assumed(path, caplog):
    with caplog.at_level(logging.INFO, "resrun"):
        resrun.load(saved(small_classifier((1, 3, 112, 112)), path))
    assert "carries no preprocessing, so it gets torchvision's: bilinear to 128, crop 112" in caplog.text


def test_our_own_description_is_read(path, caplog):
    settings = {"size": 20, "resize": 24, "fit": "pad", "interpolation": "box", "mean": [0.5] * 3, "std": [0.25] * 3}
    description = {"version": 1, "name": "mine", "classes": ["1", "5", "9"], "integer_labels": True}
    file = small_classifier(("n", 3, "h", "w"))
    helper.set_model_props(file, {"resrun": json.dumps(description | {"preprocessing": settings})})
    with caplog.at_level(logging.INFO, "resrun"):
        network = resrun.load(saved(file, path))._session.network
    assert (network.name, network.classes, network.integer_labels) == ("mine", ("1", "5", "9"), True)
    assert (network.preprocessing.size, network.preprocessing.fit, caplog.text) == (20, "pad", "")
    for damaged in "{", "[]", json.dumps(description), json.dumps(description | {"preprocessing": {"size": -5}}):
        helper.set_model_props(file, {"resrun": damaged})
        with pytest.raises(resrun.ModelError):
            resrun.load(saved(file, path))


def test_tensors_that_the_file_shares_learn_apart(path):
    file = small_classifier()
    file.graph.node[1].input[4] = "bn.weight"  # as exporters write a fresh BatchNorm
    model = resrun.load(saved(file, path))
    before = model.state_dict()
    resrun.Trainer(model, lr=0.1, freeze_bn=True).step(noise(4, 3, 16, 16), [0, 1, 2, 0])
    after = model.state_dict()
    assert not np.array_equal(after["bn.weight"], before["bn.weight"])
    np.testing.assert_array_equal(after["bn.running_var"], before["bn.running_var"])


def test_the_commands_fine_tune_it_and_keep_the_options(path, tmp_path):
    saved(small_classifier((1, 3, 32, 32), [node("Softmax", "scores", "y")]), path)
    data, tuned = write_images(tmp_path / "stripes", 10, seed=0), tmp_path / "tuned.safetensors"
    options = "--mean", "0.5", "--std", "0.3,0.3,0.3", "--resize", 32, "--freeze", "stem"
    ending = call("train", data, "--model", path, "--output", tuned, "--epochs", 2, *options)
    assert ending.status == 0, ending.err
    network = resrun.load(tuned)._session.network
    assert (network.classes, network.preprocessing.mean, network.preprocessing.resize) == (CLASSES, (0.5,) * 3, 32)
    assert resrun.evaluate(data, tuned, include_trained=True).top1 > 0.9
    assert call("verify", "--model", path).status == 0
