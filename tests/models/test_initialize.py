import numpy as np
import pytest

from resrun.errors import ModelError, UsageError
from resrun.models.families.convnext import ConvNeXtSpec
from resrun.models.families.table import MODELS
from resrun.models.initialize import fresh_weights
from resrun.models.sources import fresh_network
from tests.models.tiny import GROUPED, assert_same_weights


def test_distributions_are_torchvisions():
    network = fresh_network("resnet18", classes=["cat", "dog"] * 50)
    weights = network.weights
    assert network.classes[:2] == ("cat", "dog")
    assert weights["conv1.weight"].std() == pytest.approx((2 / (64 * 49)) ** 0.5, rel=0.03)
    assert weights["layer4.0.conv1.weight"].std() == pytest.approx((2 / (512 * 9)) ** 0.5, rel=0.01)
    assert (weights["fc.weight"].min(), weights["fc.weight"].max()) == pytest.approx(
        (-(512**-0.5), 512**-0.5), rel=1e-3
    )
    assert 0 < np.abs(weights["fc.bias"]).max() <= 512**-0.5
    for tensor, value in (
        ("weight", 1),
        ("bias", 0),
        ("running_mean", 0),
        ("running_var", 1),
        ("num_batches_tracked", 0),
    ):
        assert np.all(weights[f"layer1.0.bn2.{tensor}"] == value)


def test_the_seed_decides():
    graph = GROUPED.graph(3)
    assert_same_weights(fresh_weights(graph, 1), fresh_weights(graph, 1))
    assert not np.array_equal(fresh_weights(graph, 1)["conv1.weight"], fresh_weights(graph, 2)["conv1.weight"])


@pytest.mark.parametrize("classes", [0, -1, 2.0, True, "cat", [], [1, 2]])
def test_wrong_classes_are_refused(classes):
    with pytest.raises(UsageError, match="classes must be"):
        fresh_network("resnet18", classes=classes)


def test_a_wrong_name_or_seed_is_refused():
    with pytest.raises(ModelError, match="Did you mean resnet18"):
        fresh_network("resnet_18")
    with pytest.raises(UsageError, match="seed"):
        fresh_network("resnet18", seed=-1)


def test_convnext_starts_as_its_paper_says():
    weights = fresh_weights(ConvNeXtSpec((1, 1), 96).graph(2), 0)
    block = "stages.1.blocks.0"
    for layer in "conv_dw", "mlp.fc1", "mlp.fc2":
        assert abs(weights[f"{block}.{layer}.weight"].std() - 0.02) < 0.001
    assert (weights[f"{block}.gamma"] == np.float32(1e-6)).all()
    assert (weights[f"{block}.norm.weight"] == 1).all()


def test_a_depthwise_filters_fan_out_is_its_own_taps():
    weights = fresh_weights(MODELS["mobilenetv3_small_100"].spec.graph(2), 0)
    assert abs(weights["blocks.4.1.conv_dw.weight"].std() - (2 / 25) ** 0.5) < 0.01
