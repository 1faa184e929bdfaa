"""Training from a Hugging Face Dataset on disk, against the same images as files: speed, memory and the model.

python scripts/benchmarks/objects.py [--images 100000] [--memory 200MB] [--threads N]

The images and the network are tiny, so that reading is as large a share of the run as it can be. Each file is padded
to 8 kB, so that 100,000 of them are four times the budget. It needs Linux, datasets, and 2 GB of temporary files.
"""

import argparse
import hashlib
import io
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import numpy as np
from PIL import Image

import resrun
from resrun import nn
from resrun.system.machine import parse_bytes

CLASSES, SIDE, FILE_BYTES, LEAST_SPEED = 10, 32, 8000, 0.9
WARM_UP = 500  # images that compile the kernels, and are not measured


def write_images(folder, count):
    """Files, their list, and a Dataset that stores them in another order, as after a shuffle."""
    datasets.disable_progress_bars()
    random, names = np.random.default_rng(0), [f"class{number}" for number in range(CLASSES)]
    tints, labels = random.integers(0, 128, (CLASSES, 3), np.uint8), random.integers(0, CLASSES, count)
    for row, label in enumerate(labels):
        picture = Image.fromarray(random.integers(0, 128, (SIDE, SIDE, 3), np.uint8) + tints[label])
        picture.save(file := io.BytesIO(), "JPEG")
        (folder / f"{row}.jpg").write_bytes(file.getvalue().ljust(FILE_BYTES, b"\0"))
    lines = [f"{row}.jpg,{names[label]}\n" for row, label in enumerate(labels)]
    (folder / "list.csv").write_text("".join(lines))
    (folder / "few.csv").write_text("".join(lines[:WARM_UP]))
    stored = random.permutation(count)
    np.save(folder / "order.npy", np.argsort(stored))
    images = [(folder / f"{row}.jpg").read_bytes() for row in stored]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    datasets.Dataset.from_dict({"image": images, "label": labels[stored]}, features).save_to_disk(folder / "dataset")
    os.sync()


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(folder, source, memory, threads):
    data = folder / source
    if data.is_dir():
        data = datasets.load_from_disk(data).select(np.load(folder / "order.npy"))
    layers = nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)
    model = resrun.create(nn.Sequential(*layers), image_size=SIDE)
    settings = {"epochs": 1, "batch_size": 64, "from_scratch": True, "memory": memory, "threads": threads}
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started, cpu = status("VmRSS"), time.monotonic(), time.process_time()
    result = resrun.train(data, model, output=folder / f"{source}.safetensors", progress=False, **settings)
    seconds, cpu, added = time.monotonic() - started, time.process_time() - cpu, status("VmHWM") - before
    digest = hashlib.sha256(b"".join(each.tobytes() for each in result.model.state_dict().values())).hexdigest()
    return seconds, cpu, added, result.history[-1].seconds, digest


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--memory", default="200MB")
    parser.add_argument("--threads", type=int)
    given, runs = parser.parse_args(), {}
    with TemporaryDirectory() as name:
        in_new_process(write_images, folder := Path(name), given.images)
        in_new_process(train, folder, "few.csv", None, given.threads)
        for kind, source in ("files", "list.csv"), ("Dataset", "dataset"):
            seconds, cpu, added, epoch, _ = runs[kind] = in_new_process(
                train, folder, source, given.memory, given.threads
            )
            print(f"{kind}: {seconds:.1f} s ({cpu:.1f} s of CPU; the epoch {epoch:.1f} s), peak +{added / 1e6:.0f} MB")
    files, dataset = runs.values()
    checks = {
        f"{files[0] / dataset[0]:.0%} of the speed from files": files[0] / dataset[0] >= LEAST_SPEED,
        f"within {given.memory}": dataset[2] <= parse_bytes(given.memory),
        "the same weights": files[-1] == dataset[-1],
    }
    print("\n".join(f"{'ok' if holds else 'FAILED'}: {claim}" for claim, holds in checks.items()))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
