"""Options that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from resrun import __version__
from resrun.errors import UsageError
from resrun.system.ranks import JOINED

if TYPE_CHECKING:
    from resrun.api.model import Model, Runtime


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"resrun {__version__}")
        raise typer.Exit


Version = Option("--version", is_eager=True, callback=_print_version, help="Show the version and exit.")

ModelName = Annotated[str, Option("--model", metavar="MODEL", help="A name, a Hugging Face id, a file or a folder.")]
Threads = Annotated[int | None, Option(min=1, help="Default: the cores that this process may use.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="A cap on peak resident memory, such as 2GB. Default: what can be spared.")
]
Fit = Annotated[
    Literal["crop", "squash", "pad"] | None, Option(help="How an image becomes square. Default: as the model's.")
]
ImageSize = Annotated[int | None, Option(min=1, help="The side of the model's input, in pixels. Default: its own.")]
WorkerBatch = Annotated[int | None, Option(min=1, help="Images that a worker runs at once.")]
ExactJpeg = Annotated[bool, Option("--exact-jpeg", help="Decode large JPEG files at full size: slower.")]
Output = Annotated[Path | None, Option(metavar="FILE", help="Default: standard output.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Resume = Annotated[bool, Option("--resume", help="Carry on the interrupted run that has this --output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Log only warnings and errors.")]

# For a model whose file does not carry them. `open_model` takes them.
ClassNames = Annotated[
    str | None, Option(metavar="FILE", help="The model's class names, one on each line. Default: its own.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtracted from pixels that run from 0 to 1. Default: the model's.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="What pixels are then divided by. Default: the model's.")]
Resize = Annotated[int | None, Option(min=1, help="The shorter side before the crop. Default: the model's.")]

Paths = Annotated[list[str] | None, Argument(metavar="PATH", help="Files, and folders to search.")]
ListFile = Annotated[str | None, Option("--list", metavar="FILE", help="A list of images; - is stdin.")]
Root = Annotated[str | None, Option(metavar="DIR", help="The folder that a list's paths are relative to.")]
PathColumn = Annotated[str | None, Option(metavar="COLUMN", help="A list's column of paths: a name, or 1, 2...")]
LabelColumn = Annotated[str | None, Option(metavar="COLUMN", help="A list's column of labels.")]
Data = Annotated[str, Argument(metavar="DATA", help="An image list, or a folder with a subfolder for each class.")]

Accumulate = Annotated[int | None, Option(help="Batches whose gradients make one update. Default: 1.")]
Freeze = Annotated[
    Literal["stem", "layer1", "layer2", "layer3", "layer4"] | None, Option(help="Fix every layer up to this stage.")
]
FreezeBn = Annotated[
    bool | None,
    Option("--freeze-bn/--no-freeze-bn", help="Keep BatchNorm's statistics. Default: on, unless from scratch."),
]
FromScratch = Annotated[bool | None, Option("--from-scratch", help="Start from random weights.")]

GlowBackend = Annotated[
    str | None, Option("--backend", metavar="NAME", help="Glow: CPU (the default), or Interpreter (plain NumPy).")
]
GlowMemory = Annotated[int | None, Option("--cpu-memory", min=0, metavar="KIB", help="Glow: --memory, in KiB.")]
LogPartition = Annotated[
    bool | None,
    Option("--log-partition/--no-log-partition", help="Glow: log each partition. Default: one line on the plan."),
]
DumpPartition = Annotated[
    bool | None, Option("--dump-partition/--no-dump-partition", help="Glow: write the partitions to partitions.dot.")
]


def memory_limit(memory: str | None, kibibytes: int | None) -> str | int | None:
    if memory is not None and kibibytes:
        raise UsageError("--memory and -cpu-memory set the same limit: give one")
    return kibibytes * 1024 if kibibytes else memory  # to Glow, 0 is no limit


def open_model(arguments: Mapping[str, Any]) -> "Model":
    """The classifier that a command's arguments name, with its overrides, threads, budget and backend."""
    from resrun.models.overrides import Overrides
    from resrun.models.shared import open_everywhere

    overrides, progress = Overrides.among(arguments), not arguments["quiet"]
    return open_everywhere(arguments["model"], overrides, runtime(arguments), JOINED.get(), progress=progress)


def runtime(arguments: Mapping[str, Any]) -> "Runtime":
    from resrun.api.model import Runtime

    memory = memory_limit(arguments.get("memory"), arguments.get("cpu_memory"))
    return Runtime(arguments.get("threads"), memory, arguments.get("backend") or "CPU", whole_process=True)
