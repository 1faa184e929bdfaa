"""Simulate many cores on few: simulate_threads.py image|train|folder MODEL PHOTOS [--threads 16 64]

For `image` and `train` it makes the plan for that many threads, runs it on one, and times every task. It then deals the
tasks out as the runner would, and adds the time that Python takes around them. For `folder` it times the work for an
image, and the part of that which needs the GIL, for which the threads then queue.

Efficiency is one thread's time, on its own plan, over the threads' number times their time. The simulation ignores
memory bandwidth and the traffic between caches, so a real machine does worse.
"""

import argparse
import ctypes
import heapq
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from resrun.cli.main import resrun as command
from resrun.data.images.discovery import find_images
from resrun.data.images.loader import load_pixels
from resrun.engine import program
from resrun.engine.backend import Schedule
from resrun.engine.scheduling import BATCH
from resrun.kernels import tickets
from resrun.models.sources import open_network
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.system import pool
from resrun.system.cores import EFFICIENT_CORE, host_cores
from resrun.training.freezing import what_learns
from resrun.training.stepper import Sgd, Stepper

# Assumed, in seconds: taking a ticket, seeing that a step has finished, and waking one more of Python's threads.
TICKET, SIGNAL, WAKING = 0.2e-6, 1e-6, 25e-6
FOLDER_IMAGES = 60
TINY_IMAGES = 6000  # so that planning counts for little


@dataclass
class Recording:
    """Times are the least of the rounds, as noise only adds to them."""

    run: Callable[[], object]
    steps: list[tuple[str, int]] = field(default_factory=list)  # each one's name, and how many it waits for
    owners: list[int] = field(default_factory=list)  # each task's step
    seconds: np.ndarray | float = np.inf  # each task's
    python: float = np.inf

    def add_round(self) -> None:
        self.owners, seconds, saved = [], [], [0.0]

        def timed(bound: program.Program, *_: object) -> None:
            began, table = time.perf_counter(), bound._table
            names = (f"{step.kernel} {step.layer}" for step in bound._steps)
            self.steps = list(zip(names, table[:, tickets.AFTER].tolist(), strict=True))
            counters, place = np.zeros(tickets.COUNTER_WORDS * len(table), np.int64), np.zeros(3, np.int64)
            shared, step = np.array(program._SHARED), ctypes.c_int64.from_address(place.ctypes.data)
            pointers = [array.ctypes.data for array in (table, counters, shared, place, bound._scratch[0])]
            pointers.insert(1, len(table))
            call = min(seconds_of(lambda: bound._runner(*pointers, 0)) for _ in range(100))
            while (start := time.perf_counter()) and bound._runner(*pointers, 1):
                seconds.append(max(0, time.perf_counter() - start - call))
                self.owners.append(step.value)
            saved[0] += time.perf_counter() - began

        def at_once(function: Callable, items: list, workers: int, _: int) -> list:
            parts = [seconds_of(lambda item=item: function(item)) for item in items]
            saved[0] += sum(parts) - max(parts) - workers * WAKING
            return []

        with patch.object(program.Program, "run", timed), patch.object(pool, "ordered_map", at_once):
            whole = seconds_of(self.run)
        self.python, self.seconds = min(self.python, whole - saved[0]), np.minimum(self.seconds, seconds)

    def simulate(self, speeds: list[float]) -> tuple[float, Counter[str]]:
        """The time, and for each step the threads' time that went on waiting for it."""
        free = [(self.python + thread * WAKING, speed) for thread, speed in enumerate(speeds)]
        finished, waits = np.zeros(len(self.steps)), Counter[str]()
        for index, seconds in zip(self.owners, self.seconds, strict=True):
            (start, speed), after = heapq.heappop(free), self.steps[index][1]
            if after and (ready := finished[:after].max() + SIGNAL) > start:
                waits[self.steps[finished[:after].argmax()][0]] += ready - start
                start = ready
            end = start + TICKET + seconds / speed
            finished[index] = max(finished[index], end)
            heapq.heappush(free, (end, speed))
        return finished.max(), waits

    def by_kernel(self) -> Counter[str]:
        totals = Counter[str]()
        for index, seconds in zip(self.owners, self.seconds, strict=True):
            totals[self.steps[index][0].split()[0]] += seconds
        return totals


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def job(options: argparse.Namespace, threads: int) -> Callable[[], object]:
    session = Session(open_network(options.model), Runtime(threads, "64GB", "CPU"))
    network, count = session.network, options.batch if options.mode == "train" else 1
    photos = islice(cycle(find_images([options.photos])), count)
    pixels = np.stack([load_pixels(path, network.preprocessing) for path in photos])
    if options.mode == "image":
        session.backend.prepare()
        inputs = {network.graph.inputs[0]: network.preprocessing.normalize(pixels)}
        return lambda: session.backend.run(inputs, network.graph.outputs, Schedule(threads=threads))
    stepper, classes = Stepper(session, what_learns(network, None, options.freeze_bn)), len(network.classes)
    targets = network.task.targets(np.arange(count) % classes, classes, 0, 1 / count)
    still, keys = Sgd(lr=0, momentum=0.9, weight_decay=0, nesterov=False), np.zeros(count, np.float32)
    return lambda: stepper.step(network.preprocessing.normalize(pixels, threads), targets, keys, still)


def shared_layers(options: argparse.Namespace) -> Iterator[tuple[int, float]]:
    cores = replace(host_cores(), slowest=EFFICIENT_CORE if options.slow else 1)
    with (
        patch("resrun.engine.cpu.host_cores", lambda: cores),
        patch("resrun.runtime.settings.host_cores", lambda: cores),
    ):
        recordings = {threads: Recording(job(options, threads)) for threads in (1, *options.threads)}
        for recording in recordings.values():
            recording.run()
        for recording in list(recordings.values()) * (options.rounds or (30 if options.mode == "image" else 3)):
            recording.add_round()
    alone = recordings.pop(1)
    for threads, recording in recordings.items():
        speeds = [cores.slowest if thread % 2 else 1 for thread in range(threads)]
        seconds, waits = recording.simulate(speeds)
        if options.losses:
            extra = recording.by_kernel()
            extra.subtract(alone.by_kernel())
            losses = Counter({"Python": recording.python * threads} | {f"more {n}": t for n, t in extra.items()})
            for name, lost in waits.items():
                losses[f"waiting for {name.split()[0]}"] += lost
            for name, lost in losses.most_common(options.losses):
                print(f"{lost / (threads * seconds):7.1%}  {name}")
        yield threads, alone.simulate([1])[0] / (sum(speeds) * seconds)


def cpu_seconds(clock: Callable[[], float], photos: list[str], *arguments: object) -> float:
    """For each image of `resrun classify --output`, less what a run of one image takes."""
    times = []
    for paths in photos[:1], photos[:1], photos:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "list.txt").write_text("\n".join(paths))
            line = "classify", "--list", f"{folder}/list.txt", "--output", f"{folder}/out.csv", "--quiet", *arguments
            start = clock()
            with patch("sys.argv", ["resrun", *map(str, line)]), suppress(SystemExit):
                command()
            times.append(clock() - start)
            assert len(Path(folder, "out.csv").read_text().splitlines()) > len(paths)
    return (times[2] - times[1]) / (len(photos) - 1)


@contextmanager
def tiny_photos() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        Image.new("RGB", (24, 24)).save(first := f"{folder}/first.jpg")
        yield [shutil.copy(first, f"{folder}/{number}.jpg") for number in range(TINY_IMAGES)]


def folder(options: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """A job on tiny images, with no kernels, is taken to hold the lock, but for its time in system calls.

    The queue is by mean value analysis.
    """
    photos = [str(Path(path).resolve()) for path in islice(cycle(find_images([options.photos])), FOLDER_IMAGES)]
    work = cpu_seconds(time.process_time, photos, "--model", options.model, "--threads", 1)
    with tiny_photos() as tiny, patch.object(program, "_Runner", lambda _: lambda *_: 0):
        flags = "--model", options.model, "--threads", 1, "--image-size", 16, "--batch-size", BATCH
        locked = cpu_seconds(lambda: os.times().user, tiny, *flags)
    print(f"An image takes {1e3 * work:.1f} ms, and at most {1e3 * locked:.2f} ms of that with the lock.")
    queued = 0.0
    for threads in range(1, max(options.threads) + 1):
        waiting = locked * (1 + queued)
        queued = threads * waiting / (waiting + work - locked)
        if threads in options.threads:
            yield threads, work / (waiting + work - locked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["image", "train", "folder"])
    parser.add_argument("model")
    parser.add_argument("photos", help="a folder of real photos")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--batch", type=int, default=64, help="for train")
    parser.add_argument("--freeze-bn", action="store_true", help="for train")
    parser.add_argument("--slow", action="store_true", help="every second core runs at half speed")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--losses", type=int, default=0, metavar="N", help="show the N largest")
    options = parser.parse_args()
    for threads, efficiency in (folder if options.mode == "folder" else shared_layers)(options):
        print(f"{options.mode} {options.model} on {threads} threads: {efficiency:.0%}", flush=True)


if __name__ == "__main__":
    main()
