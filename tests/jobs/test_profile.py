import json

import numpy as np
import pytest

import resrun
from resrun import nn
from tests.commands import call


@pytest.fixture
def biased(tmp_path):
    """Makes a network whose second convolution gets exactly this share of zeros."""

    def make(zeros):
        layers = nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 128, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = resrun.create(nn.Sequential(*layers), image_size=8)
        model.load_state_dict(model.state_dict() | {"0.bias": np.where(np.arange(64) < 64 * zeros, -99.0, 99.0)})
        model.save(tmp_path / "m.safetensors")
        return tmp_path / "m.safetensors"

    return make


@pytest.mark.parametrize(("zeros", "kernel"), [(0.75, "SparseConv"), (0.125, "Conv")])
@pytest.mark.usefixtures("slow_convolutions")
def test_it_shows_the_kernel_that_ran_and_the_zeros_that_chose_it(biased, pictures, zeros, kernel):
    ending = call("profile", pictures, "--model", biased(zeros), "--batch-size", 7, "--format", "json")
    layers = {layer["layer"]: layer for layer in json.loads(ending.out)["layers"]}
    assert (layers["2"]["kernel"], layers["2"]["zeros"], layers["2"]["flops"]) == (kernel, zeros, 2 * 7 * 64 * 64 * 128)
    assert all(layer["seconds"] > 0 for layer in layers.values())


@pytest.mark.parametrize("statistics", ["--freeze-bn", "--no-freeze-bn"])
def test_a_training_step_is_shown_by_pass(tiny_file, statistics):
    ending = call("profile", "--train", statistics, "--model", tiny_file, "--rounds", 1)
    assert ending.status == 0
    assert "noise" in ending.err
    rows = [line for line in ending.out.splitlines() if line.startswith("layer2.0.conv2 ")]
    assert all(any(work in row for row in rows) for work in ("forward", "input gradient", "weight gradient"))


def test_a_training_option_is_refused_until_train_is_added(tiny_file):
    arguments = "profile", "--model", tiny_file, "--freeze", "stem", "--rounds", 1, "--format", "json"
    refused = call(*arguments)
    assert (refused.status, refused.out) == (2, "")
    assert "add --train" in refused.err
    layers = json.loads(call(*arguments, "--train").out)["layers"]
    trained = {layer["layer"] for layer in layers if layer["work"] == "weight gradient"}
    assert "layer2.0.conv2" in trained
    assert "conv1" not in trained


def test_a_folder_without_images_is_named(tiny_file, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    refused = call("profile", "--model", tiny_file, folder)
    assert (refused.status, refused.out) == (1, "")
    assert f"no images found in or below {folder}" in refused.err
