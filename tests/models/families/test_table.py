import math

import pytest

from resrun.errors import ModelError
from resrun.models.families.recognition import Hints, recognise
from resrun.models.families.table import MODELS, find_entry

# Millions of trained parameters, to one decimal.
PARAMETERS = {
    "resnet18": 11.7,
    "resnet34": 21.8,
    "resnet50": 25.6,
    "resnet101": 44.5,
    "resnet152": 60.2,
    "wide_resnet50_2": 68.9,
    "wide_resnet101_2": 126.9,
    "resnext50_32x4d": 25.0,
    "resnext101_32x4d": 44.2,
    "resnext101_32x8d": 88.8,
    "resnext101_64x4d": 83.5,
    "resnext101_32x8d_wsl": 88.8,
    "resnext101_32x16d": 194.0,
    "resnext101_32x32d": 468.5,
    "resnext101_32x48d": 828.4,
    "resnet18d": 11.7,
    "resnet26d": 16.0,
    "resnet34d": 21.8,
    "resnet50d": 25.6,
    "resnet101d": 44.6,
    "resnet152d": 60.2,
    "resnet200d": 64.7,
    "resnext50d_32x4d": 25.0,
    "resnet10t": 5.4,
    "resnet14t": 10.1,
    "resnet26t": 16.0,
    "seresnet50": 28.1,
    "seresnext26d_32x4d": 16.8,
    "seresnext50_32x4d": 27.6,
    "seresnext101_32x4d": 49.0,
    "ecaresnet50d": 25.6,
    "resnetrs50": 35.7,
    "resnetaa50": 25.6,
    "resnetblur50": 25.6,
    "resnet50_gn": 25.6,
    "res2net50_26w_4s": 25.7,
    "resnest14d": 10.6,
    "resnest50d": 27.5,
    "resnetv2_50": 25.5,
    "resnetv2_50x1_bit": 25.5,
    "regnetx_002": 2.7,
    "regnetx_008": 7.3,
    "regnetx_032": 15.3,
    "regnety_002": 3.2,
    "regnety_008": 6.3,
    "regnety_016": 11.2,
    "regnety_032": 19.4,
    "regnety_040": 20.6,
    "regnety_080": 39.2,
    "convnext_atto": 3.7,
    "convnext_pico": 9.0,
    "convnext_nano": 15.6,
    "convnext_tiny": 28.6,
    "convnext_small": 50.2,
    "convnext_base": 88.6,
    "convnextv2_nano": 15.6,
    "convnextv2_tiny": 28.6,
    "efficientnet_b0": 5.3,
    "efficientnet_lite0": 4.7,
    "mobilenetv2_100": 3.5,
    "mobilenetv3_small_100": 2.5,
    "mobilenetv3_large_100": 5.5,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_row_is_the_published_network(name):
    entry = MODELS[name]
    shapes = entry.spec.graph(1000).parameters
    count = sum(math.prod(shape) for key, shape in shapes.items() if "running" not in key)
    assert round(count / 1e6, 1) == PARAMETERS[name]
    flat = {key: shape[:2] if key == "head.fc.weight" else shape for key, shape in shapes.items()}
    assert recognise(flat, Hints(names=(("its name", name),)))[1][:2] == (entry.spec.graph(1000), 1000)
    assert entry.hub_id.startswith(f"timm/{name.removesuffix('_wsl')}.")
    assert entry.non_commercial == ("wsl" in entry.hub_id or "convnextv2" in name)


@pytest.mark.parametrize(
    ("typo", "advice"),
    [
        ("ResNet-50", "Did you mean resnet50 or"),
        ("resnext50", "resnext50_32x4d"),
        ("resnet50.tv2_in1k", r"Did you mean timm/resnet50.tv2_in1k\?"),
        ("efficientnet_b3", r"timm/efficientnet_b3.TAG,"),
        ("mobilenet_v3_small", "Did you mean mobilenetv3_small_100"),
        ("vgg", "The names are resnet18, "),
    ],
)
def test_a_typo_gets_advice(typo, advice):
    with pytest.raises(ModelError, match=advice):
        find_entry(typo)
