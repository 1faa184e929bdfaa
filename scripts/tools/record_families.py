"""Record what timm, torchvision and transformers compute for small members of each family, for the tests.

Run it from the project's top folder, with those three installed: python -m scripts.tools.record_families
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import timm
import torch
import torchvision
import transformers
from timm.models import efficientnet, mobilenetv3, regnet

from tests.models.families.recorded import CLASSES, IMAGES, LABELS, RECORD, seeded, summary

SMALL = {"layers": (1, 2, 1, 1), "channels": (8, 16, 16, 32)}
WIDE = {"layers": (1, 2, 1, 1), "channels": (32, 32, 64, 64)}
NARROW = {"depths": (1, 2, 1, 1), "dims": (8, 16, 24, 40)}
SHALLOW = {"channel_multiplier": 0.25, "depth_multiplier": 0.4}
TENSORFLOW = {"bn_eps": 1e-3, "pad_type": "same"}


def from_timm(name: str, **arguments: object) -> torch.nn.Module:
    return timm.create_model(name, num_classes=CLASSES, **arguments)


def timm_regnet(name: str, **changes: object) -> torch.nn.Module:
    small = replace(regnet.model_cfgs[name], depth=6, w0=16, wa=16, wm=2, group_size=8, **changes)
    return regnet.RegNet(small, num_classes=CLASSES)


def legacy(block: str, groups: int, **more: object) -> torch.nn.Module:
    senet = timm.models.senet
    options = {"drop_rate": 0, "num_classes": CLASSES}
    return senet.SENet(getattr(senet, block), (1, 1, 1, 1), groups, 16, **options, **more)


def bit() -> torch.nn.Module:
    conv = timm.create_model("resnetv2_50x1_bit").stem.conv
    options = {"stem_type": "fixed", "conv_layer": partial(type(conv), eps=conv.eps), "num_classes": CLASSES}
    return timm.models.resnetv2.ResNetV2((1, 2, 1, 1), (128, 128, 256, 256), **options)


def torchvision_regnet() -> torch.nn.Module:
    blocks = torchvision.models.regnet.BlockParams.from_init_params(6, 16, 16, 2, 8, se_ratio=0.25)
    return torchvision.models.RegNet(blocks, CLASSES)


def from_transformers(kind: str, **settings: object) -> torch.nn.Module:
    sizes = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 2, 1, 1], "num_labels": CLASSES}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return transformers.AutoModelForImageClassification.from_config(config)


def timm_mobile(generate: Callable[..., torch.nn.Module], name: str, **arguments: object) -> torch.nn.Module:
    return generate(name, num_classes=CLASSES, **arguments)


def torchvision_convnext() -> torch.nn.Module:
    stages = (8, 16, 1), (16, 24, 2), (24, 40, 1), (40, None, 1)
    blocks = [torchvision.models.convnext.CNBlockConfig(*stage) for stage in stages]
    return torchvision.models.ConvNeXt(blocks, num_classes=CLASSES)


def torchvision_efficientnet(name: str) -> torch.nn.Module:
    """The named network's kinds of stage and its norm, with few blocks and channels."""
    stages, _ = torchvision.models.efficientnet._efficientnet_conf(name, width_mult=1, depth_mult=1)
    for number, stage in enumerate(stages):
        stage.input_channels, stage.out_channels = max(8, 8 * number), 8 * number + 8
        stage.num_layers = 1 + (number == 4)
    with torch.device("meta"):
        own = torchvision.models.get_model(name).features[0][1]
    norm = partial(torch.nn.BatchNorm2d, eps=own.eps, momentum=own.momentum)
    return torchvision.models.EfficientNet(stages, 0, 0, CLASSES, norm, last_channel=32)


def torchvision_mobilenet(name: str) -> torch.nn.Module:
    return torchvision.models.get_model(name, width_mult=0.25, dropout=0, num_classes=CLASSES)


# Each with the variant that resrun is told, if it needs one.
CASES = {
    "seresnext": (partial(from_timm, "seresnext26t_32x4d", cardinality=4, base_width=16, **SMALL), None),
    "ecaresnet": (partial(from_timm, "ecaresnet26t", **SMALL), None),
    "resnetrs": (partial(from_timm, "resnetrs50", **SMALL), None),
    "senet154": (partial(from_timm, "senet154", cardinality=4, base_width=16, **SMALL), None),
    "resnetaa": (partial(from_timm, "resnetaa34d", **SMALL), "avg-pool"),
    "resnetblur": (partial(from_timm, "resnetblur50", **SMALL), "blur-pool"),
    "seresnet_silu": (partial(from_timm, "seresnet50", act_layer="silu", **SMALL), "silu"),
    "resnet_gn": (partial(from_timm, "resnet50_gn", **WIDE), "groups=32"),
    "legacy_seresnet18": (partial(legacy, "SEResNetBlock", 1), None),
    "legacy_seresnet50": (partial(legacy, "SEResNetBottleneck", 1), None),
    "legacy_senet154": (
        partial(
            legacy, "SEBottleneck", 64, inplanes=128, input_3x3=True, downsample_kernel_size=3, downsample_padding=1
        ),
        None,
    ),
    "res2net": (partial(from_timm, "res2net50d", **SMALL), None),
    "resnest": (partial(from_timm, "resnest14d", **SMALL), None),
    "resnest_4s2x": (partial(from_timm, "resnest50d_4s2x40d", **WIDE), None),
    "resnest_1s4x": (partial(from_timm, "resnest50d_1s4x24d", **WIDE), None),
    "resnetv2": (partial(from_timm, "resnetv2_18d", **SMALL), None),
    "resnetv2_silu": (partial(from_timm, "resnetv2_50", act_layer="silu", **SMALL), "silu"),
    "bit": (bit, None),
    "regnetx": (partial(timm_regnet, "regnetx_002"), None),
    "regnety": (partial(timm_regnet, "regnety_002", downsample="avg"), None),
    "regnetv": (partial(timm_regnet, "regnetv_040"), None),
    "regnetz": (partial(timm_regnet, "regnetz_005", num_features=32), None),
    "regnety_sgn": (partial(timm_regnet, "regnety_040_sgn"), "silu,group-width=16"),
    "torchvision_regnety": (torchvision_regnet, None),
    "transformers_regnetx": (partial(from_transformers, "regnet", layer_type="x", groups_width=8), None),
    "transformers_regnety": (partial(from_transformers, "regnet", layer_type="y", groups_width=8), None),
    "transformers_resnet": (
        partial(from_transformers, "resnet", downsample_in_bottleneck=True),
        "early-stride",
    ),
    "convnext": (partial(from_timm, "convnext_tiny", **NARROW), None),
    "convnext_ols": (
        partial(from_timm, "convnext_nano_ols", stem_type="overlap_act", head_hidden_size=16, **NARROW),
        None,
    ),
    "convnextv2": (partial(from_timm, "convnextv2_atto", head_norm_first=True, **NARROW), None),
    "torchvision_convnext": (torchvision_convnext, None),
    "transformers_convnext": (partial(from_transformers, "convnext"), None),
    "transformers_convnextv2": (partial(from_transformers, "convnextv2"), None),
    "efficientnet": (partial(timm_mobile, efficientnet._gen_efficientnet, "efficientnet_b0", **SHALLOW), "plain"),
    "tf_efficientnet_lite": (
        partial(timm_mobile, efficientnet._gen_efficientnet_lite, "tf_efficientnet_lite0", **SHALLOW, **TENSORFLOW),
        "tensorflow",
    ),
    "tf_efficientnetv2": (
        partial(
            timm_mobile,
            efficientnet._gen_efficientnetv2_base,
            "tf_efficientnetv2_b0",
            **SHALLOW | {"depth_multiplier": 0.2},
            **TENSORFLOW,
        ),
        "tensorflow",
    ),
    "mixnet": (partial(timm_mobile, efficientnet._gen_mixnet_m, "mixnet_m", **SHALLOW), "plain"),
    "mobilenetv3": (partial(timm_mobile, mobilenetv3._gen_mobilenet_v3, "mobilenetv3_small_050", **SHALLOW), "plain"),
    "mobilenetv4": (
        partial(timm_mobile, mobilenetv3._gen_mobilenet_v4, "mobilenetv4_conv_small", channel_multiplier=0.125),
        None,
    ),
    "torchvision_efficientnet": (partial(torchvision_efficientnet, "efficientnet_b0"), None),
    "torchvision_efficientnetv2": (partial(torchvision_efficientnet, "efficientnet_v2_s"), None),
    "torchvision_mobilenetv2": (partial(torchvision_mobilenet, "mobilenet_v2"), None),
    "torchvision_mobilenetv3": (partial(torchvision_mobilenet, "mobilenet_v3_small"), None),
}


def record(net: torch.nn.Module, variant: str | None) -> dict:
    """The logits, and then one step of SGD at a rate of 1."""
    shapes = {name: tuple(tensor.shape) for name, tensor in net.state_dict().items() if tensor.ndim}
    before, x = seeded(shapes), torch.from_numpy(IMAGES).double()
    net.double().load_state_dict({name: torch.from_numpy(tensor) for name, tensor in before.items()}, strict=False)

    def logits() -> torch.Tensor:
        return getattr(y := net(x), "logits", y)

    net.eval()
    answers = logits().detach().numpy().round(8).tolist()
    net.train()
    loss = torch.nn.functional.cross_entropy(logits(), torch.from_numpy(LABELS))
    loss.backward()
    torch.optim.SGD(net.parameters(), lr=1).step()
    changes = (summary(net.state_dict()[name].numpy() - before[name]) for name in shapes)
    tensors = {
        name: [shapes[name], *map(float, np.char.mod("%.5g", change))]
        for name, change in zip(shapes, changes, strict=True)
    }
    return {"variant": variant, "logits": answers, "loss": loss.item(), "tensors": tensors}


if __name__ == "__main__":
    lines = (
        json.dumps({"name": name, **record(make(), variant)}, separators=(",", ":"))
        for name, (make, variant) in CASES.items()
    )
    RECORD.write_text("\n".join(lines) + "\n")
