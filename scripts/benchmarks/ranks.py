"""Two ranks of one thread against one, at the same batch for each rank. Linux, with two idle cores and the extra [mpi].

    ranks.py PHOTOS

Every process is bound to one core, or a lone one would decode on the other. Two separate jobs at once show what
the machine itself allows, since its cores share caches and memory.
"""

import argparse
import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from resrun.data.images.discovery import find_images

MPIEXEC = Path(sys.executable).with_name("mpiexec")


def start(cores: list[int], arguments: list[object]) -> subprocess.Popen[str]:
    command = sys.executable, "-m", "resrun", *arguments, "--threads=1"
    line = [word for core in cores for word in (":", "-n", 1, "taskset", "-c", core, *command)][1:]
    return subprocess.Popen(list(map(str, [MPIEXEC, *line])), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def rate(task: str, jobs: list[list[int]], photos: list[str], settings: argparse.Namespace, folder: Path) -> float:
    """Images per second in all, for jobs that run at once, each with a rank on each of its cores."""
    count = len(jobs[0]) * (settings.steps * settings.batch_size if task == "train" else settings.images)
    listed = folder / "list.txt"
    listed.write_text("".join(f"{path},{row % 2}\n" for row, path in enumerate(islice(cycle(photos), count))))
    common = f"--model={settings.model}", f"--image-size={settings.image_size}", "--overwrite"
    recipe = "--keep-head", "--epochs=2", "--val-split=0", "--lr=1e-5", f"--val={photos_to_score(photos, folder)}"
    running = []
    for number, cores in enumerate(jobs):
        if task == "train":
            own = f"--batch-size={settings.batch_size * len(cores)}", f"--output={folder}/{number}.safetensors"
            running.append(start(cores, ["train", listed, *common, *recipe, *own, *settings.training_options]))
        else:
            running.append(start(cores, ["classify", f"--list={listed}", *common, f"--output={folder}/{number}.csv"]))
    total = 0.0
    for number, process in enumerate(running):
        out, log = process.communicate()
        if process.returncode:
            sys.exit(out + log)
        if task == "train":  # the second epoch, whose memory has been touched before
            *_, last = csv.DictReader((folder / f"{number}.history.csv").read_text().splitlines())
            total += count / float(last["seconds"])
        else:
            total += count / float(re.findall(r"Classified .* in ([0-9.]+) s", log)[0])
    return total


def photos_to_score(photos: list[str], folder: Path) -> Path:
    (path := folder / "val.txt").write_text(f"{photos[0]},0\n{photos[-1]},1\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", help="a folder of photos, which are repeated if there are too few")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
    parser.add_argument("--steps", type=int, default=10, help="in an epoch")
    parser.add_argument("--images", type=int, default=500, help="for each rank to classify")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=["train", "classify"], default=["train", "classify"])
    parser.add_argument(
        "--no-freeze-bn", dest="training_options", action="append_const", const="--no-freeze-bn", default=[]
    )
    settings = parser.parse_args()
    photos = list(map(os.path.abspath, find_images([settings.photos])))
    first, second = sorted(os.sched_getaffinity(0))[:2]
    layouts = [[first]], [[first, second]], [[first], [second]]
    print("| Task | One rank, images/s | Two ranks | Share of twice one | Two separate jobs, likewise |")
    print("|---|---:|---:|---:|---:|")
    for task in settings.tasks:
        with tempfile.TemporaryDirectory() as folder:
            rounds = [
                [rate(task, jobs, photos, settings, Path(folder)) for jobs in layouts] for _ in range(settings.rounds)
            ]
        one, two, _ = map(statistics.median, zip(*rounds, strict=True))
        shares = ([each[column] / (2 * each[0]) for each in rounds] for column in (1, 2))
        cells = (f"{statistics.median(each):.0%} ({min(each):.0%} to {max(each):.0%})" for each in shares)
        print(f"| {task} | {one:.1f} | {two:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
