"""The families, and the models that they know by name."""

import difflib
from collections.abc import Mapping

from resrun.errors import ModelError
from resrun.graph.ops import Shape
from resrun.models.families.family import SUPPORTED, NamedModel, Recognised
from resrun.models.families.resnet.names import RESNET
from resrun.system.text import some_of

FAMILIES = (RESNET,)  # tried in order. ResNet comes last, since it refuses the foreign layers that it meets
MODELS = {model.name: model for family in FAMILIES for model in family.models}
DEFAULT_MODEL = "resnet50"


def recognise_network(shapes: Mapping[str, Shape]) -> tuple[str, Recognised]:
    """The name and the network that a checkpoint's tensors imply."""
    for family in FAMILIES:
        if found := family.recognise(shapes):
            names = (model.name for model in family.models if model.spec.graph(found.classes) == found.graph)
            return next(names, family.name), found
    raise ModelError(
        f"it has no ResNet under torchvision's, timm's or transformers' names: "
        f"it holds {some_of(shapes) or 'no tensors'}. {SUPPORTED}. "
        "For another network, export it as ONNX, or build it with resrun.nn and call load_state_dict"
    )


def stage_of(layer: str) -> int:
    """From 1 to 4, or 0 for a layer that no family counts in a stage."""
    top = layer.partition(".")[0]
    return next((family.stages.index(top) + 1 for family in FAMILIES if top in family.stages), 0)


def find_entry(name: str) -> NamedModel:
    """The row for `name`, or a ModelError that suggests the nearest names."""
    if name in MODELS:
        return MODELS[name]
    if name.partition(".")[0] in MODELS:  # timm's own spelling, as in resnet50.tv2_in1k
        near = [f"timm/{name}"]
    else:
        completions = [known for known in MODELS if name and known.startswith(name.lower())]
        near = completions or difflib.get_close_matches(name.lower(), MODELS, cutoff=0.7)
    advice = f"Did you mean {' or '.join(near)}?" if near else f"The names are {', '.join(MODELS)}."
    raise ModelError(f"no model is named {name!r}. {advice}")
