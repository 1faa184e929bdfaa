import pytest

from resrun.errors import UsageError
from resrun.graph.ops import Window
from resrun.models.resnet import ResNetSpec, resnet_graph
from resrun.models.table import MODELS


def test_resnext_has_torchvisions_names_and_shapes():
    graph = resnet_graph(MODELS["resnext101_32x8d"].spec, 10)
    shapes = graph.shapes({"x": (2, 3, 224, 193)})
    assert shapes["layer1.0.conv2.weight"] == (256, 8, 3, 3)
    assert shapes["layer2.0.downsample.0.weight"] == (512, 256, 1, 1)
    assert shapes["layer4.2.relu3"] == (2, 2048, 7, 7)
    assert graph.outputs == ("fc",)
    assert shapes["fc"] == (2, 10)


def test_a_bottleneck_strides_in_its_3x3():
    ops = {node.name: node.op for node in resnet_graph(MODELS["resnet50"].spec, 10).nodes}
    assert ops["layer2.0.conv1"].window == Window.square(1)
    assert ops["layer2.0.conv2"].window == Window.square(3, 2, 1)


@pytest.mark.parametrize("arguments", [("dense", (1,)), ("basic", ()), ("basic", (1, 0)), ("basic", (1,), 2)])
def test_an_impossible_spec_is_refused(arguments):
    with pytest.raises(UsageError):
        ResNetSpec(*arguments)
