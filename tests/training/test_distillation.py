"""`--teacher` and `--unlabelled`."""

import logging
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.models.families.resnet import ResNetSpec
from resrun.models.formats.model_file import save_network
from resrun.models.initialize import fresh_weights
from resrun.models.sources import open_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.training import distillation, epochs, nested
from resrun.training.setup import Setup
from tests.commands import call, measure
from tests.jobs.test_several_labels import write_tinted
from tests.training.stripes import CLASSES, write_images

QUICK = {"epochs": 2, "val_split": 0.4, "precision": "float32"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("unlabelled"), 15, seed=5)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, start_file):
    folder = tmp_path_factory.mktemp("teacher")
    return resrun.train(write_images(folder / "images", 30, seed=6), start_file, output=folder / "t.safetensors").path


def learned_from(*arguments, **settings):
    """The student's training images."""
    with mock.patch.object(Setup, "run", autospec=True, side_effect=Setup.run) as run:
        resrun.train(*arguments, **QUICK | {"epochs": 0} | settings)
    return run.call_args.args[3]


@pytest.mark.parametrize("task", [SINGLE_LABEL, MULTI_LABEL])
def test_the_loss_on_soft_labels_is_the_cross_entropy(task):
    rng = np.random.default_rng(0)
    logits, soft = rng.normal(size=(5, 3)), rng.dirichlet(np.ones(3), 5).astype(np.float16)
    if task.multi_label:
        p, q = 1 / (1 + np.exp(-logits)), 0.8 * soft.astype(float) + 0.1
        expected = -(q * np.log(p) + (1 - q) * np.log(1 - p)).mean()
    else:
        p, q = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 0.8 * soft.astype(float) + 0.2 / 3
        expected = -(q * np.log(p)).sum(1).mean()
    loss, _ = task.loss_and_gradient(logits.astype(np.float32), task.targets(soft, 3, 0.2, 1 / 5))
    assert loss == pytest.approx(expected, rel=1e-5)


def test_soft_labels_are_the_teachers_probabilities_whatever_its_class_order(stripes, start_file, teacher, photos):
    network, order = open_network(teacher), [2, 0, 1]
    head = {name: network.weights[name][order] for name in ("fc.weight", "fc.bias")}
    classes = tuple(CLASSES[k] for k in order)
    save_network(replace(network, classes=classes, weights={**network.weights, **head}, refit=None), "t.safetensors")
    samples = learned_from(stripes, start_file, teacher="t.safetensors", unlabelled=photos)
    model = resrun.load(teacher)
    logits = model(model.preprocess(list(samples.paths)))
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    for row, path in enumerate(map(Path, samples.paths)):
        if path.is_relative_to(stripes):
            expected[row] = (expected[row] + (np.array(CLASSES) == path.parent.name)) / 2
    assert 70 < len(samples) <= 36 + 45
    assert np.abs(samples.soft_labels - expected).max() < 2e-3


def test_unlabelled_images_teach_what_the_labels_cannot(start_file, teacher, photos, other_stripes):
    few = write_images(Path("few"), 1, seed=7)
    shutil.copy(few / "across/across0.png", few / "down/down0.png")  # so the labels say nothing of these two
    Image.open(few / "down/down0.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(few / "down/down0.png")
    alone, taught = (
        resrun.evaluate(other_stripes, resrun.train(few, start_file, epochs=3, **more).model).top1
        for more in ({}, {"teacher": resrun.load(teacher), "unlabelled": photos})
    )
    assert alone < 0.8 < 0.9 <= taught


def test_copies_and_strays_are_left_out(stripes, other_stripes, start_file, teacher, photos, caplog):
    shutil.copytree(photos, "photos")
    Path("photos/extra").mkdir()
    for path in other_stripes.glob("down/*"):  # saved again, so only the picture is the same
        Image.open(path).save(f"photos/extra/{path.stem}.bmp")
    shutil.copy(stripes / "down/down0.png", "photos/extra/trained.png")
    shutil.copy(photos / "down/down0.png", "photos/extra/twice.png")
    for number, colour in enumerate(["red", "blue", "yellow"]):
        Image.new("RGB", (40, 40), colour).save(f"photos/extra/stray{number}.png")
    Path("photos/extra/broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with caplog.at_level(logging.INFO):
        samples = learned_from(stripes, start_file, teacher=teacher, unlabelled="photos", val=other_stripes)
    assert not [path for path in samples.paths if "extra" in path]
    assert len(samples) > 60 + 35
    assert "11 duplicates of labelled ones, and 1 of each other" in caplog.text


def test_a_teacher_with_other_classes_is_trained_without_the_held_out_images(stripes, start_file, photos):
    with mock.patch.object(Setup, "run", autospec=True, side_effect=Setup.run) as run:
        ending = call(
            "train",
            stripes,
            "--model",
            start_file,
            "--teacher",
            start_file,
            "--unlabelled",
            photos,
            "--val-split=0.4",
            "--epochs=1",
        )
    (_, _, sides, of_teacher, *_), (_, _, own_sides, of_student, *_) = (each.args for each in run.call_args_list)
    assert (ending.status, ending.out.count("Training - epoch")) == (0, 1)
    assert sides is own_sides
    assert not {*of_teacher.paths, *of_student.paths} & set(sides.validation.paths)
    assert sorted(os.listdir()) == ["model.history.csv", "model.safetensors"]
    unlabelled = [(path, Path(path).parent.name) for path in of_student.paths if Path(path).is_relative_to(photos)]
    with pytest.raises(resrun.DataError, match="trained on"):  # they would flatter it
        resrun.evaluate(unlabelled, "model.safetensors")


def interrupted_at(module, name, number):
    real, calls = getattr(module, name), iter(range(1, 10**6))

    def cut_short(*arguments):
        if next(calls) == number:
            raise KeyboardInterrupt
        return real(*arguments)

    return mock.patch.object(module, name, cut_short)


def test_a_run_resumes_from_the_teachers_training_and_from_its_own(stripes, start_file, photos, caplog):
    settings = QUICK | {"teacher": start_file, "unlabelled": photos}
    whole = resrun.train(stripes, start_file, output="whole.safetensors", **settings)
    with interrupted_at(epochs, "_step", 5), pytest.raises(KeyboardInterrupt):
        resrun.train(stripes, start_file, **settings)
    assert re.findall("add --resume --output (.*)", caplog.text) == ["model.safetensors"]
    with pytest.raises(resrun.UsageError, match="unfinished run"):
        resrun.train(stripes, start_file, output="model.safetensors", **settings)
    with pytest.raises(resrun.DataError, match="not those that the run began with"):
        resrun.train(stripes, start_file, resume=True, **settings | {"seed": 1})
    with interrupted_at(epochs, "_step", 20 * 3 - 4 + 3), pytest.raises(KeyboardInterrupt):
        resrun.train(stripes, start_file, resume=True, **settings)
    with mock.patch.object(distillation.Teacher, "of", side_effect=AssertionError):
        resumed = resrun.train(stripes, resume=True)
    assert resumed.path.read_bytes() == whole.path.read_bytes()


def test_a_time_limit_before_the_teacher_is_ready_can_be_resumed(stripes, start_file):
    job = "train", stripes, "--model", start_file, "--teacher", start_file, "--epochs=1"
    ending = call(*job, "--time-limit=0s")
    assert (ending.status, "--resume" in ending.err, os.path.exists("model.safetensors")) == (1, True, False)
    assert call(*job, "--resume").status == 0
    assert sorted(os.listdir()) == ["model.history.csv", "model.safetensors"]


def test_several_labels(start_file):
    data, test = write_tinted("few", 40, 0), write_tinted("test", 40, 1)
    settings = {"multi_label": True, "teacher": start_file, "unlabelled": write_tinted("more", 60, 2)}
    samples = learned_from(data, start_file, **settings)
    assert len(samples) > 40
    assert samples.soft_labels.sum(1).max() > 2  # sigmoids, not a softmax
    assert resrun.evaluate(test, resrun.train(data, start_file, epochs=2, **settings).model).map > 0.95


def test_with_too_few_to_hold_out_the_estimate_uses_no_soft_label(start_file, photos):
    few = write_images(Path("few"), 6, seed=7)
    alone, taught = (
        resrun.train(few, start_file, epochs=0, **more) for more in ({}, {"teacher": start_file, "unlabelled": photos})
    )
    assert (taught.accuracy, taught.scored_on) == (alone.accuracy, alone.scored_on)
    assert "cross-validation" in taught.scored_on


def test_unlabelled_alone_takes_the_default_teacher_and_bad_paths_fail_early(stripes, start_file, teacher, photos):
    with mock.patch("resrun.jobs.teaching.TEACHER_MODEL", str(teacher)):
        assert learned_from(stripes, start_file, unlabelled=[photos]).soft_labels is not None
    Path("empty").mkdir()
    for path, cause in ("nowhere", "no such file or folder: nowhere"), ("empty", "no images"):
        with mock.patch.object(nested.NestedRuns, "train", side_effect=AssertionError):
            ending = call("train", stripes, "--model", start_file, "--teacher", start_file, "--unlabelled", path)
        assert (ending.status, cause in ending.err) == (1, True)


def test_the_budget_that_a_refusal_names_holds_a_larger_teacher(stripes, start_file, photos):
    large = replace(open_network(start_file), graph=(graph := ResNetSpec("basic", (1, 1, 1, 1)).graph(4)))
    save_network(replace(large, weights=fresh_weights(graph, 0)), "large.safetensors")
    job = "train", stripes, "--model", start_file, "--teacher=large.safetensors", "--unlabelled", photos, "--epochs=0"
    resrun.train(stripes, "large.safetensors", epochs=1, output="compiled.safetensors")
    refused = measure(*job, "--memory=100MB")
    assert (refused.status, "Training the teacher" in refused.err) == (1, False)
    least = int(re.search(r"at least (\d+)MB", refused.err)[1])
    ending = measure(*job, f"--memory={least}MB")
    assert ending.status == 0, ending.err
    assert ending.peak <= least * 10**6
