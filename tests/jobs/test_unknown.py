"""`--reject-unknown`, and `evaluate --predictions`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import resrun
from resrun.jobs.sinks import rows
from tests.commands import call
from tests.hub_models import require_model


@pytest.fixture(scope="module")
def trained(stripes, other_stripes, start_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "m.safetensors"
    return resrun.train(stripes, start_file, val=other_stripes, epochs=1, output=output).path


@pytest.fixture(scope="module")
def probe(stripes, other_stripes, tmp_path_factory):
    """On pretrained features. The tiny network's few random ones tell only some of `pictures` from the stripes."""
    output = tmp_path_factory.mktemp("probe") / "m.safetensors"
    start = require_model("resnet18")
    return resrun.train(stripes, start, val=other_stripes, epochs=0, image_size=64, output=output).model


@pytest.fixture
def pictures():
    """Of strong colours, where the stripes are grey."""
    Path("odd").mkdir()
    for colour in "red", "lime", "blue", "magenta", "cyan":
        Image.new("RGB", (40, 40), colour).save(f"odd/{colour}.png")
    return "odd"


def unsure(model, pictures):
    return [result.unsure for result in model.classify(pictures, reject_unknown=True)]


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_other_pictures_are_unsure_and_the_probabilities_stay(probe, stripes, pictures, suffix):
    probe.save(f"copy{suffix}")
    model = resrun.load(f"copy{suffix}")
    assert unsure(model, pictures) == [True] * 5
    results = model.classify(stripes, reject_unknown=True)
    assert sum(result.unsure for result in results) <= 5
    assert [each.predictions for each in results] == [each.predictions for each in model.classify(stripes)]


def test_a_resumed_run_sorts_them_as_unsure_too(trained, pictures, monkeypatch):
    job = "classify", pictures, "--model", trained, "--reject-unknown", "--output=out.jsonl", "--sort-into=sorted"
    take = rows.ResumableRows.take

    def stopping(self, number, result):
        if number == 3:
            raise KeyboardInterrupt
        take(self, number, result)

    with monkeypatch.context() as patch:
        patch.setattr(rows.ResumableRows, "take", stopping)
        assert call(*job).status == 130
    shutil.rmtree("sorted")
    assert call(*job, "--resume").status == 0
    wanted, copies = (
        unsure(resrun.load(trained), pictures),
        sorted(Path("sorted").glob("*/*"), key=lambda path: path.name),
    )
    assert any(wanted[:3])
    assert [path.parent.name == "unsure" for path in copies] == wanted
    assert [json.loads(line)["unsure"] for line in Path("out.jsonl").read_text().splitlines()] == wanted


def test_a_model_whose_weights_have_changed_says_how_to_get_it_back(probe, stripes, pictures):
    probe.save("probe.safetensors")
    model = resrun.load("probe.safetensors")
    resrun.Trainer(model, lr=1e-4).step(model.preprocess(pictures), [0] * 5)
    with pytest.raises(resrun.ModelError, match="--keep-head --epochs 0"):
        model.classify(pictures, reject_unknown=True)
    mended = resrun.train(stripes, model, keep_head=True, epochs=0).model
    assert unsure(mended, pictures) == [True] * 5
    assert (mended.state_dict()["fc.weight"] == model.state_dict()["fc.weight"]).all()


def test_predictions_agree_with_the_scores(trained, other_stripes):
    ending = call("evaluate", other_stripes, "--model", trained, "--predictions=p.csv", "--format=json")
    scores, each = json.loads(ending.out), list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert list(each[0]) == ["path", "label", "predicted", "probability"]
    assert scores["top1"] == sum(row["label"] == row["predicted"] for row in each) / 30
    sure = [row for row in each if float(row["probability"]) >= 0.8]
    assert next(row["coverage"] for row in scores["thresholds"] if row["threshold"] == 0.8) == len(sure) / 30
    assert 0 < scores["ece"] < 1


def test_another_size_is_refused(trained, pictures):
    assert "its own size" in call("classify", pictures, "--model", trained, "--reject-unknown", "--image-size=64").err
    with pytest.raises(resrun.ModelError, match="its own size"):
        resrun.load(trained).classify(pictures, fit="pad", reject_unknown=True)


def test_a_first_white_level_keeps_the_statistics_and_another_does_not(trained, pictures):
    model = resrun.load(trained, white_level=4095)
    assert unsure(model, pictures) == unsure(resrun.load(trained), pictures)
    model.save("deep.safetensors")
    with pytest.raises(resrun.ModelError, match="its own size"):
        unsure(resrun.load("deep.safetensors", white_level=1023), pictures)
