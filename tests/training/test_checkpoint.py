import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import resrun
from resrun.training.checkpoint import read_checkpoint, save_checkpoint
from tests.models.tiny import assert_same_weights

# A run on the `stripes` images, interrupted in its second epoch and between two accumulated batches.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.safetensors"


def test_version_1_opens_whole():
    saved = read_checkpoint(VERSION_1)
    assert_same_weights({**saved.network.weights, **saved.state}, load_file(VERSION_1))
    assert {name.rpartition(":")[2] for name in saved.state} == {"velocity", "pending"}
    assert (saved.recipe.epochs, saved.recipe.accumulate, saved.recipe.class_weights) == (3, 2, {"down": 2})
    assert (saved.progress.epoch, saved.progress.step, [epoch.epoch for epoch in saved.progress.history]) == (
        1,
        1,
        [0, 1],
    )
    assert saved.network.classes == ("across", "blank", "down")


def test_version_1_resumes(stripes):
    shutil.copy(VERSION_1, "model.checkpoint.safetensors")
    result = resrun.train(stripes, resume=True)
    assert [epoch.epoch for epoch in result.history] == [0, 1, 2, 3]
    assert result.accuracy > 0.8


def test_weights_that_are_not_finite_never_replace_a_checkpoint():
    path, saved = Path(shutil.copy(VERSION_1, "c.safetensors")), read_checkpoint(VERSION_1)
    weights = dict(saved.network.weights) | {"fc.bias": np.full(3, np.nan, np.float32)}
    with pytest.raises(resrun.OutputError, match="NaN"):
        save_checkpoint(replace(saved, network=replace(saved.network, weights=weights)), path)
    assert path.read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "Upgrade resrun"), ({"recipe": {}}, "damaged"), ({"progress": None}, "damaged")],
)
def test_a_newer_or_damaged_checkpoint_is_refused(change, message):
    with safe_open(VERSION_1, "numpy") as file:
        run = json.loads(file.metadata()["resrun-checkpoint"])
    save_file(load_file(VERSION_1), "c.safetensors", {"resrun-checkpoint": json.dumps(run | change)})
    with pytest.raises(resrun.ModelError, match=message):
        read_checkpoint(Path("c.safetensors"))


def test_a_checkpoint_is_not_mistaken_for_a_model():
    with pytest.raises(resrun.ModelError, match="--resume"):
        resrun.load(VERSION_1)
