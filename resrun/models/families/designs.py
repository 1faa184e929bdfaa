"""The strides, activations and shortcuts of each kind of MobileNet and EfficientNet, which its tensors do not show.

Wider, deeper and pruned members keep their design's sequence of stages, so that sequence identifies it.
"""

import re
from typing import NamedTuple

from resrun.errors import ModelError
from resrun.models.families.family import SUPPORTED
from resrun.models.families.variant import TENSORFLOW


class Design(NamedTuple):
    """`stages` is a pattern over each stage's first block: its kind, its largest kernel, and "g" if it has a gate.

    The kinds are a lone Convolution, Depthwise separable, Fused (a full convolution expands), Inverted residual,
    MobileNetV4's Universal block, and Mixed kernel sizes. "unbiased" follows if a layer after the pool has no bias.
    Activations are ReLU, ReLU6, Hardswish and SiLU, as r, 6, h and s. With Hardswish, gates end in a Hardsigmoid.
    """

    name: str
    architectures: str  # a pattern for timm's names, without "tf_"
    stages: str
    strides: str  # of each stage
    outer: str  # the activation of the stem and the head
    activations: str = ""  # of each stage, if any differs from that
    readings: tuple[str, ...] = ()  # timm's variants that have these same tensors
    no_shortcuts: tuple[int, ...] = ()  # stages whose blocks have none, even if they keep the shape
    no_shortcut: str = ""  # one such block
    separable: bool = False  # as in MobileNetV1: no shortcuts, and an activation after every layer
    relu_in_gates: bool = False  # in place of the stage's activation
    eps: float = 1e-5


_EITHER = "plain", TENSORFLOW
_V2 = "efficientnetv2_(rw_[tsm]|[sml]|xl|b[0-3])"
_V3_LARGE, _V3_SMALL = r"mobilenetv3_large_\d+d?|hardcorenas_[a-f]", r"mobilenetv3_small_\d+"

DESIGNS = (
    Design(
        "efficientnet",
        r"efficientnet_(b[0-8]|l2|b[1-3]_pruned|blur_b0|b[03](_g8)?_gn)|tinynet_[a-e]",
        "[DF]3g I3g I5g I3g I5g I5g I3g",
        "1222121",
        "s",
        readings=(*_EITHER, "blur-pool"),
    ),
    Design("efficientnet_lite", r"efficientnet_lite\d", "D3 I3 I5 I3 I5 I5 I3", "1222121", "6", readings=_EITHER),
    Design(
        "efficientnet_edge",
        "efficientnet_e[sml](_pruned)?",
        "F3 F3 F3 I5 I5 I5",
        "122212",
        "r",
        readings=_EITHER,
        no_shortcuts=(0,),
    ),
    Design("efficientnetv2", _V2, "C3 F3 F3 I3g I3g I3g( I3g)?", "1222121", "s", readings=_EITHER),
    Design("efficientnetv2", _V2, "F3 F3 F3 I3g I3g I3g", "122212", "s"),
    Design("efficientnetv2", "test_efficientnet(_gn)?", "C3 F3 F3 I3g I3g", "12222", "s"),
    Design("mixnet", "mixnet_(s|m|x*l)", r"D3 M\d M\dg M\dg [IM]\dg M\d+g", "122212", "r", "rrssss", readings=_EITHER),
    Design("mobilenetv1", r"mobilenetv1_\d+h?", "D3 D3 D3 D3 D3", "12222", "6", separable=True),
    Design("mobilenetv2", r"mobilenetv2_\d+d?", "D3 I3 I3 I3 I3 I3 I3", "1222121", "6"),
    Design("mnasnet", r"mnasnet_\d+", "D3 I3 I5 I5 I3 I5 I3", "1222121", "r", no_shortcuts=(0,)),
    Design("mnasnet", r"semnasnet_\d+", "D3 I3 I5g I3 I3g I5g I3", "1222121", "r", no_shortcuts=(0,)),
    Design("mnasnet", "mnasnet_small", "D3 I3 I3 I5g I3g I5g I3", "1222121", "r"),
    Design("spnasnet", r"spnasnet_\d+", "D3 I3 I5 I5 I5 I5 I3", "1222121", "r", no_shortcuts=(0,)),
    Design("fbnetc", r"fbnetc_\d+", "I3 I3 I5 I5 I5 I5 I3", "1222121", "r"),
    Design(
        "mobilenet_edgetpu",
        r"mobilenet_edgetpu_\d+",
        "C1 F3 F3 I3 I3 I5 I3",
        "1222121",
        "r",
        no_shortcuts=(0,),
        no_shortcut="blocks.4.0",
    ),
    Design(
        "mobilenet_edgetpu",
        "mobilenet_edgetpu_v2_(xs|[sml])",
        "C1 F3 F3 F3 I3 I3 I3",
        "1222121",
        "r",
        no_shortcuts=(0,),
    ),
    Design(
        "mobilenetv3",
        _V3_LARGE,
        r"D3 (I3 I5g I3 I3g I5g|I5g? I5g? I5g? I\dg? I5g) C1",
        "1222121",
        "h",
        "rrrhhhh",
        readings=_EITHER,
        no_shortcuts=(6,),
        relu_in_gates=True,
    ),
    Design(
        "mobilenetv3",
        _V3_SMALL,
        "D3g I3 I5g I5g I5g C1",
        "222121",
        "h",
        "rrhhhh",
        readings=_EITHER,
        no_shortcuts=(5,),
        relu_in_gates=True,
    ),
    Design(
        "mobilenetv3",
        "mobilenetv3_rw",
        "D3 I3 I5g I3 I3g I5g C1 unbiased",
        "1222121",
        "h",
        "rrrhhhh",
        no_shortcuts=(0, 6),
        eps=1e-3,
    ),
    Design(
        "mobilenetv3",
        r"mobilenetv3_large_minimal_\d+",
        "D3( I3){5} C1",
        "1222121",
        "r",
        readings=(TENSORFLOW,),
        no_shortcuts=(6,),
    ),
    Design(
        "mobilenetv3",
        r"mobilenetv3_small_minimal_\d+",
        "D3( I3){4} C1",
        "222121",
        "r",
        readings=(TENSORFLOW,),
        no_shortcuts=(5,),
    ),
    Design("fbnetv3", "fbnetv3_[bdg]", r"D3 I\d I5g I\d I\dg I\dg C1 unbiased", "1222121", "h", no_shortcuts=(6,)),
    Design("lcnet", r"lcnet_\d+", "D3 D3 D3 D3 D5 D5g", "122212", "h", separable=True, relu_in_gates=True),
    Design(
        "mobilenetv4",
        r"mobilenetv4_conv_small(_\d+)?",
        r"C3 C3 U\d U\d C1( unbiased)?",
        "22221",
        "r",
        no_shortcuts=(0, 1, 4),
    ),
    Design(
        "mobilenetv4",
        "mobilenetv4_conv(_aa|_blur)?_(medium|large)",
        r"F3 U\d U\d U\d C1( unbiased)?",
        "22221",
        "r",
        readings=("plain", "avg-pool", "blur-pool"),
        no_shortcuts=(4,),
    ),
)


def design_for(stages: str) -> Design:
    for design in DESIGNS:
        if re.fullmatch(design.stages, stages):
            return design
    raise ModelError(
        f"its stages are those of no known MobileNet or EfficientNet, so its strides are unknown. {SUPPORTED}"
    )
