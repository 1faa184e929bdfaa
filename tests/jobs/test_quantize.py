import json
import re
import shutil

import numpy as np
import pytest

import resrun
from resrun.quantization import comparing, quantizing
from resrun.runtime import settings
from tests.commands import call, measure
from tests.training.stripes import write_images


@pytest.fixture
def quantize(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparing, "ROUND_SECONDS", 0)
    return lambda *arguments: call("quantize", "--model", tiny_file, "--output", "q.safetensors", *arguments)


def test_it_reports_the_true_agreement_and_a_speed(quantize, tiny_file, pictures):
    ending = quantize(pictures, "--fit", "squash")
    assert ending.status == 0
    old, new = resrun.load(tiny_file).classify(pictures, fit="squash"), resrun.load("q.safetensors").classify(pictures)
    agreed = sum(a.predictions[0].index == b.predictions[0].index for a, b in zip(old, new, strict=True))
    assert f"{agreed} of 5 calibration images" in ending.out
    assert re.search(r"Speed-up on this machine: \d+\.\d\dx", ending.out)
    assert "few images" in ending.err
    assert resrun.load("q.safetensors")._session.network.preprocessing.fit == "squash"


def test_it_does_not_advise_a_flag_that_it_lacks(quantize, pictures, monkeypatch):
    monkeypatch.setattr(settings, "gains_from_bfloat16", lambda _: True)
    settings._advise.cache_clear()
    ending = quantize(pictures)
    assert (ending.status, "--precision" in ending.err) == (0, False)


def test_disagreement_is_counted_and_warned_of(quantize, pictures, monkeypatch):
    def with_classes_moved(*arguments):
        network = calibrated(*arguments)
        for name in "fc.weight", "fc.bias":
            network.weights[name] = np.roll(network.weights[name], 1, axis=0)
        return network

    calibrated = quantizing.from_pictures
    monkeypatch.setattr(quantizing, "from_pictures", with_classes_moved)
    ending = quantize(pictures)
    assert "0.0%, or 0 of 5" in ending.out
    assert "agreement is low" in ending.err


def test_a_large_folder_is_sampled_and_checked_on_other_images(quantize, tmp_path):
    ending = quantize(write_images(tmp_path / "many", 200, 0))
    assert "Calibrating on 100 images" in ending.err
    assert "of 200 other images" in ending.out


def test_every_command_loads_it_and_training_is_refused(quantize, tmp_path):
    data = write_images(tmp_path / "data", 4, 0)
    for old, new in zip(sorted(data.iterdir()), ("daisy", "rosé", "向日葵"), strict=True):
        old.rename(data / new)
    quantize(data)
    for command in (
        ("classify", data, "--report", "page.html"),
        ("classify", data, "-backend=Interpreter"),
        ("evaluate", data),
        ("embed", data),
        ("plan",),
        ("export", "--output", "q.onnx"),
        ("export", "--output", "again.safetensors"),
        ("verify",),
    ):
        assert call(*command, "--model", "q.safetensors").status == 0, command
    layers = json.loads(call("profile", "--model", "q.safetensors", "--format", "json").out)["layers"]
    in_int8 = [layer for layer in layers if layer["kernel"] in ("Int8Conv", "Int8MatrixConv")]
    assert all(layer["flops"] and layer["zeros"] is not None for layer in in_int8)
    assert len(in_int8) == 10  # of 12: not groups of 2
    trainings = ("train", data), ("train", data, "--from-scratch"), ("train", data, "--epochs=0")
    for command in *trainings, ("plan", "--train"), ("profile", "--train"):
        ending = call(*command, "--model", "q.safetensors")
        assert (ending.status, "an int8 model cannot be trained" in ending.err) == (2, True), command


def test_an_unreadable_image_is_named_and_left_out(quantize, pictures):
    quantize(pictures)
    clean = resrun.load("q.safetensors").state_dict()
    (pictures / "bad.png").write_text("not a picture")
    ending = quantize(pictures, "--overwrite")
    assert (ending.status, ending.err.count("bad.png"), "of 5 " in ending.out) == (1, 1, True)
    np.testing.assert_equal(resrun.load("q.safetensors").state_dict(), clean)
    assert "none of the images" in quantize(pictures / "bad.png", "--overwrite").err


def test_a_slip_among_the_paths_writes_nothing(quantize, tiny_file, pictures):
    assert "no such file or folder: absent" in quantize(pictures, "absent").err
    assert "give --model" in quantize(pictures, tiny_file).err
    assert "leaves none" in quantize(pictures, "--keep-float", "layer1,layer2").err
    assert not (pictures.parent / "q.safetensors").exists()


def test_no_file_is_lost(quantize, tiny_file, pictures):
    shutil.copy(tiny_file, "q.safetensors")
    assert "--overwrite" in quantize(pictures).err
    assert "this run's inputs" in quantize(pictures, "--overwrite", "--model", "q.safetensors").err
    assert "must be .safetensors" in quantize(pictures, "--output", "q.onnx").err
    assert "no folder" in quantize(pictures, "--output", "absent/q.safetensors").err
    assert tiny_file.read_bytes() == (pictures.parent / "q.safetensors").read_bytes()


def test_it_keeps_to_the_least_budget_that_it_names(pictures, tmp_path):
    resrun.create("resnet18").save(tmp_path / "m.safetensors")
    resrun.create("resnet18").quantize(np.ones((1, 3, 32, 32)))(np.ones((1, 3, 32, 32)))  # compiles
    command = "quantize", pictures, "--model", tmp_path / "m.safetensors", "--output", tmp_path / "q.safetensors"
    least = int(re.search(r"quantizing this model needs at least (\d+)MB", measure(*command, "--memory=150MB").err)[1])
    ending = measure(*command, f"--memory={least}MB")
    assert ending.status == 0
    assert ending.peak <= least * 10**6
