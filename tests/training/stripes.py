"""A task that a tiny network learns in a second: which way do the stripes run?"""

import numpy as np
from PIL import Image

from resrun.data.images.preprocessing import Preprocessing
from resrun.models.families.resnet import ResNetSpec
from resrun.models.formats.model_file import save_network
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network

CLASSES = "across", "blank", "down"


def write_images(folder, per_class, seed):
    rng = np.random.default_rng(seed)
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            height, width = rng.integers(30, 50, 2)
            rows, columns = np.mgrid[:height, :width]
            position = {"across": rows, "blank": 0 * rows, "down": columns}[name]
            wave = 70 * np.sin(position * rng.uniform(0.6, 1.2) + rng.uniform(0, 6))
            pixels = 128 + wave[..., None] + rng.normal(0, 15, (height, width, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{name}{number}.png")
    return folder


def write_start_model(path):
    graph = ResNetSpec("basic", (1, 1), stem_width=8).graph(4)
    save_network(Network("tiny", graph, fresh_weights(graph, 0), tuple("abcd"), Preprocessing(32, 32)), path)
    return path
