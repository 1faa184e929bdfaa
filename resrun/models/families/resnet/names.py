"""The family's row, with the members that have pretrained weights."""

import re
from dataclasses import replace

from resrun.models.families.family import CC_BY_NC, Family, NamedModel
from resrun.models.families.resnet.layers import ResNetSpec
from resrun.models.families.resnet.recognition import recognise

_APACHE, _BSD = "Apache-2.0", "BSD-3-Clause"

_18, _50, _101, _152 = (2, 2, 2, 2), (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3)
_10, _200 = (1, 1, 1, 1), (3, 24, 36, 3)
_TIERED = (24, 32, 64)


def _bottleneck(depths: tuple[int, ...], groups: int = 1, width_per_group: int = 64) -> ResNetSpec:
    return ResNetSpec("bottleneck", depths, groups, width_per_group)


def _d(spec: ResNetSpec, stem: tuple[int, ...] = (32, 32, 64)) -> ResNetSpec:
    return replace(spec, deep_stem=stem, pooled_shortcuts=True)


# Repository names and licences are those of timm's models/resnet.py.
_MODELS = (
    NamedModel("resnet18", ResNetSpec("basic", _18), "timm/resnet18.a1_in1k", _APACHE),
    NamedModel("resnet34", ResNetSpec("basic", _50), "timm/resnet34.a1_in1k", _APACHE),
    NamedModel("resnet50", _bottleneck(_50), "timm/resnet50.a1_in1k", _APACHE),
    NamedModel("resnet101", _bottleneck(_101), "timm/resnet101.a1h_in1k", _APACHE),
    NamedModel("resnet152", _bottleneck(_152), "timm/resnet152.a1h_in1k", _APACHE),
    NamedModel("wide_resnet50_2", _bottleneck(_50, 1, 128), "timm/wide_resnet50_2.racm_in1k", _APACHE),
    NamedModel("wide_resnet101_2", _bottleneck(_101, 1, 128), "timm/wide_resnet101_2.tv_in1k", _BSD),
    NamedModel("resnext50_32x4d", _bottleneck(_50, 32, 4), "timm/resnext50_32x4d.a1h_in1k", _APACHE),
    NamedModel("resnext101_32x4d", _bottleneck(_101, 32, 4), "timm/resnext101_32x4d.gluon_in1k", _APACHE),
    NamedModel("resnext101_32x8d", _bottleneck(_101, 32, 8), "timm/resnext101_32x8d.tv_in1k", _BSD),
    NamedModel("resnext101_64x4d", _bottleneck(_101, 64, 4), "timm/resnext101_64x4d.c1_in1k", _APACHE),
    NamedModel("resnext101_32x8d_wsl", _bottleneck(_101, 32, 8), "timm/resnext101_32x8d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x16d", _bottleneck(_101, 32, 16), "timm/resnext101_32x16d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x32d", _bottleneck(_101, 32, 32), "timm/resnext101_32x32d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnext101_32x48d", _bottleneck(_101, 32, 48), "timm/resnext101_32x48d.fb_wsl_ig1b_ft_in1k", CC_BY_NC),
    NamedModel("resnet18d", _d(ResNetSpec("basic", _18)), "timm/resnet18d.ra2_in1k", _APACHE),
    NamedModel("resnet26d", _d(_bottleneck(_18)), "timm/resnet26d.bt_in1k", _APACHE),
    NamedModel("resnet34d", _d(ResNetSpec("basic", _50)), "timm/resnet34d.ra2_in1k", _APACHE),
    NamedModel("resnet50d", _d(_bottleneck(_50)), "timm/resnet50d.ra2_in1k", _APACHE),
    NamedModel("resnet101d", _d(_bottleneck(_101)), "timm/resnet101d.ra2_in1k", _APACHE),
    NamedModel("resnet152d", _d(_bottleneck(_152)), "timm/resnet152d.ra2_in1k", _APACHE),
    NamedModel("resnet200d", _d(_bottleneck(_200)), "timm/resnet200d.ra2_in1k", _APACHE),
    NamedModel("resnext50d_32x4d", _d(_bottleneck(_50, 32, 4)), "timm/resnext50d_32x4d.bt_in1k", _APACHE),
    NamedModel("resnet10t", _d(ResNetSpec("basic", _10), _TIERED), "timm/resnet10t.c3_in1k", _APACHE),
    NamedModel("resnet14t", _d(_bottleneck(_10), _TIERED), "timm/resnet14t.c3_in1k", _APACHE),
    NamedModel("resnet26t", _d(_bottleneck(_18), _TIERED), "timm/resnet26t.ra2_in1k", _APACHE),
)

# timm's other families may share every tensor with these: resnetblur50 and resnetaa50 differ only in pooling.
_TIMM_ARCHITECTURES = re.compile(r"resnet\d+[cdst]?|wide_resnet\d+_2|resnext\d+d?_\d+x\d+d")

RESNET = Family("resnet", _MODELS, recognise, _TIMM_ARCHITECTURES, ("layer1", "layer2", "layer3", "layer4"))
