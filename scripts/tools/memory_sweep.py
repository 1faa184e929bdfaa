"""Check that the real peak stays under the smallest accepted cap, for a deep network of each family. Linux only.

    memory_sweep.py PHOTOS [NETWORK...] [--FLAG=VALUE...]

PHOTOS has a folder of photos for each class. Flags go to every command. The weights are seeded, so nothing is
downloaded. Exits with 1 if a cap is passed, or if the cap that a refusal names is refused too.
"""

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

NETWORKS = "resnet152", "legacy_seresnext101", "res2net101", "resnest101", "resnetv2_101", "regnety_032"
CLASSES, PHOTOS_OF_EACH = 4, 3
AT_ONCE = 2  # networks; much of the time is planning, on one core
HOPELESS_MB, AMPLE_MB = 20, 100_000
# At the smallest cap, the first splits each batch and recomputes. The second may not split, so it only recomputes.
FROZEN = "--freeze=none", "--freeze-bn"
BATCH_STATISTICS = "--freeze=none", "--no-freeze-bn", "--batch-size=6"


class Run(NamedTuple):
    job: str
    cap: int  # these three in MB
    predicted: int
    peak: float
    recomputes: bool


def save_seeded(name: str, path: str) -> None:
    """Deeper members than those that have names. It runs in a child, since children inherit their parent's peak."""
    from dataclasses import replace

    from safetensors.numpy import save_file

    from resrun.models.families.table import MODELS
    from resrun.models.initialize import fresh_weights

    shallower = {"res2net101": "res2net50_26w_4s", "resnest101": "resnest50d", "resnetv2_101": "resnetv2_50"}
    if name in shallower:
        spec = replace(MODELS[shallower[name]].spec, depths=(3, 4, 23, 3))
    else:
        spec = MODELS["seresnext101_32x4d" if name == "legacy_seresnext101" else name].spec
    weights = fresh_weights(spec.graph(1000), 0)
    if name == "legacy_seresnext101":
        for old, new in (r"^(conv1|bn1)\.", r"layer0.\1."), (r"\.se\.", ".se_module."), (r"^fc\.", "last_linear."):
            weights = {re.sub(old, new, key): tensor for key, tensor in weights.items()}
    save_file(weights, path)


def started(job: list[str], cap: int) -> subprocess.Popen:
    command = [sys.executable, "-m", "resrun", *job, f"--memory={cap}MB"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def predicted_in(log: str) -> int:
    return int(re.search(r"predicted peak (\d+) MB", log)[1])


def first_line(job: list[str], cap: int, pattern: str) -> str:
    """Of the log, with this pattern. The command is then stopped."""
    with started(job, cap) as process:
        log = ""
        for line in process.stderr:
            log += line
            if re.search(pattern, line):
                process.kill()
                return line
    sys.exit(log)


def smallest_cap(job: list[str]) -> int:
    return int(re.search(r"needs at least (\d+)MB", first_line(job, HOPELESS_MB, "needs at least"))[1])


def smallest_cap_without_recomputing(job: list[str]) -> int:
    """To within 2 MB. It lies a little above the predicted peak, by the margin and the room for decoding."""
    predicted = predicted_in(first_line(job, AMPLE_MB, "predicted peak"))
    too_small, enough = predicted + 10, math.ceil(1.02 * predicted) + 30
    while enough - too_small > 2:
        cap = (too_small + enough) // 2
        fits = "nothing recomputed" in first_line(job, cap, "predicted peak|needs at least")
        too_small, enough = (too_small, cap) if fits else (cap, enough)
    return enough + 1  # the process's size varies from run to run


def measured(name: str, job: list[str], cap: int) -> Run:
    with started(job, cap) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(job)} --memory={cap}MB failed:\n{log}")
    return Run(name, cap, predicted_in(log), usage.ru_maxrss * 1024 / 1e6, "recomputing adds" in log)


def sweep(network: str, photos: Path, folder: Path, flags: list[str]) -> Iterator[Run]:
    model = folder / f"{network}.safetensors"
    script = f"from memory_sweep import save_seeded; save_seeded({network!r}, {str(model)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
    common = [str(photos), f"--model={model}", *flags]
    classify = ["classify", *common]
    train = ["train", *common, "--epochs=2", "--overwrite", f"--output={folder / network}-trained.safetensors"]
    train.append("--relative-lr=1e-6")  # seeded weights may diverge
    frozen, statistics = [*train, *FROZEN], [*train, *BATCH_STATISTICS]
    yield measured("classify", classify, smallest_cap(classify))
    yield measured("train, frozen BatchNorm", frozen, smallest_cap(frozen))
    yield measured("train, batch statistics", statistics, smallest_cap(statistics))
    yield measured("train, batch statistics", statistics, smallest_cap_without_recomputing(statistics))
    model.unlink()


def main(source: Path, arguments: list[str], folder: Path) -> bool:
    """Returns whether every cap held."""
    for kind in sorted(path for path in source.iterdir() if path.is_dir())[:CLASSES]:
        (folder / "photos" / kind.name).mkdir(parents=True)
        for photo in sorted(kind.iterdir())[:PHOTOS_OF_EACH]:
            shutil.copy(photo, folder / "photos" / kind.name)
    flags, held = [each for each in arguments if each.startswith("-")], True
    print("| Network | Run | Recomputes | Cap, MB | Predicted | Real |\n|---|---|---|---:|---:|---:|")
    networks = [each for each in arguments if each not in flags] or NETWORKS
    with ThreadPoolExecutor(AT_ONCE) as pool:
        sweeps = pool.map(lambda each: [(each, run) for run in sweep(each, folder / "photos", folder, flags)], networks)
        for network, run in chain.from_iterable(sweeps):
            real = f"{run.peak:.0f}" + ", OVER THE CAP" * (run.peak > run.cap)
            recomputes = "yes" if run.recomputes else "no"
            print(f"| {network} | {run.job} | {recomputes} | {run.cap} | {run.predicted} | {real} |", flush=True)
            held &= run.peak <= run.cap
    return held


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(sys.argv[1]), sys.argv[2:], Path(scratch)))
