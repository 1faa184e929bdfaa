"""Which ResNet a checkpoint holds, told from its tensors' names and shapes."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import count, takewhile

from resrun.errors import ModelError
from resrun.graph.ops import Shape
from resrun.models.resnet import ResNetSpec
from resrun.models.weights import some_of

SUPPORTED = "resrun runs plain ResNet, Wide ResNet and ResNeXt classifiers"

# These only make a refusal readable. Any tensor that the network does not use refuses a checkpoint.
_FOREIGN_LAYERS = {
    "transformer layers": r"cls_token|pos_embed|position_embeddings|(^|\.)(attn|attention|self_attn|attnpool)\.",
    "efficient channel attention (ECA)": r"\.(se|eca)\.conv\.weight$",
    "squeeze-and-excitation (SE)": r"\.(se|se_module)\.(fc|conv_)",
    "split attention (ResNeSt)": r"\.conv2\.fc1\.",
    "a deep stem": r"^conv1\.\d+\.weight$",
    "average pooling in its shortcuts": r"\.downsample\.2\.weight$",
    "blur pooling": r"\.filt$",
    "pre-activation blocks (ResNet v2)": r"^stages\.\d+\.blocks\.\d+\.norm1\.|^bit\.encoder\.",
    "quantized layers": r"zero_point$|_packed_params",
}


def torchvision_names(stored: Iterable[str]) -> dict[str, str]:
    """torchvision's name -> the stored name, which may be transformers'."""
    return {_from_transformers(name): name for name in stored}


def _from_transformers(name: str) -> str:
    if found := re.fullmatch(r"classifier\.1\.(weight|bias)", name):
        return f"fc.{found[1]}"
    found = re.fullmatch(
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
        r"\.(convolution|normalization)\.(\w+)",
        name,
    )
    if not found:
        return name
    stage, block, layer, kind, tensor = found.groups()
    module, position = ("conv", 0) if kind == "convolution" else ("bn", 1)
    if stage is None:
        return f"{module}1.{tensor}"
    inside = f"downsample.{position}" if layer is None else f"{module}{int(layer) + 1}"
    return f"layer{int(stage) + 1}.{block}.{inside}.{tensor}"


def infer_resnet(shapes: Mapping[str, Shape]) -> tuple[ResNetSpec, int]:
    """The spec and the number of classes that a few tensors imply. `Weights` then holds all the others to them."""
    if foreign := _foreign_layers(shapes):
        raise ModelError(f"it has {' and '.join(foreign)}. {SUPPORTED}")
    if "conv1.weight" not in shapes or "layer1.0.conv1.weight" not in shapes:
        raise ModelError(
            f"it has no ResNet under torchvision's, timm's or transformers' names: "
            f"it holds {some_of(shapes) or 'no tensors'}. {SUPPORTED}"
        )
    if "fc.weight" not in shapes:
        raise ModelError(f"it has no classifier (fc.weight). {SUPPORTED}")
    stem_width, *stem = _shape(shapes, "conv1.weight", 4)
    if stem != [3, 7, 7]:
        raise ModelError(
            f"its stem has {stem[1]}x{stem[2]} filters over {stem[0]} channel(s), not 7x7 over RGB. {SUPPORTED}"
        )
    classes, _ = _shape(shapes, "fc.weight", 2)
    depths = tuple(takewhile(bool, (_depth(shapes, stage) for stage in count(1))))
    if "layer1.0.conv3.weight" not in shapes:
        return ResNetSpec("basic", depths, stem_width=stem_width), classes
    inner, per_group, _, _ = _shape(shapes, "layer1.0.conv2.weight", 4)
    return ResNetSpec("bottleneck", depths, max(1, inner // per_group), per_group, stem_width), classes


def _foreign_layers(shapes: Mapping[str, Shape]) -> list[str]:
    """Each kind of layer that we do not run, with a tensor that shows it."""
    found = []
    for kind, pattern in _FOREIGN_LAYERS.items():
        if name := next(filter(re.compile(pattern).search, shapes), None):
            found.append(f"{kind} ({name})")
    if "bn1.weight" in shapes and not any(name.endswith(".running_mean") for name in shapes):
        found.append("GroupNorm or another norm without running statistics (bn1.weight)")
    return found


def _depth(names: Collection[str], stage: int) -> int:
    return next(block for block in count() if f"layer{stage}.{block}.conv1.weight" not in names)


def _shape(shapes: Mapping[str, Shape], name: str, axes: int) -> Shape:
    if name not in shapes:
        raise ModelError(f"it lacks {name}")
    if len(shapes[name]) != axes or 0 in shapes[name]:
        raise ModelError(f"{name} has shape {shapes[name]}, where the network needs {axes} sizes above 0")
    return shapes[name]
