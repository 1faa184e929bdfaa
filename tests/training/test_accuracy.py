"""The accuracy that a command prints is of images that the model has not seen."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from PIL import Image

import resrun
from resrun.models.trained_images import TrainedImages
from tests.commands import call
from tests.training.stripes import CLASSES, write_images


@pytest.fixture
def train(start_file):
    return lambda data, model=start_file, **settings: resrun.train(data, model, **{"epochs": 0} | settings)


def write_noise(count, label_of, more=lambda _: ""):
    """Labels that say nothing of the pictures, so that only memorising gets them right."""
    rng, lines = np.random.default_rng(0), ["file,label,patient"]
    for n in range(count):
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)).save(f"{n}.png")
        lines.append(f"{n}.png,{label_of(n)},{more(n)}")
    Path("list.csv").write_text("\n".join(lines))
    return "list.csv"


def test_too_few_to_hold_out_give_the_heads_cross_validated_accuracy(train, start_file):
    data = write_noise(24, lambda n: "wxyz"[n % 4])
    result, asked = train(data), train(data, val_split=0)
    assert (result.scored_on, asked.scored_on) == ("24 images, by cross-validation of the head", "24 training images")
    assert result.accuracy < 0.45 < 0.7 < asked.accuracy
    ending = call("train", data, "--model", start_file, "--epochs=1", "--report=r.html")
    assert (
        f"cross-validation of the head before fine-tuning.\nTotal accuracy: {100 * result.accuracy:.2f}" in ending.out
    )
    assert "top-1" not in ending.err
    assert "cross-validation" in Path("r.html").read_text()


def test_copies_do_not_flatter_the_cross_validation(train):
    data = write_noise(24, lambda n: "wxyz"[n % 4])
    Path(data).write_text((text := Path(data).read_text()) + text[text.index("\n") :] * 2)
    assert train(data).accuracy < 0.45


def test_a_fixed_cameras_frames_are_not_copies(train):
    data, scene = write_noise(60, lambda n: "xy"[n % 2]), np.array(Image.open("0.png"))
    for n in range(60):
        scene[0, 0] = n
        Image.fromarray(scene).save(f"{n}.png")
    assert train(data, val_split=0.4).scored_on == "24 held-out images, before the head was refitted with them"


def test_one_image_for_each_class_trains_and_has_no_estimate(train):
    result = train(write_noise(30, str))
    assert result.scored_on == "30 training images, which is no estimate for other images"


@pytest.mark.parametrize("patients", [12, 60])
def test_a_group_stays_on_one_side(train, patients):
    data = write_noise(5 * patients, lambda n: "xy"[n // 5 % 2], lambda n: f"p{n // 5}")
    with (
        mock.patch("resrun.training.finishing.run_phases", side_effect=KeyboardInterrupt) as run,
        pytest.raises(KeyboardInterrupt),
    ):
        train(data, group_column="patient")
    split = run.call_args[0][0].split
    patient = [
        [int(Path(path).stem) // 5 for path in each.paths] for each in (split.training, split.validation) if each
    ]
    if patients == 60:
        assert len(patient[1]) == 30
        assert not set(patient[0]) & set(patient[1])
    else:
        assert len(set(zip(patient[0], split.folds, strict=True))) == patients
    with pytest.raises(resrun.DataError, match="no column 'ward'"):
        train(data, group_column="ward")


def test_validation_images_of_a_training_group_are_left_out(train):
    lines = Path(write_noise(40, lambda n: "xy"[n % 2], lambda n: f"p{n // 4}")).read_text().splitlines()
    Path("train.csv").write_text("\n".join(lines[:31]))
    Path("val.csv").write_text("\n".join(lines[:1] + lines[31:]))
    assert train("train.csv", val="val.csv", group_column="patient").scored_on == "the 8 validation images"


def test_validating_on_the_training_images_is_refused_until_it_is_asked_for(train, stripes):
    with pytest.raises(resrun.DataError, match="--include-trained"):
        train(stripes, val=stripes)
    assert train(stripes, val=stripes, include_trained=True).scored_on == "the 60 validation images"


def test_evaluate_leaves_out_what_the_model_was_trained_on(train, stripes, other_stripes):
    model = train(stripes).model
    ending = call("evaluate", stripes, "--model=model.safetensors")
    assert (ending.status, ending.out) == (1, "")
    assert "trained on" in ending.err
    assert (
        json.loads(call("evaluate", stripes, "--model=model.safetensors", "--include-trained", "--format=json").out)[
            "images"
        ]
        == 60
    )
    shutil.copytree(other_stripes, "mixed")
    shutil.copy(stripes / "down/down0.png", "mixed/down/renamed.png")
    for each in model, model.quantize(other_stripes):
        assert resrun.evaluate("mixed", each).images == 30
        assert resrun.evaluate("mixed", each, include_trained=True).images == 31


def test_a_later_run_scores_only_what_no_earlier_run_was_trained_on(train, stripes, other_stripes):
    first = train(stripes).model
    assert "no estimate" in train(stripes, first).scored_on
    shutil.copytree(stripes, "all")
    shutil.copytree(
        write_images(Path("new"), 20, seed=2),
        "all",
        dirs_exist_ok=True,
        copy_function=lambda a, b: shutil.copy(a, f"{b}.png"),
    )
    second = train("all", first, val_split=0.25, refit_held_out=False)
    assert second.scored_on == "30 held-out images"
    assert resrun.evaluate("all", second.model).images == resrun.evaluate("new", second.model).images == 30
    with pytest.raises(resrun.DataError, match="trained on before"):
        train(other_stripes, second.model, val=stripes)
    assert resrun.evaluate(stripes, train(other_stripes, first, from_scratch=True, epochs=1).model).images == 60


def test_a_new_class_alone_gives_no_accuracy_for_the_model(train, stripes, caplog):
    shutil.copytree(stripes, "data", ignore=lambda *_: ["blank"])
    first = train("data").model
    assert "no estimate" in train(stripes, first, val_split=0.9).scored_on
    assert "Not scored: 40 images" in caplog.text


def test_an_export_with_no_record_still_keeps_its_classes(train, stripes):
    resrun.load(train(stripes).path, image_size=48).save("m.onnx")
    shutil.copytree(stripes, "later", ignore=lambda *_: ["blank"])
    with pytest.raises(resrun.DataError, match="classes 'blank'"):
        train("later", "m.onnx", bgr=None)


def test_the_record_is_short_digests_and_is_not_exported(train, stripes):
    model = train(stripes).model
    wanted = {hashlib.sha256(path.read_bytes()).digest()[:6] for path in stripes.rglob("*.png")}
    packed = model._session.network.trained_images.packed
    assert {packed[at : at + 6] for at in range(0, len(packed), 6)} == wanted
    model.save("m.onnx")
    assert "trained_images" not in str(onnx.load("m.onnx").metadata_props)


def test_past_its_bound_the_record_lets_no_trained_image_through():
    digests = np.random.default_rng(0).integers(1, 2**48, 2000, np.uint64)
    with mock.patch("resrun.models.trained_images.MOST_DIGESTS", 300):
        record = TrainedImages().with_more(digests[:500]).with_more(digests[500:1000])
        seen = record.may_include(digests)
        assert (len(record), seen[:1000].all(), record.may_include(digests[1000:]).any()) == (300, True, False)
        assert 200 < (~seen).sum() < 400


@pytest.mark.parametrize(("broken", "cause"), [("down/*", "class 'down'"), ("*/*1?.png", "30 of 60 images")])
def test_many_unreadable_images_are_refused(train, stripes, broken, cause):
    model = train(write_images(Path("other"), 4, seed=3)).model
    shutil.copytree(stripes, "data")
    if "class" in cause:
        for path in sorted(Path("data/down").iterdir())[2:]:
            path.unlink()
    for path in Path("data").glob(broken):
        path.write_bytes(path.read_bytes()[:200])
    for job in train, lambda data: resrun.evaluate(data, model):
        with pytest.raises(resrun.DataError, match=cause):
            job("data")
    for path in list(Path("data").glob(broken)):
        path.unlink()
    assert train("data").unreadable == 0


def test_training_again_on_some_classes_is_refused_until_they_are_kept_or_dropped(train, stripes, other_stripes):
    first = train(stripes).model
    shutil.copytree(other_stripes, "later", ignore=lambda *_: ["blank"])
    with pytest.raises(resrun.DataError, match=r"classes 'blank'.*--add-classes.*--replace-classes"):
        train("later", first)
    assert (
        train("later", first, add_classes=True).model.classes
        == train("later", first, keep_head=True, epochs=1).model.classes
        == train(other_stripes, first).model.classes
        == CLASSES
    )
    assert train("later", first, replace_classes=True).model.classes == ("across", "down")
