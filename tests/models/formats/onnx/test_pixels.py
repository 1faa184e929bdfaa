"""Files that scale or normalise their own input. Each must get the pixels that it was made for."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import resrun
from tests.commands import call
from tests.graphs import assert_close
from tests.models.formats.onnx.building import node, noise, reference, saved, small_classifier
from tests.models.test_input_statistics import pictures_of, trained_on
from tests.training.stripes import write_images

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
BYTES = PICTURES.transpose(0, 3, 1, 2).astype(np.float32)
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
UNIT, BLUE_FIRST = BYTES / 255, BYTES[:, ::-1]
NORMALISED = (UNIT - MEAN) / STD
CAFFE = np.float32([104, 117, 123]).reshape(3, 1, 1)
OWN = np.float32([[0.74, 0.53, 0.71], [0.17, 0.2, 0.15]]).reshape(2, 3, 1, 1)

NORMALISE = [("Sub", MEAN), ("Div", STD)]
SWAP, FIRST, CAST = ("Gather", [2, 1, 0], {"axis": 1}), ("Transpose", {"perm": [0, 3, 1, 2]}), ("Cast", {"to": 1})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def batch_norm(mean, std, gain=1.3, bias=0.2):
    return "BatchNormalization", *(np.resize(np.float32(each), 3) for each in (gain, bias, mean, np.square(std)))


def quantized(step, zero):
    return [(op, step, np.uint8(zero)) for op in ("QuantizeLinear", "DequantizeLinear")]


def behind(steps, like=BYTES, **metadata):
    """A classifier behind these ops. Each step is an op, its other inputs and perhaps its attributes."""
    file, value, nodes = small_classifier(("n", 3 if 3 in like.shape[1:] else 1, 16, 16)), "x", []
    for index, (op, *rest) in enumerate(steps):
        attributes = rest.pop() if rest and isinstance(rest[-1], dict) else {}
        names = [f"k{index}_{place}" for place in range(len(rest))]
        for name, each in zip(names, rest, strict=True):
            constant = np.float32(each) if type(each) in (int, float) else np.asarray(each)
            file.graph.initializer.append(numpy_helper.from_array(np.asarray(constant), name))
        nodes.append(helper.make_node(op, [value, *names], [value := f"v{index}"], **attributes))
    file.graph.node[0].input[0] = value
    for each in reversed(nodes):
        file.graph.node.insert(0, each)
    kind = helper.np_dtype_to_tensor_dtype(like.dtype)
    file.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", kind, ("n", *like.shape[1:])))
    file.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    helper.set_model_props(file, metadata)
    return file


def assert_classifies_as(model, file, x, within=1e-3):
    z = reference(file, x=x)["y"].astype(float)
    rows = [sorted(result.predictions, key=lambda each: each.index) for result in model.classify(PICTURES)]
    got = [[each.probability for each in row] for row in rows]
    np.testing.assert_allclose(got, np.exp(z - np.logaddexp.reduce(z, 1, keepdims=True)), atol=within)


def assert_takes(model, x):
    np.testing.assert_allclose(model.preprocess(PICTURES), x, atol=1e-4 * np.abs(x).max())


def last(x):
    return x.transpose(0, 2, 3, 1)


CASES = {
    "nothing": ([], NORMALISED),
    "normalises": (NORMALISE, UNIT),
    "scales": ([("Div", 255)], BYTES),
    "scales by 256": ([("Mul", 1 / 256)], BYTES),
    "scales and normalises": ([("Mul", 1 / 255), *NORMALISE], BYTES),
    "multiplies first": ([("Mul", 1 / STD), ("Add", -MEAN / STD)], UNIT),
    "normalises bytes": ([("Sub", 255 * MEAN), ("Div", 255 * STD)], BYTES),
    "has statistics of its own": ([("Sub", OWN[0]), ("Div", OWN[1])], UNIT),
    "and for bytes": ([("Sub", 255 * OWN[0]), ("Div", 255 * OWN[1])], BYTES),
    "centres": ([("Sub", 0.45)], UNIT),
    "doubles": ([("Mul", 2), ("Sub", 1)], UNIT),
    "inverts": ([("Div", -255), ("Add", 1)], BYTES),
    "makes bytes": ([("Mul", 255)], UNIT),
    "takes -1 to 1": ([("Add", 1), ("Div", 2), *NORMALISE], 2 * UNIT - 1),
    "clips": ([("Clip", 0, 255), ("Div", 255)], BYTES),
    "transform_input": ([("Mul", STD / 0.5), ("Add", (MEAN - 0.5) / 0.5)], NORMALISED),
    "Keras's Rescaling": ([("Mul", 1 / 127.5), ("Add", -1), FIRST], last(BYTES)),
    "Keras's EfficientNet": ([("Mul", 1 / 255), ("Sub", MEAN.T), ("Div", STD.T**0.5), FIRST], last(BYTES)),
    "transposes first": ([FIRST, *NORMALISE], last(UNIT)),
    "Keras's ResNet50": ([("Slice", [-1], [-9], [3], [-1]), ("Sub", CAFFE.T), FIRST], last(BYTES)),
    "Caffe": ([("Sub", CAFFE)], BLUE_FIRST),
    "swaps for Caffe": ([("Mul", 255), SWAP, ("Sub", CAFFE)], UNIT),
    "swaps OpenCV's": ([SWAP, ("Div", 255), *NORMALISE], BLUE_FIRST),
    "swaps last": ([*NORMALISE, SWAP], UNIT),
    "swaps as PyTorch indexes": (
        [
            ("Transpose", {"perm": [3, 0, 1, 2]}),
            ("GatherND", [[2], [1], [0]]),
            ("Transpose", {"perm": [1, 0, 2, 3]}),
            *NORMALISE,
        ],
        last(UNIT)[..., ::-1],
    ),
    "pads": ([("Div", 255), ("Pad", [0, 0, 9, 9, 0, 0, 9, 9])], BYTES),
    "1x1 convolution": ([("Conv", np.eye(3, dtype="f")[..., None, None] / STD, (-MEAN / STD).ravel())], UNIT),
    "BatchNorm of 0 to 1": ([batch_norm([0.49, 0.48, 0.45], 0.25)], UNIT),
    "BatchNorm of bytes": ([batch_norm([190, 140, 180], 40)], BYTES),
    "BatchNorm of normalised pixels": ([batch_norm([-0.03, 0.02, 0.1], 1.15)], NORMALISED),
    "BatchNorm that only scales": ([batch_norm(0, 1, 1 / 255, 0)], BYTES),
    "quantizes 0 to 1": (quantized(1 / 255, 0), UNIT),
    "quantizes bytes": (quantized(1, 0), BYTES),
    "quantizes normalised pixels": (quantized(0.0187, 114), NORMALISED),
    "uint8": ([CAST, ("Div", 255), *NORMALISE], BYTES.astype(np.uint8)),
    "uint8 as it is": ([CAST], BYTES.astype(np.uint8)),
    "uint8, channels last": ([FIRST, CAST, ("Div", 255)], PICTURES),
    "uint8, cast first": ([CAST, ("Div", 255), FIRST], PICTURES),
    "uint8, blue first": ([FIRST, SWAP, CAST, ("Div", 255), *NORMALISE], PICTURES[..., ::-1]),
    "uint8, dequantized": ([("DequantizeLinear", 1 / 128, np.uint8(128)), FIRST], PICTURES),
    "int8": ([("DequantizeLinear", 1 / 255, np.int8(-128))], (BYTES - 128).astype(np.int8)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_gets_the_pixels_that_it_was_made_for(path, name):
    steps, x = CASES[name]
    model = resrun.load(saved(file := behind(steps, x), path), resize=16)
    assert_takes(model, x if x.shape[1] == 3 else x.transpose(0, 3, 1, 2))
    assert_classifies_as(model, file, x)
    assert_close(model.run({"x": x})["y"], reference(file, x=x)["y"])
    assert_close(model(x), reference(file, x=x)["y"])
    for copy in path.with_name("m.safetensors"), path.with_name("m.onnx"):
        model.save(copy)
        assert_classifies_as(resrun.load(copy), file, x)


def test_one_channel(path):
    file = behind([("Sub", 0.1307), ("Div", 0.3081)], BYTES[:, :1])
    grey = PICTURES[..., :1].repeat(3, 3)
    assert_close(resrun.load(saved(file, path), resize=16).preprocess(grey), UNIT[:, :1])


def test_integers_that_are_normalised_pixels_quantized(path):
    file = behind([("DequantizeLinear", 0.01866, np.uint8(114))], BYTES.astype(np.uint8))
    assert_takes(resrun.load(saved(file, path), resize=16), NORMALISED / 0.01866 + 114)


def choices_in(refusal):
    return [shlex.split(flags) for flags in re.findall(r"\((--[^)]*)\)", str(refusal))]


def as_arguments(flags):
    mean, std = (list(map(float, flags[flags.index(flag) + 1].split(","))) for flag in ("--mean", "--std"))
    return {"mean": mean, "std": std, "bgr": "--bgr" in flags, "resize": 16}


USUAL = [UNIT, BYTES, 2 * UNIT - 1, NORMALISED, BLUE_FIRST - np.float32([103.939, 116.779, 123.68]).reshape(3, 1, 1)]


@pytest.mark.parametrize(
    ("steps", "metadata", "readings"),
    [
        ([("Mul", 0.5)], {}, USUAL),
        ([("Mul", 0.017)], {}, USUAL),
        ([("Mul", 0.7), ("Add", -0.01)], {}, USUAL),
        ([batch_norm(0, 0.55)], {}, [2 * UNIT - 1, NORMALISED]),
        (quantized(1 / 127, 128), {}, [UNIT, 2 * UNIT - 1]),
        ([SWAP, ("Div", 255)], {}, [BYTES, BLUE_FIRST]),
        ([("Sub", np.float32([93.6, 104.8, 129.2]).reshape(3, 1, 1))], {}, [BYTES, BLUE_FIRST]),
        (NORMALISE, {"Image.NominalPixelRange": "NominalRange_0_255"}, [BYTES, UNIT]),
        ([], {"Image.ColorSpaceGamma": "Linear"}, USUAL),
        ([], {"mean": "[104, 117, 123]", "std": "[1, 1, 1]"}, USUAL),
    ],
)
def test_an_open_reading_is_refused_and_each_choice_works(path, tmp_path, steps, metadata, readings):
    model = resrun.load(saved(file := behind(steps, **metadata), path))
    assert_close(model(UNIT), reference(file, x=UNIT)["y"])
    with pytest.raises(resrun.ModelError, match="unclear about its pixels") as refusal:
        model.classify(PICTURES)
    Image.fromarray(PICTURES[0]).save(photo := tmp_path / "a.png")
    refused = call("classify", photo, "--model", path)
    assert (refused.status, choices_in(refused.err)) == (1, choices_in(refusal.value))
    for flags, x in zip(choices_in(refusal.value), readings, strict=True):
        assert_takes(resrun.load(path, **as_arguments(flags)), x)
        ending = call("classify", photo, "--model", path, "--resize", 16, "--format", "jsonl", *flags)
        z = reference(file, x=x[:1])["y"][0].astype(float)
        best = json.loads(ending.out)["predictions"][0]["probability"]
        assert best == pytest.approx(np.exp(z.max() - np.logaddexp.reduce(z)), abs=2e-3)


def test_each_images_own_mean_shows_no_range(path):
    file = behind([])
    file.graph.node[0].input[0] = "centred"
    file.graph.initializer.append(numpy_helper.from_array(np.array([1, 2, 3]), "all"))
    file.graph.node.insert(0, node("Sub", "x level", "centred"))
    file.graph.node.insert(0, node("ReduceMean", "x all", "level"))
    with pytest.raises(resrun.ModelError, match="own statistics"):
        resrun.load(saved(file, path), resize=16)


def test_a_stem_for_bytes_is_refused_unless_something_says_which(path):
    file = behind([])
    file.graph.initializer[0].CopyFrom(numpy_helper.from_array(noise(16, 3, 3, 3) / 500, "stem.weight"))
    assert_takes(resrun.load(saved(file, path), resize=16), NORMALISED)  # a BatchNorm follows
    file.graph.node[1].CopyFrom(node("Identity", "a", "b"))
    with pytest.raises(resrun.ModelError, match="weights as small") as refusal:
        resrun.load(saved(file, path)).classify(PICTURES)
    assert_takes(resrun.load(path, **as_arguments(choices_in(refusal.value)[-1])), USUAL[-1])
    helper.set_model_props(file, {"Image.BitmapPixelFormat": "Bgr8"})
    assert_takes(resrun.load(saved(file, path), resize=16), BLUE_FIRST)


def test_a_batch_norm_that_the_exporter_kept_shows_the_range(path):
    def export(colour):
        state = trained_on(pictures_of(colour, 0.27), 0, 1 / 255)
        resrun.load(state, mean=0, std=1).save(path)
        (file := onnx.load(path)).ClearField("metadata_props")
        path.with_suffix(".json").unlink()
        return saved(file, path)

    assert_takes(resrun.load(export(MEAN.ravel()), image_size=16, resize=16), BYTES)
    with pytest.raises(resrun.ModelError, match=r"first BatchNorm.*give --mean 0 --std 0\.00392157"):
        resrun.load(export((0.58, 0.45, 0.3))).classify(PICTURES)
    assert_takes(resrun.load(path, mean=0, std=0.00392157, image_size=16, resize=16), BYTES)


def test_the_users_options_win(path):
    saved(behind([("Sub", CAFFE)]), path)
    assert_takes(resrun.load(path, mean=0.5, std=0.5, resize=16), 2 * UNIT - 1)
    saved(behind([SWAP, ("Div", 255)]), path)
    assert_takes(resrun.load(path, bgr=True, resize=16), BLUE_FIRST)


@pytest.mark.parametrize(
    ("steps", "metadata", "x"),
    [
        ([], {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}, BLUE_FIRST),
        ([], {"image.bitmappixelformat": "RGB8", "Image.NominalPixelRange": "normalized_0_1"}, UNIT),
        ([], {"Image.NominalPixelRange": "Normalized_1_1", "Image.ColorSpaceGamma": "SRGB"}, 2 * UNIT - 1),
        ([], {"Image.NominalPixelRange": "NominalRange_16_235"}, 16 + 219 * UNIT),
        ([], {"Image.BitmapPixelFormat": "Bgr8"}, BLUE_FIRST),
        ([SWAP, ("Div", 255)], {"Image.BitmapPixelFormat": "Bgr8"}, BLUE_FIRST),
        ([("Mul", 0.5)], {"Image.NominalPixelRange": "Normalized_0_1"}, UNIT),
        ([], {"mean": "[0.5, 0.5, 0.5]", "std": "0.5"}, 2 * UNIT - 1),
        (NORMALISE, {"mean": str(MEAN.ravel().tolist()), "std": str(STD.ravel().tolist())}, UNIT),
    ],
)
def test_the_metadata_says_what_it_takes(path, steps, metadata, x):
    assert_takes(resrun.load(saved(behind(steps, **metadata), path), resize=16), x)


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [
        ({"author": "Ultralytics", "task": "classify", "imgsz": "[64, 64]"}, (64, 64, "crop")),
        ({"stride": "32", "names": "{0: 'a', 1: 'b', 2: 'c'}"}, (224, 224, "crop")),
        ({"CustomVision.Preprocess.ResizeMethod": "Stretch"}, (224, 224, "squash")),
        ({"image_size": "112"}, (112, 128, "crop")),
    ],
)
def test_the_metadata_says_how_to_resize(path, metadata, settings):
    helper.set_model_props(file := small_classifier(("n", 3, "h", "w")), metadata)
    own = resrun.load(saved(file, path))._session.network.preprocessing
    assert (own.size, own.resize, own.fit) == settings


def test_integer_arithmetic_still_runs(path):
    file, x = behind([("Div", np.uint8(2)), CAST], BYTES.astype(np.uint8)), BYTES.astype(np.uint8)
    assert_close(resrun.load(saved(file, path))(x), reference(file, x=x)["y"])


@pytest.mark.parametrize("name", ["uint8, blue first", "BatchNorm of bytes", "normalises"])
def test_it_trains_and_quantizes(path, tmp_path, name):
    steps, x = CASES[name]
    saved(file := behind(steps, x), path)
    assert_classifies_as(resrun.load(path, resize=16).quantize(PICTURES), file, x, within=0.05)
    data, tuned = write_images(tmp_path / "stripes", 10, seed=0), tmp_path / "tuned.safetensors"
    ending = call("train", data, "--model", path, "--output", tuned, "--epochs", 8, "--resize", 16)
    assert ending.status == 0, ending.err
    assert_takes(resrun.load(tuned), x if x.shape[1] == 3 else x.transpose(0, 3, 1, 2))
    assert resrun.evaluate(write_images(tmp_path / "others", 10, seed=1), tuned).top1 > 0.9
