"""Train and classify across two network namespaces, and count the bytes that cross between them.

Usage, as root on Linux, with iproute2 and the extra [mpi]: python scripts/tools/namespace_check.py

mpiexec runs in the first namespace, and reaches the second through a stand-in for ssh. The namespaces have host
names of their own, and are joined by one veth pair and to nothing else. They are removed at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from resrun.system.signals import terminate_as_interrupt

ADDRESSES = "10.213.0.1", "10.213.0.2"
NAMES = [f"resrun-{os.getpid()}-{number}" for number in (1, 2)]
LINK = "wire"
IMAGES, BATCH = 24, 8
# Called as ssh is: -x HOST COMMAND. The command is quoted for a remote shell.
REMOTE_SHELL = f"""#!/bin/sh
if [ "$2" = {ADDRESSES[0]} ]; then name={NAMES[0]}; else name={NAMES[1]}; fi
shift 2
exec ip netns exec "$name" unshare --uts sh -c "hostname $name; exec $*"
"""


def run(*line: object, **settings: object) -> bytes:
    return subprocess.run(
        list(map(str, line)), check=True, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, **settings
    ).stdout


def connect(undo: ExitStack) -> None:
    for name in NAMES:
        run("ip", "netns", "add", name)
        undo.callback(run, "ip", "netns", "delete", name)
    run("ip", "-n", NAMES[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", NAMES[1])
    for name, address in zip(NAMES, ADDRESSES, strict=True):
        run("ip", "-n", name, "address", "add", f"{address}/30", "dev", LINK)
        for device in LINK, "lo":
            run("ip", "-n", name, "link", "set", device, "up")


def bytes_sent() -> np.ndarray:
    links = (json.loads(run("ip", "-n", name, "-json", "-statistics", "link", "show", LINK))[0] for name in NAMES)
    return np.array([link["stats64"]["tx"]["bytes"] for link in links])


def alone(*arguments: object) -> bytes:
    return run(sys.executable, "-m", "resrun", *arguments, "--quiet")


def across(*arguments: object) -> tuple[bytes, np.ndarray]:
    """The command's output, and the bytes that each namespace sent."""
    mpiexec = Path(sys.executable).with_name("mpiexec"), "-launcher", "ssh", "-launcher-exec", Path("shell").resolve()
    hosts = "-iface", LINK, "-hosts", ",".join(ADDRESSES), "-n", 2
    # The namespaces share a kernel, so the transport would otherwise find its way through shared memory.
    environment = os.environ | {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "MPIEXEC_TIMEOUT": "600"}
    before = bytes_sent()
    command = sys.executable, "-m", "resrun", *arguments, "--quiet", "--threads=1"
    return run("ip", "netns", "exec", NAMES[0], *mpiexec, *hosts, *command, env=environment), bytes_sent() - before


def check(model: str) -> bool:
    random = np.random.default_rng(0)
    for number in range(IMAGES):
        (folder := Path("photos", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((80, 80)).save(folder / f"{number}.png")
    Path("shell").write_text(REMOTE_SHELL)
    Path("shell").chmod(0o700)

    classify = "classify", "photos", f"--model={model}", "--format=csv"
    rows, sent = across(*classify)
    same_rows = rows == alone(*classify, "--threads=1")
    print(f"classify: the rows are {'the same' if same_rows else 'DIFFERENT'}; bytes sent each way: {sent.tolist()}")

    train = (
        "train",
        "photos",
        f"--model={model}",
        "--image-size=64",
        f"--batch-size={BATCH}",
        "--lr=0.01",
        "--overwrite",
    )
    _, short = across(*train, "--epochs=1")
    _, long = across(*train, "--epochs=3")
    alone(*train, "--epochs=3", "--output=alone.safetensors")
    shared, single, start = map(load_file, ("model.safetensors", "alone.safetensors", model))
    body = [name for name in single if single[name].ndim == 4]
    apart, moved = (max(np.abs(other[name] - single[name]).max() for name in body) for other in (shared, start))
    learned = sum(tensor.nbytes for name, tensor in single.items() if name.endswith(("weight", "bias")))
    per_step = (long - short) / (2 * IMAGES // BATCH)
    print(f"train: filters moved by up to {moved:.1e}, and differ from one process's by up to {apart:.1e}")
    print(f"train: {learned:,} bytes learn; each rank sent {per_step[0]:,.0f} and {per_step[1]:,.0f} for a step")
    return same_rows and apart < 1e-2 * moved and bool(np.all((learned <= per_step) & (per_step < 1.1 * learned)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet18", help="a model's name")
    model = parser.parse_args().model
    with terminate_as_interrupt(), ExitStack() as undo:
        os.chdir(undo.enter_context(tempfile.TemporaryDirectory()))
        alone("export", f"--model={model}", "--output=start.safetensors")  # the namespaces cannot download it
        connect(undo)
        sys.exit(0 if check("start.safetensors") else "The check failed.")


if __name__ == "__main__":
    main()
