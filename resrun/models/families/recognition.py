"""Which network a checkpoint holds, told from its tensors' names and shapes."""

import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import NamedTuple

from resrun.errors import ModelError
from resrun.models.families.builder import Shapes, shape_of
from resrun.models.families.family import SUPPORTED, Family, Naming, Recognised
from resrun.models.families.heads import (
    AVERAGED,
    MOMENTUM_COPY,
    THROUGH_ONNX,
    find_classifier,
    is_detector,
    unexplained,
)
from resrun.models.families.resnet import has_small_stem
from resrun.models.families.table import FAMILIES
from resrun.models.families.variant import GROUP_NORM, PLAIN, Variant, in_words, kind_of
from resrun.system.text import some_of

# These only make a refusal readable. Any tensor in the body that the network does not use refuses a checkpoint.
_FOREIGN_LAYERS = {
    "transformer layers": r"cls_token|pos_embed|position_embeddings|(^|\.)(attn|attention|self_attn|attnpool)\.(?!\d)",
    "squeeze-and-excitation of another form": r"\.(se|se_module|eca)\.(fc\.|conv_(?!red|exp))|\.eca\.conv",
    "blur pooling with stored filters": r"\.filt$",
    "conditional convolutions": r"\.routing_fn\.",
    "space-to-depth convolutions": r"\.conv_s2d\.",
    "EvoNorm": r"(norm|bn)\d?\.v$",
    "filter response normalisation": r"norm\d?\.tau$",
    "BiT under transformers' names, where timm's are needed": r"^bit\.encoder\.",
    "quantized layers": r"zero_point$|_packed_params",
    "pruning masks, which torch.nn.utils.prune.remove takes out": r"\.weight_mask$",
}


class Hints(NamedTuple):
    """Evidence of the variant, apart from the tensors."""

    variant: Variant | None = None  # from the user, or else from a config
    names: tuple[tuple[str, str], ...] = ()  # (source, text) pairs that may name the architecture
    settings: Variant = PLAIN  # what its script's settings add to that architecture


class _Body(NamedTuple):
    family: Family
    naming: Naming
    prefix: str
    names: Mapping[str, str]  # the graph's name for each tensor -> the checkpoint's


def recognise(stored: Shapes, hints: Hints) -> tuple[str, Recognised]:
    """The name and the network that a checkpoint's tensors imply."""
    bodies = _bodies(stored)
    family, naming, start, names = _trained(bodies, stored)
    shapes, inside = {name: stored[source] for name, source in names.items()}, set(names.values())
    _refuse_foreign_layers(inside)
    possible = re.compile(naming.builder(shapes, PLAIN).architectures, re.IGNORECASE)  # a name may be a teacher's
    fitting = ((source, possible.search(text)) for source, text in hints.names)
    hints = hints._replace(names=tuple((source, at.string[at.start() :]) for source, at in fitting if at))
    variant, is_named, choices = _variant(family, shapes, hints)
    net = naming.body(shapes, variant)
    steps = zip(*(name.split(".") for name in inside), strict=False)
    prefix = "".join(f"{step[0]}." for step in takewhile(lambda step: len(set(step)) == 1, steps))
    # A layer may be called "ema" too, so only a whole second network counts as an average of the weights.
    averages = {_average_of(body.prefix) for body in bodies} - {"", _average_of(start)}
    others = {name: shape for name, shape in stored.items() if name not in inside and _average_of(name) not in averages}
    if is_detector(others):
        classifier, remark = None, "it is a detector's backbone"
    else:
        _refuse_unexplained(unexplained(others, prefix + naming.classifier, net.channels["x"]), prefix)
        classifier, remark = find_classifier(others, prefix, naming.classifier, net.channels[net.nodes[-1].output])
    head = {name.rpartition(".")[2]: name for name in others if name.rpartition(".")[0] == classifier}
    classes = shape_of(stored, head["weight"], 2)[0] if head else 0
    graph = naming.finished(net, classes, "bias" in head)
    if unused := {name for name in shapes.keys() - graph.parameters.keys() if not name.endswith("batches_tracked")}:
        _refuse_unexplained([names[name] for name in unused], "")
    names = {**names, **{f"{naming.classifier}.{role}": name for role, name in head.items()}}
    choices += [remark] if head and remark else []
    if has_small_stem(shapes):
        pool = "a max pool" if "max-pool" in variant else "no max pool. --variant max-pool adds one"
        choices.append(f"its 3x3 stem is CIFAR's, with stride 1 and {pool}.")
    name = next((model.name for model in family.models if model.spec.graph(classes) == graph), net.kind or family.name)
    found = Recognised(
        graph, classes, names, net.channels["x"], net.geometry, "" if classes else remark, tuple(choices)
    )
    readings = net.readings if len(net.readings) > 1 and hints.variant is None else ()
    return name, found._replace(
        family=family.name, architectures=net.architectures, readings=readings, named=variant if is_named else None
    )


def _bodies(stored: Shapes) -> list[_Body]:
    by_stem = {}
    for family in FAMILIES:
        for naming in family.namings:
            for prefix, names in naming.bodies(stored).items():
                stem = next(filter(None, (names.get(f"{stem}.weight") for stem in naming.stems)))
                by_stem[stem] = _Body(family, naming, prefix, names)
    return list(by_stem.values())


def _trained(bodies: list[_Body], stored: Shapes) -> _Body:
    if not bodies:
        _refuse_foreign_layers(stored)
        raise ModelError(
            f"it has no known network under torchvision's, timm's or transformers' names: "
            f"it holds {some_of(stored) or 'no tensors'}. {SUPPORTED}, "
            "or build it with resrun.nn and call load_state_dict"
        )
    trained = [body for body in bodies if not (AVERAGED.search(body.prefix) or MOMENTUM_COPY.search(body.prefix))]
    if len(trained := trained or bodies) > 1:
        prefixes = [body.prefix for body in trained]
        part = next(filter(None, prefixes), "")[:-1]
        raise ModelError(
            f"it has several networks, under {some_of([each or 'no prefix' for each in prefixes])}. "
            f"To use one alone, add #{part} to a file's name. To run all, {THROUGH_ONNX}"
        )
    return trained[0]


def _variant(family: Family, shapes: Shapes, hints: Hints) -> tuple[Variant, bool, list[str]]:
    """The network's variant, whether a name gave it, and log lines that say how it was chosen."""
    variant, said, choices = hints.variant, [], ", ".join(("plain", *family.words))
    source = ""
    if variant is None:
        named = ((source, family.variant_within(name)) for source, name in hints.names)
        source, variant = next((each for each in named if each[1] is not None), ("its tensors", family.guess(shapes)))
        variant = (variant or PLAIN) | {word for word in hints.settings if kind_of(word) in family.words}
        if variant:
            source = f"{source} and its settings" if variant & hints.settings else source
            said.append(f"by {source}, it is the variant {in_words(variant)}. --variant takes {choices}.")
        elif family.words and family.activation:
            said.append(f"it is taken to have the usual activation, strides and pools. --variant takes {choices}.")
    kinds = set(map(kind_of, variant))
    if lacking := kinds - set(family.words):
        raise ModelError(
            f"it is of the {family.name} family, which has no variant {in_words(lacking)}. --variant takes {choices}"
        )
    has_statistics = any(name.endswith(".running_mean") for name in shapes)
    norm = next((name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 1), None)
    if not kinds.isdisjoint(("bit", *GROUP_NORM)):
        if has_statistics:
            raise ModelError(f"it has BatchNorm, so it is not the variant {in_words(variant)}. Try --variant plain")
    elif norm and not (has_statistics or family.has_layer_norm):
        advice = "If it is GroupNorm, say how many groups, as in --variant groups=32"
        raise ModelError(
            f"it has GroupNorm or another norm without running statistics ({norm}). "
            + (advice if GROUP_NORM[0] in family.words else f"To run it, {THROUGH_ONNX}")
        )
    return variant, source not in ("", "its tensors"), said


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
            f"it has a network under the prefix {prefix!r}, but also {some_of(names)}, which may change the result. "
            f"To run it whole, {THROUGH_ONNX}. To use that network alone, add #{prefix[:-1]} to a file's name"
        )
    _refuse_foreign_layers(names)
    raise ModelError(
        f"it has tensors that no layer uses: {some_of(names)}. If they change the result, {THROUGH_ONNX}. "
        "If not, delete them from the state dict"
    )
