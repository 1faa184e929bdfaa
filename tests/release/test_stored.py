"""What a release stored opens whole. To mend a failure here, change the code and not the files."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import resrun
from tests.commands import call
from tests.release.stored import (
    CLASSIFY,
    EMBED,
    FINE_TUNE,
    IMAGES_DONE,
    MODELS,
    REJECT,
    RELEASES,
    SECOND,
    TRAIN,
    copy_inputs,
    set_time,
)

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # CPUs sum in different orders
since_the_second = pytest.mark.parametrize("answers", [SECOND], indirect=True, ids=[SECOND.name])


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def answers(request, tmp_path, monkeypatch):
    """The folder of a release's results. The test starts where that release stopped."""
    monkeypatch.chdir(tmp_path)
    copy_inputs(".")
    shutil.copytree(request.param / "stored", ".", dirs_exist_ok=True)
    return request.param / "expected"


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
def test_training_resumes_to_the_weights_of_the_unbroken_run(command, answers):
    earlier = rows_of("trained.history.csv")
    ending = call(*command, "--resume")  # start.safetensors is not there, so the run cannot begin again
    assert ending.status == 0, ending.err
    model, expected = resrun.load("trained.safetensors"), resrun.load(answers / "trained.safetensors")
    assert model.classes == ("blue", "green", "red")
    assert_same_weights(model, expected)
    history = rows_of("trained.history.csv")
    assert [{name: row[name] for name in earlier[0]} for row in history[:2]] == earlier
    for name in "epoch", "lr", "train_loss", "train_top1", "val_loss", "val_top1":
        assert_same_column(name, history, rows_of(answers / "trained.history.csv"))
    assert not Path("trained.checkpoint.safetensors").exists()


def test_classify_resumes_after_the_images_that_were_done(answers):
    earlier = Path("classes.csv").read_bytes()
    resume_with_the_done_images_spoiled(CLASSIFY)
    assert Path("classes.csv").read_bytes().startswith(earlier)
    rows, expected = rows_of("classes.csv"), rows_of(answers / "classes.csv")
    assert [row | {"probability": None} for row in rows] == [row | {"probability": None} for row in expected]
    assert_same_column("probability", rows, expected)
    assert not Path("classes.csv.resume").exists()


def test_embed_resumes_after_the_images_that_were_done(answers):
    earlier = np.load("vectors.npy")
    resume_with_the_done_images_spoiled(EMBED)
    vectors = np.load("vectors.npy")
    assert vectors[:IMAGES_DONE].tobytes() == earlier.tobytes()
    assert_allclose(vectors, np.load(answers / "vectors.npy"), **ROUNDING, strict=True)
    assert Path("vectors.paths.txt").read_bytes() == (answers / "vectors.paths.txt").read_bytes()
    assert not Path("vectors.npy.resume").exists()


def test_an_onnx_export_has_its_class_names_logits_and_preprocessing(answers):
    model = resrun.load("tiny.onnx")
    assert model.classes == ("daisy", "rosé", "向日葵")
    x = np.random.RandomState(0).standard_normal((2, 3, 32, 32))
    assert_allclose(model(x), json.loads((answers / "logits.json").read_text()), **ROUNDING)
    assert_allclose(model.embed("images"), np.load(answers / "vectors.npy"), **ROUNDING)


def assert_same_results(text, expected, tolerance=1e-4):
    results, wanted = ([json.loads(line) for line in each.splitlines()] for each in (text, expected.read_text()))
    probabilities = [
        [prediction.pop("probability") for result in each for prediction in result.get("predictions", ())]
        for each in (results, wanted)
    ]
    assert results == wanted
    assert_allclose(*probabilities, atol=tolerance)


@since_the_second
@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_version_2_gives_the_answers_that_it_gave(name, suffix, answers):
    ending = call("classify", "images", "--model", name + suffix, "--format", "jsonl")
    assert ending.status == 0, ending.err
    assert_same_results(ending.out, answers / f"{name}.jsonl", 5e-3 if name == "int8" else 1e-4)


@since_the_second
def test_rejecting_unknown_images_resumes_with_the_stored_statistics(answers):
    resume_with_the_done_images_spoiled(REJECT)
    assert_same_results(Path("judged.jsonl").read_text(), answers / "judged.jsonl")


@since_the_second
def test_fine_tuning_of_several_labels_resumes_to_the_unbroken_run(answers):
    ending = call(*FINE_TUNE, "--resume")
    assert ending.status == 0, ending.err
    model, expected = resrun.load("tuned.safetensors"), resrun.load(answers / "tuned.safetensors")
    assert model.classes == ("blue", "green", "red", "tall")
    body = [name for name in expected.state_dict() if not name.startswith("fc.")]
    for name in body:
        assert_allclose(model.state_dict()[name], expected.state_dict()[name], **ROUNDING, err_msg=name)
    x = expected.preprocess("images")
    assert_allclose(model(x), expected(x), atol=0.05)  # the head's solver stops at a tolerance
    assert not list(Path().glob("tuned.checkpoint*"))
