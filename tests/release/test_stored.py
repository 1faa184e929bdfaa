"""What 0.1.0 stored opens whole. To mend a failure here, change the code and not the files."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import resrun
from tests.commands import call
from tests.release.stored import CLASSIFY, EMBED, EXPECTED, IMAGES_DONE, RELEASE, TRAIN, copy_inputs, set_time

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # CPUs sum in different orders


@pytest.fixture(autouse=True)
def where_the_release_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_inputs(".")
    shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def assert_same_column(name, rows, expected):
    numbers = ([float(row[name] or "nan") for row in each] for each in (rows, expected))
    assert_allclose(*numbers, **ROUNDING, err_msg=name)


def assert_same_weights(model, expected):
    weights = model.state_dict()
    assert weights.keys() == expected.state_dict().keys()
    for name, tensor in expected.state_dict().items():
        assert_allclose(weights[name], tensor, **ROUNDING, err_msg=name)


def resume_with_the_done_images_spoiled(command):
    """They keep their sizes and times, so only a run that reads them again can tell."""
    for path in sorted(Path("images").rglob("*.png"))[:IMAGES_DONE]:
        path.write_bytes(bytes(path.stat().st_size))
        set_time(path)
    ending = call(*command, "--resume")
    assert ending.status == 1, ending.err  # the journal remembers that broken.png failed


@pytest.mark.parametrize("command", [TRAIN, TRAIN[:6]], ids=["settings repeated", "settings from the checkpoint"])
def test_training_resumes_to_the_weights_of_the_unbroken_run(command):
    earlier = rows_of("trained.history.csv")
    ending = call(*command, "--resume")  # start.safetensors is not there, so the run cannot begin again
    assert ending.status == 0, ending.err
    model, expected = resrun.load("trained.safetensors"), resrun.load(EXPECTED / "trained.safetensors")
    assert model.classes == ("blue", "green", "red")
    assert_same_weights(model, expected)
    history = rows_of("trained.history.csv")
    assert [{name: row[name] for name in earlier[0]} for row in history[:2]] == earlier
    for name in "epoch", "lr", "train_loss", "train_top1", "val_loss", "val_top1":
        assert_same_column(name, history, rows_of(EXPECTED / "trained.history.csv"))
    assert not Path("trained.checkpoint.safetensors").exists()


def test_classify_resumes_after_the_images_that_were_done():
    earlier = Path("classes.csv").read_bytes()
    resume_with_the_done_images_spoiled(CLASSIFY)
    assert Path("classes.csv").read_bytes().startswith(earlier)
    rows, expected = rows_of("classes.csv"), rows_of(EXPECTED / "classes.csv")
    assert [row | {"probability": None} for row in rows] == [row | {"probability": None} for row in expected]
    assert_same_column("probability", rows, expected)
    assert not Path("classes.csv.resume").exists()


def test_embed_resumes_after_the_images_that_were_done():
    earlier = np.load("vectors.npy")
    resume_with_the_done_images_spoiled(EMBED)
    vectors = np.load("vectors.npy")
    assert vectors[:IMAGES_DONE].tobytes() == earlier.tobytes()
    assert_allclose(vectors, np.load(EXPECTED / "vectors.npy"), **ROUNDING, strict=True)
    assert Path("vectors.paths.txt").read_bytes() == (EXPECTED / "vectors.paths.txt").read_bytes()
    assert not Path("vectors.npy.resume").exists()


def test_an_onnx_export_has_its_class_names_logits_and_preprocessing():
    model = resrun.load("tiny.onnx")
    assert model.classes == ("daisy", "rosé", "向日葵")
    x = np.random.RandomState(0).standard_normal((2, 3, 32, 32))
    assert_allclose(model(x), json.loads((EXPECTED / "logits.json").read_text()), **ROUNDING)
    assert_allclose(model.embed("images"), np.load(EXPECTED / "vectors.npy"), **ROUNDING)
