import numpy as np
import pytest

import resrun
from resrun.errors import UsageError
from resrun.graph.ops import Window
from resrun.models.families.resnet import ResNetSpec
from resrun.models.families.table import MODELS
from tests.graphs import assert_close
from tests.models.tiny import DEEP, assert_same_weights, seeded_state


def test_resnext_has_torchvisions_names_and_shapes():
    graph = MODELS["resnext101_32x8d"].spec.graph(10)
    shapes = graph.shapes({"x": (2, 3, 224, 193)})
    assert shapes["layer1.0.conv2.weight"] == (256, 8, 3, 3)
    assert shapes["layer2.0.downsample.0.weight"] == (512, 256, 1, 1)
    assert shapes["layer4.2.relu3"] == (2, 2048, 7, 7)
    assert graph.outputs == ("fc",)
    assert shapes["fc"] == (2, 10)


def test_a_bottleneck_strides_in_its_3x3():
    ops = {node.name: node.op for node in MODELS["resnet50"].spec.graph(10).nodes}
    assert ops["layer2.0.conv1"].window == Window.square(1)
    assert ops["layer2.0.conv2"].window == Window.square(3, 2, 1)


def test_resnet_d_has_timms_names_and_shapes():
    shapes = MODELS["resnet26t"].spec.graph(10).shapes({"x": (1, 3, 225, 193)})
    assert [shapes[f"conv1.{place}.weight"] for place in (0, 3, 6)] == [(24, 3, 3, 3), (32, 24, 3, 3), (64, 32, 3, 3)]
    assert shapes["layer1.0.downsample.1.weight"] == (256, 64, 1, 1)
    assert shapes["layer2.0.downsample.0"] == (1, 256, 29, 25)
    assert shapes["layer2.0.downsample.2.running_var"] == (512,)


def test_resnet_d_runs_trains_and_saves_at_an_odd_size(tmp_path):
    x, labels = np.random.default_rng(0).standard_normal((4, 3, 35, 21), np.float32), np.array([0, 1, 2, 0])
    fast, plain = (resrun.load(seeded_state(DEEP), backend=backend) for backend in ("CPU", "Interpreter"))
    assert_close(fast(x), plain(x), 1e-4)
    for model in fast, plain:
        resrun.Trainer(model, lr=0.1).step(x, labels)
    assert_close(fast.state_dict()["conv1.0.weight"], plain.state_dict()["conv1.0.weight"], 1e-4)
    fast.save(tmp_path / "d.safetensors")
    again = resrun.load(tmp_path / "d.safetensors")
    assert_same_weights(again.state_dict(), fast.state_dict())
    np.testing.assert_array_equal(again(x), fast(x))


@pytest.mark.parametrize(
    "arguments",
    [("dense", (1,)), ("basic", ()), ("basic", (1, 0)), ("basic", (1,), 2), ("basic", (1,), 1, 64, 64, (32, 64))],
)
def test_an_impossible_spec_is_refused(arguments):
    with pytest.raises(UsageError):
        ResNetSpec(*arguments)
