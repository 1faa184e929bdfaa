"""`resrun optimize`, with tiny networks for students, and speeds that follow from their multiply-adds."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import resrun
from resrun.data.images.preprocessing import Preprocessing
from resrun.graph.int8_ops import is_int8
from resrun.models.families.resnet import ResNetSpec
from resrun.models.formats.model_file import save_network
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network
from resrun.models.sources import open_network
from resrun.models.trained_images import TrainedImages
from resrun.optimization import candidates, judging, making, search
from resrun.optimization.candidates import Design
from resrun.training import epochs
from resrun.training.head import before_refit
from resrun.training.setup import Setup
from tests.commands import call
from tests.jobs.test_several_labels import write_tinted
from tests.optimization.counted import counted_speed
from tests.training.stripes import CLASSES, write_images
from tests.training.test_distillation import interrupted_at


def write_network(path, width, blind=False):
    graph = ResNetSpec("basic", (1, 1), stem_width=width).graph(4)
    weights = fresh_weights(graph, 0)
    weights["conv1.weight"] *= not blind
    save_network(Network(Path(path).stem, graph, weights, tuple("abcd"), Preprocessing(32, 32)), path)
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("optimize")
    write_images(home / "data", 40, seed=0), write_images(home / "photos", 70, seed=5)
    start = write_network(home / "large.safetensors", 32)
    resrun.train(home / "data", start, epochs=2, val_split=0.25, output=home / "original.safetensors")
    return home


@pytest.fixture(autouse=True)
def tiny_students(monkeypatch, home):
    models = write_network("mid.safetensors", 16), write_network("small.safetensors", 8)
    designs = [Design(name, 224, 200) for name in (*models, write_network("blind.safetensors", 4, blind=True))]
    monkeypatch.setattr(judging, "images_per_second", counted_speed)
    monkeypatch.setattr(candidates, "STUDENTS", (Design(None, 224, 100), *designs))
    monkeypatch.setattr(candidates, "USUAL_STUDENT", 2)
    monkeypatch.setattr("resrun.jobs.optimize.TEACHER_MODEL", str(home / "large.safetensors"))
    monkeypatch.setattr("resrun.training.recipe.MOST_EPOCHS", 2)


@pytest.fixture
def job(home):
    return "optimize", home / "data", "--model", home / "original.safetensors", "--max-loss=10"


def verdicts(result):
    return [(each.name.removesuffix(".safetensors"), each.verdict) for each in result.candidates]


def test_it_saves_the_fastest_within_the_limit_as_an_ordinary_model(home, other_stripes):
    with mock.patch.object(Setup, "run", autospec=True, side_effect=Setup.run) as run:
        result = resrun.optimize(home / "data", home / "original.safetensors", unlabelled=home / "photos", max_loss=30)
    assert verdicts(result) == [("large", "original"), ("large", "within"), ("small", "chosen"), ("blind", "too lossy")]
    assert sorted(os.listdir()) == ["blind.safetensors", "mid.safetensors", "small.safetensors"]
    assert resrun.evaluate(other_stripes, result.model).top1 > 0.9
    network = result.model._session.network
    assert (network.classes, is_int8(network.graph), bool(network.ood)) == (CLASSES, True, True)
    trained = {path for each in run.call_args_list for path in each.args[3].paths}
    compared = set(map(str, home.glob("*/*/*.png"))) - trained
    assert len([path for path in compared if "/data/" in path]) == 30
    assert len(compared) >= 130


def test_the_original_is_compared_as_it_was_before_it_saw_its_held_out_images(home):
    settings = {"epochs": 2, "val_split": 0.25, "refit_held_out": False}
    unseen = resrun.train(home / "data", home / "large.safetensors", **settings).model.state_dict()
    network = open_network(home / "original.safetensors")
    for name in "fc.weight", "fc.bias":
        change = np.abs(network.weights[name] - unseen[name]).max()
        assert np.abs(before_refit(network).weights[name] - unseen[name]).max() < 2e-3 * change
    assert len(network.refit.images) == 30
    model = resrun.load(home / "original.safetensors")
    resrun.Trainer(model).step(np.zeros((2, 3, 32, 32), np.float32), [0, 1])
    assert model._session.network.refit is None


def test_the_command_prints_a_table_and_draws_a_report(job):
    ending = call(*job, "--report=r.html")
    assert ending.status == 0, ending.err
    assert all(word in ending.out for word in ("images/s", "size", "top-1", "loss (95%)", "30 labelled images"))
    assert "Saved fast.safetensors: small.safetensors at 32 pixels, in int8" in ending.out
    assert Path("r.html").read_text().count("<circle") == ending.out.count(" 32 ") - 1
    assert call("classify", job[1] / "down", "--model=fast.safetensors", "--reject-unknown").status == 0
    assert call(*job).status == call(*job, "--output", job[3], "--overwrite").status == 2


def test_a_few_labels_cannot_show_one_point(job):
    ending = call(*job, "--max-loss=1")
    assert ("cannot rule out a loss of" in ending.out, "95% confidence" in ending.out) == (True, False)
    assert "blind" not in ending.out  # a faster student is tried only once the last is shown to be good


def test_if_nothing_qualifies_nothing_is_written(home, job, monkeypatch):
    resrun.load(job[3]).quantize(sorted(job[1].glob("*/*"))).save("int8.safetensors")
    monkeypatch.setattr(candidates, "STUDENTS", (Design(None, 224, 100), *candidates.STUDENTS[-1:]))
    monkeypatch.setattr(candidates, "USUAL_STUDENT", 1)
    before, ending = os.listdir(), call(*job, "--model=int8.safetensors")
    assert (ending.status, os.listdir()) == (1, before)
    assert "No faster model is within --max-loss 10, so none was saved" in ending.out
    assert resrun.optimize(job[1], "int8.safetensors").model is None


def test_no_student_gets_a_head_that_would_lose_a_class(job):
    shutil.copytree(job[1], "data", ignore=shutil.ignore_patterns("blank"))
    ending = call("optimize", "data", *job[2:])
    assert (ending.status, "Saved fast.safetensors: large at" in ending.out) == (0, True)
    assert ending.err.count("which a new head would lose") == 3


def test_offline_it_uses_the_original(job, monkeypatch):
    for name in "mid", "small", "blind":
        os.remove(f"{name}.safetensors")
    monkeypatch.setattr("resrun.jobs.optimize.TEACHER_MODEL", "gone.safetensors")
    ending = call(*job, "--unlabelled", job[1].with_name("photos"))
    assert (ending.status, "The original is the teacher" in ending.err) == (0, True)
    assert "Saved fast.safetensors: large at 32 pixels, in int8" in ending.out


def test_a_stopped_search_saves_the_best_so_far_and_resumes(job):
    assert call(*job, "--output=whole.safetensors").status == 0
    assert call(*job, "--time-limit=0s").status == 1
    with mock.patch.object(making.Maker, "teach", side_effect=search.TimeIsUp):
        ending = call(*job, "--resume")
    assert (ending.status, "large at 32 pixels, in int8" in ending.out, "--resume" in ending.out) == (0, True, True)
    with interrupted_at(epochs, "_step", 15):
        ending = call(*job, "--resume")
    assert (ending.status, "add --resume --output fast.safetensors" in ending.err) == (130, True)
    assert "not those that the run began with" in call(*job, "--resume", "--seed=1").err
    ending = call(*job, "--resume")
    assert (ending.status, "Trying large" in ending.err) == (0, False)
    assert Path("fast.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()
    assert not list(Path().glob("fast.*[!s]"))


@pytest.mark.parametrize("history", ["saw all", "records none"])
def test_images_that_the_original_may_have_seen_judge_nothing(home, job, history, other_stripes, monkeypatch):
    monkeypatch.setattr(search.Search, "_try_students", lambda _: None)
    network = replace(open_network(job[3]), refit=None)
    save_network(network if history == "saw all" else replace(network, trained_images=TrainedImages()), "m.safetensors")
    job = *job, "--model=m.safetensors", "--overwrite"
    ending, other = call(*job), ["--unlabelled", home / "photos"] if history == "saw all" else ["--val-split", "0.2"]
    assert (ending.status, "--val " in ending.err, other[0] in ending.err) == (1, True, True)
    assert "on 30 labelled images" in call(*job, "--val", other_stripes).out
    ending = call(*job, *other)
    assert (ending.status, "labelled image" in ending.out.replace("unlabelled", "")) == (0, history != "saw all")


def test_several_labels_keep_their_thresholds(home):
    data, test = write_tinted("tinted", 150, 0), write_tinted("test", 40, 1)
    original = resrun.train(data, home / "large.safetensors", multi_label=True, epochs=1, val_split=0.2)
    shutil.move(original.path, "original.safetensors")
    result = resrun.optimize(data, original.model, max_loss=10, output="fast.safetensors")
    assert ("small", "chosen") in verdicts(result)
    assert len(open_network(result.path).thresholds) == 3
    assert resrun.evaluate(test, result.path).map > 0.95


def test_a_student_of_the_originals_weights_is_compared_as_it_was_before_its_own_refit(job, monkeypatch):
    monkeypatch.setattr(candidates, "STUDENTS", (Design(None, 224, 100),))
    monkeypatch.setattr(candidates, "UNTRAINED", ())
    monkeypatch.setattr(candidates, "USUAL_STUDENT", 0)
    assert "large, fine-tuned at 32 pixels" in call(*job).out
    assert len(open_network("fast.safetensors").refit.images) == 30


def test_a_teacher_that_saw_the_labelled_images_gives_no_verdict(home, job, monkeypatch):
    monkeypatch.setattr(search.Search, "_try_students", lambda _: None)
    saw_all = resrun.train(job[1], home / "large.safetensors", epochs=0, val_split=0).model
    agreements = [
        resrun.optimize(job[1], job[3], teacher=teacher, unlabelled=home / "photos").candidates[0].agreement
        for teacher in (saw_all, job[3])  # the second saw them only in its head's last fit, which is undone
    ]
    assert agreements[0] is None
    assert agreements[1] > 0.9


def test_one_students_failure_does_not_end_the_search(job):
    with mock.patch.object(epochs, "_step", side_effect=resrun.TrainingError("too high")):
        ending = call(*job, "--teacher", job[3])
    assert (ending.status, "its training diverged" in ending.err, "too high" in ending.err) == (0, True, False)


def test_resuming_keeps_other_jobs_files_and_drops_a_model_that_it_rejects(job, start_file):
    train = "train", job[1], "--model", start_file, "--epochs=1", "--resume"
    assert call(*train, "--output=t.safetensors", "--time-limit=0s").status == 0
    shutil.copytree(job[1], "data")
    Path("data/across/a.png").write_bytes(b"")
    job = "optimize", "data", *job[2:], "--resume"
    with mock.patch.object(making.Maker, "teach", side_effect=search.TimeIsUp):
        assert call(*job).status == 0
    files = sorted(Path().rglob("*"))
    assert call(*job, "--output=t.safetensors").status == call(*train, "--output=fast.safetensors").status == 2
    assert sorted(Path().rglob("*")) == files
    os.rename("data/across/a.png", "a.png")  # which renumbers the images that the teacher's answers are for
    assert "not those that the run began with" in call(*job).err
    os.rename("a.png", "data/across/a.png")
    with mock.patch.multiple(search.Search, _verdict=lambda *_: "too lossy", _try_students=lambda _: None):
        assert (call(*job).status, os.path.exists("fast.safetensors")) == (1, False)
