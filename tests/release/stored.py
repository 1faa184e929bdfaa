"""The runs that the release was interrupted in. Paths are relative, because a journal holds their checksums."""

import os
import shutil
from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"
EXPECTED = RELEASE / "expected"  # what the same commands gave when they were left to finish

INPUTS = "broken.png", "images", "--model", "tiny.safetensors"
CLASSIFY = "classify", *INPUTS, "--topk", 3, "--output", "classes.csv"
EMBED = "embed", *INPUTS, "--output", "vectors.npy"
IMAGES_DONE = 4  # after broken.png

TRAIN = (
    *("train", "images", "--model", "start.safetensors", "--output", "trained.safetensors", "--threads", 1),
    *("--epochs", 3, "--batch-size", 3, "--accumulate", 2, "--lr", 0.02, "--layer-decay", 0.8, "--from-scratch"),
    *("--momentum", 0.8, "--weight-decay", 0.01, "--class-weights", "red=2", "--seed", 5),
)


def set_time(path):
    """A journal knows an image by its time too, which git does not keep."""
    os.utime(path, (1_700_000_000, 1_700_000_000))


def copy_inputs(folder):
    shutil.copytree(RELEASE / "inputs", folder, dirs_exist_ok=True)
    for path in Path(folder).rglob("*.png"):
        set_time(path)
