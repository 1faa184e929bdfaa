"""Which ResNet a checkpoint holds, told from its tensors' names and shapes."""

import re
from collections.abc import Collection, Mapping
from itertools import count, takewhile

from resrun.errors import ModelError
from resrun.graph.ops import Shape
from resrun.models.families.family import SUPPORTED, Recognised
from resrun.models.families.heads import AVERAGED, MOMENTUM_COPY, THROUGH_ONNX, ending_of, unexplained
from resrun.models.families.resnet.layers import body_of, features_of, has_small_stem, shape_of, with_classifier
from resrun.system.text import some_of

SMALL_IMAGE = 32

# A body starts with its first block. In nn.Sequential(*resnet.children()) that is number 4, or 3 with no max pool.
_FIRST_BLOCK = re.compile(r"(.*\.|)(layer1|3|4)\.0\.conv1\.weight")
_IN_THE_BODY = re.compile(r"(conv1|bn1|relu|act1|maxpool|layer\d+)\.")
_TRANSFORMERS_LAYER = re.compile(
    r"(.*?)(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
    r"\.(convolution|normalization)\.(\w+)"
)

# These only make a refusal readable. Any tensor in the body that the network does not use refuses a checkpoint.
_FOREIGN_LAYERS = {
    "transformer layers": r"cls_token|pos_embed|position_embeddings|(^|\.)(attn|attention|self_attn|attnpool)\.",
    "efficient channel attention (ECA)": r"\.(se|eca)\.conv\.weight$",
    "squeeze-and-excitation (SE)": r"\.(se|se_module)\.(fc|conv_)",
    "split attention (ResNeSt)": r"\.conv2\.fc1\.",
    "blur pooling": r"\.filt$",
    "pre-activation blocks (ResNet v2)": r"^stages\.\d+\.blocks\.\d+\.norm1\.|^bit\.encoder\.",
    "quantized layers": r"zero_point$|_packed_params",
    "pruning masks, which torch.nn.utils.prune.remove takes out": r"\.weight_mask$",
}


def recognise(stored: Mapping[str, Shape]) -> Recognised | None:
    renamed = torchvision_names(stored)
    names = _body_names(renamed, stored)
    shapes = {name: stored[source] for name, source in names.items()}
    _refuse_foreign_layers(names.values() or stored)
    if not names:
        return None
    if "bn1.weight" in shapes and not any(name.endswith(".running_mean") for name in shapes):
        raise ModelError(f"it has GroupNorm or another norm without running statistics (bn1.weight). {SUPPORTED}")
    graph, inside = body_of(shapes), set(names.values())
    channels = graph.parameters[graph.nodes[0].inputs["weight"]][1]
    steps = zip(*(name.split(".") for name in inside), strict=False)
    prefix = "".join(f"{step[0]}." for step in takewhile(lambda step: len(set(step)) == 1, steps))
    # A layer may be called "ema" too, so only a whole second ResNet counts as an average of the weights.
    averages = {_average_of(name) for name in filter(_FIRST_BLOCK.fullmatch, renamed)} - {"", _average_of(prefix)}
    others = {name: shape for name, shape in stored.items() if name not in inside and _average_of(name) not in averages}
    _refuse_unexplained(unexplained(others, f"{prefix}fc", channels), prefix)
    classifier, remark = ending_of(others, f"{prefix}fc", features_of(graph))
    classes, assumed = 0, [remark] if classifier is not None and remark else []
    if classifier is not None:
        head = {f"fc.{name.rpartition('.')[2]}": name for name in others if name.rpartition(".")[0] == classifier}
        classes = shape_of(stored, head["fc.weight"], 2)[0]
        graph, names = with_classifier(graph, classes, "fc.bias" in head), names | head
    if is_small := has_small_stem(shapes):
        assumed.append(
            f"its 3x3 stem is taken for CIFAR's, with stride 1 and no max pool, and for images of {SMALL_IMAGE} pixels "
            f"unless --image-size says otherwise. If the stem differs, {THROUGH_ONNX}."
        )
    refusal = "" if classes else remark
    return Recognised(graph, classes, names, channels, SMALL_IMAGE if is_small else None, refusal, tuple(assumed))


def torchvision_names(stored: Collection[str]) -> dict[str, str]:
    """torchvision's name, after any prefix -> the stored name, which may be transformers' or pytorch-cifar's."""
    names = {re.sub(r"(\.\d+)\.shortcut(\.\d\.\w+)$", r"\1.downsample\2", _from_transformers(n)): n for n in stored}
    if len(names) < len(stored):
        raise ModelError(f"it has a tensor under two names: {some_of(set(stored) - set(names.values()))}")
    return names


def _from_transformers(name: str) -> str:
    if not (found := _TRANSFORMERS_LAYER.fullmatch(name)):
        return name
    prefix, stage, block, layer, kind, tensor = found.groups()
    module, position = ("conv", 0) if kind == "convolution" else ("bn", 1)
    if stage is None:
        return f"{prefix}{module}1.{tensor}"
    inside = f"downsample.{position}" if layer is None else f"{module}{int(layer) + 1}"
    return f"{prefix}layer{int(stage) + 1}.{block}.{inside}.{tensor}"


def _body_names(names: Mapping[str, str], stored: Mapping[str, Shape]) -> dict[str, str]:
    """The stem's and the stages' tensors by their plain names. Empty if there is no ResNet."""
    starts: dict[str, str] = {}
    for found in filter(None, map(_FIRST_BLOCK.fullmatch, names)):
        prefix, first = found.groups()
        stem = f"{prefix}conv1" if first == "layer1" else f"{prefix}0"
        weight = names.get(f"{stem}.weight") or names.get(f"{stem}.0.weight")
        if weight and (first != "3" or stored[weight][2:] == (3, 3)):
            starts[prefix] = min(first, starts.get(prefix, first))
    trained = [each for each in starts if not (AVERAGED.search(each) or MOMENTUM_COPY.search(each))] or list(starts)
    if not trained:
        return {}
    if len(trained) > 1:
        raise ModelError(
            f"it has several ResNets, under {some_of([each or 'no prefix' for each in trained])}. "
            f"To use one alone, add #{next(filter(None, trained))[:-1]} to a file's name. To run all, {THROUGH_ONNX}"
        )
    prefix, numbered = trained[0], {}
    if (first := starts[prefix]) != "layer1":
        stages = takewhile(lambda number: f"{prefix}{number}.0.conv1.weight" in names, count(int(first)))
        numbered = {"0": "conv1", "1": "bn1"} | {str(n): f"layer{stage}" for stage, n in enumerate(stages, 1)}
    parts = ((name.removeprefix(prefix).partition("."), names[name]) for name in names if name.startswith(prefix))
    plain = {f"{numbered.get(module, module)}.{rest}": source for (module, _, rest), source in parts}
    return {name: source for name, source in plain.items() if _IN_THE_BODY.match(name)}


def _average_of(name: str) -> str:
    """The start of the name, up to a word such as "ema"."""
    return name[: found.end()] if (found := AVERAGED.search(name)) else ""


def _refuse_foreign_layers(names: Collection[str]) -> None:
    shown = {kind: next(filter(re.compile(pattern).search, names), None) for kind, pattern in _FOREIGN_LAYERS.items()}
    if found := [f"{kind} ({name})" for kind, name in shown.items() if name]:
        raise ModelError(f"it has {' and '.join(found)}. {SUPPORTED}")


def _refuse_unexplained(names: Collection[str], prefix: str) -> None:
    if not names:
        return
    if prefix and not any(name.startswith(prefix) for name in names):
        raise ModelError(
            f"it has a ResNet under the prefix {prefix!r}, but also {some_of(names)}, which may change the result. "
            f"To run it whole, {THROUGH_ONNX}. To use the ResNet alone, add #{prefix[:-1]} to a file's name"
        )
    _refuse_foreign_layers(names)
    raise ModelError(
        f"it has tensors that no layer uses: {some_of(names)}. If they change the result, {THROUGH_ONNX}. "
        "If not, delete them from the state dict"
    )
