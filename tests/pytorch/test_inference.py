import numpy as np
import pytest

import resrun
from resrun.engine.backend import Schedule
from resrun.engine.reference import Interpreter
from tests.graphs import assert_close, seeded, single
from tests.pytorch.layers import torch_conv, torch_pool
from tests.shapes import random_conv, random_pool

pytestmark = pytest.mark.pytorch


def reference(graph, x, weights):
    return Interpreter(graph, weights).run({"x": x}, graph.outputs, Schedule())[0]


@pytest.mark.parametrize("seed", range(30))
def test_reference_convolution(torch, seed):
    op, x, weight = random_conv(seed)
    values = seeded({"x": x, "weight": weight})
    expected = torch_conv(torch, op, *map(torch.from_numpy, values.values()))
    assert_close(reference(single(op, weight=weight), values["x"], values), expected.numpy())


@pytest.mark.parametrize("seed", range(30))
def test_reference_pooling(torch, seed):
    op, shape = random_pool(seed)
    x = seeded({"x": shape})["x"]
    assert_close(reference(single(op), x, {}), torch_pool(torch, op, torch.from_numpy(x)).numpy())


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "wide_resnet50_2", "resnext50_32x4d", "resnext101_32x8d"])
def test_logits(torch, twin, name):
    model, net = resrun.load(twin.weights_file(name)), twin.load(name)
    photos = twin.photos(3)[0]
    for x in photos, photos[:1, :, :197, :131], photos[:2, :, :33, :1], np.tile(photos[:1], 2)[..., :301]:
        with torch.no_grad():
            assert_close(model(x), net(torch.from_numpy(x)).numpy(), 1e-4)


def twin_probabilities(torch, twin, paths):
    net = twin.load("resnet50")
    batches = (np.stack([twin.preprocess(path) for path in paths[i : i + 8]]) for i in range(0, len(paths), 8))
    with torch.no_grad():
        return np.concatenate([net(torch.from_numpy(x)).softmax(1).numpy() for x in batches])


def test_top_1_from_imagenet_files(torch, twin, shared_data):
    results = resrun.load().classify(shared_data / "imagenet" / "images", topk=1)
    expected = twin_probabilities(torch, twin, [result.path for result in results]).argmax(1)
    assert len(results) == 400
    assert sum(expected == [result.predictions[0].index for result in results]) >= 399


def test_top_1_from_photos_differs_only_in_near_ties(torch, twin, shared_data):
    results = resrun.load().classify(shared_data / "photos", topk=1)
    expected = twin_probabilities(torch, twin, [result.path for result in results])
    for result, probabilities in zip(results, expected, strict=True):
        assert probabilities[result.predictions[0].index] >= probabilities.max() - 0.01, result.path


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "fresh"])
def test_pytorch_loads_what_we_save(torch, twin, tmp_path, name):
    from safetensors.torch import load_file

    model = resrun.create("resnet50") if name == "fresh" else resrun.load(name)
    model.save(tmp_path / "m.safetensors")
    net, x = twin.Twin("resnet50").eval(), twin.photos(2)[0]
    net.load_state_dict(load_file(tmp_path / "m.safetensors"))
    with torch.no_grad():
        assert_close(model(x), net(torch.from_numpy(x)).numpy(), 1e-4)
