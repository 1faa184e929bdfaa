"""What each job is asked to do: its own options, and the groups of `options` that it shares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from resrun.errors import UsageError
from resrun.jobs.options import (
    Augment,
    Decoding,
    Destination,
    FileOption,
    Inputs,
    LabelledInputs,
    ModelChoice,
    Overwrite,
    RecipeChoices,
    Rejection,
    Resources,
    Resume,
    Seed,
    StepChoices,
    Teaching,
    glow,
    recipe,
    resource,
    validation,
)
from resrun.models.families.table import AUDIT_MODEL

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]*\.?[0-9]+) ?(s|m|min|h|d)", text.strip().lower())):
        raise UsageError(f"--time-limit takes a number and a unit, as in 90s, 20m or 2h; not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


TimeLimit = Annotated[Any, Option(metavar="TIME", parser=_seconds, help="Stop after this long, as in 90s, 20m or 2h.")]


@dataclass(frozen=True)
class GlowFlags:
    max_images: Annotated[int | None, glow(min=1, help="Stop after this many. Default: all.")] = None
    num_devices: Annotated[int | None, glow(min=1, help="The most images in flight on workers.")] = None
    trace_path: Annotated[Path | None, glow(metavar="FILE", readable=False, help="Write a Chrome trace.")] = None
    auto_instrument: Annotated[
        bool | None, glow("--auto-instrument/--no-auto-instrument", help="Trace each layer too.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class Classify:
    inputs: Inputs
    model: ModelChoice
    topk: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 1
    rejection: Rejection
    sort_into: Annotated[
        Path | None, FileOption(metavar="DIR", help="Copy each image into a folder here, named for its class.")
    ] = None
    format: Annotated[
        Literal["table", "glow", "csv", "jsonl"] | None,
        Option(help="table, csv, jsonl or glow. Default: by the suffix of --output."),
    ] = None
    destination: Destination
    append: Annotated[bool, Option("--append", help="Add to --output only the images that it lacks.")] = False
    decoding: Decoding
    resources: Resources
    glow: GlowFlags


@dataclass(frozen=True, kw_only=True)
class Embed:
    inputs: Inputs
    model: ModelChoice
    output: Annotated[Path, FileOption(help="NAME.npy; the paths go to NAME.paths.txt.")] = Path("embeddings.npy")
    overwrite: Overwrite = False
    resume: Resume = False
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    inputs: LabelledInputs
    model: ModelChoice
    format: Annotated[
        Literal["table", "json", "csv"] | None, Option(help="table, json or csv. Default: by the suffix of --output.")
    ] = None
    predictions: Annotated[
        Path | None, FileOption(metavar="FILE.csv", help="Also write each image's label and prediction.")
    ] = None
    include_trained: Annotated[
        bool, Option("--include-trained", help="Also score images that the model was trained on.")
    ] = False
    against: Annotated[
        str | None, Option(metavar="MODEL", help="An earlier model. Show which of its answers were fixed or broken.")
    ] = None
    destination: Destination
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True)
class StartingModel(ModelChoice):
    # None, and not the default's name, so that a resumed run can tell that no model was named.
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The model to start from. Default: resnet50.")
    ] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class ModelDestination(Destination):
    output: Annotated[Path | None, FileOption(help="Default: model.safetensors, then model-2.safetensors...")] = None


@dataclass(frozen=True, kw_only=True)
class Train:
    inputs: LabelledInputs
    model: StartingModel
    val: Annotated[str | None, validation(metavar="DATA", help="Images to score on. Default: a held-out share.")] = None
    add_classes: Annotated[bool, recipe("--add-classes", help="Keep the model's classes, and add DATA's new ones.")] = (
        False
    )
    replace_classes: Annotated[bool, recipe("--replace-classes", help="Drop the model's classes that DATA lacks.")] = (
        False
    )
    recipe: RecipeChoices
    teaching: Teaching
    time_limit: TimeLimit = None
    destination: ModelDestination
    resources: Resources


@dataclass(frozen=True)
class FastDestination(Destination):
    output: Annotated[Path | None, FileOption(help="The faster model.")] = Path("fast.safetensors")


@dataclass(frozen=True, kw_only=True)
class Optimize:
    inputs: LabelledInputs
    model: ModelChoice
    max_loss: Annotated[
        float, Option(metavar="POINTS", help="The points of top-1 (or multi-label F1) that may be lost.")
    ] = 1
    teaching: Teaching
    val: Annotated[
        str | None, validation(metavar="DATA", help="Images to compare on. Default: those that the model held out.")
    ] = None
    val_split: Annotated[
        float | None, validation(help="The share of DATA to compare on, if the model saw none of it. Default: 0.2.")
    ] = None
    augment: Augment = None
    seed: Seed = None
    time_limit: TimeLimit = None
    destination: FastDestination
    resources: Resources


@dataclass(frozen=True)
class AuditModel(ModelChoice):
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A pretrained model, whose features are compared.")
    ] = AUDIT_MODEL


@dataclass(frozen=True, kw_only=True)
class Audit:
    inputs: LabelledInputs
    val: Annotated[str | None, Option(metavar="DATA", help="Validation images, to look for in DATA.")] = None
    model: AuditModel
    destination: Destination
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class Serve:
    model: ModelChoice
    name: Annotated[str | None, Option(help="The model's name in /v2/models/NAME. Default: from --model.")] = None
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site that may call the server, or a proxy's URL. Repeatable.")
    ] = None
    no_key: Annotated[bool, Option("--no-key", help="Listen beyond loopback without RESRUN_API_KEY.")] = False
    rejection: Rejection
    max_body: Annotated[str | None, resource(metavar="SIZE", help="The largest request. Default: up to 64MB.")] = None
    max_queue: Annotated[
        int | None, resource(min=1, help="Images in flight before 503. Default: 128, or 8 for each thread.")
    ] = None
    body_timeout: Annotated[
        float, resource(min=0.1, max=3600, metavar="SECONDS", help="The time that a client has to send a request.")
    ] = 30
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class PlanMemory:
    model: ModelChoice
    train: Annotated[bool, Option("--train", help="Plan training, not classifying.")] = False
    images: Annotated[int, Option(min=1, help="How many images the run has.")] = 1000
    classes: Annotated[int | None, Option(min=1, max=10**6, help="Of the new head. Default: the model's.")] = None
    format: Annotated[Literal["table", "json"], Option(help="table, or json with sizes in bytes.")] = "table"
    step: StepChoices
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class Export:
    model: ModelChoice
    output: Annotated[Path, FileOption(help="Its suffix gives the format: .onnx or .safetensors.")]
    standalone: Annotated[
        bool, Option("--standalone", help="ONNX that takes uint8 pixels, and gives probabilities.")
    ] = False
    min_probability: Annotated[
        float | None, Option(metavar="P", help="Store this in the model, as every consumer's default. 0 removes it.")
    ] = None
    overwrite: Overwrite = False
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class QuantizeModel:
    inputs: Inputs
    model: ModelChoice
    output: Annotated[Path, FileOption(help="The int8 model: NAME.safetensors.")]
    overwrite: Overwrite = False
    keep_float: Annotated[
        list[str] | None, Option(metavar="LAYERS", help="Layers or stages to leave in float32, as in layer1,layer2.0.")
    ] = None
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class ProfileLayers:
    paths: Annotated[list[str] | None, Argument(metavar="PATH", help="Images or folders. Default: noise.")] = None
    model: ModelChoice
    train: Annotated[bool, Option("--train", help="Time a training step, not classifying.")] = False
    rounds: Annotated[int, Option(min=1, max=10_000, help="Each time is the median of this many runs.")] = 7
    format: Annotated[Literal["table", "json"], Option(help="table, or json with seconds per batch.")] = "table"
    step: StepChoices
    resources: Resources


@dataclass(frozen=True, kw_only=True)
class Verify:
    image: Annotated[str | None, Argument(metavar="IMAGE", help="The picture to run. Default: noise.")] = None
    model: ModelChoice
    fresh: Annotated[bool, Option("--fresh", help="Use seeded random weights, and download nothing.")] = False
    resources: Resources
