"""The held-out images join the head's last fit, after they have given the accuracy."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import resrun
from resrun.data.images import loader
from resrun.evaluation.scoring import score
from resrun.training import feed
from resrun.training.phases import run_phases
from tests.commands import call
from tests.training.test_accuracy import write_noise


@pytest.fixture
def noise():
    return write_noise(40, lambda n: "wxyz"[n % 4])


@pytest.fixture
def train(noise, start_file):
    return lambda **settings: resrun.train(noise, start_file, **{"epochs": 0, "val_split": 0.5} | settings)


def probabilities(model):
    logits = model(model.preprocess([f"{n}.png" for n in range(40)]))
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def test_the_probe_ends_as_the_fit_to_all_the_images(train):
    whole, refitted, unseen = (
        probabilities(train(calibrate=False, **settings).model)
        for settings in ({"val_split": 0}, {}, {"refit_held_out": False})
    )
    assert np.abs(refitted - whole).max() < 0.02 < 0.2 < np.abs(unseen - whole).max()


@pytest.mark.parametrize("epochs", [0, 2])
def test_the_accuracy_is_from_before_they_join_and_only_the_head_changes(train, noise, epochs):
    refitted, unseen = train(epochs=epochs), train(epochs=epochs, refit_held_out=False)
    honest = resrun.evaluate(noise, unseen.model)
    assert (honest.images, unseen.scored_on) == (20, "20 held-out images")
    assert refitted.accuracy == unseen.accuracy == honest.top1
    before, after = unseen.model.state_dict(), refitted.model.state_dict()
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"fc.weight", "fc.bias"}
    assert refitted.model._session.network.ood.to_json() == unseen.model._session.network.ood.to_json()
    losses = [resrun.evaluate(noise, each.model, include_trained=True).loss for each in (refitted, unseen)]
    assert losses[0] < losses[1]
    with pytest.raises(resrun.DataError, match="trained on"):
        resrun.evaluate(noise, refitted.model)


def test_the_report_scores_the_weights_that_had_not_seen_them(train, noise, start_file):
    evaluations = []
    with mock.patch("resrun.jobs.train.score", lambda *given: evaluations.append(score(*given)) or evaluations[0]):
        ending = call("train", noise, "--model", start_file, "--epochs=0", "--val-split=0.5", "--report=r.html")
    assert f"{evaluations[0].top1:.1%} on 20 held-out images, before the head was refitted with them." in ending.out
    assert evaluations[0].loss == pytest.approx(train().history[0].val_loss, rel=1e-4)
    assert "before the head was refitted" in Path("r.html").read_text()


def test_a_users_validation_images_are_never_trained_on(stripes, other_stripes, start_file):
    given = resrun.train(stripes, start_file, epochs=0, val=other_stripes, calibrate=False)
    alone = resrun.train(stripes, start_file, epochs=0, val_split=0, calibrate=False)
    assert np.array_equal(given.model.state_dict()["fc.weight"], alone.model.state_dict()["fc.weight"])
    assert resrun.evaluate(other_stripes, given.model).images == 30


def test_an_earlier_best_epoch_is_refitted_on_its_own_features(stripes, start_file):
    first = resrun.train(stripes, start_file, epochs=0, val_split=0.4)
    settings = {"lr": 0.1, "layer_decay": 1, "momentum": 0, "weight_decay": 10}
    ruined = resrun.train(stripes, start_file, epochs=2, val_split=0.4, **settings)
    assert not ruined.history[-1].kept
    assert ruined.path.read_bytes() == first.path.read_bytes()


def test_a_run_that_stops_early_has_not_trained_on_them_until_it_is_resumed(train, noise):
    stopped = train(epochs=1, time_limit=0)
    assert (stopped.scored_on, resrun.evaluate(noise, stopped.model).images) == ("20 held-out images", 20)
    assert train(epochs=1, resume=True).path.read_bytes() == train(epochs=1).path.read_bytes()


def test_with_no_new_head_they_stay_unseen(train, noise):
    assert resrun.evaluate(noise, train(epochs=1, from_scratch=True).model).images == 20
    with pytest.raises(resrun.UsageError, match="leave out --refit-held-out"):
        train(epochs=1, from_scratch=True, refit_held_out=True)


def test_a_probe_decodes_each_image_once_and_writes_only_its_results(train):
    with (
        mock.patch.object(loader, "open_picture", wraps=loader.open_picture) as opened,
        mock.patch.object(feed, "augmented_pixels") as checked,
        mock.patch(
            "resrun.training.finishing.run_phases", lambda run: run_phases(run) and os.listdir("out") == ["m.lock"]
        ),
    ):
        os.mkdir("out")
        result = train(output="out/m.safetensors")
    assert (result.finished, opened.call_count, checked.call_count) == (True, 40, 0)
    assert train(time_limit=3600).path.read_bytes() == result.path.read_bytes()  # which checks the images first


def test_an_interrupted_probe_starts_over(train, caplog):
    with (
        mock.patch("resrun.training.finishing.with_held_out", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train()
    assert "saved" not in caplog.text
    assert train(resume=True).path.read_bytes() == train().path.read_bytes()
