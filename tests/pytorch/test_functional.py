import random

import numpy as np
import pytest

from resrun import functional as F
from tests.graphs import assert_close, seeded

pytestmark = pytest.mark.pytorch


def assert_same_as_torch(torch, name, arrays, *settings, tolerance=1e-5, dtype=np.float64, **named):
    """Forward and backward. `arrays` are the leading arguments, which have gradients."""
    tensors = [torch.tensor(array.astype(dtype), requires_grad=True) for array in arrays]
    y = getattr(torch.nn.functional, name)(*tensors, *settings, **named)
    label = f"{name} of {[array.shape for array in arrays]} with {settings}"
    assert_close(getattr(F, name)(*arrays, *settings, **named), y.detach().numpy(), tolerance, label)
    dy = seeded({"dy": y.shape}, 9)["dy"]
    got = getattr(F, f"{name}_backward")(dy, *arrays, *settings, **named)
    expected = torch.autograd.grad(y, tensors, torch.tensor(dy.astype(dtype)))
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], expected, strict=False):
        assert_close(ours, theirs.numpy(), tolerance, label)


def pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def values(seed, *shapes):
    return list(seeded(dict(zip("abcde", shapes, strict=False)), seed).values())


@pytest.mark.parametrize("seed", range(60))
def test_convolutions(torch, seed):
    rng = random.Random(seed)
    groups, (inputs, outputs) = rng.choice([1, 1, 2, 19]), pair(rng, 1, 1, 3, 8, 20)
    kernel, stride, padding, dilation = (
        pair(rng, 1, 2, 3, 4),
        pair(rng, 1, 2, 3),
        pair(rng, 0, 1, 2),
        pair(rng, 1, 1, 2),
    )
    x = (*[2][: seed % 5], groups * inputs, *pair(rng, 7, 8, 13))
    arrays = values(seed, x, (groups * outputs, inputs, *kernel), (groups * outputs,))
    assert_same_as_torch(torch, "conv2d", arrays, *((stride, padding) if seed % 4 else (1, "same")), dilation, groups)
    extra = tuple(rng.randrange(max(both)) for both in zip(stride, dilation, strict=True))
    arrays[1] = arrays[1].reshape(groups * inputs, outputs, *kernel)
    assert_same_as_torch(torch, "conv_transpose2d", arrays, stride, padding, extra, groups, dilation)


@pytest.mark.parametrize("seed", range(60))
def test_pooling(torch, seed):
    rng = random.Random(seed)
    kernel, stride, ceil = pair(rng, 1, 2, 3, 5), rng.choice([None, 1, 2, (3, 2)]), seed % 2 == 0
    padding = tuple(rng.randint(0, size // 2) for size in kernel)
    x = values(seed, (*[2][: seed % 5], rng.choice([1, 11]), *pair(rng, 9, 10, 14)))
    assert_same_as_torch(torch, "max_pool2d", x, kernel, stride, padding, pair(rng, 1, 2), ceil)
    assert_same_as_torch(torch, "avg_pool2d", x, kernel, stride, padding, ceil, seed % 4 < 2)


@pytest.mark.parametrize("x", [(12,), (5, 12), (2, 4, 12), (2, 3, 4, 12)])
def test_any_rank(torch, x):
    assert_same_as_torch(torch, "linear", values(0, x, (7, 12), (7,)))
    assert_same_as_torch(torch, "relu", values(0, x))
    for size in (1, (2, 3)) if len(x) > 2 else ():
        assert_same_as_torch(torch, "adaptive_avg_pool2d", values(0, x), size)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(9, 5), (3, 5, 4), (2, 5, 3, 7), (2, 5, 2, 3, 2)])
def test_batch_norm(torch, shape, training):
    x, weight, bias, dy = values(0, shape, (5,), (5,), shape)
    running = list(seeded({"mean": (5,), "variance": (5,)}).values())
    theirs = [torch.tensor(array, dtype=torch.float64) for array in running]
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, weight, bias)]
    y = torch.nn.functional.batch_norm(tensors[0], *theirs, *tensors[1:], training, 0.3, 1e-3)
    got = F.batch_norm_backward(dy, x, *running, weight, bias, training, 0.3, 1e-3)
    got += F.batch_norm(x, *running, weight, bias, training, 0.3, 1e-3), *running
    expected = *torch.autograd.grad(y, tensors, torch.tensor(dy).double()), y.detach(), *theirs
    for ours, tensor in zip(got, expected, strict=True):
        assert_close(ours, tensor.numpy())


@pytest.mark.parametrize(("name", "settings"), [("conv2d", {"padding": 1}), ("conv_transpose2d", {"stride": 2})])
def test_stylegans_modulated_convolution(torch, name, settings):
    arrays = values(0, (1, 4096, 4, 4), (4096, 512, 3, 3))
    assert_same_as_torch(torch, name, arrays, tolerance=1e-4, dtype=np.float32, groups=8, **settings)


@pytest.mark.parametrize("name", ["relu6", "leaky_relu", "silu", "gelu", "sigmoid", "tanh", "hardsigmoid", "hardswish"])
def test_activations(torch, name):
    assert_same_as_torch(torch, name, [4 * values(0, (3, 5, 7))[0]])
    assert_same_as_torch(torch, name, [np.array([-200, -90, -20, 1e-9, 20, 90, 200], np.float32)])


def assert_norm_matches(torch, name, setting, x, weight, bias, dy):
    x = x + 30  # far from zero, where a careless variance would cancel
    tensors = [torch.tensor(array.astype(float), requires_grad=True) for array in (x, weight, bias)]
    y = getattr(torch.nn.functional, name)(tensors[0], setting, *tensors[1:])
    assert_close(getattr(F, name)(x, setting, weight, bias), y.detach().numpy(), 1e-4)
    expected = torch.autograd.grad(y, tensors, torch.tensor(dy.astype(float)))
    for ours, theirs in zip(getattr(F, f"{name}_backward")(dy, x, setting, weight, bias), expected, strict=True):
        assert_close(ours, theirs.numpy(), 1e-4)


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 12, 5, 7), 3), ((2, 70, 9), 70), ((4, 24), 2), ((1, 6, 3, 2, 5), 1)]
)
def test_group_norm(torch, shape, groups):
    x, weight, bias, dy = values(0, shape, shape[1:2], shape[1:2], shape)
    assert_norm_matches(torch, "group_norm", groups, x, weight, bias, dy)


@pytest.mark.parametrize(("shape", "axes"), [((3, 5, 7, 12), 1), ((2, 70, 9), 2), ((24,), 1), ((2, 6, 30, 50), 3)])
def test_layer_norm(torch, shape, axes):
    last = shape[-axes:]
    x, weight, bias, dy = values(0, shape, last, last, shape)
    assert_same_as_torch(torch, "layer_norm", [x], last, eps=0.1)
    assert_norm_matches(torch, "layer_norm", last, x, weight, bias, dy)
