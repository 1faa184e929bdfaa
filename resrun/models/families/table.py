"""The families, and the models that they know by name."""

import difflib
import re

from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import Dense
from resrun.models.families.convnext import CONVNEXT
from resrun.models.families.efficientnet import EFFICIENTNET
from resrun.models.families.family import NamedModel
from resrun.models.families.regnet import REGNET
from resrun.models.families.res2net import RES2NET
from resrun.models.families.resnest import RESNEST
from resrun.models.families.resnet import RESNET
from resrun.models.families.resnetv2 import RESNETV2
from resrun.models.families.senet import SENET

# If two fit a checkpoint, the later one wins.
FAMILIES = RESNET, SENET, RES2NET, RESNEST, RESNETV2, REGNET, CONVNEXT, EFFICIENTNET
MODELS = {model.name: model for family in FAMILIES for model in family.models}
DEFAULT_MODEL = "resnet50"
TEACHER_MODEL = "convnext_tiny"
AUDIT_MODEL = "convnext_tiny"  # its features find the most wrong labels

_NAMINGS = [naming for family in FAMILIES for naming in family.namings]
_STAGES = {re.compile(rf"{naming.stage}(\.|$)"): naming.first_stage for naming in _NAMINGS if naming.stage}


def stage_of(layer: str) -> int:
    """The stage of the layer with this name, from 1 to 4, or 0 for a layer outside the stages."""
    return next((int(found[1]) - first + 1 for start, first in _STAGES.items() if (found := start.match(layer))), 0)


def classifier_for(body: Graph) -> tuple[str, Dense]:
    """The name and op for a new classifier on this body, as the body's own library would have them."""
    own = (naming for naming in reversed(_NAMINGS) if f"{naming.telltale}.weight" in body.parameters)
    return next(((naming.classifier, naming.dense) for naming in own), ("fc", Dense()))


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
    architecture = name.partition(".")[0]
    if architecture not in MODELS and any(family.variant_named(architecture) is not None for family in FAMILIES):
        hub_id = f"timm/{name}{'.TAG' * ('.' not in name)}"
        advice += f" For timm's other weights, give their Hugging Face id, {hub_id}, in full."
    raise ModelError(f"no model is named {name!r}. {advice}")
