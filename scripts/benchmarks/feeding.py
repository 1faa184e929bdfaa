"""What preprocessing adds to Pillow's bare decode, and what `--report` adds to a job of 1,000 photos.

python scripts/benchmarks/feeding.py PHOTOS [MODEL...]

It scales 100 of the photos to 500x375. Each figure is the least CPU time of several runs, on one thread.
"""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import resrun
from resrun.data.images.discovery import find_images

QUALITIES, PHOTOS, JOB = (75, 99), 100, 1000


def cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def least_seconds(calls, runs):
    """The calls take turns, so that a change in the machine's load affects them alike."""
    least = [float("inf")] * len(calls)
    for _ in range(runs):
        for index, call in enumerate(calls):
            start = cpu_seconds()
            call()
            least[index] = min(least[index], cpu_seconds() - start)
    return least


def decode(paths):
    for path in paths:
        with Image.open(path) as picture:
            picture.load()


def main(photos, *models):
    model = resrun.create("resnet18", classes=10, threads=1)
    pictures = [Image.open(path).convert("RGB").resize((500, 375)) for path in islice(find_images([photos]), PHOTOS)]
    with TemporaryDirectory() as folder:
        for quality in QUALITIES:
            paths = [Path(folder, f"{number}.jpg") for number in range(len(pictures))]
            for picture, path in zip(pictures, paths, strict=True):
                picture.save(path, quality=quality)
            bare, whole = least_seconds([partial(decode, paths), partial(model.preprocess, paths)], runs=10)
            size, each = sum(path.stat().st_size for path in paths) / len(paths) / 1000, 1000 / len(paths)
            print(f"{size:.0f} kB: decode {bare * each:.2f} ms, preprocess {whole * each:.2f} ms, {whole / bare:.2f}x")
        for number, path in enumerate(islice(cycle(paths), JOB - len(paths))):
            Path(folder, f"again-{number}.jpg").hardlink_to(path)
        for name in models:
            job = [sys.executable, "-m", "resrun", "classify", folder, "--model", name, "--threads=1"]
            jobs = job, [*job, "--report", os.path.join(folder, "report.html"), "--overwrite"]
            runs = [partial(subprocess.run, each, capture_output=True, check=True) for each in jobs]
            plain, reported = least_seconds(runs, runs=3)
            print(f"{name}: {plain:.2f} s, and {reported:.2f} s with --report, {reported / plain:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
