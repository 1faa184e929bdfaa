"""`resrun export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from resrun.cli import console, options
from resrun.errors import UsageError
from resrun.models.table import DEFAULT_MODEL

SUFFIXES = ".onnx", ".safetensors"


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
    if output.suffix.lower() not in SUFFIXES:
        raise UsageError(f"the suffix of --output gives the format, so it must be {' or '.join(SUFFIXES)}: {output}")
    if output.exists() and not overwrite:
        raise UsageError(f"{output} exists; give --overwrite to replace it")
    from dataclasses import replace

    loaded = options.open_model(
        model,
        None,
        None,
        quiet=quiet,
        class_names=class_names,
        mean=mean,
        std=std,
        resize=resize,
        image_size=image_size,
    )
    network = loaded._network
    loaded._adopt(replace(network, preprocessing=network.preprocessing.adjusted(fit=fit)))
    loaded.save(output)
    console.log.info("Wrote %s.", output)
