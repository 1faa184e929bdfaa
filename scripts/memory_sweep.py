"""Run the commands under a range of caps, and print each predicted peak beside the real one. Linux only.

    memory_sweep.py LIST

LIST is a labelled list of ordinary photos. Run resrun's training once before, so that its kernels are compiled.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGES = 32
BATCH_STATISTICS = "--no-freeze-bn"
CASES = [
    ("classify", "resnet18", "", ["1GB", "190MB"]),
    ("classify", "resnet50", "", ["1GB", "250MB", "190MB"]),
    ("classify", "resnet50", "--batch-size 16", ["1GB", "400MB"]),
    ("classify", "resnext101_32x8d", "", ["1GB", "350MB"]),
    ("train", "resnet18", "--batch-size 16", ["1GB", "380MB"]),
    ("train", "resnet18", f"--batch-size 32 {BATCH_STATISTICS}", ["2GB", "800MB"]),
    ("train", "resnet50", "--batch-size 32", ["700MB"]),
    ("train", "resnet50", f"--batch-size 8 {BATCH_STATISTICS}", ["700MB"]),
    ("train", "resnet50", f"--batch-size 32 {BATCH_STATISTICS}", ["8GB", "2GB", "1300MB"]),
    ("train", "resnext50_32x4d", f"--batch-size 16 {BATCH_STATISTICS}", ["1200MB"]),
]


def measure(*arguments: str) -> tuple[int, int]:
    """The predicted and the real peak, in MB. A child inherits its parent's peak, so this script stays small."""
    command = [sys.executable, "-m", "resrun", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    return int(re.search(r"predicted peak (\d+) MB", log)[1]), round(usage.ru_maxrss * 1024 / 1e6)


def main(listing: Path, folder: str) -> None:
    rows = listing.read_text().splitlines()
    Path(folder, "list.txt").write_text("\n".join(rows[:: len(rows) // IMAGES][:IMAGES]))
    print("| Command | Model | Options | Cap | Predicted, MB | Real, MB |\n|---|---|---|---:|---:|---:|")
    for command, name, options, caps in CASES:
        model = name if name in ("resnet18", "resnet50") else f"{folder}/{name}.safetensors"
        if model != name:  # random weights take the same memory, and need no download
            subprocess.run(
                [sys.executable, "-c", f"import resrun; resrun.create({name!r}).save({model!r})"], check=True
            )
        training = ["--epochs=2", "--lr=1e-6", "--overwrite", f"--output={folder}/out.safetensors"]
        job = [*(training if command == "train" else ["--list"]), f"{folder}/list.txt", f"--root={listing.parent}"]
        for cap in caps:
            predicted, real = measure(command, *job, "--model", model, *options.split(), "--memory", cap)
            print(f"| {command} | {name} | {options and f'`{options}`'} | {cap} | {predicted} | {real} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), scratch)
