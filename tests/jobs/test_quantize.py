import json
import re
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.models.formats.model_file import save_network
from resrun.models.network import with_sigmoids
from resrun.models.sources import open_network
from resrun.quantization import comparing, quantizing
from resrun.runtime import settings
from tests.commands import call, measure
from tests.training.stripes import write_images


@pytest.fixture
def quantize(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparing, "ROUND_SECONDS", 0)
    return lambda *arguments: call("quantize", "--model", tiny_file, "--output", "q.safetensors", *arguments)


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "pictures", range(24))


def write_pictures(folder, seeds):
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(folder / f"{seed:02}.png")
    return folder


@pytest.fixture(scope="module")
def trained(stripes, other_stripes, start_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "m.safetensors"
    return resrun.train(stripes, start_file, val=other_stripes, epochs=1, output=output).path


def held_out(folder):
    return [path for index, path in enumerate(sorted(folder.rglob("*.png"))) if index % 3]


def agreed(first, second, paths, topk=1):
    old, new = (
        [(getattr(r, "unsure", None), {p.index for p in r.predictions}) for r in model.classify(paths, topk)]
        for model in (first, second)
    )
    return sum(a == b or bool(a[0] and b[0]) for a, b in zip(old, new, strict=True))


@pytest.mark.parametrize("option", [{}, {"image_size": 8}, {"fit": "pad"}, {"mean": 0.9}], ids=str)
def test_agreement_is_with_the_model_as_it_was_given(quantize, trained, other_stripes, option):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in option.items()]
    ending, paths = quantize(other_stripes, "--model", trained, *flags), held_out(other_stripes)
    small, changed = resrun.load("q.safetensors"), resrun.load(trained, **option)
    count = agreed(resrun.load(trained), small, paths)
    assert (ending.status, f"or {count} of 20 held-out images" in ending.out) == (0, True)
    assert (f"or {agreed(changed, small, paths)} of 20.\n" in ending.out) == bool(option)
    assert ("options change the model's preprocessing" in ending.err) == (count < 18)
    assert count < 18 or "image_size" not in option
    assert re.search(r"Speed-up on this machine: \d+\.\d\dx", ending.out)
    assert small._session.network.preprocessing == changed._session.network.preprocessing


def test_several_labels_agree_only_if_all_do(quantize, trained, other_stripes, monkeypatch):
    def with_every_class(*arguments):
        return replace(calibrated(*arguments), thresholds=(1e-9,) * 3)

    save_network(replace(with_sigmoids(open_network(trained)), thresholds=(0.5,) * 3), Path("m.safetensors"))
    calibrated = quantizing.from_pictures
    monkeypatch.setattr(quantizing, "from_pictures", with_every_class)
    ending, paths = quantize(other_stripes, "--model=m.safetensors"), held_out(other_stripes)
    models = resrun.load("m.safetensors"), resrun.load("q.safetensors")
    assert agreed(*models, paths) > (count := agreed(*models, paths, None))
    assert f"or {count} of 20 held-out" in ending.out


def test_too_few_different_images_are_refused_with_the_number_needed(quantize, tiny_file, tmp_path):
    folder = write_pictures(tmp_path / "few", range(20))
    for path in sorted(folder.iterdir()):
        Image.open(path).resize((128, 96)).save(folder / f"{path.stem}-copy.jpg", quality=95)
    ending = quantize(folder)
    assert (ending.status, Path("q.safetensors").exists()) == (1, False)
    assert re.search(r"needs 24 different images.* found 20\. Give at least 4 more.*model\.quantize", ending.err)
    assert resrun.load(tiny_file).quantize(folder).classify(folder)
    ending = quantize(write_pictures(folder, range(20, 24)))
    assert (ending.status, "Calibrating on 8 images" in ending.err, "of 16 held-out" in ending.out) == (0, True, True)


def test_it_keeps_all_that_the_model_had_and_checks_the_unknown_images(quantize, trained, other_stripes, pictures):
    network = replace(open_network(trained), licence="cc-by-nc-4.0", label_columns=("kind",), label_numbers=(4, 5, 6))
    save_network(network, Path("m.safetensors"))
    ending = quantize(other_stripes, "--model=m.safetensors", "--white-level=4095")
    small, own = open_network("q.safetensors"), ("name", "graph", "weights", "preprocessing", "ood")
    for name in (field.name for field in fields(network) if field.name not in own):
        assert getattr(small, name) == getattr(network, name), name
    assert small.ood.to_json() == network.ood.to_json()
    paths = [*held_out(other_stripes), pictures]
    old, new = (
        np.array([result.unsure for result in resrun.load(model).classify(paths, reject_unknown=True)])
        for model in (trained, "q.safetensors")
    )
    assert f"decides as in the original on {(old == new)[:20].sum()} of 20" in ending.out
    assert 0 < old.mean() < 1
    assert (old == new).mean() > 0.9


@pytest.mark.parametrize("command", ["quantize", "export"])
def test_it_says_when_an_option_costs_the_unknown_images(trained, stripes, command, monkeypatch):
    def run(model, *options):
        ending = call(command, *[stripes] * (command == "quantize"), "--model", model, *options, *output)
        return ending.status, "--keep-head --epochs 0" in ending.err, bool(open_network("q.safetensors").ood)

    monkeypatch.setattr(comparing, "ROUND_SECONDS", 0)
    output = "--output=q.safetensors", "--overwrite"
    assert run(trained, "--image-size=24") == (0, True, False)
    assert run(trained) == run(trained, "--image-size=32") == (0, False, True)
    assert call("train", stripes, "--model", trained, "--image-size=24", "--keep-head", "--epochs=0").status == 0
    assert run("model.safetensors") == (0, False, True)


def test_it_does_not_advise_a_flag_that_it_lacks(quantize, pictures, monkeypatch):
    monkeypatch.setattr(settings, "gains_from_bfloat16", lambda _: True)
    settings._log_if_bfloat16_is_no_faster.cache_clear()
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
    assert "0.0%, or 0 of 16" in ending.out
    assert "agreement is low" in ending.err


def test_a_large_folder_is_sampled_and_checked_on_other_images(quantize, tmp_path):
    ending = quantize(write_images(tmp_path / "many", 200, 0))
    assert "Calibrating on 100 images" in ending.err
    assert "of 200 held-out images" in ending.out


@pytest.mark.usefixtures("slow_convolutions")
def test_every_command_loads_it_and_training_is_refused(quantize, tmp_path):
    data = write_images(tmp_path / "data", 8, 0)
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
    assert (ending.status, ending.err.count("bad.png"), "of 16 " in ending.out) == (1, 1, True)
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
    resrun.create("resnet18").quantize(pictures / "00.png")(np.ones((1, 3, 32, 32)))  # compiles
    command = "quantize", pictures, "--model", tmp_path / "m.safetensors", "--output", tmp_path / "q.safetensors"
    least = int(re.search(r"quantizing this model needs at least (\d+)MB", measure(*command, "--memory=150MB").err)[1])
    ending = measure(*command, f"--memory={least}MB")
    assert ending.status == 0
    assert ending.peak <= least * 10**6
