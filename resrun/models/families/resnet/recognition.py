"""Which ResNet a checkpoint holds, told from its tensors' names and shapes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count, takewhile

from resrun.errors import ModelError
from resrun.graph.ops import Shape
from resrun.models.families.family import SUPPORTED, Recognised
from resrun.models.families.resnet.layers import EXPANSION, ResNetSpec
from resrun.system.text import some_of

_FIRST_BLOCK = "layer1.0.conv1.weight"
_DEEP_STEM = "conv1.0.weight", "conv1.3.weight", "conv1.6.weight"

# These only make a refusal readable. Any tensor that the network does not use refuses a checkpoint.
_FOREIGN_LAYERS = {
    "transformer layers": r"cls_token|pos_embed|position_embeddings|(^|\.)(attn|attention|self_attn|attnpool)\.",
    "efficient channel attention (ECA)": r"\.(se|eca)\.conv\.weight$",
    "squeeze-and-excitation (SE)": r"\.(se|se_module)\.(fc|conv_)",
    "split attention (ResNeSt)": r"\.conv2\.fc1\.",
    "blur pooling": r"\.filt$",
    "pre-activation blocks (ResNet v2)": r"^stages\.\d+\.blocks\.\d+\.norm1\.|^bit\.encoder\.",
    "quantized layers": r"zero_point$|_packed_params",
}


def recognise(shapes: Mapping[str, Shape]) -> Recognised | None:
    stored_names = torchvision_names(shapes)
    found = infer_resnet({name: shapes[stored] for name, stored in stored_names.items()})
    return found and Recognised(*found, stored_names)


def torchvision_names(stored: Collection[str]) -> dict[str, str]:
    """torchvision's name -> the stored name, which may be transformers' or have a prefix that all the others share."""
    prefix = next(iter(_prefixes(stored)), "")
    if not all(name.startswith(prefix) for name in stored):
        prefix = ""
    names = {_from_transformers(name.removeprefix(prefix)): name for name in stored}
    if len(names) < len(stored):
        raise ModelError(f"it has a tensor under two names: {some_of(set(stored) - set(names.values()))}")
    return names


def _prefixes(names: Collection[str]) -> list[str]:
    """Each prefix, such as "backbone.", that a ResNet is under."""
    return [name.removesuffix(_FIRST_BLOCK) for name in names if name.endswith(f".{_FIRST_BLOCK}")]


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


def infer_resnet(shapes: Mapping[str, Shape]) -> tuple[ResNetSpec, int] | None:
    """The spec and the number of classes that a few tensors imply. `Weights` then holds all the others to them."""
    if foreign := _foreign_layers(shapes):
        raise ModelError(f"it has {' and '.join(foreign)}. {SUPPORTED}")
    if _FIRST_BLOCK not in shapes and (prefixes := _prefixes(shapes)):
        others = [name for name in shapes if not name.startswith(prefixes[0])]
        raise ModelError(
            f"it has a ResNet under the prefix {prefixes[0]!r}, but also {some_of(others)}. "
            f"If the ResNet is the whole classifier, add #{prefixes[0][:-1]} to a file's name"
        )
    if _FIRST_BLOCK not in shapes or not shapes.keys() & {"conv1.weight", _DEEP_STEM[0]}:
        return None
    if "fc.weight" not in shapes:
        raise ModelError(f"it has no classifier (fc.weight). {SUPPORTED}")
    stem = _stem_widths(shapes)
    classes, _ = _shape(shapes, "fc.weight", 2)
    depths = tuple(takewhile(bool, (_depth(shapes, stage) for stage in count(1))))
    if "layer1.0.conv3.weight" in shapes:
        inner, per_group, _, _ = _shape(shapes, "layer1.0.conv2.weight", 4)
        width = max(1, _shape(shapes, "layer1.0.conv3.weight", 4)[0] // EXPANSION)
        spec = ResNetSpec("bottleneck", depths, max(1, inner // per_group), per_group, width)
    else:
        spec = ResNetSpec("basic", depths, stem_width=_shape(shapes, _FIRST_BLOCK, 4)[0])
    pooled = any(name.endswith(".downsample.2.weight") for name in shapes)
    if len(stem) == 1:
        return replace(spec, stem_width=stem[0], pooled_shortcuts=pooled), classes
    return replace(spec, deep_stem=stem, pooled_shortcuts=pooled), classes


def _stem_widths(shapes: Mapping[str, Shape]) -> tuple[int, ...]:
    """The filters of each convolution in the stem."""
    names, kernel = (("conv1.weight",), 7) if "conv1.weight" in shapes else (_DEEP_STEM, 3)
    _, channels, height, width = _shape(shapes, names[0], 4)
    if (channels, height, width) != (3, kernel, kernel):
        raise ModelError(
            f"its stem has {height}x{width} filters over {channels} channel(s), not {kernel}x{kernel} over RGB. "
            f"{SUPPORTED}"
        )
    return tuple(_shape(shapes, name, 4)[0] for name in names)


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
