"""Mutates checkpoints. Each must load or get a ModelError, quickly.

For a longer run: python -m tests.models.formats.torch.fuzz SECONDS [SEED] [CHECKPOINT...]
"""

import argparse
import io
import random
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from resrun.errors import ModelError
from resrun.models.formats.table import open_tensors
from tests.models.formats.torch.writer import FORMATS, Name, Tensor, zipped

EDGES = [b"\x00", b"\xff", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 7 + b"\x7f", b"J\xff\xff\xff\xff", b"\x00" * 8]
OPCODES = (
    b"()]}012NRQKJMXTUSVILFGabcdeghijlopqrstu.\x81\x82\x85\x86\x87\x88\x8a\x8b\x8c\x8d\x8e\x8f\x90\x91\x92\x93\x94\x96"
)


def samples():
    flat = np.arange(48, dtype=np.float32)
    state = {
        "module.conv.weight": Tensor(flat, 4, (2, 3, 2, 2), (12, 1, 6, 3)),
        "module.conv.bias": Name("torch._utils._rebuild_parameter")(Tensor(flat, 40, (2,), (2,)), True, {}),
        "module.bn.weight": np.ones(2, np.float16),
        "module.bn.num_batches_tracked": np.array(3),
    }
    saved = {"state_dict": state, "args": argparse.Namespace(lr=0.1), "best": np.float32(1), "log": [1, (2.0, {3})]}
    return {name: write(saved) for name, write in FORMATS.items()}


def mutated(contents, chance):
    data = bytearray(contents)
    for _ in range(chance.choice((1, 1, 1, 2, 4, 16))):
        places = chance.choices(range(len(data) or 1), k=8)
        at = next((place for place in places if any(data[place : place + 4])), places[0])  # tar is mostly padding
        match chance.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + chance.randrange(1, 9)]
            case 2:
                data[at:at] = data[places[-1] : places[-1] + chance.randrange(1, 40)]
            case 3:
                edge = chance.choice(EDGES)
                data[at : at + len(edge)] = edge
            case 4:
                data[at : at + chance.randrange(2)] = chance.choices(OPCODES, k=1)
            case 5 if data:
                data[at] ^= 1 << chance.randrange(8)
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def mutant(contents, chance):
    """Most zip files are changed inside and zipped again, since their checksums would hide the rest of the reader."""
    if not contents.startswith(b"PK") or chance.random() < 0.4:
        return mutated(contents, chance)
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
        first = archive.infolist()[0]
    name = first.filename if chance.random() < 0.9 else chance.choice(list(records))
    return zipped(records | {name: mutated(records[name], chance)}, first.compress_type, "")


def outcome(path):
    try:
        tensors = open_tensors(path)
        for name, layout in tensors.layouts.items():
            tensor = tensors.read(name)
            assert (tensor.shape, tensor.dtype.name) == (layout.shape, layout.dtype)
    except ModelError:
        return "refused"
    return "loaded"


def run(originals, path, seed):
    """Yields each case's format, outcome and processor seconds, without end. A failure leaves its file at `path`."""
    chance = random.Random(seed)
    while True:
        for name, contents in originals.items():
            path.write_bytes(mutant(contents, chance))
            start = time.thread_time()
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of escapes in protocol 0
                result = outcome(path)
            yield name, result, time.thread_time() - start


def main(seconds, seed="0", *files):
    originals = samples() | {file: Path(file).read_bytes() for file in files}
    counts, slowest, end = Counter(), 0, time.monotonic() + float(seconds)
    print("Writing to", path := Path(tempfile.mkdtemp()) / "case.pth")
    for name, result, took in run(originals, path, int(seed)):
        counts[name, result] += 1
        slowest = max(slowest, took)
        if time.monotonic() > end:
            break
    print(*sorted(counts.items()), f"{counts.total()} cases; the slowest took {slowest:.3f} s", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
