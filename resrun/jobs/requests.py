"""What each job is asked to do, in groups of options that the jobs share. It imports no NumPy, so `--help` is quick.

An option has the same name here, as a flag and in Python. `cli.flags` has its spelling and its help.
"""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from resrun.data.lists.options import ListOptions
from resrun.models.families.table import DEFAULT_MODEL
from resrun.system.ranks import ALONE, Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Resources:
    """Hosts differ, so only the backend and the precision count when the ranks compare their requests."""

    threads: int | None = field(default=None, compare=False)
    memory: int | str | None = field(default=None, compare=False)
    cpu_memory: int | None = field(default=None, compare=False)
    backend: str | None = None
    precision: str | None = None
    whole_process: bool = False  # whether `memory` bounds the process, or only what the job adds to it
    ranks: Ranks = field(default=ALONE, compare=False)


@dataclass(frozen=True)
class ModelChoice:
    """A model, and what to use in place of its own preprocessing and class names."""

    model: Any = DEFAULT_MODEL
    fit: str | None = None
    image_size: int | None = None
    resize: int | None = None
    mean: Any = None
    std: Any = None
    bgr: bool = False
    class_names: Any = None
    multi_label: bool = False
    variant: str | None = None
    interpolation: str | None = None
    white_level: float | None = None
    scores: str | None = None


@dataclass(frozen=True)
class Inputs:
    paths: list[str] | None = None
    list_file: str | None = None
    root: str | None = None
    path_column: str | None = None

    @property
    def named(self) -> list[str]:
        return [name for name in (*(self.paths or []), self.list_file) if name is not None]


@dataclass(frozen=True)
class LabelledInputs:
    data: str
    lists: ListOptions


@dataclass(frozen=True)
class Decoding:
    exact_jpeg: bool = False
    batch_size: int | None = None


@dataclass(frozen=True)
class Destination:
    output: Path | None = None
    report: Path | None = None
    overwrite: bool = False
    resume: bool = False


@dataclass(frozen=True)
class GlowFlags:
    max_images: int | None = None
    num_devices: int | None = None
    trace_path: Path | None = None
    auto_instrument: bool | None = None


@dataclass(frozen=True)
class StepChoices:
    """The part of a recipe that decides a step's work and memory. None leaves the choice to the recipe."""

    batch_size: int | None = None
    accumulate: int | None = None
    freeze: str | None = None
    freeze_bn: bool | None = None
    from_scratch: bool | None = None
    lr: float | None = None  # with it, no stage is frozen by default


@dataclass(frozen=True)
class RecipeChoices:
    epochs: int | None
    step: StepChoices
    keep_head: bool | None
    relative_lr: float | None
    progressive: bool | None
    calibrate: bool | None
    blend: float | None
    layer_decay: float | None
    momentum: float | None
    weight_decay: float | None
    nesterov: bool | None
    label_smoothing: float | None
    class_weights: str | Mapping[str, float] | None
    augment: str | None
    val_split: float | None
    patience: int | None
    seed: int | None
    include_trained: bool | None


@dataclass(frozen=True)
class Classify:
    inputs: Inputs
    model: ModelChoice
    topk: int
    min_probability: float | None
    reject_unknown: bool
    sort_into: Path | None
    format: str
    destination: Destination
    decoding: Decoding
    resources: Resources
    glow: GlowFlags


@dataclass(frozen=True)
class Embed:
    inputs: Inputs
    model: ModelChoice
    output: Path
    overwrite: bool
    resume: bool
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True)
class Evaluate:
    inputs: LabelledInputs
    model: ModelChoice
    format: str | None
    predictions: Path | None
    include_trained: bool
    destination: Destination
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True)
class Train:
    inputs: LabelledInputs
    val: str | None
    model: ModelChoice
    destination: Destination
    recipe: RecipeChoices
    time_limit: float | None
    replace_classes: bool
    resources: Resources


@dataclass(frozen=True)
class Audit:
    inputs: LabelledInputs
    val: str | None
    model: ModelChoice
    destination: Destination
    resources: Resources


@dataclass(frozen=True)
class Serve:
    model: ModelChoice
    name: str | None
    host: str
    port: int
    allow_origin: list[str] | None
    no_key: bool
    min_probability: float | None
    reject_unknown: bool
    max_body: str | None
    max_queue: int | None
    body_timeout: float
    decoding: Decoding
    resources: Resources


@dataclass(frozen=True)
class PlanMemory:
    train: bool
    model: ModelChoice
    images: int
    classes: int | None
    step: StepChoices
    resources: Resources


@dataclass(frozen=True)
class Export:
    output: Path
    overwrite: bool
    model: ModelChoice
    resources: Resources


@dataclass(frozen=True)
class QuantizeModel:
    inputs: Inputs
    output: Path
    overwrite: bool
    keep_float: list[str] | None
    model: ModelChoice
    resources: Resources


@dataclass(frozen=True)
class ProfileLayers:
    paths: list[str] | None
    model: ModelChoice
    train: bool
    step: StepChoices
    rounds: int
    resources: Resources


@dataclass(frozen=True)
class Verify:
    image: str | None
    model: ModelChoice
    fresh: bool
    resources: Resources


def options_of(kind: Any) -> Iterator[Field[Any]]:
    """The fields of a request or group, with its groups opened."""
    for each in fields(kind):
        yield from options_of(each.type) if is_dataclass(each.type) else [each]


def from_names(kind: type[T], values: Mapping[str, Any]) -> T:
    """The request or group that holds those of `values` that are its options."""
    types = get_type_hints(kind)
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
