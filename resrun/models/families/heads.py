"""What a checkpoint holds beside a network's body: a classifier, layers that can be left out, or neither."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from resrun.graph.ops import Shape
from resrun.models.imagenet import CLASS_COUNT
from resrun.system.text import some_of

THROUGH_ONNX = "export it as ONNX, with torch.onnx.export(net.eval(), (x,), 'net.onnx')"


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[_.])({pattern})\d*($|[_.])", re.IGNORECASE)


AVERAGED = _words("ema|swa|averaged")
MOMENTUM_COPY = _words("momentum|encoder_k|target|teacher")  # as self-supervised methods keep
_LOSS = _words("criterion|loss")
_NO_SCORES = (  # a linear layer that gives an embedding, or the classes of a margin loss
    "proj|projector|projection|predictor|prototypes|contrastive|embed|embedder|embedding|neck|bottleneck"
    "|arc|arcface|cosface|cosine|margin|metric|criterion|loss|aux|bbox|box|reg|regressor|regression"
)
_NOT_A_CLASSIFIER = _words(_NO_SCORES)
_AFTER_THE_BODY = _words(
    f"{_NO_SCORES}|fc|heads?|classifier|linear|mlp|fpn|rpn|decoder|transformer|queue|momentum|encoder_k|target|teacher"
)
_CHANGES_THE_FEATURES = re.compile(r"(^|\.)p$|pool|(^|[._])(?<!running_)(mean|std)$", re.IGNORECASE)
_ATTENTION = _words("se|se_?(block|layer|module)|cbam|eca|ca|att|attn|attention|gate")
_BOXES, _QUERIES = _words("bbox_(predictor|embed)"), _words("query_(position_embeddings|embed)")
_MOST_PICTURE_CHANNELS = 8


class FoundClassifier(NamedTuple):
    classifier: str | None  # the linear layer, by its name in the checkpoint
    remark: str  # why there is no classifier, or else what was assumed about it


def unexplained(others: Mapping[str, Shape], own: str, channels: int) -> list[str]:
    """The tensors outside the body that may affect the pooled features, and so cannot safely be ignored."""
    others = _acting(others)
    with_layers = {name.partition(".")[0] for name, shape in others.items() if len(shape) > 1}
    layers, found = _layers(others), []
    for name, shape in others.items():
        layer = layers[name.rpartition(".")[0]]
        if name.rpartition(".")[0] == own and _is_linear(layer):
            continue
        is_norm = {"weight", "bias"} <= layer.keys() and len(layer["weight"]) == 1 and layer["weight"] != (channels,)
        is_named = name.partition(".")[0] in with_layers and _AFTER_THE_BODY.search(name)
        follows = _is_linear(layer) or is_norm or is_named or name.endswith("queue_ptr")
        makes_the_input = len(shape) == 4 and shape[0] == channels and shape[1] <= _MOST_PICTURE_CHANNELS
        if not follows or makes_the_input or _CHANGES_THE_FEATURES.search(name) or _ATTENTION.search(name):
            found.append(name)
    return found


def is_detector(others: Iterable[str]) -> bool:
    """Whether the tensors are of a DETR-like detector, whose attention layers all come after the body."""
    return any(map(_BOXES.search, others)) and any(map(_QUERIES.search, others))


def find_classifier(others: Mapping[str, Shape], prefix: str, classifier: str, features: int) -> FoundClassifier:
    """Pick the classifier among the tensors outside the body. `classifier` is its usual name, after `prefix`."""
    layers, remark, own = _layers(_acting(others)), "", prefix + classifier
    if not layers:
        return FoundClassifier(None, "it is a backbone, with no head")
    shapes = {name: layer["weight"] for name, layer in layers.items() if _is_linear(layer)}
    if len(layers) == len(shapes) == 2 and shapes.get(own) == (CLASS_COUNT, features) and features != CLASS_COUNT:
        (new,) = layers.keys() - {own}
        if shapes[new][1] == features:
            del layers[own]
            remark = f"{new} is the classifier, and ImageNet's {own} beside it is unused."
    name, *more = layers
    if more or name not in shapes:
        what = f"its head has several layers ({some_of(layers)})" if more else f"{name} is not a linear layer"
        return FoundClassifier(None, f"{what}, and a checkpoint does not say what comes between them and the body")
    if _NOT_A_CLASSIFIER.search(name.removeprefix(prefix)):
        return FoundClassifier(None, f"by its name, {name} gives something other than class scores")
    if shapes[name][1] != features and name != own:
        return FoundClassifier(None, f"{name} takes {shapes[name][1]} features, where average pooling gives {features}")
    return FoundClassifier(name, remark)


def _acting(others: Mapping[str, Shape]) -> dict[str, Shape]:
    """The tensors that inference could use, which leaves out a loss's class weights."""
    layers = _layers(others)
    return {
        name: shape
        for name, shape in others.items()
        if len(shape) > 1 or not _LOSS.search(name) or _is_linear(layers[name.rpartition(".")[0]])
    }


def _layers(tensors: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    layers = defaultdict[str, dict[str, Shape]](dict)
    for name, shape in tensors.items():
        layer, _, role = name.rpartition(".")
        layers[layer][role] = shape
    return layers


def _is_linear(layer: Mapping[str, Shape]) -> bool:
    return len(layer.get("weight", ())) == 2 and layer.keys() <= {"weight", "bias"}
