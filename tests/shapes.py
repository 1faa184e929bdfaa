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


# A convolution, its input and weight, and whether AMX takes it.
MATRIX_LAYERS = [
    (Conv(Window.square(1)), (3, 64, 9, 7), (200, 64, 1, 1), True),  # read in place, but for the last block
    (Conv(Window.square(1)), (1, 8, 8, 8), (8, 8, 1, 1), True),  # with no block left over
    (Conv(Window.square(1)), (2, 1024, 9, 9), (132, 1024, 1, 1), True),
    (Conv(Window.square(1, 1, 1)), (2, 16, 6, 6), (16, 16, 1, 1), True),
    (Conv(Window.square(1, 2)), (3, 68, 13, 12), (36, 68, 1, 1), True),
    (Conv(Window.square(3, 1, 1)), (3, 32, 23, 19), (96, 32, 3, 3), True),  # rows and images share their padding
    (Conv(Window.square(3, 2, 1)), (2, 192, 9, 10), (196, 192, 3, 3), True),
    (Conv(Window((3, 2), padding=(2, 0, 1, 3), dilation=(2, 3))), (2, 12, 7, 9), (20, 12, 3, 2), True),
    (Conv(Window((3, 3), (1, 2), (9, 1, 9, 1), (9, 1))), (2, 512, 12, 61), (8, 512, 3, 3), True),  # rows far apart
    (Conv(Window.square(3, 2, 1)), (2, 256, 5, 300), (8, 256, 3, 3), True),
    (Conv(Window.square(3, 1, 1), 24), (2, 96, 7, 7), (96, 4, 3, 3), True),
    (Conv(Window.square(3, 2, 1), 3), (2, 96, 8, 8), (72, 32, 3, 3), True),
    (Conv(Window((3, 3), padding=(12, 12, 12, 12), dilation=(12, 12))), (2, 8, 5, 5), (8, 8, 3, 3), False),
]
