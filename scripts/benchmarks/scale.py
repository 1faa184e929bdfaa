"""Print the commands' peak memory and time for more and more small images. Linux only.

The images are tiny so that what each one costs besides the network shows. Their names are the worst cases: all in one
folder, or, for --sort-into, all alike and nearly all of one class.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

JOBS = {
    "classify, one folder": "classify folder --output=folder.csv",
    "classify, a list": "classify --list=list.txt --output=list.csv",
    "classify `--sort-into`, one name": "classify sites --output=sites.csv --sort-into=sorted",
    "embed, one folder": "embed folder --output=folder.npy",
}


def write_images(place: Path, count: int) -> None:
    noise = random.Random(0)
    (place / "folder").mkdir()
    with (place / "list.txt").open("w") as listing:
        for number in range(count):
            name, site = f"folder/IMG_{number:07}.jpg", place / f"sites/{number:07}"
            Image.frombytes("RGB", (32, 32), noise.randbytes(3 * 32 * 32)).save(place / name)
            site.mkdir(parents=True)
            os.link(place / name, site / "IMG_0001.jpg")
            print(name, file=listing)


def measure(place: Path, *arguments: str) -> tuple[float, float]:
    """The peak in MB, and the seconds. A child inherits its parent's peak, so this script stays small."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "resrun", *arguments, "--quiet"], cwd=place)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"resrun {' '.join(arguments)} failed")
    return usage.ru_maxrss * 1024 / 1e6, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--image-size", default="32")
    options = parser.parse_args()
    model = os.path.abspath(options.model) if os.path.exists(options.model) else options.model
    flags = "--model", model, "--image-size", options.image_size
    print("| Job | Images | Peak, MB | Seconds | ms an image |\n|---|---:|---:|---:|---:|")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            place = Path(scratch)
            write_images(place, count)
            measure(place, "classify", "sites/0000000", "--output=warm.csv", *flags)  # downloads and compiles
            for job, arguments in JOBS.items():
                peak, seconds = measure(place, *arguments.split(), *flags)
                print(f"| {job} | {count:,} | {peak:.1f} | {seconds:.1f} | {1000 * seconds / count:.2f} |", flush=True)
            if (copies := sum(1 for folder in (place / "sorted").iterdir() for _ in os.scandir(folder))) != count:
                sys.exit(f"{copies:,} copies were made of {count:,} images")


if __name__ == "__main__":
    main()
