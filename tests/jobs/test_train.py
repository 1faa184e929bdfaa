import csv
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun import nn
from resrun.training import outputs
from resrun.training.checkpoint import read_checkpoint
from resrun.training.head import Fitter
from resrun.training.stepper import Stepper
from tests.graphs import assert_close
from tests.models.tiny import assert_same_weights
from tests.training.stripes import CLASSES, write_images


@pytest.fixture
def train(stripes, start_file):
    return lambda data=stripes, **settings: resrun.train(data, start_file, **{"epochs": 2} | settings)


def write_list(images, labels):
    Path("list.txt").write_text("".join(f"{image},{label}\n" for image, label in zip(images, labels, strict=True)))
    return "list.txt"


def test_the_saved_model_knows_unseen_images_by_name(train, other_stripes):
    result = train(val=other_stripes, epochs=4)
    model = resrun.load("model.safetensors")
    assert model.classes == result.model.classes == CLASSES
    assert (
        resrun.evaluate(other_stripes, model).top1 == result.accuracy == max(e.val_top1 for e in result.history) > 0.9
    )
    assert_same_weights(result.model.state_dict(), model.state_dict())
    assert sorted(os.listdir()) == ["model.history.csv", "model.safetensors"]
    rows = list(csv.DictReader(Path("model.history.csv").read_text().splitlines()))
    assert [float(row["val_loss"]) for row in rows] == pytest.approx([e.val_loss for e in result.history], rel=1e-5)
    assert [row["epoch"] for row in rows] == ["0", "1", "2", "3", "4"]


def test_from_scratch_learns(train, other_stripes):
    history = train(val=other_stripes, from_scratch=True, epochs=12, batch_size=12).history
    assert history[0].val_top1 < 0.7
    assert history[-1].val_top1 > 0.9


def test_no_epochs_fits_only_the_head(train, start_file):
    result, before = train(epochs=0), resrun.load(start_file).state_dict()
    after = result.model.state_dict()
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"fc.weight", "fc.bias"}
    assert result.accuracy > 0.8
    assert result.scored_on == "60 images, by cross-validation of the head"


def test_a_stratified_share_is_held_out_when_there_is_enough(train):
    assert train(val_split=0.4, epochs=0).scored_on == "24 held-out images, before the head was refitted with them"


def test_the_best_epoch_is_kept_and_patience_ends_the_run(train, other_stripes):
    first = train(val=other_stripes, epochs=0)
    result = train(val=other_stripes, epochs=30, lr=1e-9, weight_decay=0, patience=2)
    assert [epoch.epoch for epoch in result.history] == [0, 1, 2]
    ruined = train(val=other_stripes, lr=0.1, layer_decay=1, momentum=0, weight_decay=10)
    assert ruined.history[-1].val_top1 < ruined.accuracy == first.accuracy
    assert ruined.path.read_bytes() == first.path.read_bytes()


def test_integer_labels_are_names_in_numeric_order(train, stripes):
    images = sorted(stripes.glob("*/*.png"))
    model = train(write_list(images, [10] * 20 + [2] * 20 + [7] * 20), epochs=0).model
    assert (model.classes, model._session.network.integer_labels) == (("2", "7", "10"), True)


def test_keep_head_maps_labels_to_the_models_classes(train, stripes, start_file):
    images = sorted(stripes.glob("*/*.png"))[::10]
    result = train(write_list(images, "b3b3bd"), keep_head=True, epochs=0)
    assert result.path.read_bytes() == start_file.read_bytes()
    with pytest.raises(resrun.DataError, match=r"line 6.*'?z'?"):
        train(write_list(images, "abcdaz"), keep_head=True)


@pytest.mark.parametrize(("count", "batch_size"), [(1, 16), (3, 16), (17, 16), (5, 1)])
def test_few_images_still_take_steps(train, stripes, count, batch_size):
    images = sorted(stripes.glob("*/*.png"))[:count]
    result = train(write_list(images, ["a"] * count), batch_size=batch_size, freeze_bn=False)
    assert result.model.state_dict()["bn1.num_batches_tracked"] == 2 * -(-count // batch_size)
    assert result.model.classes == tuple("abcd")  # the head that has the single class is kept


def test_accumulating_equals_a_larger_batch(train):
    whole, halves = train(batch_size=20).model.state_dict(), train(batch_size=10, accumulate=2).model.state_dict()
    for name in whole:
        assert_close(halves[name], whole[name], 1e-4, name)


def test_class_weights_shift_the_answers(train, stripes):
    same = [shutil.copy(next(stripes.glob("blank/*.png")), f"{copy}.png") for copy in range(8)]
    for weights, expected in (None, 0.75), ("balanced", 0.5), ({"rare": 9}, 0.25):
        data = write_list(same, ["common"] * 6 + ["rare"] * 2)
        model = train(data, class_weights=weights, label_smoothing=0, epochs=0).model
        (common,) = (p for p in model.classify(same[0])[0].predictions if p.label == "common")
        assert common.probability == pytest.approx(expected, abs=0.01)


def test_unreadable_images_are_named_and_left_out(train, caplog, tmp_path):
    folder = write_images(tmp_path / "data", 4, 0)
    clean = train(folder)
    (folder / "down" / "broken.png").write_bytes(b"\x89PNG")
    result = train(folder)
    assert (result.unreadable, result.path.read_bytes()) == (1, clean.path.read_bytes())
    assert "broken.png" in caplog.text


def test_an_image_that_the_budget_cannot_decode_refuses_the_run(train, tmp_path):
    folder = write_images(tmp_path / "data", 2, 0)
    Image.new("1", (12000, 12000)).save(folder / "down" / "huge.png")
    with pytest.raises(resrun.BudgetError, match=r"huge\.png.*needs at least"):
        train(folder, memory="400MB")
    assert os.listdir() == ["data"]


def test_a_model_that_is_passed_in_is_not_changed(stripes, start_file):
    model = resrun.load(start_file)
    assert resrun.train(stripes, model, epochs=1).model.classes == CLASSES
    assert_same_weights(model.state_dict(), resrun.load(start_file).state_dict())


def test_outputs_are_never_replaced_unasked(train):
    assert [train(epochs=0).path.name for _ in range(2)] == ["model.safetensors", "model-2.safetensors"]
    before = Path("model.safetensors").read_bytes()
    for resume in False, True:
        with pytest.raises(resrun.UsageError, match="--overwrite"):
            train(output="model.safetensors", resume=resume)
    assert Path("model.safetensors").read_bytes() == before
    assert train(output="model.safetensors", overwrite=True).path.read_bytes() != before


def test_two_runs_never_share_an_output(train):
    with outputs.claim(None, False, False):
        assert train(epochs=0).path.name == "model-2.safetensors"
        with pytest.raises(resrun.OutputError, match="another run"):
            train(output="model.safetensors")


def test_an_output_that_cannot_be_written_fails_before_the_data_is_read(train, monkeypatch):
    with pytest.raises(resrun.OutputError, match="no folder"):
        train("no such list", output="missing/m.safetensors")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    with pytest.raises(resrun.OutputError, match="free"):
        train()


def test_divergence_stops_with_advice_and_keeps_the_best_model(train):
    with pytest.raises(resrun.TrainingError, match=r"too high.*model\.checkpoint-best\.safetensors"):
        train(lr=1e12)
    assert not Path("model.safetensors").exists()
    assert_same_weights(
        resrun.load("model.checkpoint-best.safetensors").state_dict(), train(epochs=0).model.state_dict()
    )


def interrupt_at(monkeypatch, count, number=signal.SIGINT):
    step, calls = Stepper.step, iter(range(1, 10**6))

    def interrupted(*given, **named):
        if next(calls) == count:
            signal.raise_signal(number)
        return step(*given, **named)

    monkeypatch.setattr(Stepper, "step", interrupted)


@pytest.mark.parametrize(
    "settings",
    [{"freeze_bn": False, "blend": 0.3}, {"accumulate": 3, "freeze": "stem", "relative_lr": 0.002, "image_size": 128}],
)
@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGINT), (4, signal.SIGTERM), (6, signal.SIGINT), (8, signal.SIGINT)]
)
def test_resuming_ends_with_the_same_bits(train, monkeypatch, settings, step, number):
    unbroken = train(output="unbroken.safetensors", batch_size=16, **settings)
    interrupt_at(monkeypatch, step, number)
    with pytest.raises(KeyboardInterrupt):
        train(batch_size=16, **settings)
    resumed = train(resume=True)
    assert resumed.path.read_bytes() == unbroken.path.read_bytes()
    assert [e.train_loss for e in resumed.history] == [e.train_loss for e in unbroken.history]
    assert not Path("model.checkpoint.safetensors").exists()


def test_blending_gives_a_mean_of_the_first_weights_and_the_last(train, start_file):
    first, last = resrun.load(start_file).state_dict(), train(calibrate=False).model.state_dict()
    blended = train(calibrate=False, blend=0.25).model.state_dict()
    moved = [name for name in first if not (name.startswith("fc.") or np.array_equal(first[name], last[name]))]
    assert moved
    for name in moved:
        assert_close(blended[name], 0.25 * first[name] + 0.75 * last[name], 1e-6, name)
    assert not list(Path().glob("*checkpoint*"))


def test_a_run_that_stops_after_blending_does_not_blend_again(train, monkeypatch):
    unbroken, fit = train(output="unbroken.safetensors", blend=0.5, freeze_bn=False), Fitter.fitted_head

    def interrupted(*arguments):
        if Path("model.checkpoint.safetensors").exists():
            assert read_checkpoint(Path("model.checkpoint.safetensors")).progress.phase == "refit"
            raise KeyboardInterrupt
        return fit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Fitter, "fitted_head", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(blend=0.5, freeze_bn=False)
    assert train(resume=True).path.read_bytes() == unbroken.path.read_bytes()


@pytest.mark.parametrize("fault", ["gone", "cut short", "another model"])
def test_a_run_without_its_first_weights_warns_at_once_and_does_not_blend(train, monkeypatch, caplog, fault):
    unblended, start = train(output="unblended.safetensors"), Path("model.checkpoint-start.safetensors")
    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train(blend=0.5)
    if fault == "gone":
        start.unlink()
    else:
        start.write_bytes(start.read_bytes()[:-9] if fault == "cut short" else unblended.path.read_bytes())
    caplog.clear()
    with caplog.at_level("INFO", "resrun"):
        assert train(resume=True).path.read_bytes() == unblended.path.read_bytes()
    assert caplog.text.index("not blended in") < caplog.text.index("Epochs done")


def test_an_interrupt_after_the_last_epoch_says_how_to_finish(train, caplog):
    with mock.patch.object(Fitter, "ood_statistics", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        train()
    assert "add --resume" in caplog.text
    assert train(resume=True).finished


def test_bfloat16_learns_and_resumes_with_the_same_bits(train, monkeypatch, other_stripes, caplog):
    settings = {"precision": "bfloat16", "val": other_stripes, "freeze_bn": False, "batch_size": 16, "epochs": 4}
    unbroken = train(output="unbroken.safetensors", **settings)
    assert unbroken.accuracy > 0.9
    for precision in "bfloat16", "float32":
        with monkeypatch.context() as patch:
            interrupt_at(patch, 6)
            with pytest.raises(KeyboardInterrupt):
                train(output=f"{precision}.safetensors", **settings)
        resumed = train(output=f"{precision}.safetensors", resume=True, **settings | {"precision": precision})
        assert ("began with --precision bfloat16" in caplog.text) == (precision == "float32")
        assert (resumed.path.read_bytes() == unbroken.path.read_bytes()) == (precision == "bfloat16")


def test_resuming_refuses_other_settings_or_images(train, monkeypatch, other_stripes):
    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train()
    with pytest.raises(resrun.UsageError, match="epochs was 2, not 3"):
        train(resume=True, epochs=3)
    with pytest.raises(resrun.DataError, match="not those that the run began with"):
        train(other_stripes, resume=True)
    with pytest.raises(resrun.UsageError, match="--resume"):
        train(output="model.safetensors")
    os.remove("model.checkpoint-best.safetensors")
    assert train(resume=True).path.exists()


def test_the_time_limit_saves_and_can_be_resumed(train):
    stopped = train(time_limit=0)
    assert (stopped.finished, len(stopped.history), stopped.model.classes) == (False, 1, CLASSES)
    assert train(resume=True).path.read_bytes() == train().path.read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": -1},
        {"batch_size": 0},
        {"augment": "lots"},
        {"class_weights": {"sideways": 2}},
        {"class_weights": dict.fromkeys(CLASSES, 0)},
        {"from_scratch": True, "freeze": "stem"},
        {"output": "model.onnx"},
    ],
)
def test_wrong_settings_leave_no_files(train, settings):
    with pytest.raises(resrun.UsageError):
        train(**settings)
    assert not os.listdir()


def test_only_a_run_from_the_default_model_suggests_convnext(train, stripes, start_file, caplog):
    with caplog.at_level("INFO", "resrun"):
        train(epochs=0)
        assert "convnext_tiny" not in caplog.text
        with mock.patch("resrun.jobs.train.DEFAULT_MODEL", str(start_file)):
            train(epochs=0)
    assert "--model convnext_tiny" in caplog.messages[-1]


def test_resume_never_points_at_a_finished_runs_model(train):
    train(epochs=0)
    with pytest.raises(resrun.UsageError, match="no unfinished run") as raised:
        train(resume=True)
    assert "--overwrite" not in str(raised.value)


def test_a_run_resumes_in_a_budget_that_needs_its_batch_split(train, caplog):
    settings = {"image_size": 400, "batch_size": 30, "epochs": 1}
    assert not train(time_limit=0, **settings).finished
    assert train(resume=True, memory="220MB", **settings).finished
    assert "changes the micro-batch size" in caplog.text


def test_loaded_kernels_need_no_room_for_the_compiler(train, monkeypatch, tmp_path):
    train()
    monkeypatch.setenv("RESRUN_CACHE", str(tmp_path / "emptied"))
    assert train(memory="150MB").finished


def test_with_nothing_held_out_a_collapse_is_still_not_kept(train, caplog):
    ruined = train(lr=0.1, layer_decay=1, momentum=0, weight_decay=10)
    assert ruined.path.read_bytes() == train(epochs=0).path.read_bytes()
    assert "none was kept" in caplog.text


def test_a_custom_network_trains_on_files_within_a_budget_and_again_as_onnx(stripes, other_stripes, caplog):
    block = nn.Residual(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU()))
    layers = nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), block, nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = resrun.create(nn.Sequential(*layers, nn.Linear(8, 10, bias=False)), image_size=32)
    resrun.train(stripes, model, epochs=0, output="probe.safetensors")
    assert "--from-scratch" in caplog.text
    result = resrun.train(stripes, model, from_scratch=True, lr=0.1, epochs=12, memory="400MB")
    assert resrun.evaluate(other_stripes, result.model).top1 > 0.9
    with pytest.raises(resrun.BudgetError):
        resrun.train(stripes, model, from_scratch=True, memory="30MB")
    result.model.save("trained.onnx")
    tuned = resrun.train(stripes, "trained.onnx", val=other_stripes, epochs=2)
    assert tuned.history[-1].val_top1 > 0.9
    assert not np.array_equal(*(each.model.state_dict()["0.weight"] for each in (result, tuned)))


def test_a_network_with_no_dense_layer_gets_one_for_new_classes(stripes):
    net = nn.Sequential(nn.Conv2d(3, 12, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    result = resrun.train(stripes, resrun.create(net, image_size=32), epochs=1)
    assert (resrun.load(result.path).classes, result.accuracy > 0.6) == (CLASSES, True)
