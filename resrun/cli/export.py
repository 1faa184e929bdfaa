"""`resrun export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from resrun.cli import console, options
from resrun.jobs.sinks.lines import check_model_writable
from resrun.models.table import DEFAULT_MODEL


def export(
    output: Annotated[Path, Option(metavar="FILE", help="Its suffix gives the format: .onnx or .safetensors.")],
    model: options.ModelName = DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    fit: options.Fit = None,
    image_size: options.ImageSize = None,
    class_names: options.ClassNames = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    quiet: options.Quiet = False,
) -> None:
    """Write a model as ONNX or safetensors, with its class names and preprocessing."""
    console.set_quiet(quiet)
    check_model_writable(output, (".onnx", ".safetensors"), overwrite)
    options.open_model(locals()).save(output)
    console.log.info("Wrote %s.", output)
