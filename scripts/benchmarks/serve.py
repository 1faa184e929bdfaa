"""Measure `resrun serve` on loopback: beside the folder job, beside `model.classify`, and overloaded. Linux only.

The clients run here too, so their work counts against the server's rate, but not in its CPU time.
"""

import argparse
import asyncio
import io
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from PIL import Image

import resrun
from resrun.engine.scheduling import BATCH
from resrun.system.machine import usable_threads

RESRUN = sys.executable, "-m", "resrun"
CLIENTS, OVERLOAD = 16, 10


@contextmanager
def serving(*flags: str) -> Iterator[tuple[psutil.Process, int]]:
    with subprocess.Popen([*RESRUN, "serve", "--port=0", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"Serving .*:(\d+)$", line) for line in process.stderr)
            yield psutil.Process(process.pid), int(next(filter(None, found))[1])
        finally:
            process.terminate()
            print(process.stderr.read(), end="")
    if process.returncode:
        sys.exit(f"the server exited with status {process.returncode}")


class Connection:
    """Far lighter than an HTTP library. Like curl and browsers, it stops sending once it has an answer."""

    async def open(self, port: int) -> "Connection":
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        async def send(rest: memoryview) -> None:
            for start in range(0, len(rest), 1 << 20):
                self.writer.write(rest[start : start + (1 << 20)])
                await asyncio.gather(self.writer.drain(), return_exceptions=True)

        method, data = ("GET", b"") if body is None else ("POST", body)
        self.writer.write(
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        )
        sending = asyncio.ensure_future(send(memoryview(data)))
        try:
            head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
            return int(head[9:12]), await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        finally:
            sending.cancel()


async def once(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    connection = await Connection().open(port)
    try:
        return await connection.call(path, body)
    finally:
        connection.writer.transport.abort()


class Speed(NamedTuple):
    rate: float  # images a second
    cpu: float  # seconds of the process's CPU time for each image


async def served_speed(server: psutil.Process, port: int, photos: list[bytes]) -> Speed:
    async def client() -> None:
        connection = await Connection().open(port)
        for photo in left:
            status, _ = await connection.call("/classify", photo)
            assert status == 200
        connection.writer.close()

    left, start, cpu = iter(photos), time.perf_counter(), sum(server.cpu_times()[:2])
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return Speed(len(photos) / (time.perf_counter() - start), (sum(server.cpu_times()[:2]) - cpu) / len(photos))


def folder_speed(paths: list[Path], flags: list[str]) -> Speed:
    """Its start is left out, by taking away a short job: one that is long enough to make the same plans."""

    def seconds(some: list[Path]) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            for number, path in enumerate(some):
                Path(folder, f"{number}{path.suffix}").symlink_to(path.resolve())
            start, cpu = time.perf_counter(), sum(os.times()[2:4])
            job = "classify", folder, *flags, "--topk=5", "--format=jsonl", "--quiet"
            subprocess.run([*RESRUN, *job], stdout=subprocess.DEVNULL, check=True)
            return time.perf_counter() - start, sum(os.times()[2:4]) - cpu

    first = paths[: BATCH * max(4, usable_threads())]
    (long, long_cpu), (short, short_cpu) = seconds(first + paths), seconds(first)
    return Speed(len(paths) / (long - short), (long_cpu - short_cpu) / len(paths))


def compare_with_folder_job(
    server: psutil.Process, port: int, paths: list[Path], flags: list[str], rounds: int
) -> float:
    """Print the medians of alternating rounds, and return the server's rate."""
    photos = [path.read_bytes() for path in paths]
    pairs = [(asyncio.run(served_speed(server, port, photos)), folder_speed(paths, flags)) for _ in range(rounds)]
    served, folder = (Speed(*map(median, zip(*speeds, strict=True))) for speeds in zip(*pairs, strict=True))
    by_clock, by_cpu = median(a.rate / b.rate for a, b in pairs), sorted(b.cpu / a.cpu for a, b in pairs)
    print(f"{CLIENTS} clients: {served.rate:.1f} images/s, folder job {folder.rate:.1f}; median ratio {by_clock:.2f}")
    print(
        f"CPU time for an image: server {1000 * served.cpu:.2f} ms, folder job {1000 * folder.cpu:.2f} ms; "
        f"median ratio of speeds {median(by_cpu):.2f} ({by_cpu[0]:.2f} to {by_cpu[-1]:.2f})"
    )
    return served.rate


async def lone_seconds(port: int, photos: list[bytes], model: resrun.Model) -> tuple[float, float]:
    """The median of `model.classify`, and of what the server adds for the same photo."""
    connection, direct, added = await Connection().open(port), [], []
    for photo in photos:
        start = time.perf_counter()
        model.classify(photo)
        middle = time.perf_counter()
        await connection.call("/classify", photo)
        direct.append(middle - start)
        added.append(time.perf_counter() - middle - direct[-1])
    connection.writer.close()
    return median(direct), median(added)


def bad_uploads(photo: bytes) -> dict[str, bytes]:
    def blank(side: int, mode: str, kind: str) -> bytes:
        Image.new(mode, (side, side)).save(file := io.BytesIO(), kind)
        return file.getvalue()

    noise = random.Random(0).randbytes
    broken = {"cut short": photo[:300], "noise": noise(200_000), "15 MB of noise": noise(15_000_000)}
    huge = {"100 MB": bytes(100_000_000), "225 MP": blank(15_000, "1", "PNG"), "144 MP": blank(12_000, "RGBA", "WEBP")}
    return broken | huge


async def overload(server: psutil.Process, port: int, photos: list[bytes], rate: float, seconds: float) -> None:
    right = {photo: await once(port, "/classify", photo) for photo in photos}
    bad, chance, outcomes = list(bad_uploads(photos[0]).items()), random.Random(0), Counter[str]()

    async def ask() -> None:
        kind, body = chance.choice(bad) if chance.random() < 0.1 else ("photo", chance.choice(photos))
        try:
            status, answer = await once(port, "/classify", body)
        except (OSError, EOFError) as error:
            outcomes[f"{kind}: WRONG, {type(error).__name__}"] += 1
            return
        is_refusal = status in ((503,) if kind == "photo" else (400, 413, 503)) and "error" in json.loads(answer)
        is_right = kind == "photo" and (status, answer) == right[body]
        outcomes[f"{kind}: {status}{'' if is_refusal or is_right else ', WRONG'}"] += 1

    async def watch() -> None:
        while time.perf_counter() < start + seconds:
            before = time.perf_counter()
            assert (await once(port, "/v2/health/ready"))[0] == 200
            health.append(time.perf_counter() - before)
            memory.append(server.memory_info().rss / 1e6)
            await asyncio.sleep(0.2)

    health, memory, start = list[float](), list[float](), time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch())
        for number in range(int(rate * seconds)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            tasks.create_task(ask())
    print(f"Overload: {outcomes.total()} requests in {time.perf_counter() - start:.0f} s")
    print(*(f"  {name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")
    print(f"  health: median {1000 * median(health):.0f} ms, slowest {1000 * max(health):.0f} ms")
    fifths = (memory[len(memory) * part // 5 : len(memory) * (part + 1) // 5] for part in range(5))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) * 1024 / 1e6
    print(f"  memory, median MB in each fifth: {[round(median(each)) for each in fifths]}; peak {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEG files in or under it")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--images", type=int, default=400, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--overload-seconds", type=float, default=300)
    parser.add_argument("--memory", default="600MB", help="the cap under overload")
    options = parser.parse_args()
    found = sorted(path for path in options.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    paths = list(itertools.islice(itertools.cycle(found), options.images))
    photos = [path.read_bytes() for path in paths]

    with serving(*(flags := ["--model", options.model])) as (server, port):
        rate = compare_with_folder_job(server, port, paths, flags, options.rounds)
        direct, added = asyncio.run(lone_seconds(port, photos[:150], resrun.load(options.model)))
        print(f"One client: model.classify {1000 * direct:.1f} ms, and the server {1000 * added:+.1f} ms", flush=True)
    if options.overload_seconds:
        with serving(*flags, "--memory", options.memory) as (server, port):
            asyncio.run(overload(server, port, photos[:100], OVERLOAD * rate, options.overload_seconds))


if __name__ == "__main__":
    main()
