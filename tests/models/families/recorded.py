"""Small members of each family, with what their own libraries computed, from scripts/tools/record_families.py."""

import json
import zlib
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_suffix(".jsonl")
CLASSES, LABELS = 3, np.array([0, 1, 2, 1])
IMAGES = (np.random.RandomState(0).standard_normal((4, 3, 64, 96)) * [[[[1]]], [[[2]]], [[[0.5]]], [[[3]]]]).astype(
    "f4"
)


def cases():
    return {case["name"]: case for case in map(json.loads, RECORD.read_text().splitlines())}


def seeded(shapes):
    """RandomState's stream is the same in every NumPy."""

    def tensor(name, shape):
        random = np.random.RandomState(zlib.crc32(name.encode()))
        if len(shape) > 1:
            return random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return random.uniform(
            *((0.5, 1.5) if name.endswith(("weight", "var", "gamma", "parameter")) else (-0.3, 0.3)), shape
        )

    return {name: tensor(name, shape).astype(np.float32) for name, shape in shapes.items()}


def state_of(case):
    return seeded({name: shape for name, (shape, *_) in case["tensors"].items()})


def summary(change):
    """Its length, and its product with fixed random signs. Any error shows in that at about its own length."""
    signs = np.random.RandomState(0).randint(2, size=change.shape) * 2 - 1
    return np.linalg.norm(change), (change * signs).sum()
