"""Writes the newest release's folder: `python -m tests.release.record`.

Run it only in a checkout of that release's commit, with this folder copied in. What later code writes says nothing
about the release, and the private names used here are that commit's.
"""

import json
import os
import shutil
import signal
from contextlib import chdir, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import resrun
from resrun.training.stepper import Stepper
from tests.commands import call
from tests.interrupting import interrupted_after
from tests.models.tiny import seeded_state
from tests.release import interface
from tests.release.stored import (
    CLASSIFY,
    EMBED,
    FINE_TUNE,
    IMAGES_DONE,
    MODELS,
    REJECT,
    RELEASES,
    TRAIN,
    copy_inputs,
)

RELEASE = RELEASES[-1]
LAST_STEP = 7  # the third of the second epoch's four, so its gradients wait for the fourth's


@contextmanager
def keeping_new_files(destination):
    with TemporaryDirectory() as scratch, chdir(scratch):
        copy_inputs(".")
        shutil.copy("tiny.safetensors", "start.safetensors")
        shutil.copytree(RELEASE / "stored", ".", dirs_exist_ok=True)
        inputs = os.listdir()
        yield
        shutil.copytree(".", destination, ignore=lambda *_: inputs, dirs_exist_ok=True)


def interrupted_in_step(last):
    step, numbers = Stepper.step, count(1)

    def interrupting(*given, **named):
        if next(numbers) == last:
            signal.raise_signal(signal.SIGINT)
        return step(*given, **named)

    return mock.patch.object(Stepper, "step", interrupting)


def run(status, *arguments):
    ending = call(*arguments)
    assert ending.status == status, ending.err


def write_models():
    resrun.load("tiny.safetensors").quantize("images").save("int8.safetensors")
    probe = {"model": "tiny.safetensors", "epochs": 0}
    resrun.train("tags.csv", val="tags.csv", multi_label=True, output="multi-label.safetensors", **probe)
    resrun.train("images", output="familiar.safetensors", **probe)
    binary = resrun.load(seeded_state(classes=1), class_names=["ripe"], bgr=True, image_size=32)
    binary.save("binary-bgr.safetensors")
    for name in MODELS:
        resrun.load(f"{name}.safetensors").save(f"{name}.onnx")
    for history in Path().glob("*.history.csv"):
        history.unlink()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (RELEASE / "stored").mkdir(parents=True)
    (RELEASE / "interface.json").write_text(interface.to_text(interface.current()))
    with keeping_new_files(RELEASE / "stored"):
        write_models()
    with keeping_new_files(RELEASE / "expected"):
        run(0, *TRAIN)
        assert Path("trained.history.csv").read_text().endswith("True\n"), "the saved model must be the last epoch's"
        run(0, *FINE_TUNE)
        for command in CLASSIFY, EMBED, REJECT:
            run(1, *command)
        for name in MODELS:
            run(0, "classify", "images", "--model", f"{name}.safetensors", "--output", f"{name}.jsonl")
        x = np.random.RandomState(0).standard_normal((2, 3, 32, 32))
        Path("logits.json").write_text(json.dumps(resrun.load("tiny.safetensors")(x).tolist()) + "\n")
    with keeping_new_files(RELEASE / "stored"):
        run(0, "export", "--model", "tiny.safetensors", "--output", "tiny.onnx")
        for command in TRAIN, FINE_TUNE:
            with interrupted_in_step(LAST_STEP):
                run(130, *command)
        with interrupted_after(1 + IMAGES_DONE):
            for command in CLASSIFY, EMBED, REJECT:
                run(130, *command)
