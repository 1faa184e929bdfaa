"""Tiny networks whose logits depend on the image, and not mostly on their biases."""

import numpy as np

from resrun.graph.int8_ops import Int8Conv
from tests.models.tiny import seeded_state

_RANDOM = np.random.RandomState(0)
X = (_RANDOM.standard_normal((24, 3, 32, 32)) * 0.5 + _RANDOM.uniform(-1, 1, (24, 3, 1, 1))).astype(np.float32)


def lively_state(spec):
    state = seeded_state(spec)
    for name, tensor in state.items():
        if tensor.ndim == 1 and name.endswith(".weight"):
            tensor += 1
    return state


def in_int8(model):
    return [node.name for node in model._session.network.graph.nodes if isinstance(node.op, Int8Conv)]


def error_beside_spread(got, expected):
    """The error's size, as a share of how much the logits differ between images."""
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - expected.mean(0))
