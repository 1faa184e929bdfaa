"""Networks that are not ResNets. Those that take `nn` are built the same way from `resrun.nn` and from `torch.nn`."""

import numpy as np

import resrun.nn
from resrun.graph import tensor_ops as t
from resrun.graph.graph import Builder
from resrun.graph.ops import ConvTranspose, Dense, Window
from tests.graphs import add_batch_norm, add_conv, seeded


def every_layer(nn=resrun.nn, residual=resrun.nn.Residual):
    """For 20x20 images in 4 classes."""
    depthwise = nn.Sequential(nn.Conv2d(12, 12, (3, 5), padding="same", groups=12, bias=False), nn.BatchNorm2d(12))
    up = nn.ConvTranspose2d(12, 6, (3, 2), 2, (1, 0), (1, 0), groups=2)
    return nn.Sequential(
        nn.Conv2d(3, 12, (5, 3), stride=(2, 2), padding=(2, 1)),
        nn.ReLU(),
        residual(depthwise),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        residual(nn.Sequential(nn.Conv2d(12, 12, 3, padding=2, dilation=2), nn.ReLU()), nn.Conv2d(12, 12, 1)),
        up,
        nn.ReLU(),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Identity(),
        nn.Flatten(),
        nn.Linear(216, 16, bias=False),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Linear(16, 4),
    )


def convnext_layers(nn=resrun.nn, residual=resrun.nn.Residual, own=resrun.nn):
    """A ConvNeXt block with V1's layer scale and V2's GRN, for 4 classes. `own` has the layers that torch.nn lacks."""
    block = nn.Sequential(
        *(nn.Conv2d(8, 8, 7, padding=3, groups=8), own.LayerNorm2d(8), nn.Conv2d(8, 32, 1), nn.GELU()),
        *(own.GlobalResponseNorm(32), nn.Conv2d(32, 8, 1), own.LayerScale2d(8)),
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), own.LayerNorm2d(8), residual(block), *head)


def wide_dense(nn=resrun.nn):
    """One convolution into 188 million dense weights."""
    return nn.Sequential(
        nn.Conv2d(3, 64, 11, stride=4), nn.ReLU(), nn.MaxPool2d(5, 1, 2), nn.Flatten(), nn.Linear(186624, 1008)
    )


def tensor_graph():
    """Every tensor op and function between two layers that learn, after a transposed convolution. For 22x22."""
    b = Builder()

    def add(op, *values):
        roles = op.roles(len(values)) if isinstance(op, t.Concat) else ("x", "other")
        return b.add(f"n{len(b.nodes)}", op, **dict(zip(roles, values, strict=False)))

    y = add_conv(b, "conv", "x", 3, 4, Window((7, 5), (4, 4)), bias=True)
    up = ConvTranspose(Window((3, 2), (2, 1), (1, 0, 1, 1)), 2, (1, 0))
    y = b.add("up", up, x=y, weight=b.parameter("up.weight", 4, 2, 3, 2), bias=b.parameter("up.bias", 4))
    y = add_batch_norm(b, "bn", add(t.Unary("tanh"), y), 4)
    positive = add(t.Unary("sigmoid"), add(t.Reduce("mean", (2, 3)), y))
    parts = [add(t.Unary(function, -0.3, 0.4), y) for function in ("linear", "abs", "exp", "leaky_relu", "clip")]
    parts += [add(t.Binary(function), y, positive) for function in t.BINARY if function != "pow"]
    parts += [add(t.Binary("pow"), positive, y), add(t.Binary("multiply"), b.parameter("constant", 5), y)]
    small = [add(t.Unary("log"), positive), add(t.Unary("power", 1.5), positive), add(t.Unary("power", 2), y)]
    small += [add(t.Reduce(function, (1, 3)), y) for function in t.REDUCTIONS]
    y = add(t.Concat(1), *parts, *(add(t.Expand((4, 8, 5)), value) for value in small))
    y = add(t.Transpose((0, 3, 1, 4, 2)), add(t.Reshape((0, -1, 2, 8, 5)), y))
    y = add(t.Slice(1, 6, None, -3), add(t.Slice(3, 1, 4), add(t.Binary("multiply"), y, y)))
    y = add(t.FLATTEN, add(t.Pad((0, 1, 0, 0, 2), (0, 0, 0, 1, 0), 0.5), y))
    features = b.finish(y).shapes({"x": (1, 3, 19, 22)})[y][1]
    graph = b.finish(b.add("fc", Dense(), x=y, weight=b.parameter("fc.weight", 3, features)))
    weights = {name: value * np.float32(0.3) for name, value in seeded(graph.parameters).items()}
    return graph, weights | {"fc.weight": weights["fc.weight"] / 100}
