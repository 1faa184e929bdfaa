"""Writes this folder's record of a release: `python -m tests.release.record`.

Run it only in a checkout of the release's commit (d11c253 for 0.1.0), with this folder's Python files copied in.
What later code writes says nothing about the release, and the private names used here are that commit's.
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
from PIL import Image
from resrun.models.model_file import save_network

import resrun
from resrun.training.stepper import Stepper
from tests.commands import call
from tests.interrupting import interrupted_after
from tests.models.tiny import tiny_network
from tests.release import interface
from tests.release.stored import CLASSIFY, EMBED, EXPECTED, IMAGES_DONE, RELEASE, TRAIN, copy_inputs

LAST_STEP = 7  # the third of the second epoch's four, so its gradients wait for the fourth's


def write_inputs(folder):
    random = np.random.RandomState(0)
    for channel, colour in enumerate(("red", "green", "blue")):
        (folder / "images" / colour).mkdir(parents=True)
        for number in range(4):
            pixels = random.randint(0, 128, (10 + 2 * number, 8, 3), np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / "images" / colour / f"{number}.png")
    (folder / "broken.png").write_bytes(b"not an image")
    save_network(tiny_network(), folder / "tiny.safetensors")


@contextmanager
def keeping_new_files(destination):
    with TemporaryDirectory() as scratch, chdir(scratch):
        copy_inputs(".")
        shutil.copy("tiny.safetensors", "start.safetensors")
        inputs = os.listdir()
        yield
        shutil.copytree(".", destination, ignore=lambda *_: inputs)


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


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    RELEASE.mkdir()
    (RELEASE / ".gitattributes").write_text("* -text\n")
    interface.PINNED.write_text(interface.to_text(interface.current()))
    write_inputs(RELEASE / "inputs")
    with keeping_new_files(EXPECTED):
        run(0, *TRAIN)
        assert Path("trained.history.csv").read_text().endswith("True\n"), "the saved model must be the last epoch's"
        run(1, *CLASSIFY)
        run(1, *EMBED)
        x = np.random.RandomState(0).standard_normal((2, 3, 32, 32))
        Path("logits.json").write_text(json.dumps(resrun.load("tiny.safetensors")(x).tolist()) + "\n")
    with keeping_new_files(RELEASE / "stored"):
        run(0, "export", "--model", "tiny.safetensors", "--output", "tiny.onnx")
        with interrupted_in_step(LAST_STEP):
            run(130, *TRAIN)
        with interrupted_after(1 + IMAGES_DONE):
            run(130, *CLASSIFY)
            run(130, *EMBED)
