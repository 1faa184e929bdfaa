"""Seeded random layers, for property tests."""

import random

from resrun.graph.ops import AvgPool, Conv, ConvTranspose, MaxPool, Window


def _image_size(rng, window):
    reach = [(window.kernel[axis] - 1) * window.dilation[axis] + 1 for axis in (0, 1)]
    return [max(1, reach[a] - window.padding[a] - window.padding[a + 2]) + rng.randrange(12) for a in (0, 1)]


def _pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def random_conv(seed):
    """(op, input shape, weight shape)"""
    rng = random.Random(seed)
    padding = (*_pair(rng, 0, 1, 3), *_pair(rng, 0, 1, 3))
    window = Window(_pair(rng, 1, 1, 2, 3, 3, 7), _pair(rng, 1, 1, 2, 3), padding, _pair(rng, 1, 1, 1, 2))
    groups = rng.choice([1, 1, 1, 2, 3, 17])
    inputs, outputs = _pair(rng, 1, 3, 4, 8, 13, *([33, 70] if groups < 3 else []))
    x = rng.randint(1, 3), inputs * groups, *_image_size(rng, window)
    return Conv(window, groups), x, (outputs * groups, inputs, *window.kernel)


def random_transposed_conv(seed):
    """(op, input shape, weight shape)"""
    conv, x, weight = random_conv(seed)
    rng, window = random.Random(seed), conv.window
    extra = tuple(rng.randrange(max(pair)) for pair in zip(window.stride, window.dilation, strict=True))
    size = (rng.randint(1, 6) + window.padding[axis] + window.padding[2 + axis] for axis in (0, 1))
    return ConvTranspose(window, conv.groups, extra), (x[0], weight[0], *size), weight


def random_pool(seed):
    """(op, input shape)"""
    rng = random.Random(seed)
    kernel = _pair(rng, 1, 2, 3, 5)
    padding = tuple(rng.randint(0, size // 2) for size in kernel * 2)
    same = rng.choice([None, None, None, "upper", "lower"])
    window = Window(kernel, _pair(rng, 1, 2, 3), padding, _pair(rng, 1, 1, 2), same, ceil=seed % 3 == 0)
    op = MaxPool(window) if seed % 2 else AvgPool(window, count_padding=seed % 4 == 0)
    return op, (rng.randint(1, 3), rng.choice([1, 7, 16, 35]), *(size + 2 for size in _image_size(rng, window)))
