"""The groups of options that several jobs share.

Each option is declared once, as a field with its type, help and default. typer makes a flag of it, and `resrun.api`
a keyword argument. Neither this module nor `requests` imports NumPy, so that `--help` is quick.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Argument, Option

from resrun.data.lists.options import ListOptions, PathColumn, Root
from resrun.errors import UsageError
from resrun.models.families.table import DEFAULT_MODEL
from resrun.system.ranks import ALONE, Ranks

T = TypeVar("T")

# The panels of --help, in order. The common options come first, in no panel.
PANELS = "Data set", "Validation", "Recipe", "Model", "Resources", "Glow"
validation, recipe, of_model, resource, glow = (partial(Option, rich_help_panel=panel) for panel in PANELS[1:])
FileOption = partial(Option, metavar="FILE", readable=False)  # the job checks the file, and has better advice

Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Resume = Annotated[bool, Option("--resume", help="Carry on the interrupted run that has this --output.")]
Augment = Annotated[
    Literal["full", "crop", "none"] | None, recipe(help="full (random crops and flips; the default), crop or none.")
]
Seed = Annotated[int | None, recipe(help="Default: 0.")]


def _class_weights(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    pair = r"\s*(.+?)\s*=\s*([0-9]*\.?[0-9]+)\s*(?:,|$)"
    if not re.fullmatch(f"(?>{pair})+", text):
        raise UsageError(f"--class-weights takes balanced, or names and numbers as in cat=2,dog=0.5; not {text!r}")
    return {name: float(weight) for name, weight in re.findall(pair, text)}


@dataclass(frozen=True)
class Resources:
    """Hosts differ, so only the backend and the precision count when the ranks compare their requests."""

    threads: Annotated[int | None, resource(min=1, help="Default: the cores that this process may use.")] = field(
        default=None, compare=False
    )
    memory: Annotated[str | None, resource(metavar="SIZE", help="A cap on peak memory, such as 2GB.")] = field(
        default=None, compare=False
    )
    precision: Annotated[
        Literal["float32", "bfloat16", "auto"] | None,
        resource(help="float32, bfloat16, or auto (the faster). Default: auto for train, audit and optimize."),
    ] = None
    cpu_memory: Annotated[int | None, glow(min=0, metavar="KIB", help="--memory, in KiB.")] = field(
        default=None, compare=False
    )
    backend: Annotated[str | None, glow(metavar="NAME", help="CPU (the default), or Interpreter (plain NumPy).")] = None
    whole_process: bool = False  # whether `memory` bounds the process, or only what the job adds to it
    ranks: Ranks = field(default=ALONE, compare=False)


@dataclass(frozen=True)
class ModelChoice:
    """A model, and what to use in place of its own preprocessing and class names."""

    model: Annotated[str, Option("--model", metavar="MODEL", help="A name, Hugging Face id, file or folder.")] = (
        DEFAULT_MODEL
    )
    class_names: Annotated[str | None, of_model(metavar="FILE", help="Class names, one on each line.")] = None
    multi_label: Annotated[bool, of_model("--multi-label", help="Each class has its own sigmoid.")] = False
    image_size: Annotated[int | None, of_model(min=1, help="The side of the input, in pixels.")] = None
    resize: Annotated[int | None, of_model(min=1, help="The shorter side before the centre crop.")] = None
    fit: Annotated[
        Literal["crop", "squash", "pad", "squash-crop", "border"] | None,
        of_model(help="How an image becomes square: crop, squash, pad, squash-crop or border."),
    ] = None
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None,
        of_model(help="The resize filter: nearest, bilinear, bicubic, lanczos, box or hamming."),
    ] = None
    mean: Annotated[str | None, of_model(metavar="R,G,B", help="Subtracted from pixels that run from 0 to 1.")] = None
    std: Annotated[str | None, of_model(metavar="R,G,B", help="What pixels are then divided by.")] = None
    bgr: Annotated[bool, of_model("--bgr", help="The network takes blue first. --mean and --std stay R,G,B.")] = False
    white_level: Annotated[float | None, of_model(help="White in 16-bit and float images, such as 4095.")] = None
    scores: Annotated[
        Literal["logits", "probabilities"] | None, of_model(help="What the model outputs: logits or probabilities.")
    ] = None
    variant: Annotated[
        str | None, of_model(metavar="WORDS", help="What a checkpoint cannot show, such as silu or blur-pool.")
    ] = None


@dataclass(frozen=True)
class Inputs:
    paths: Annotated[list[str] | None, Argument(metavar="PATH", help="Image files, and folders to search.")] = None
    list_file: Annotated[str | None, Option("--list", metavar="FILE", help="A list of images; - is stdin.")] = None
    root: Root = None
    path_column: PathColumn = None

    @property
    def named(self) -> list[str]:
        return [name for name in (*(self.paths or []), self.list_file) if name is not None]


@dataclass(frozen=True)
class LabelledInputs:
    data: Annotated[str, Argument(metavar="DATA", help="A list of images, or a folder with a subfolder per class.")]
    lists: ListOptions


@dataclass(frozen=True)
class Decoding:
    batch_size: Annotated[int | None, resource(min=1, help="Images that a worker runs at once.")] = None
    exact_jpeg: Annotated[bool, resource("--exact-jpeg", help="Decode large JPEGs at full size: slower.")] = False


@dataclass(frozen=True)
class Destination:
    output: Annotated[Path | None, FileOption(help="Default: standard output.")] = None
    report: Annotated[Path | None, FileOption(metavar="FILE.html", help="Also write a page to look at.")] = None
    overwrite: Overwrite = False
    resume: Resume = False


@dataclass(frozen=True)
class Rejection:
    min_probability: Annotated[
        float | None, Option(metavar="P", help="Below this, an image is unsure. Default: the model's, if any.")
    ] = None
    reject_unknown: Annotated[
        bool, Option("--reject-unknown", help="Call an image unsure if it is unlike the training images.")
    ] = False


@dataclass(frozen=True)
class Teaching:
    teacher: Annotated[
        str | None,
        Option(metavar="MODEL", help="A better model to learn from. With other classes, it is trained first."),
    ] = None
    unlabelled: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Images for the teacher (default: convnext_tiny) to label. Repeatable."),
    ] = None


@dataclass(frozen=True)
class StepChoices:
    """The part of a recipe that decides a step's work and memory. None leaves the choice to `Recipe`."""

    batch_size: Annotated[int | None, Option(help="The most images in a step. Training's default: 16.")] = None
    accumulate: Annotated[int | None, recipe(help="Batches whose gradients make one update. Default: 1.")] = None
    lr: Annotated[float | None, recipe(help="Use plain SGD with this peak rate, and freeze no stage.")] = None
    freeze: Annotated[
        Literal["none", "stem", "layer1", "layer2", "layer3", "layer4"] | None,
        recipe(help="The last frozen stage: none, stem, or layer1 to layer4. Default: layer1; ConvNeXt, layer2."),
    ] = None
    freeze_bn: Annotated[
        bool | None, recipe("--freeze-bn/--no-freeze-bn", help="Keep BatchNorm's statistics, if any. Default: on.")
    ] = None
    from_scratch: Annotated[bool | None, recipe("--from-scratch", help="Start from random weights.")] = None


@dataclass(frozen=True, kw_only=True)
class RecipeChoices:
    """None leaves the choice to `Recipe`, whose defaults depend on the data set and the network."""

    epochs: Annotated[int | None, Option(help="Passes of fine-tuning; 0 fits only a head. Default: 3 to 20.")] = None
    val_split: Annotated[float | None, validation(help="The share to hold out without --val. Default: 0.1.")] = None
    patience: Annotated[int | None, validation(help="Stop after this many epochs with no better accuracy.")] = None
    include_trained: Annotated[
        bool | None, validation("--include-trained", help="Also score images that the model has seen.")
    ] = None
    refit_held_out: Annotated[
        bool | None,
        validation(
            "--refit-held-out/--no-refit-held-out",
            help="Add the held-out images to the last fit of the head. Default: on.",
        ),
    ] = None
    keep_head: Annotated[bool | None, recipe("--keep-head", help="Keep the model's classes and classifier.")] = None
    step: StepChoices
    relative_lr: Annotated[
        float | None, recipe(help="The peak step, as a share of each layer's weights. Default: up to 0.0008.")
    ] = None
    layer_decay: Annotated[float | None, recipe(help="A stage's rate, over the next stage's. Default: 0.5.")] = None
    momentum: Annotated[float | None, recipe(help="Default: 0.9.")] = None
    nesterov: Annotated[bool | None, recipe("--nesterov/--no-nesterov", help="Default: on.")] = None
    weight_decay: Annotated[float | None, recipe(help="As in PyTorch's SGD. Default: 0.")] = None
    label_smoothing: Annotated[float | None, recipe(help="Default: 0.15.")] = None
    class_weights: Annotated[
        Any, recipe(metavar="WEIGHTS", parser=_class_weights, help="balanced, or as in cat=2,dog=0.5.")
    ] = None
    augment: Augment = None
    progressive: Annotated[
        bool | None, recipe("--progressive/--no-progressive", help="Start with small images. Default: on.")
    ] = None
    blend: Annotated[
        float | None, recipe(help="How much of the pretrained weights to average in (WiSE-FT). Default: up to 0.25.")
    ] = None
    calibrate: Annotated[
        bool | None, recipe("--calibrate/--no-calibrate", help="Temperature scaling. Default: on.")
    ] = None
    seed: Seed = None


def options_of(kind: Any) -> Iterator[Field[Any]]:
    """The fields of a request dataclass that are command-line options, with nested dataclasses flattened."""
    for each in fields(kind):
        yield from options_of(each.type) if is_dataclass(each.type) else [each] * hasattr(each.type, "__metadata__")


def from_names(kind: type[T], values: Mapping[str, Any]) -> T:
    """Build the dataclass `kind`, and those nested in it, from a flat mapping of option names to values."""
    types: dict[str, Any] = {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
    groups = {
        name: from_names(each, values) for name, each in types.items() if isinstance(each, type) and is_dataclass(each)
    }
    return kind(**{name: values[name] for name in types if name in values} | groups)


def given(group: Any) -> dict[str, Any]:
    """The options that are not None, by name."""
    values: dict[str, Any] = {}
    for name, value in vars(group).items():
        values |= given(value) if is_dataclass(value) else {} if value is None else {name: value}
    return values
