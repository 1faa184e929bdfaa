"""Configs and class names beside a file."""

import json

import numpy as np
import pytest

import resrun
from resrun.data.images.preprocessing import Preprocessing
from tests.commands import call
from tests.graphs import assert_close
from tests.models.formats.onnx.building import reference, saved, small_classifier
from tests.models.formats.onnx.test_pixels import BYTES, NORMALISE, PICTURES, UNIT, assert_takes, behind

HALVES = (0.5,) * 3, (0.5,) * 3
NAMES = "ant", "bee", "cat"
CONFIG = {"model_type": "mobilenet_v2", "id2label": dict(enumerate(NAMES))}
VIT = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.5] * 3}
OPEN = "n", 3, "h", "w"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def write(folder, **files):
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def preprocessing(path, **options):
    return resrun.load(path, **options)._session.network.preprocessing


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model_fp32.onnx"])
def test_transformers_configs(tmp_path, place):
    (path := tmp_path / place).parent.mkdir(exist_ok=True)
    write(tmp_path, config=CONFIG | {"problem_type": "multi_label_classification"}, preprocessor_config=VIT)
    model = resrun.load(saved(file := small_classifier(OPEN), path))
    assert model.classes == NAMES
    assert_takes(model, 2 * UNIT - 1)
    best = [result.predictions[0].probability for result in model.classify(PICTURES)]
    assert_close(np.array(best), 1 / (1 + np.exp(-reference(file, x=2 * UNIT - 1)["y"].max(1))))


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}, Preprocessing(224, 256, "crop", "bicubic", *HALVES)),
        ("ConvNext", {"size": 384}, Preprocessing(384, 384, "squash", "bicubic", *HALVES)),
        ("MobileNetV2", {"size": 256, "crop_size": 224}, Preprocessing(224, 256, "crop", "bilinear", *HALVES)),
        ("DeiT", {"size": 256, "crop_size": 224}, Preprocessing(224, 256, "squash-crop", "bicubic", *HALVES)),
        ("MobileViT", {"size": 288}, Preprocessing(256, 288, "crop", "bicubic", (0,) * 3, (1,) * 3, bgr=True)),
        ("EfficientNet", {"size": 64}, Preprocessing(64, 64, "squash", "bicubic", (0.5,) * 3, (0.25,) * 3)),
        (
            "ViT",
            {"do_rescale": False, "do_normalize": False},
            Preprocessing(224, 224, "squash", "bilinear", (0,) * 3, (1 / 255,) * 3),
        ),
    ],
)
def test_image_processors(path, kind, settings, expected):
    write(path.parent, preprocessor_config=settings | {"image_processor_type": f"{kind}ImageProcessor"})
    assert preprocessing(saved(small_classifier(OPEN), path)) == expected


@pytest.mark.parametrize(("shape", "sizes"), [(OPEN, (32, 40)), ((1, 3, 16, 16), (16, 20))])
def test_timms_config_of_any_architecture(path, shape, sizes):
    pretrained = TIMM | {"license": "cc-by-nc-4.0"}
    write(path.parent, config={"architecture": "mobilenetv3", "label_names": NAMES, "pretrained_cfg": pretrained})
    network = resrun.load(saved(small_classifier(shape), path))._session.network
    assert network.preprocessing == Preprocessing(*sizes, "crop", "bicubic", *HALVES)
    assert (network.classes, network.licence) == (NAMES, "CC-BY-NC-4.0")


@pytest.mark.parametrize(
    "files",
    [
        {"config": CONFIG | {"id2label": {0: "a", 1: "b"}}, "preprocessor_config": VIT},
        {"preprocessor_config": VIT | {"size": 64}},
        {"config": {"port": 8000}},
        {"config": [1, 2]},
    ],
)
def test_configs_of_something_else_are_not_used(path, files):
    write(path.parent, **files)
    network = resrun.load(saved(small_classifier(), path))._session.network
    assert (network.classes, network.preprocessing) == (("0", "1", "2"), Preprocessing().adjusted(16))


@pytest.mark.parametrize(("steps", "x"), [(NORMALISE, UNIT), ([("Div", 255)], BYTES), ([("Mul", 0.5)], 2 * UNIT - 1)])
def test_a_config_settles_only_what_the_graph_leaves_open(path, steps, x):
    write(path.parent, config=CONFIG, preprocessor_config=VIT)
    assert_takes(resrun.load(saved(behind(steps), path)), x)


def test_a_processor_that_cannot_be_followed_is_refused_until_the_options_replace_it(path):
    write(path.parent, preprocessor_config=VIT | {"do_pad": True})
    with pytest.raises(resrun.ModelError, match=r"cannot follow .*preprocessor_config.json: it pads.*--mean"):
        resrun.load(saved(small_classifier(), path)).classify(PICTURES)
    assert_takes(resrun.load(path, mean=0, std=1, fit="pad"), UNIT)


def test_a_regression_is_refused_until_an_option_says_otherwise(path):
    write(path.parent, config=CONFIG | {"problem_type": "regression"})
    model = resrun.load(saved(file := small_classifier(OPEN), path))
    assert_close(model(UNIT), reference(file, x=UNIT)["y"])
    assert len(model.embed(PICTURES)) == 3
    with pytest.raises(resrun.ModelError, match=r"regression.*--scores logits"):
        model.classify(PICTURES)
    assert len(resrun.load(path, scores="logits").classify(PICTURES)) == 3


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("labels.txt", "ant\nbee\ncat\n", NAMES),
        ("model.txt", "0 ant\n1 bee\n2 cat\n", NAMES),
        ("class_indices.json", '{"cat": 2, "ant": 0, "bee": 1}', NAMES),
        ("labels.txt", "ant\nbee\n", "012"),
        ("labels.txt", "a.jpg 0\nb.jpg 1\nc.jpg 2\n", "012"),
        ("requirements.txt", "numpy\nonnx\npillow\n", "012"),
        ("other_labels.txt", "ant\nbee\ncat\n", "012"),
    ],
)
def test_a_file_of_names_is_used_if_it_fits(path, name, text, classes):
    path.with_name("other.onnx").touch()
    path.with_name(name).write_text(text)
    write(path.parent, config={"model_type": "resnet", "id2label": {i: f"LABEL_{i}" for i in range(3)}})
    assert resrun.load(saved(small_classifier(), path)).classes == tuple(classes)


def test_two_files_of_names_are_refused_until_one_is_chosen(path):
    path.with_name("labels.txt").write_text("ant\nbee\ncat\n")
    (chosen := path.with_name("classes.txt")).write_text("cat\nbee\nant\n")
    with pytest.raises(resrun.ModelError, match=r"classes.txt \(cat.*labels.txt \(ant.*--class-names"):
        resrun.load(saved(small_classifier(), path)).classify(PICTURES)
    assert resrun.load(path, class_names=chosen).classify(PICTURES)
    assert call("export", "--model", path, "--class-names", chosen, "--output", path.with_name("m.onnx")).status == 0
    assert resrun.load(path.with_name("m.onnx")).classes == NAMES[::-1]
