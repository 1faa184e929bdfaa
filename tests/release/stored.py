"""The runs that each release was interrupted in. Paths are relative, because a journal holds their checksums.

A release's folder is named for its commit. `stored` has the files that it left, and `expected` has what the same
commands gave when they were left to finish.
"""

import os
import shutil
from pathlib import Path

HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = HERE / "d11c253", HERE / "857e728"

INPUTS = "broken.png", "images", "--model", "tiny.safetensors"
CLASSIFY = "classify", *INPUTS, "--topk", 3, "--output", "classes.csv"
EMBED = "embed", *INPUTS, "--output", "vectors.npy"
IMAGES_DONE = 4  # after broken.png

TRAIN = (
    *("train", "images", "--model", "start.safetensors", "--output", "trained.safetensors", "--threads", 1),
    *("--epochs", 3, "--batch-size", 3, "--accumulate", 2, "--lr", 0.02, "--layer-decay", 0.8, "--from-scratch"),
    *("--momentum", 0.8, "--weight-decay", 0.01, "--class-weights", "red=2", "--seed", 5),
)

# The rest need the second release.
FINE_TUNE = (
    *("train", "tags.csv", "--model", "start.safetensors", "--output", "tuned.safetensors", "--threads", 1),
    *("--epochs", 3, "--batch-size", 3, "--multi-label", "--blend", 0.25, "--val", "tags.csv"),
)
REJECT = "classify", *INPUTS[:2], "--model", "familiar.safetensors", "--reject-unknown", "--output", "judged.jsonl"
MODELS = "int8", "multi-label", "familiar", "binary-bgr"


def set_time(path):
    """A journal knows an image by its time too, which git does not keep."""
    os.utime(path, (1_700_000_000, 1_700_000_000))


def copy_inputs(folder):
    shutil.copytree(HERE / "inputs", folder, dirs_exist_ok=True)
    for path in Path(folder).rglob("*.png"):
        set_time(path)
