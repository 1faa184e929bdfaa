"""Networks small enough to build in every test."""

import json

import numpy as np
from safetensors.numpy import save_file

from resrun.data.images.preprocessing import Preprocessing
from resrun.models.families.resnet import ResNetSpec
from resrun.models.network import Network, batch_counters

BASIC = ResNetSpec("basic", (1, 2), stem_width=4)
GROUPED = ResNetSpec("bottleneck", (2, 1), groups=2, width_per_group=2, stem_width=4)
DEEP = ResNetSpec("bottleneck", (1, 1, 1), 2, 2, 4, deep_stem=(3, 4, 8), pooled_shortcuts=True)

TIMM_CONFIG = {
    "architecture": "resnet18",
    "pretrained_cfg": {"input_size": [3, 160, 160], "interpolation": "bicubic", "crop_pct": 0.95},
}


def seeded_state(spec=GROUPED, classes=3, seed=0):
    """A state dict in which no two tensors are alike. RandomState's stream is the same in every NumPy."""
    random = np.random.RandomState(seed)
    graph = spec.graph(classes)
    state = {
        name: random.uniform(*((0.5, 1.5) if name.endswith("running_var") else (-0.5, 0.5)), shape).astype(np.float32)
        for name, shape in graph.parameters.items()
    }
    return state | {name: np.array(7, np.int64) for name in batch_counters(graph)}


def tiny_network(seed=0):
    preprocessing = Preprocessing(32, 36, "pad", "bicubic", (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
    classes = ("daisy", "rosé", "向日葵")
    return Network("tiny", GROUPED.graph(3), seeded_state(seed=seed), classes, preprocessing)


def write_folder(folder, state, **configs):
    folder.mkdir(exist_ok=True)
    save_file(state, folder / "model.safetensors")
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


def assert_same_weights(weights, expected):
    assert sorted(weights) == sorted(expected)
    for name, tensor in weights.items():
        assert tensor.dtype == (np.int64 if name.endswith("num_batches_tracked") else np.float32)
        assert isinstance(tensor, np.ndarray)
        assert tensor.flags.c_contiguous
        np.testing.assert_array_equal(tensor, expected[name], strict=True, err_msg=name)
